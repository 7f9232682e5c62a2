"""The loop nests that fill one tensor.

Each begins as a loop for each dimension. Where evaluation finds that they do not suit, they are
split, cut or added to, and it starts again.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch

from ...refusals import require
from ..ir import graph as g
from ..ir.index import along
from ..ir.kernel import Kernel, Share, Store
from ..ir.tensors import View
from .evaluation import AddRow, Coordinates, CutAxis, Evaluation
from .indexing import SplitAxis
from .sizing import SizedGraph


class _Nest(NamedTuple):
    """Some of a node's elements."""

    sizes: tuple[int, ...]
    place: Coordinates
    cols: frozenset[int] | None = None

    def over(self, axes: Sequence[int | None], sizes: Sequence[int]) -> "_Nest":
        cols = self.cols and frozenset(n for n, axis in enumerate(axes) if axis in self.cols)
        return _Nest(tuple(sizes), tuple(x.over(axes) for x in self.place), cols)

    def squeezed(self) -> "_Nest":
        axes = [axis for axis, size in enumerate(self.sizes) if size != 1]
        return self.over(axes, [self.sizes[axis] for axis in axes])

    def split(self, axis: int, inner: int) -> "_Nest":
        sizes = (*self.sizes[:axis], self.sizes[axis] // inner, inner, *self.sizes[axis + 1 :])
        cols = self.over([*range(axis + 1), *range(axis, len(self.sizes))], sizes).cols
        return _Nest(sizes, tuple(x.split(axis, inner) for x in self.place), cols)

    def part(self, axis: int, first: int, end: int) -> "_Nest":
        sizes = (*self.sizes[:axis], end - first, *self.sizes[axis + 1 :])
        return _Nest(
            sizes, tuple(x.shifted(first * x.strides[axis]) for x in self.place), self.cols
        )

    def with_row(self, sizes: Sequence[int]) -> "_Nest":
        rank = len(self.sizes)
        nest = self.over([*range(rank), *[None] * len(sizes)], [*self.sizes, *sizes])
        return nest._replace(cols=frozenset(range(rank, rank + len(sizes))))


class Filler:
    """Its kernels also store any of the `kept` reductions that they work out on the way."""

    def __init__(self, sized: SizedGraph, kept: Container[int]) -> None:
        self.sized, self.kept = sized, kept

    def values(self, n: int, target: View, dtype: torch.dtype) -> list[Kernel]:
        """Store node n, rounded to `dtype`."""

        def store(evaluation: Evaluation, place: Coordinates) -> Store:
            value = evaluation.at(n, place)
            return Store(target.value_index, evaluation.offset(target, place), value, dtype)

        return self._kernels(n, target.shape, store)

    def partial_results(self, n: int, target: View, share: Share) -> list[Kernel]:
        """Of a reduction, one for each program's share."""
        node = self.sized.nodes[n]
        assert isinstance(node, g.Reduced)
        shape = self.sized.values[node.source.value_index].shape
        groups = self.sized.group_dims(node) if share.group else []  # which a share's number tells
        strides = tuple(x * (dim not in groups) for dim, x in enumerate(target.strides[1:]))
        one_share = View(target.value_index, target.dtype, target.shape[1:], strides)

        def store(evaluation: Evaluation, place: Coordinates) -> Store:
            fold, offset = evaluation.fold(node, place), evaluation.offset(one_share, place)
            where = target.value_index, offset, fold.operands[0], target.dtype
            return Store(*where, partial=fold, stride=target.strides[0])

        stay = frozenset(range(len(shape))).difference(node.dims, groups)
        cols = stay if share.of_rows else frozenset(node.dims)
        return self._kernels(n, shape, store, cols, share)

    def scattered(self, n: int, target: View) -> list[Kernel]:
        """Of a scatter, to a target that holds its base."""
        node = self.sized.nodes[n]
        assert isinstance(node, g.Scattered)
        is_exact = node.adds and not target.dtype.is_floating_point
        is_allowed = is_exact or not torch.are_deterministic_algorithms_enabled()
        order = "sums" if node.adds else "writes"
        require(is_allowed, f"{order} in an order that changes, in deterministic mode")

        def store(evaluation: Evaluation, place: Coordinates) -> Store:
            evaluation.may_reduce = False  # a row's axes would repeat each store
            picked = evaluation.picked(node.base, node.dim, node.index, node.message, place, None)
            value = evaluation.at(node.source.value_index, place)
            offset = evaluation.offset(target, picked)
            return Store(target.value_index, offset, value, target.dtype, node.adds, scatters=True)

        return self._kernels(n, self.sized.values[node.index.value_index].shape, store)

    def _kernels(
        self,
        root: int,
        shape: tuple[int, ...],
        store: Callable[[Evaluation, Coordinates], Store],
        cols: frozenset[int] | None = None,
        share: Share | None = None,
    ) -> list[Kernel]:
        place = tuple(along([axis], shape) for axis in range(len(shape)))
        pending, kernels = [_Nest(shape, place, cols)] if math.prod(shape) else [], []
        while pending:
            nest = pending.pop().squeezed()
            kernel = Kernel(nest.sizes, nest.cols, share)
            try:
                kernel.stores.insert(
                    0, store(Evaluation(self.sized, kernel, root, self.kept), nest.place)
                )
                kernels.append(kernel.pruned())
            except SplitAxis as split:
                pending.append(nest.split(split.axis, split.inner))
            except CutAxis as cut:
                axis, point, size = cut.axis, cut.point, nest.sizes[cut.axis]
                is_stored = any(x.strides[axis] for x in nest.place)  # or else it is only reduced
                pending += [nest.part(axis, point, size)] * is_stored + [nest.part(axis, 0, point)]
            except AddRow as row:
                pending.append(nest.with_row(row.sizes))
        return kernels
