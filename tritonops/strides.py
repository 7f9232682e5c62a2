"""Layout arithmetic on plain integers. Sizes, strides and offsets are in elements."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch

__all__ = [
    "TensorMeta",
    "broadcast_shapes",
    "broadcast_strides",
    "channels_last_strides",
    "coalesce",
    "contiguous_strides",
    "dense_strides",
    "dimension_order",
    "has_self_overlap",
    "is_contiguous",
    "is_dense",
    "overlaps",
    "result_strides",
    "span",
]

_Ints = tuple[int, ...]
_SEARCH_LIMIT = 100_000


@dataclass(frozen=True, init=False)
class TensorMeta:
    """A tensor without its data. Strides default to contiguous ones."""

    dtype: torch.dtype
    shape: _Ints
    strides: _Ints
    offset: int

    def __init__(
        self,
        dtype: torch.dtype,
        shape: Iterable[int],
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> None:
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"TensorMeta: dtype must be a torch.dtype, got {dtype!r}")
        shape = _naturals("shape", shape)
        strides = contiguous_strides(shape) if strides is None else _naturals("strides", strides)
        if len(strides) != len(shape):
            raise ValueError(f"TensorMeta: shape {shape} needs {len(shape)} strides, got {strides}")
        (offset,) = _naturals("offset", [offset])
        vars(self).update(dtype=dtype, shape=shape, strides=strides, offset=offset)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise ValueError(f"TensorMeta: needs a strided tensor, got a {kind} one")
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _naturals(name: str, values: Iterable[int]) -> _Ints:
    try:
        result = tuple(map(operator.index, values))
    except TypeError:
        raise ValueError(f"TensorMeta: {name} must hold integers, got {values!r}") from None
    if min(result, default=0) < 0:
        raise ValueError(f"TensorMeta: {name} must not be negative, got {result}")
    return result


def dense_strides(shape: Sequence[int], order: Iterable[int]) -> _Ints:
    """Strides without gaps, for dimensions that `order` lists from fastest to slowest."""
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def contiguous_strides(shape: Sequence[int]) -> _Ints:
    """The strides of `torch.empty(shape)`."""
    return dense_strides([max(size, 1) for size in shape], reversed(range(len(shape))))


def channels_last_strides(shape: Sequence[int]) -> _Ints:
    """Strides of an (N, C, ...) shape with C fastest: `channels_last` and its 3-D form."""
    if len(shape) < 3:
        raise ValueError(f"channels_last_strides: needs 3 or more dimensions, got {tuple(shape)}")
    return dense_strides(shape, [1, *range(len(shape) - 1, 1, -1), 0])


def _same_where_it_matters(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    return not [size for size, p, q in zip(shape, a, b, strict=True) if size != 1 and p != q]


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As `Tensor.is_contiguous()`: true of any empty layout, and blind to dimensions of size 1."""
    return _same_where_it_matters(shape, strides, contiguous_strides(shape)) or 0 in shape


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the layout is contiguous in some order of its dimensions."""
    dims = sorted(zip(strides, shape, strict=True), reverse=True)
    return is_contiguous([size for _, size in dims], [stride for stride, _ in dims])


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from the first element to the last, both included."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else last + 1


def broadcast_shapes(*shapes: Sequence[int]) -> _Ints:
    """The shape that all of `shapes` broadcast to, or a ValueError."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size, *others = [size for size in sizes if size != 1] or [1]
        if any(other != size for other in others):
            listed = " and ".join(str(tuple(shape)) for shape in shapes)
            raise ValueError(f"shapes {listed} do not broadcast")
        result.append(size)
    return tuple(reversed(result))


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], to: Sequence[int]) -> _Ints:
    """The layout's strides once broadcast to the shape `to`: 0 along new and stretched dims."""
    added = len(to) - len(shape)
    if added < 0 or any(size not in (1, to[added + dim]) for dim, size in enumerate(shape)):
        raise ValueError(f"shape {tuple(shape)} does not broadcast to {tuple(to)}")
    dims = zip(shape, strides, to[added:], strict=True)
    return (0,) * added + tuple(stride if size == wanted else 0 for size, stride, wanted in dims)


def dimension_order(shape: Sequence[int], *strides: Sequence[int]) -> _Ints:
    """Dimensions from fastest to slowest, as PyTorch orders them for operands of one shape.

    The first operand that tells two dimensions apart decides, and a stride of 0 has no say.
    """

    def is_slower(a: int, b: int) -> bool | None:
        for operand in strides:
            if operand[a] and operand[b]:
                if operand[a] != operand[b]:
                    return operand[a] > operand[b]
                if shape[a] > shape[b]:
                    return True
        return None

    # This is no total order, so the result depends on the algorithm: PyTorch sorts by insertion.
    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            slower = is_slower(order[earlier], order[moving])
            if slower:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif slower is not None:
                break
    return tuple(order)


