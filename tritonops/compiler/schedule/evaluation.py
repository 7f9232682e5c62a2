"""A node's value in one kernel. It is followed back to memory, with the index that it is read at.

So views cost nothing. What the kernel cannot compute it reads from a buffer, which an earlier
kernel then has to fill.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import replace

import torch

from ...refusals import require
from ...strides import coalesce, is_dense
from ..codegen.reductions import RULES
from ..codegen.scalars import IDENTITY, select
from ..ir import graph as g
from ..ir.index import Index, Where, along, constant, flattened, total, value_of
from ..ir.kernel import Compute, Fold, Given, Immediate, Kernel, Read, Scan, Store
from ..ir.operations import Cast, operation
from ..ir.scalar_function import ScalarFunction
from ..ir.tensors import Scalar, View
from ..ir.tiles import INT32_MAX
from .indexing import Indexing, NeedsBuffer
from .shares import share_for
from .sizing import SizedGraph
from .tiles import rows

# A node that is read at many indices is computed at each. Compile time grows faster than this.
INSTRUCTION_LIMIT = 400
MASKED_LIMIT = 4  # parts of a `cat`, each of which is computed in every lane
_SELECT = ScalarFunction(select)
_COMBINED = {op: ScalarFunction(RULES[op], count) for op, count in g.ACCUMULATORS.items()}

Coordinates = tuple[Index, ...]
Mask = int | None  # an instruction. Where it is false, an index may be out of range


class CutAxis(Exception):
    """An axis has to end at `point`, and another kernel go on from there."""

    def __init__(self, axis: int, point: int) -> None:
        self.axis, self.point = axis, point


class AddRow(Exception):
    """The value is one a row, so the kernel needs the row's axes too."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes


