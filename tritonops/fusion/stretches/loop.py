"""Runs a wide stretch's stages on one chunk after another, forward and backward."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compiler.ir.tensors import TensorSpec
from ...runtime.plan import Values
from ...strides import contiguous_strides
from ..chunks.weight_sum import WeightSum
from ..regions.op import Connect, RegionOp
from .pieces import GradientSum, piece_of
from .sizes import RowRange, least_rows, row_ranges
from .stages import FIRST_ROW, MatmulStage, RegionStage, ResultInfo, Stage, Stages

Tensors = dict[int, Tensor]  # of one chunk, by operand


@dataclass(frozen=True, eq=False)
class ChunkedRegion:
    """Stands in for the kernels of a stretch's region, `whole_op`, and takes the same values.

    Backward computes each chunk's wide tensors again, so only the region's inputs are saved.
    """

    whole_op: RegionOp
    stages: Stages
    made: Mapping[int, ResultInfo]
    cut_inputs: Collection[int]  # the inputs that are cut into chunks

    def forward(self, given: Values) -> list[Tensor]:
        """`given` ends in the result's spec."""
        values, spec = given[:-1], given[-1]
        result = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
        loop = _Loop(self, values, result)
        result_rows = result.view(*loop.leading, -1)
        for rows in loop.ranges:
            tensors = loop.run(self.stages.forward, rows, keeps_all=False)
            piece_of(result_rows, rows).copy_(tensors.pop(loop.result))
        return [result]

    def gradients(
        self,
        given: Values,
        wanted: Sequence[int],
        connect: Connect,
        call_inputs: Mapping[int, Sequence[Tensor]] | None = None,
    ) -> Values:
        """As `RegionOp.gradients_by_pytorch`, which still gives a second derivative, whole."""
        if torch.is_grad_enabled() or call_inputs:
            return self.whole_op.gradients_by_pytorch(given, wanted, connect, call_inputs)
        count = self.whole_op.region.value_count
        values, grad = given[:count], given[count]
        with torch.autocast(grad.device.type, enabled=False):
            loop = _Loop(self, values, grad)
            backward = _GradientLoop(loop, wanted)
            grad_rows = grad.reshape(*loop.leading, -1)
            for rows in loop.ranges:
                backward.add_chunk(rows, piece_of(grad_rows, rows))
            return tuple(backward.finish(x, values[x].shape) for x in wanted)


