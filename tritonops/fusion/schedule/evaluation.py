"""Tasks for a step: its value is followed back to memory, with the index that each step is read at.

Where an index would not be linear, the axes are split or cut and the attempt starts again. Where
that cannot help, the step is read from a buffer, which an earlier kernel then has to fill.
"""

import bisect
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...layout import rows
from ...planning.operands import Constant, Number, View
from ...planning.pointwise import IDENTITY, Arithmetic
from ...planning.refusals import require
from ...planning.scalar_function import ScalarFunction
from ...strides import coalesce, is_dense
from ..compiler.program import (
    Apply,
    Checked,
    Gathered,
    Joined,
    Literal,
    Position,
    Reduced,
    Reshaped,
)
from .indices import Index, Linear, NotLinear, Split, along, constant, coordinates, flattened, total
from .sizing import Sized
from .tasks import Call, Check, Count, Fold, Given, Read, Share, Store, Task

NODE_LIMIT = 1000  # a step that is read at many indices is computed at each


class _Cut(Exception):
    """An axis has to end at `point`, and another task go on from there."""

    def __init__(self, axis: int, point: int) -> None:
        self.axis, self.point = axis, point


class _Extend(Exception):
    """The value is one a row, so the task needs the row's axes too."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes


class _Piece(NamedTuple):
    """Some of a step's elements. The last of `lines` is their offset in the target."""

    sizes: tuple[int, ...]
    lines: tuple[Linear, ...]
    cols: frozenset[int] | None = None

    def over(self, axes: Sequence[int | None], sizes: Sequence[int]) -> "_Piece":
        cols = self.cols and frozenset(n for n, axis in enumerate(axes) if axis in self.cols)
        return _Piece((*sizes,), (*[line.over(axes) for line in self.lines],), cols)

    def squeezed(self) -> "_Piece":
        axes = [axis for axis, size in enumerate(self.sizes) if size != 1]
        return self.over(axes, [self.sizes[axis] for axis in axes])

    def split(self, axis: int, inner: int) -> "_Piece":
        sizes = (*self.sizes[:axis], self.sizes[axis] // inner, inner, *self.sizes[axis + 1 :])
        cols = self.over([*range(axis + 1), *range(axis, len(self.sizes))], sizes).cols
        return _Piece(sizes, (*[line.split(axis, inner) for line in self.lines],), cols)

    def part(self, axis: int, first: int, end: int) -> "_Piece":
        sizes = (*self.sizes[:axis], end - first, *self.sizes[axis + 1 :])
        return _Piece(sizes, (*[x.from_point(axis, first) for x in self.lines],), self.cols)

    def extended(self, sizes: Sequence[int]) -> "_Piece":
        rank = len(self.sizes)
        piece = self.over([*range(rank), *[None] * len(sizes)], [*self.sizes, *sizes])
        return piece._replace(cols=frozenset(range(rank, rank + len(sizes))))


def tasks_for(
    sized: Sized,
    n: int,
    target: View,
    dtype: torch.dtype,
    share: Share | None = None,
    kept: Container[int] = (),
) -> Iterator[Task]:
    """Those that store step n in `target`, or given a `share`, its partial results.

    Any of the `kept` reductions that they work out on the way go to their buffers.
    """
    step: Any = sized.steps[n]
    source = step.source.value_index if share else n
    shape = sized.values[source].shape if share else target.shape
    if not math.prod(shape):
        return
    axes = range(len(shape))
    offset, cols = Linear(target.start, target.strides), None
    if share:
        offset = Linear(0, (*[target.strides[1 + d] * (d not in step.dims) for d in axes],))
        cols = frozenset(dim for dim in axes if (dim in step.dims) != share.of_rows)
    pending = [_Piece(shape, (*[along([axis], shape) for axis in axes], offset), cols)]
    while pending:
        piece = pending.pop().squeezed()
        task = Task(piece.sizes, piece.cols, share)
        evaluation = _Evaluation(sized, task, sized.runs.get(n, 0), source, kept)
        try:
            node = evaluation.at(source, piece.lines[:-1])
        except Split as split:
            pending.append(piece.split(split.axis, split.inner))
        except _Cut as cut:
            size = piece.sizes[cut.axis]
            pending += [piece.part(cut.axis, cut.point, size), piece.part(cut.axis, 0, cut.point)]
        except _Extend as extend:
            pending.append(piece.extended(extend.sizes))
        else:
            partial = (step.op, target.strides[0]) if share else ()
            task.stores.insert(0, Store(target.value_index, piece.lines[-1], node, dtype, *partial))
            yield task


class _Evaluation:
    def __init__(self, sized: Sized, task: Task, run: int, root: int, kept: Container[int]) -> None:
        self.sized, self.task, self.run, self.root, self.kept = sized, task, run, root, kept
        self.sizes, self.rank = task.sizes, len(task.sizes)
        self.known: dict[tuple[int, Index], int] = {}
        self.ranges: dict[int, int] = {}
        self.is_extended = bool(task.cols) and not task.share

    def at(self, n: int, index: Index) -> int:
        if (node := self.known.get((n, index))) is None:
            node = self.known[n, index] = self._node(n, index)
        return node

    def _node(self, n: int, index: Index) -> int:
        sized, step, value = self.sized, self.sized.steps[n], self.sized.values[n]
        if isinstance(value, Number):
            return self.task.add(Given(n))
        if isinstance(step, Position):
            return self.task.add(Count(flattened(index, value.shape, self.rank)))
        is_too_much = len(self.task.nodes) > NODE_LIMIT and n != self.root
        try:
            if n in sized.stored:
                return self._read(sized.stored[n], index)
            if sized.runs.get(n, self.run) < self.run or is_too_much:
                return self._read(sized.buffer(n, isinstance(index, Linear)), index)
            if isinstance(step, Reshaped):
                return self.at(step.source.value_index, flattened(index, value.shape, self.rank))
            if isinstance(step, Apply):
                sources = [operand.value_index for operand in step.operands]
                indices = [self._broadcast(index, value.shape, source) for source in sources]
                return self.task.add(Call(n, (*map(self.at, sources, indices),)))
            if isinstance(step, Checked):
                given = self.at(step.source.value_index, index)
                return self._checked(given, sized.size(step.length), step.message)
            own = self._coordinates(index, value.shape)
            if isinstance(step, Joined):
                return self._joined(step, own)
            if isinstance(step, Gathered):
                return self._gathered(step, own)
            if isinstance(step, Reduced):
                return self._reduced(n, step, own)
            return self.at(step.source.value_index, self._viewed(n, own))  # type: ignore[union-attr]
        except NotLinear:
            require(n != self.root or self.task.share, "an index that no kernel can follow")
            return self._read(sized.buffer(n, isinstance(index, Linear)), index)

    def _coordinates(self, index: Index, shape: Sequence[int]) -> tuple[Linear, ...]:
        return coordinates(index, shape, self.sizes, self.ranges)

    def _read(self, view: View, index: Index) -> int:
        shape, strides = view.shape, view.strides
        if isinstance(index, Linear):
            shape, (strides,) = coalesce(shape, strides)
        terms = zip(self._coordinates(index, shape), shape, strides, strict=True)
        offset = total(
            view.start, ((x, stride * (size > 1)) for x, size, stride in terms), self.rank
        )
        return self.task.add(Read(view.value_index, offset))

    def _broadcast(self, index: Index, shape: Sequence[int], operand: int) -> Index:
        own = self.sized.values[operand].shape
        if own == shape:
            return index
        zero = constant(0, self.rank)
        if math.prod(own) == 1:
            return (zero,) * len(own)
        pairs = zip(self._coordinates(index, shape)[len(shape) - len(own) :], own, strict=True)
        return (*[zero if size == 1 else x for x, size in pairs],)

    def _viewed(self, n: int, index: tuple[Linear, ...]) -> Index:
        step: Any = self.sized.steps[n]
        dims, starts = self.sized.mappings[n]
        moving = [(x, dim.steps) for x, dim in zip(index, dims, strict=True) if dim.size > 1]
        return tuple(
            total(starts.get(d, 0), ((x, steps.get(d, 0)) for x, steps in moving), self.rank)
            for d in range(len(self.sized.values[step.source.value_index].shape))
        )

    def _joined(self, step: Joined, index: tuple[Linear, ...]) -> int:
        sources, x = [source.value_index for source in step.sources], index[step.dim]
        ends = [*itertools.accumulate(self.sized.values[n].shape[step.dim] for n in sources)]
        low, high = x.bounds(self.sizes)
        part = bisect.bisect(ends, low)
        if not x.picks and high < ends[part]:
            own = x._replace(start=x.start - (ends[part - 1] if part else 0))
            return self.at(sources[part], (*index[: step.dim], own, *index[step.dim + 1 :]))
        if x.picks:
            raise NotLinear
        axis = max(range(self.rank), key=lambda axis: abs(x.strides[axis]))
        stride, size, is_col = x.strides[axis], self.sizes[axis], axis in (self.task.cols or ())
        if self.task.share and self.task.share.of_rows:
            is_col = not is_col or bool(self.task.folds)
        if is_col:  # a reduction needs all of it
            raise NotLinear
        whole = (ends[part] - 1 - high) // abs(stride) + size  # that lie before the boundary
        point = min(max(whole, 1), size - 1)
        raise _Cut(axis, point if stride > 0 else size - point)

    def _gathered(self, step: Gathered, index: tuple[Linear, ...]) -> int:
        length = self.sized.values[step.source.value_index].shape[step.dim]
        require(length)
        pick = self._checked(self.at(step.index.value_index, index), length, step.message)
        picked = Linear(0, (0,) * self.rank, ((pick, 1),))
        return self.at(
            step.source.value_index, (*index[: step.dim], picked, *index[step.dim + 1 :])
        )

    def _checked(self, index: int, length: int, message: str) -> int:
        node = self.task.add(Check((index, self._number(length)), message))
        self.ranges[node] = length
        return node

    def _number(self, value: float) -> int:
        """One that is given at launch."""
        return self.task.add(Given(self.sized.add(Literal(value, "", -1))))

    def _call(self, function: ScalarFunction, dtype: torch.dtype, *operands: Any) -> int:
        inputs: tuple[View | Constant, ...] = (*[View(-1, own, (), ()) for _, own in operands],)
        step = Apply(function, inputs, Arithmetic(dtype, promotes=False), dtype)
        return self.task.add(Call(self.sized.intern(step), (*[node for node, _ in operands],)))

    def _reduced(self, n: int, step: Reduced, index: tuple[Linear, ...]) -> int:
        sized, task, dtype = self.sized, self.task, step.source.dtype
        source, shape = step.source.value_index, sized.values[n].shape
        lengths = [sized.values[source].shape[dim] for dim in step.dims]
        length, zero = math.prod(lengths), constant(0, self.rank)
        index = (*[zero if size == 1 else x for x, size in zip(index, shape, strict=True)],)
        if length == 1:
            return self.at(source, index)
        if not length:
            require(step.op == "sum" or dtype == torch.bool)
            return self._call(IDENTITY, dtype, (self._number(0), torch.int64))
        if any(x.picks for x in index):
            raise NotLinear
        free = [axis for axis in range(self.rank) if not any(x.strides[axis] for x in index)]
        is_outer = _is_outer(sized.values[source], step.dims)
        is_used_along = math.prod(self.sizes[axis] for axis in free) == length
        is_used_along &= not self.is_extended or not task.cols.issuperset(free)  # type: ignore[union-attr]
        share = rows.share_of(math.prod(shape), length, is_outer, is_used_along)
        if share:
            partials = sized.buffer(n, share=Share(is_outer, share))
            lengths, length = [*partials.shape[:1]], partials.shape[0]
            if length == 1:
                return self._read(partials, (zero, *index))
        if not free and task.cols is None:
            raise _Extend([size for size in lengths if size > 1])
        fits = math.prod(self.sizes[axis] for axis in free) == length
        if not fits or task.cols not in (None, set(free)) or not self._may_fold(length):
            raise NotLinear
        task.cols, places = frozenset(free), self._coordinates(along(free, self.sizes), lengths)
        if share:
            operand = self._read(partials, (*places, *index))
        else:
            moved = dict(zip(step.dims, places, strict=True))
            operand = self.at(source, (*[moved.get(dim, x) for dim, x in enumerate(index)],))
        node = task.add(Fold(step.op, operand, dtype))
        if n in self.kept:
            self._keep(n, index, node)
        return node

    def _may_fold(self, length: int) -> bool:
        share = self.task.share
        return share is None or (share.of_rows and length <= rows.SUMMED_COLS)

    def _keep(self, n: int, index: tuple[Linear, ...], node: int) -> None:
        view = self.sized.buffer(n)
        offset = total(0, zip(index, view.strides, strict=True), self.rank)
        sizes = [
            size if stride else 1 for size, stride in zip(self.sizes, offset.strides, strict=True)
        ]
        if math.prod(sizes) == math.prod(view.shape) and is_dense(sizes, offset.strides):
            self.task.stores.append(Store(view.value_index, offset, node, view.dtype))


def _is_outer(value: View | Number, dims: Sequence[int]) -> bool:
    """Whether the dimension that is fastest in memory is one that stays."""
    moving = [(s, dim) for dim, s in enumerate(value.strides) if s and value.shape[dim] > 1]
    return bool(moving) and min(moving)[1] not in dims
