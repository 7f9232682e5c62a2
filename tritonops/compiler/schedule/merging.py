"""Merge kernels that do not wait for one another, so that they share their reads."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from ..ir.index import Index
from ..ir.kernel import Fold, Kernel, Scan
from .tiles import rows

OPERAND_LIMIT = 48  # of one kernel


def merged(kernels: Sequence[Kernel]) -> list[Kernel]:
    fewer: list[Kernel] = []
    for kernel in kernels:
        for n, other in enumerate(fewer):
            if both := _joint(other, kernel):
                fewer[n] = both
                break
        else:
            fewer.append(kernel)
    return fewer


def _joint(a: Kernel, b: Kernel) -> Kernel | None:
    if math.prod(a.sizes) != math.prod(b.sizes) or (a.share and b.share and a.share != b.share):
        return None
    best = None
    for orders in dict.fromkeys(zip(_orders(a), _orders(b), strict=True)):
        both = _in_orders(a, b, *orders)
        if both and (best is None or len(both.instructions) < len(best.instructions)):
            best = both
    if best is None or not _is_possible(best):
        return None
    # Rows would slow a pointwise kernel down, and gain it nothing if it shares no read.
    is_mixed = (a.cols is None) != (b.cols is None)
    return None if is_mixed and len(best.reads) == len(a.reads) + len(b.reads) else best


def _is_possible(kernel: Kernel) -> bool:
    cols = kernel.cols or frozenset()
    if len(kernel.reads) + len(kernel.stores) > OPERAND_LIMIT:
        return False
    if kernel.has(Scan):
        return len(cols) == 1 and not kernel.share
    if kernel.share and kernel.has(Fold):
        length = math.prod(kernel.sizes[axis] for axis in cols)
        return kernel.share.of_rows and length <= rows.SUMMED_COLS
    return True


def _orders(kernel: Kernel) -> Iterator[tuple[int, ...]]:
    """Of its axes, slowest first: as they are, and as its largest read lies in memory."""
    yield (axes := tuple(range(len(kernel.sizes))))
    offsets = [read.offset.strides for read in kernel.reads] or [(0,) * len(axes)]
    strides = max(offsets, key=lambda strides: sum(map(bool, strides)))
    is_fixed = kernel.share and kernel.share.group  # whose rows must stay in order
    yield axes if is_fixed else tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))


def _running_counts(kernel: Kernel, order: Sequence[int]) -> list[int]:
    """The elements within none of its axes, within the fastest, the two fastest, and so on."""
    sizes = (kernel.sizes[axis] for axis in reversed(order))
    return list(itertools.accumulate(sizes, operator.mul, initial=1))


def _in_orders(a: Kernel, b: Kernel, *orders: Sequence[int]) -> Kernel | None:
    """Over the fewest axes into which both kernels' axes divide."""
    counts = [_running_counts(a, orders[0]), _running_counts(b, orders[1])]
    spans = list(itertools.pairwise(sorted({*counts[0], *counts[1]})))[::-1]
    if any(high % low for low, high in spans):
        return None
    both = Kernel(tuple(high // low for low, high in spans), None, a.share or b.share)
    for kernel, order, own in zip((a, b), orders, counts, strict=True):
        # For each new axis, the old one that it is part of, and that one's steps to each of its.
        places = [max(n for n, count in enumerate(own) if count <= low) for low, _ in spans]
        parts = [(order[-1 - n], low // own[n]) for n, (low, _) in zip(places, spans, strict=True)]
        if kernel.cols is not None:
            cols = frozenset(n for n, (axis, _) in enumerate(parts) if axis in kernel.cols)
            if both.cols not in (None, cols):
                return None
            both.cols = cols

        def moved(x: Index, parts: list[tuple[int, int]] = parts) -> Index:
            return x._replace(strides=tuple(x.strides[axis] * steps for axis, steps in parts))

        both.take(kernel, moved)
    both.stores = list(dict.fromkeys(both.stores))
    return both
