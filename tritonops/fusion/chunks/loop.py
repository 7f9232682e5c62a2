"""One loop over the chunks, with one chunk's logits alive at a time. It sums the gradients."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.tracing import RESULT
from ...runtime.plan import Values
from ..function import FusedFunction
from ..regions.op import RegionOp
from .weight_sum import WeightSum

Sums = dict[int, Tensor | WeightSum]  # of gradients, by the index of their tensor
_LOGITS = (0,)  # the first head's, among a chunk's values. Their gradient takes their memory
_column_sums = FusedFunction(lambda x, dtype: x.sum(0, dtype=dtype))


class Projection(NamedTuple):
    """A head's tensors: a linear layer that widens a matrix's rows into logits of this dtype."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype

    @property
    def tensors(self) -> list[Tensor]:
        return [self.input, self.weight] + ([] if self.bias is None else [self.bias])

    def cast(self) -> "Projection":
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return Projection(self.input.to(self.dtype), self.weight.to(self.dtype), bias, self.dtype)

    def of_rows(self, indices: Tensor) -> "Projection":
        return self._replace(input=self.input.index_select(0, indices))

    def logits(self, rows: slice) -> Tensor:
        return functional.linear(self.input[rows], self.weight, self.bias)


# Autograd keeps the tensors between forward and backward, so these name them by index in one list.


class ProjectionIndices(NamedTuple):
    input: int
    weight: int
    bias: int | None
    dtype: torch.dtype
    has_rounded_sum: bool  # its weight's gradient is summed in `dtype`, and not in float32

    def of(self, tensors: Sequence[Tensor]) -> Projection:
        bias = None if self.bias is None else tensors[self.bias]
        return Projection(tensors[self.input], tensors[self.weight], bias, self.dtype)


class TensorIndex(NamedTuple):
    value: int


class Chunk(NamedTuple):
    rows: slice
    op: RegionOp
    arguments: Values  # its op's values after the logits, with a `TensorIndex` for each tensor
    results: Sequence[TensorSpec]

    def values(self, logits: Iterable[Tensor], tensors: Sequence[Tensor]) -> Values:
        return *logits, *(tensors[x.value] if type(x) is TensorIndex else x for x in self.arguments)


class Chunking(NamedTuple):
    projections: list[ProjectionIndices]
    chunks: list[Chunk]

    def sources(self, position: int) -> list[int]:
        """The indices of the tensors that an input of the chunks' op is made from."""
        if position < len(self.projections):
            each = self.projections[position]
            return [n for n in (each.input, each.weight, each.bias) if n is not None]
        return [chunk.arguments[position - len(self.projections)].value for chunk in self.chunks]