def coalesce(shape: Sequence[int], *strides: Sequence[int]) -> tuple[_Ints, tuple[_Ints, ...]]:
    """The shape and strides of the same walk in the fewest dimensions.

    Dimensions of size 1 go, and neighbours merge where every operand steps evenly across them.
    """
    sizes: list[int] = []
    steps: list[_Ints] = []
    for size, *step in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if sizes and steps[-1] == tuple(size * stride for stride in step):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(tuple(step))
    return tuple(sizes), tuple(tuple(step[n] for step in steps) for n in range(len(strides)))


def result_strides(*layouts: tuple[Sequence[int], Sequence[int]]) -> _Ints:
    """The strides of a PyTorch pointwise result, given each input's (shape, strides)."""
    shape = broadcast_shapes(*(sizes for sizes, _ in layouts))
    if all(tuple(sizes) == shape for sizes, _ in layouts):
        given = [tuple(strides) for _, strides in layouts]
        if all(is_contiguous(shape, strides) for strides in given):
            return contiguous_strides(shape)
        if len(shape) == 4:
            channels_last = channels_last_strides(shape)
            if all(_same_where_it_matters(shape, strides, channels_last) for strides in given):
                return channels_last
        if all(strides == given[0] for strides in given) and is_dense(shape, given[0]):
            return given[0]
    order = dimension_order(shape, *(broadcast_strides(*layout, shape) for layout in layouts))
    if order == tuple(reversed(range(len(shape)))):
        return contiguous_strides(shape)
    return dense_strides(shape, order)


def clone_strides(shape: Sequence[int], strides: Sequence[int]) -> _Ints:
    """The strides of `clone()` and `empty_like()`, which keep those of a dense tensor."""
    return tuple(strides) if is_dense(shape, strides) else result_strides((shape, strides))


def has_self_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two indices name one element. Exact, within the limit that `overlaps` has."""
    dims = sorted(dim for dim in zip(strides, shape, strict=True) if dim[1] != 1)
    if 0 in shape:
        return False
    # Take the slowest dimension in which the two indices differ: faster ones must make up for it.
    for slowest, (stride, size) in enumerate(dims):
        faster = [(step, 2 * (count - 1)) for step, count in dims[:slowest]]
        reach = sum(step * (count - 1) for step, count in dims[:slowest])
        if stride <= reach and _is_reachable(reach - stride, [*faster, (stride, size - 2)]):
            return True
    return False


def overlaps(a: TensorMeta, b: TensorMeta) -> bool:
    """Whether two views of one storage share a byte.

    Exact, except that a search of over 100,000 steps is cut short and answers True.
    """
    if 0 in a.shape or 0 in b.shape:
        return False
    terms = []
    for meta in (a, b):
        itemsize = meta.dtype.itemsize
        terms.append((1, itemsize - 1))
        terms += [(s * itemsize, n - 1) for s, n in zip(meta.strides, meta.shape, strict=True)]
    # Walking forward from a's first byte must meet a walk backward from b's last.
    last_of_b = (b.offset + span(b.shape, b.strides)) * b.dtype.itemsize - 1
    return _is_reachable(last_of_b - a.offset * a.dtype.itemsize, terms)


def _is_reachable(total: int, terms: Iterable[tuple[int, int]]) -> bool:
    """Whether `total` is a sum of multiples of the steps, each (step, most) at most so often."""
    merged: list[tuple[int, int]] = []
    for step, most in sorted(term for term in terms if all(term)):
        smaller, count = merged[-1] if merged else (step, -1)
        if step % smaller == 0 and step <= smaller * (count + 1):  # together they leave no gap
            merged[-1] = (smaller, count + most * (step // smaller))
        else:
            merged.append((step, most))
    reach = [0, *itertools.accumulate(step * most for step, most in merged)]
    divisors = [0, *itertools.accumulate((step for step, _ in merged), math.gcd)]
    tries = itertools.count()

    def search(left: int, terms_left: int) -> bool:
        if next(tries) > _SEARCH_LIMIT or left == 0:
            return True
        if not 0 < left <= reach[terms_left] or left % divisors[terms_left]:
            return False
        step, most = merged[terms_left - 1]
        fewest = max(0, -((reach[terms_left - 1] - left) // step))
        counts = range(fewest, min(most, left // step) + 1)
        return any(search(left - count * step, terms_left - 1) for count in counts)

    return search(total, len(merged))