class _Loop:
    """One pass over the chunks. `like_result` has the shape of the stretch's result."""

    def __init__(self, chunked: ChunkedRegion, values: Values, like_result: Tensor) -> None:
        self.chunked, self.values = chunked, values
        (self.result,) = chunked.whole_op.region.results
        self.inputs: Tensors = dict(enumerate(values[: len(chunked.whole_op.region.kinds)]))

        # All rows count as one sequence, unless an input has a row for each sample or position.
        count = math.prod(like_result.shape[:-1])
        row_counts = {x: math.prod(self.inputs[x].shape[:-1]) for x in chunked.cut_inputs}
        is_flat = all(each in (1, count) for each in row_counts.values())
        self.leading = torch.Size([count]) if is_flat else like_result.shape[:-1]
        for x, row_count in row_counts.items():
            self.inputs[x] = self._aligned(self.inputs[x], has_all_rows=row_count == count)

        widest = max(each.columns * each.kind.dtype.itemsize for each in chunked.made.values())
        self.ranges = row_ranges(self.leading, least_rows(widest))
        self._casts: dict[tuple[int, torch.dtype], Tensor] = {}
        self.saved_by_kernels: dict[RegionOp, Values] = {}  # for this chunk's backward
        self.chunk_leading: tuple[int, ...] = ()  # the shape of the rows of the chunk that ran last

    def _aligned(self, x: Tensor, has_all_rows: bool) -> Tensor:
        """With one dimension for each of `leading`, and one for its columns."""
        if has_all_rows:
            return x.reshape(*self.leading, -1)
        ones = (1,) * len(self.leading)
        return x.reshape((*ones, *x.shape)[-len(self.leading) - 1 :])

    def run(self, stages: Sequence[Stage], rows: RowRange, keeps_all: bool) -> Tensors:
        """Unless it `keeps_all`, each tensor is freed after the last stage that reads it."""
        tensors = self.inputs | {x: piece_of(self.inputs[x], rows) for x in self.chunked.cut_inputs}
        tensors[FIRST_ROW] = torch.tensor(rows.first, device="cpu")
        self.chunk_leading = self._shape_of(rows)
        for number, stage in enumerate(stages):
            if isinstance(stage, MatmulStage):
                tensors[stage.result] = self._matmul(stage, tensors)
            else:
                tensors.update(zip(stage.results, self._region(stage, tensors), strict=True))
            if not keeps_all:
                read_later = {x for later in stages[number + 1 :] for x in later.inputs}
                for x in set(stage.inputs) - read_later:
                    del tensors[x]
        return tensors

    def _shape_of(self, rows: RowRange) -> tuple[int, ...]:
        return *(part.stop - part.start for part in rows.slices), *self.leading[len(rows.slices) :]

    def spec_of(self, operand: int) -> TensorSpec:
        kind, columns = self.chunked.made[operand]
        shape = *self.chunk_leading, columns
        return TensorSpec(kind.dtype, kind.device, shape, contiguous_strides(shape))

    def matrix(self, x: Tensor, stage: MatmulStage) -> Tensor:
        """In the matmul's dtype, which is another under autocast."""
        return x.reshape(-1, x.shape[-1]).to(self.chunked.made[stage.result].kind.dtype)

    def parameter(self, operand: int, stage: MatmulStage) -> Tensor:
        """The same for a weight or a bias, which is cast once for all chunks."""
        dtype = self.chunked.made[stage.result].kind.dtype
        if (operand, dtype) not in self._casts:
            self._casts[operand, dtype] = self.inputs[operand].to(dtype)
        return self._casts[operand, dtype]

    def _matmul(self, stage: MatmulStage, tensors: Tensors) -> Tensor:
        x = self.matrix(tensors[stage.operands.input], stage)
        weight = self.parameter(stage.operands.weight, stage)
        weight = weight.T if stage.is_linear else weight
        if stage.operands.bias is None:
            product = torch.mm(x, weight)
        else:
            product = torch.addmm(self.parameter(stage.operands.bias, stage), x, weight)
        return product.view(*self.chunk_leading, -1)

    def region_values(self, stage: RegionStage, tensors: Tensors) -> Values:
        """An operand that backward has not recomputed is there as its spec."""
        inputs = (tensors[x] if x in tensors else self.spec_of(x) for x in stage.inputs)
        return *inputs, *(self.values[n] for n in stage.scalars)

    def _region(self, stage: RegionStage, tensors: Tensors) -> Values:
        op, values = stage.op, self.region_values(stage, tensors)
        specs = tuple(map(self.spec_of, stage.results))
        computed = op.forward_kernels((*values, *specs), ()) or tuple(op.region.run(values))
        self.saved_by_kernels[op] = computed[len(specs) :]
        return computed[: len(specs)]