def empty_logits(like: Tensor, rows: int, classes: int, dtype: torch.dtype) -> Tensor:
    """Each row is padded to a multiple of 8, since matmuls are fastest with aligned rows."""
    return like.new_empty((rows, -(-classes // 8) * 8), dtype=dtype)[:, :classes]


def _accumulate(sums: Sums, index: int, grad: Tensor) -> None:
    total = sums.get(index)
    if isinstance(total, Tensor):
        sums[index] = total.to(torch.promote_types(total.dtype, torch.float32)) + grad
    else:
        sums[index] = grad.clone()


class _ProjectionLoop:
    """One projection's matmuls, forward and backward. All its chunks share one buffer."""

    def __init__(
        self,
        indices: ProjectionIndices,
        tensors: Sequence[Tensor],
        size: int,
        wanted: Collection[int],
    ) -> None:
        self.input, weight, bias, dtype = indices.of(tensors)
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.buffer = empty_logits(self.input, size, len(weight), dtype)
        self.indices, self.sum_dtype = indices, torch.promote_types(dtype, torch.float32)
        self.wants_bias = indices.bias in wanted
        self.sums: Sums = {}
        if indices.input in wanted:
            self.sums[indices.input] = self.input.new_empty(self.input.shape, dtype=dtype)
        if indices.weight in wanted:
            sum_dtype = dtype if indices.has_rounded_sum else self.sum_dtype
            self.sums[indices.weight] = WeightSum(weight, sum_dtype, size < len(self.input))
        self.wants_gradient = bool(self.sums) or self.wants_bias

    def logits(self, rows: slice) -> Tensor:
        self.chunk_input = self.input[rows].to(self.weight.dtype)
        logits = self.buffer[: len(self.chunk_input)]
        if self.bias is None:
            return torch.mm(self.chunk_input, self.weight.T, out=logits)
        return torch.addmm(self.bias, self.chunk_input, self.weight.T, out=logits)

    def add_gradients(self, rows: slice, grad: Tensor) -> None:
        if isinstance(input_grad := self.sums.get(self.indices.input), Tensor):
            torch.mm(grad, self.weight, out=input_grad[rows])
        if isinstance(weight_sum := self.sums.get(self.indices.weight), WeightSum):
            weight_sum.add(grad.T, self.chunk_input)
        if self.wants_bias and self.indices.bias is not None:
            _accumulate(self.sums, self.indices.bias, _column_sums(grad, self.sum_dtype))


class ChunkLoop:
    """Iterating gives each chunk with its op's values. `wanted` indexes the tensors."""

    def __init__(
        self, chunking: Chunking, tensors: Sequence[Tensor], wanted: Collection[int]
    ) -> None:
        self.chunks, self.tensors, self.wanted = chunking.chunks, tensors, wanted
        size = self.chunks[0].rows.stop
        self.projections = [_ProjectionLoop(x, tensors, size, wanted) for x in chunking.projections]
        self._other_sums: Sums = {}

    def __iter__(self) -> Iterator[tuple[Chunk, Values]]:
        for chunk in self.chunks:
            logits = [projection.logits(chunk.rows) for projection in self.projections]
            yield chunk, chunk.values(logits, self.tensors)

    def sums(self) -> Sums:
        return self._other_sums | {n: x for each in self.projections for n, x in each.sums.items()}

    def forward(self, chunk: Chunk, values: Values, scale: Tensor | None) -> tuple[Values, Values]:
        """The chunk's results, and what its kernels keep for backward.

        A `scale` is the gradient of each row of the first result, and backward is then run too.
        """
        first, op, count = chunk.results[0], chunk.op, len(chunk.results)
        if scale is not None:
            grads = scale.to(first.dtype).expand(first.shape), *[None] * (count - 1)
            given, wanted = (*values, *grads, *[None] * count), self._wanted_values(chunk)
            # One kernel may give the gradients and the results, and so read the logits once.
            if both := op.gradients_by_kernels(given, (*wanted, *[RESULT] * count), _LOGITS):
                self._add_gradients(chunk, values, both[:-count])
                return both[-count:], ()
        made = op.forward_kernels((*values, *chunk.results), ()) or tuple(op.region.run(values))
        results, kept = made[:count], made[count:]
        if scale is not None:
            self.backward(chunk, values, grads, kept, ())
        return results, kept

    def backward(
        self, chunk: Chunk, values: Values, grads: Values, kept: Values, stops: Sequence[int]
    ) -> Sequence[Tensor | None]:
        """Gradients stop at the results in `stops`, and this returns what reaches those."""
        op, inputs = chunk.op, self._wanted_values(chunk)
        wanted = inputs + tuple(len(op.region.kinds) + n for n in stops)
        given = *values, *grads, *[None] * len(grads), *kept
        found = op.gradients(given, wanted, _LOGITS)
        self._add_gradients(chunk, values, found[: len(inputs)])
        return found[len(inputs) :]

    def _wanted_values(self, chunk: Chunk) -> tuple[int, ...]:
        needs = [projection.wants_gradient for projection in self.projections]
        needs += [type(x) is TensorIndex and x.value in self.wanted for x in chunk.arguments]
        return tuple(n for n, is_needed in enumerate(needs) if is_needed)

    def _add_gradients(self, chunk: Chunk, values: Values, grads: Sequence[Tensor | None]) -> None:
        count = len(self.projections)
        for n, grad in zip(self._wanted_values(chunk), grads, strict=True):
            if n < count:
                grad = torch.zeros_like(values[n]) if grad is None else grad
                self.projections[n].add_gradients(chunk.rows, grad)
            elif grad is not None:
                _accumulate(self._other_sums, chunk.arguments[n - count].value, grad)
