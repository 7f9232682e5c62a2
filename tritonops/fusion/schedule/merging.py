"""Put tasks that do not wait for one another into one kernel, where they then share their reads."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from ...layout import rows
from .indices import Linear
from .tasks import Task

OPERAND_LIMIT = 48  # of one kernel


def merged(tasks: Sequence[Task]) -> list[Task]:
    found: list[Task] = []
    for task in tasks:
        for n, other in enumerate(found):
            if both := _joint(other, task):
                found[n] = both
                break
        else:
            found.append(task)
    return found


def _joint(a: Task, b: Task) -> Task | None:
    if math.prod(a.sizes) != math.prod(b.sizes) or (a.share and b.share and a.share != b.share):
        return None
    best = None
    for orders in dict.fromkeys(zip(_orders(a), _orders(b), strict=True)):
        both = _in_orders(a, b, *orders)
        if both and (best is None or len(both.nodes) < len(best.nodes)):
            best = both
    if best is None or len(best.reads) + len(best.stores) > OPERAND_LIMIT:
        return None
    if best.share and best.folds:
        length = math.prod(best.sizes[axis] for axis in best.cols or ())
        if not best.share.of_rows or length > rows.SUMMED_COLS:
            return None
    # Rows would slow a pointwise task down, and gain it nothing if it shares no read.
    is_mixed = (a.cols is None) != (b.cols is None)
    return None if is_mixed and len(best.reads) == len(a.reads) + len(b.reads) else best


def _orders(task: Task) -> Iterator[tuple[int, ...]]:
    """Of its axes, slowest first: as they are, and as its largest read lies in memory."""
    yield (axes := (*range(len(task.sizes)),))
    offsets = [read.offset.strides for read in task.reads] or [(0,) * len(axes)]
    strides = max(offsets, key=lambda strides: sum(map(bool, strides)))
    yield (*sorted(axes, key=lambda axis: -abs(strides[axis])),)


def _in_orders(a: Task, b: Task, *orders: Sequence[int]) -> Task | None:
    """Over the fewest axes into which both tasks' axes divide."""
    counts = [
        [
            *itertools.accumulate(
                (task.sizes[axis] for axis in reversed(order)), operator.mul, initial=1
            )
        ]
        for task, order in zip((a, b), orders, strict=True)
    ]
    spans = [*itertools.pairwise(sorted({*counts[0], *counts[1]}))][::-1]
    if any(high % low for low, high in spans):
        return None
    both = Task((*[high // low for low, high in spans],), None, a.share or b.share)
    for task, order, own in zip((a, b), orders, counts, strict=True):
        # For each new axis, the old one that it is part of, and that one's steps to each of its.
        places = [max(n for n, count in enumerate(own) if count <= low) for low, _ in spans]
        parts = [(order[-1 - n], low // own[n]) for n, (low, _) in zip(places, spans, strict=True)]
        if task.cols is not None:
            cols = frozenset(n for n, (axis, _) in enumerate(parts) if axis in task.cols)
            if both.cols not in (None, cols):
                return None
            both.cols = cols

        def moved(x: Linear, parts: list[tuple[int, int]] = parts) -> Linear:
            return x._replace(strides=(*[x.strides[axis] * steps for axis, steps in parts],))

        both.take(task, moved)
    both.stores = [*dict.fromkeys(both.stores)]
    return both