class _GradientLoop:
    """Takes each chunk's gradient back through the stages, and sums those of the inputs."""

    def __init__(self, loop: _Loop, wanted: Collection[int]) -> None:
        self.loop, self.stages = loop, loop.chunked.stages
        self.tracked = set(wanted)  # the operands whose gradients are needed
        for stage in self.stages.forward:
            if not self.tracked.isdisjoint(stage.inputs):
                made = loop.chunked.made
                self.tracked.update(x for x in stage.results if made[x].kind.requires_grad)
        self.sums = {
            x: GradientSum(loop.inputs[x], loop.leading if x in loop.chunked.cut_inputs else None)
            for x in wanted
        }
        # The matmuls' results that one stage reads, and whose memory its gradients may take.
        readers = Counter(x for stage in self.stages.forward for x in stage.inputs)
        products = (x.result for x in self.stages.forward if isinstance(x, MatmulStage))
        self.read_once = {x for x in products if readers[x] == 1}
        self.weight_sums: dict[int, WeightSum] = {}
        self.grads: Tensors = {}
        # The gradients that share their memory with no other, so that a matmul may add to them.
        self.unshared = set[int]()

    def add_chunk(self, rows: RowRange, grad: Tensor) -> None:
        loop = self.loop
        tensors = loop.run(self.stages.recomputed, rows, keeps_all=True)
        self.grads, self.unshared = {loop.result: grad}, set()
        for stage in reversed(self.stages.forward):
            for x in stage.results:
                tensors.pop(x, None)  # only later stages read it
            if self.grads.keys().isdisjoint(stage.results):
                continue
            if isinstance(stage, MatmulStage):
                self._through_matmul(stage, tensors, rows)
            else:
                self._through_region(stage, tensors)
        for x in list(self.grads):
            self.sums[x].add(rows, self.grads.pop(x))

    def finish(self, operand: int, shape: torch.Size) -> Tensor | None:
        total = self.sums[operand].finish()
        if weight_sum := self.weight_sums.pop(operand, None):
            of_matmuls = weight_sum.finish(None).to(self.loop.inputs[operand].dtype)
            total = of_matmuls if total is None else total + of_matmuls
        return None if total is None else total.view(shape)

    def _add(self, operand: int, grad: Tensor, is_unshared: bool) -> None:
        if operand in self.grads:
            grad, is_unshared = self.grads[operand] + grad, True
        self.grads[operand] = grad
        if is_unshared:
            self.unshared.add(operand)

    def _through_matmul(self, stage: MatmulStage, tensors: Tensors, rows: RowRange) -> None:
        loop, (x, weight, bias) = self.loop, stage.operands
        grad = loop.matrix(self.grads.pop(stage.result), stage)
        sum_dtype = torch.promote_types(grad.dtype, torch.float32)
        if bias is not None and bias in self.tracked:
            self.sums[bias].add(rows, grad.sum(0, dtype=sum_dtype))
        if weight in self.tracked:
            if weight not in self.weight_sums:
                self.weight_sums[weight] = WeightSum(loop.inputs[weight], sum_dtype, is_large=True)
            rows_in = loop.matrix(tensors[x], stage)
            factors = (grad.T, rows_in) if stage.is_linear else (rows_in.T, grad)
            self.weight_sums[weight].add(*factors)
        if x not in self.tracked:
            return
        factor = loop.parameter(weight, stage)
        factor = factor if stage.is_linear else factor.T
        dtype = loop.inputs[x].dtype if x in loop.inputs else loop.chunked.made[x].kind.dtype
        if x in self.unshared and dtype == grad.dtype and self.grads[x].is_contiguous():
            self.grads[x].view(len(grad), -1).addmm_(grad, factor)
        else:
            product = torch.mm(grad, factor).view(*loop.chunk_leading, -1)
            self._add(x, product.to(dtype), is_unshared=True)

    def _through_region(self, stage: RegionStage, tensors: Tensors) -> None:
        op, loop = stage.op, self.loop
        wanted = tuple(n for n, x in enumerate(stage.inputs) if x in self.tracked)
        grads = [self.grads.pop(x, None) for x in stage.results]
        values = loop.region_values(stage, tensors)
        unsaved_results = [None] * len(grads)
        given = *values, *grads, *unsaved_results, *loop.saved_by_kernels.pop(op, ())
        overwritable = [
            n for n, x in enumerate(stage.inputs) if x in tensors and x in self.read_once
        ]
        for n, grad in zip(wanted, op.gradients(given, wanted, overwritable), strict=True):
            if grad is not None:
                self._add(stage.inputs[n], grad, is_unshared=False)
