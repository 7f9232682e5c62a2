"""Whether programs share a reduction, and how many of its elements each then takes."""

import math

from ..ir import graph as g
from ..ir.kernel import Share
from .sizing import SizedGraph
from .tiles import rows


def share_for(sized: SizedGraph, node: g.Reduced, is_used_along: bool) -> Share | None:
    """`is_used_along` if each result goes back into its own elements."""
    count, length = _counts(sized, node)
    is_outer = _is_outer(sized, node)
    if not (own := rows.share_of(count, length, is_outer, is_used_along, sized.gpu)):
        return None
    if not is_outer:
        return Share(False, own)
    if sized.group_dims(node):
        return _in_groups(sized, node) or Share(True, own)
    # A sum of all the rows can be in the kernel of each group's only if it is dealt out alike.
    for other in sized.nodes:
        if isinstance(other, g.Reduced) and (share := _in_groups(sized, other)):
            groups = _group_count(sized, other)
            if (groups * share.group, _counts(sized, other)[0]) == (length, groups * count):
                return share
    return Share(True, own)


def _in_groups(sized: SizedGraph, node: g.Reduced) -> Share | None:
    """As for a sum over each sample's tokens, whose rows are then those of a norm."""
    if not sized.group_dims(node) or not _is_outer(sized, node):
        return None
    groups, (count, length) = _group_count(sized, node), _counts(sized, node)
    own = rows.share_of_a_group(groups, count // groups, length, sized.gpu)
    return Share(True, own, length) if own else None


def _group_count(sized: SizedGraph, node: g.Reduced) -> int:
    shape = sized.values[node.source.value_index].shape
    return math.prod(shape[dim] for dim in sized.group_dims(node))


def _counts(sized: SizedGraph, node: g.Reduced) -> tuple[int, int]:
    """Of its results, and of the elements of each."""
    sizes = list(enumerate(sized.values[node.source.value_index].shape))
    return (
        math.prod(size for dim, size in sizes if dim not in node.dims),
        math.prod(size for dim, size in sizes if dim in node.dims),
    )


def _is_outer(sized: SizedGraph, node: g.Reduced) -> bool:
    """Whether the dimension that is fastest in memory is one that stays."""
    value = sized.values[node.source.value_index]
    moving = [(s, dim) for dim, s in enumerate(value.strides) if s and value.shape[dim] > 1]
    return bool(moving) and min(moving)[1] not in node.dims