class Evaluation:
    """For a kernel that stores node `root`. It also stores the `kept` reductions that it meets."""

    def __init__(self, sized: SizedGraph, kernel: Kernel, root: int, kept: Container[int]) -> None:
        self.sized, self.kernel, self.root, self.kept = sized, kernel, root, kept
        self.sizes, self.rank, self.run = kernel.sizes, len(kernel.sizes), sized.runs.get(root, 0)
        self.indexing = Indexing(kernel)
        self.known: dict[tuple[int, Where, Mask], int] = {}
        self.is_extended = bool(kernel.cols) and not kernel.share
        self.may_reduce, self.is_halved = True, False

    def at(self, n: int, where: Where, mask: Mask = None) -> int:
        if (instruction := self.known.get((n, where, mask))) is None:
            try:
                instruction = self._computed(n, where, mask)
            except NeedsBuffer:
                require(n != self.root, "an index that no kernel can follow")
                instruction = self._read(
                    self.sized.buffer(n, isinstance(where, Index)), where, mask
                )
            self.known[n, where, mask] = instruction
        return instruction

    def _computed(self, n: int, where: Where, mask: Mask) -> int:
        sized, node, value = self.sized, self.sized.nodes[n], self.sized.values[n]
        if isinstance(value, Scalar):
            return self.kernel.add(self._scalar(node))
        if isinstance(node, g.Position):
            return self.indexing.count(flattened(where, value.shape, self.rank))
        if n in sized.stored:
            return self._read(sized.stored[n], where, mask)
        if isinstance(node, g.Opaque | g.Scattered):
            return self._read(sized.buffer(n), where, mask)
        is_apart = len(self.kernel.instructions) > INSTRUCTION_LIMIT or n in sized.computed_once
        if sized.runs.get(n, self.run) < self.run or (is_apart and n != self.root):
            raise NeedsBuffer
        match node:
            case g.Reshaped():
                offset = flattened(where, value.shape, self.rank)
                return self.at(node.source.value_index, offset, mask)
            case g.Apply():
                operands = list[int]()
                for source in g.sources_of(node):  # a generator would make the recursion deeper
                    own = self._broadcast(where, value.shape, source)
                    operands.append(self.at(source, own, mask))
                return self.kernel.add(Compute(node.operation, tuple(operands)))
            case g.Checked():
                index = self.at(node.source.value_index, where, mask)
                return self.indexing.checked(index, sized.size(node.length), node.message, mask)
        place = self.indexing.coordinates(where, value.shape)
        match node:
            case g.Viewed():
                return self.at(node.source.value_index, self._viewed(n, node, place), mask)
            case g.Rolled():
                return self.at(node.source.value_index, self._rolled(node, place), mask)
            case g.Joined():
                return self._joined(node, place, mask, node.dim in sized.reduced_dims[n])
            case g.Gathered():
                picked = self.picked(node.source, node.dim, node.index, node.message, place, mask)
                if sized.is_gathered_from_a_buffer(n):
                    return self._read(sized.buffer(node.source.value_index), picked, mask)
                return self.at(node.source.value_index, picked, mask)
            case g.Reduced() if n in sized.unrolled and sized.reduced_length(node) > 1:
                return self._unrolled(node, place, mask)
        if mask is not None or any(x.terms for x in place) or not self.may_reduce:
            raise NeedsBuffer
        if isinstance(node, g.Scanned):
            return self._scanned(node, place)
        assert isinstance(node, g.Reduced)
        return self._reduced(n, node, place)

    def _scalar(self, node: g.Node) -> Given | Immediate:
        if isinstance(node, g.Load):
            return Given(node.argument)
        assert isinstance(node, g.Literal)
        # Triton reads -0.0 as 0.0.
        if self.sized.graph.inlines and node.text != "-0.0" and math.isfinite(node.value):
            return Immediate(node.value, node.text)
        return Given(None, node.value, node.serial)

    def _read(self, view: View, where: Where, mask: Mask = None) -> int:
        return self.kernel.add(Read(view.value_index, self.offset(view, where), mask))

    def offset(self, view: View, where: Where) -> Index:
        shape, strides = view.shape, view.strides
        if isinstance(where, Index):
            shape, (strides,) = coalesce(shape, strides)
        parts = zip(self.indexing.coordinates(where, shape), shape, strides, strict=True)
        return total(view.start, ((x, stride * (size > 1)) for x, size, stride in parts), self.rank)

    def _broadcast(self, where: Where, shape: Sequence[int], operand: int) -> Where:
        own, zero = self.sized.values[operand].shape, constant(0, self.rank)
        if own == shape:
            return where
        if math.prod(own) == 1:
            return (zero,) * len(own)
        place = self.indexing.coordinates(where, shape)[len(shape) - len(own) :]
        return tuple(zero if size == 1 else x for x, size in zip(place, own, strict=True))

    def _viewed(self, n: int, node: g.Viewed, place: Coordinates) -> Coordinates:
        dims, starts = self.sized.mappings[n]
        moving = [(x, dim.steps) for x, dim in zip(place, dims, strict=True) if dim.size > 1]
        return tuple(
            total(starts.get(d, 0), ((x, steps.get(d, 0)) for x, steps in moving), self.rank)
            for d in range(len(self.sized.values[node.source.value_index].shape))
        )

    def _rolled(self, node: g.Rolled, place: Coordinates) -> Coordinates:
        shape = self.sized.values[node.source.value_index].shape
        for shift, dim in zip(self.sized.sizes(node.shifts), node.dims, strict=True):
            place = _with(place, dim, self.indexing.wrapped(place[dim], shift, shape[dim]))
        return place

    def picked(
        self, source: View, dim: int, index: View, message: str, place: Coordinates, mask: Mask
    ) -> Coordinates:
        """The place in a gather's source, or in a scatter's target, for one in its index."""
        length = self.sized.values[source.value_index].shape[dim]
        require(length)
        term = self.indexing.checked(self.at(index.value_index, place, mask), length, message, mask)
        return _with(place, dim, value_of(term, self.rank))

    def _joined(self, node: g.Joined, place: Coordinates, mask: Mask, is_reduced: bool) -> int:
        sources, x = g.sources_of(node), place[node.dim]
        lengths = [self.sized.values[n].shape[node.dim] for n in sources]
        starts = list(itertools.accumulate(lengths, initial=0))
        low, high = (min(max(bound, 0), starts[-1] - 1) for bound in self.indexing.bounds(x))
        parts = [
            n
            for n, length in enumerate(lengths)
            if length and starts[n] <= high and low < starts[n + 1]
        ]

        def part(n: int, mask: Mask) -> int:
            return self.at(sources[n], _with(place, node.dim, x.shifted(-starts[n])), mask)

        if len(parts) == 1:
            return part(parts[0], mask)
        if not x.terms:
            prefers_masks = is_reduced and len(parts) <= MASKED_LIMIT
            self._cut_if_possible(x, starts[bisect.bisect(starts, low)], prefers_masks)
        if len(parts) > MASKED_LIMIT:
            raise NeedsBuffer
        dtype, result = node.sources[0].dtype, None
        for n in parts:
            inside = self.indexing.within(x.shifted(-starts[n]), lengths[n], mask)
            value = part(n, inside)
            if result is not None:
                value = self.indexing.call(
                    _SELECT, [inside, value, result], [torch.bool, dtype, dtype], dtype
                )
            result = value
        assert result is not None
        return result

    def _cut_if_possible(self, x: Index, boundary: int, prefers_masks: bool) -> None:
        """A kernel for each side keeps its vectors, which a mask would break up.

        A row that is reduced can only be cut in halves, which a thread then takes side by side.
        """
        axis = max(range(self.rank), key=lambda axis: abs(x.strides[axis]))
        stride, size, kernel = x.strides[axis], self.sizes[axis], self.kernel
        is_reduced = axis in (kernel.cols or ())
        if kernel.share and kernel.share.of_rows:
            is_reduced = not is_reduced or kernel.has(Fold)
        before = (boundary - 1 - x.bounds(self.sizes)[1]) // abs(stride) + size
        point = min(max(before, 1), size - 1)
        if not (is_reduced or prefers_masks) or (self._may_halve(axis) and 2 * point == size):
            raise CutAxis(axis, point if stride > 0 else size - point)

    def _may_halve(self, axis: int) -> bool:
        kernel = self.kernel
        is_whole_row = kernel.cols in (None, {axis}) and (not kernel.share or kernel.share.of_rows)
        is_free = not self.is_halved and axis not in self.indexing.whole_axes
        return is_whole_row and is_free and 2 < self.sizes[axis] <= rows.SUMMED_COLS

    def _scanned(self, node: g.Scanned, place: Coordinates) -> int:
        source, kernel = node.source.value_index, self.kernel
        length = self.sized.values[source].shape[node.dim]
        if length == 1:
            return self.at(source, place)
        axes = [axis for axis in range(self.rank) if place[node.dim] == along([axis], self.sizes)]
        if not axes or self.sizes[axes[0]] != length or kernel.share:
            raise NeedsBuffer
        is_alone = sum(bool(x.strides[axes[0]]) for x in place) == 1
        if not is_alone or kernel.cols not in (None, set(axes)):
            raise NeedsBuffer
        kernel.cols = frozenset(axes)
        self.indexing.whole_axes.update(axes)
        return kernel.add(Scan((self.at(source, place),), node.source.dtype, node.op))

    def _reduced(self, n: int, node: g.Reduced, place: Coordinates) -> int:
        sized, kernel, zero = self.sized, self.kernel, constant(0, self.rank)
        source, shape = node.source.value_index, sized.values[n].shape
        lengths = [sized.values[source].shape[dim] for dim in node.dims]
        length = sized.reduced_length(node)
        place = tuple(zero if size == 1 else x for x, size in zip(place, shape, strict=True))
        if length == 1 and not node.result:
            return self.at(source, place)
        if length <= 1:  # the sum of nothing, or the position of a lone element
            is_zero = node.op == "sum" or (node.op == "max" and node.source.dtype == torch.bool)
            require(length or is_zero)
            zeros = [self.indexing.number(0)]
            return self.indexing.call(IDENTITY, zeros, [torch.int64], node.dtypes[node.result])
        free = [axis for axis in range(self.rank) if not any(x.strides[axis] for x in place)]
        free_length = math.prod(self.sizes[axis] for axis in free)
        is_only_reduced = self.is_extended and set(free) <= (kernel.cols or set())
        in_halves = max(lengths) == length <= rows.SUMMED_COLS and 2 * free_length == length
        is_used_along = (in_halves or free_length == length) and not is_only_reduced
        partials = []  # of each accumulator, if programs share the reduction
        if share := share_for(sized, node, is_used_along):
            accumulators = range(n - node.result, n - node.result + len(node.dtypes))
            partials = [sized.buffer(m, share=share) for m in accumulators]
            lengths, in_halves = [length := partials[0].shape[0]], False
            if length == 1:
                return self._read(partials[node.result], (zero, *place))
        if not free and kernel.cols is None:
            raise AddRow([size for size in lengths if size > 1])
        if (
            (free_length != length and not (in_halves and free))
            or kernel.cols not in (None, set(free))
            or not self._may_fold(length)
        ):
            raise NeedsBuffer
        kernel.cols = frozenset(free)
        inner = self.indexing.coordinates(along(free, self.sizes), lengths)
        if partials:
            operands = tuple(self._read(view, (*inner, *place)) for view in partials)
            fold = Fold(node.op, operands, node.dtypes, node.result)
        else:
            moved = dict(zip(node.dims, inner, strict=True))
            first = tuple(moved.get(dim, x) for dim, x in enumerate(place))
            fold = self._fold_of_halves(node, first) if in_halves else self.fold(node, first)
        instruction = kernel.add(fold)
        if n in self.kept:
            self._keep(n, place, instruction)
        return instruction

    def fold(self, node: g.Reduced, place: Coordinates, mask: Mask = None) -> Fold:
        """Of its source's elements at a place."""
        source = node.source.value_index
        operands, dtypes = [self.at(source, place, mask)], [node.source.dtype]
        if node.op == "moments":  # of one element
            operands += [self.kernel.add(Immediate(x, str(x))) for x in (0, 1)]
            dtypes *= 3
        elif len(node.dtypes) > 1:
            lengths = [self.sized.values[source].shape[dim] for dim in node.dims]
            position = flattened(tuple(place[dim] for dim in node.dims), lengths, self.rank)
            operands.append(self.indexing.count(position))
            dtypes.append(torch.int32 if math.prod(lengths) <= INT32_MAX else torch.int64)
        return Fold(node.op, tuple(operands), tuple(dtypes), node.result)

    def _fold_of_halves(self, node: g.Reduced, first: Coordinates) -> Fold:
        """Each element of a row's first half is combined with its fellow in the second."""
        shape, self.is_halved = self.sized.values[node.source.value_index].shape, True
        dim = max(node.dims, key=shape.__getitem__)
        second = _with(first, dim, first[dim].shifted(shape[dim] // 2))
        return self._combined(self.fold(node, first), self.fold(node, second))

    def _unrolled(self, node: g.Reduced, place: Coordinates, mask: Mask) -> int:
        shape, folds = self.sized.values[node.source.value_index].shape, []
        for position in itertools.product(*(range(shape[dim]) for dim in node.dims)):
            for dim, at in zip(node.dims, position, strict=True):
                place = _with(place, dim, constant(at, self.rank))
            folds.append(self.fold(node, place, mask))
        return functools.reduce(self._combined, folds).operands[node.result]

    def _combined(self, a: Fold, b: Fold) -> Fold:
        """Its operands are the accumulators of both, combined in each lane."""
        rule, casts = _COMBINED[a.op], [Cast.to(dtype) for dtype in a.dtypes * 2]
        calls = (
            Compute(operation(rule, casts, dtype, n), a.operands + b.operands)
            for n, dtype in enumerate(a.dtypes)
        )
        return replace(a, operands=tuple(map(self.kernel.add, calls)))

    def _may_fold(self, length: int) -> bool:
        share = self.kernel.share
        return share is None or (share.of_rows and length <= rows.SUMMED_COLS)

    def _keep(self, n: int, place: Coordinates, instruction: int) -> None:
        view = self.sized.buffer(n)
        offset = total(0, zip(place, view.strides, strict=True), self.rank)
        steps = zip(self.sizes, offset.strides, strict=True)
        sizes = [size if stride else 1 for size, stride in steps]
        if math.prod(sizes) == math.prod(view.shape) and is_dense(sizes, offset.strides):
            self.kernel.stores.append(Store(view.value_index, offset, instruction, view.dtype))


def _with(place: Coordinates, dim: int, x: Index) -> Coordinates:
    return *place[:dim], x, *place[dim + 1 :]
