"""One loop over the chunks, with one chunk's logits alive at a time. It sums the gradients.

This file allocates its buffers. The loop itself is C++, in csrc/launch/chunk_loop.cpp, which reads
these records' fields by name.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.tracing import RESULT
from ...runtime.plan import Values
from ..native import native
from ..regions.op import RegionOp
from ..regions.planning import overwriting
from . import weight_sum
from .weight_sum import WeightSum

Gradients = Sequence[Tensor | None]
Sums = dict[int, Tensor | WeightSum]  # of gradients, by the index of their tensor
_LOGITS = 0  # the first head's, among a chunk's values. Their gradient takes their memory


class LogitsBuffer(NamedTuple):
    """One chunk's logits, which all chunks share, and the layer in their dtype."""

    weight: Tensor
    bias: Tensor | None
    logits: Tensor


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

    def empty_logits(self, rows: int) -> Tensor:
        """Each row is padded to a multiple of 8, since matmuls are fastest with aligned rows."""
        classes = self.weight.shape[0]
        padded = self.input.new_empty((rows, -(-classes // 8) * 8), dtype=self.dtype)
        return padded[:, :classes] if classes % 8 else padded

    def buffer(self, rows: int) -> LogitsBuffer:
        bias = None if self.bias is None else _cast(self.bias, self.dtype)
        return LogitsBuffer(_cast(self.weight, self.dtype), bias, self.empty_logits(rows))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.detach().to(dtype)


# Autograd keeps the tensors between forward and backward, so these name them by index in one list.


class ProjectionIndices(NamedTuple):
    input: int
    weight: int
    bias: int | None
    dtype: torch.dtype
    has_rounded_sum: bool  # its weight's gradient is summed in `dtype`, and not in float32
    column_sums: RegionOp | None  # gives the bias's gradient from the logits', if it has one

    def of(self, tensors: Sequence[Tensor]) -> Projection:
        bias = None if self.bias is None else tensors[self.bias]
        return Projection(tensors[self.input], tensors[self.weight], bias, self.dtype)


class TensorIndex(NamedTuple):
    in_tensors: int
    has_rows: bool  # so each chunk reads its own rows of it


class ChunkGroup(NamedTuple):
    """Consecutive chunks of one length, for which the function was recorded once."""

    length: int
    repeats: int
    op: RegionOp
    arguments: Values  # its op's values after the logits, with a `TensorIndex` for each tensor
    results: Sequence[TensorSpec]

    def values(self, logits: Iterable[Tensor], tensors: Sequence[Tensor], rows: slice) -> Values:
        def value_of(x: object) -> object:
            if type(x) is not TensorIndex:
                return x
            return tensors[x.in_tensors][rows] if x.has_rows else tensors[x.in_tensors]

        return *logits, *map(value_of, self.arguments)


class Chunking(NamedTuple):
    projections: list[ProjectionIndices]
    groups: list[ChunkGroup]
    row_count: int

    def chunks(self) -> Iterator[tuple[ChunkGroup, slice]]:
        first = 0
        for group in self.groups:
            for _ in range(group.repeats):
                yield group, slice(first, first + group.length)
                first += group.length

    @property
    def input_count(self) -> int:
        """Of the tensors that the chunks' op takes."""
        return len(self.groups[0].op.region.kinds)

    def sources(self, position: int) -> list[int]:
        """The indices of the tensors that an input of the chunks' op is made from."""
        if position < len(self.projections):
            each = self.projections[position]
            return [n for n in (each.input, each.weight, each.bias) if n is not None]
        return [
            group.arguments[position - len(self.projections)].in_tensors for group in self.groups
        ]

    def buffers(self, tensors: Sequence[Tensor]) -> list[LogitsBuffer]:
        return [each.of(tensors).buffer(self.groups[0].length) for each in self.projections]


class WantedGradients(NamedTuple):
    """The gradients to compute: those of `tensors`, and of any results that autograd asks for.

    Backward does not go on through such a result.
    """

    tensors: Collection[int] = ()
    positions: Sequence[int] = ()  # among the op's inputs, and then its results
    result_count: int = 0
    options: Sequence[int] = ()  # for the op's `backward_kernels`
    options_with_results: Sequence[int] = ()  # for one kernel that gives the results too

    @classmethod
    def of(
        cls, chunking: Chunking, tensors: Sequence[int], wanted_results: Sequence[int] = ()
    ) -> "WantedGradients":
        indices, count = set(tensors), chunking.input_count
        positions = [n for n in range(count) if not indices.isdisjoint(chunking.sources(n))]
        positions += [count + n for n in wanted_results]
        if _LOGITS not in positions:
            return cls(indices, positions, len(wanted_results), positions)
        in_place, results = overwriting(_LOGITS), [RESULT] * len(chunking.groups[0].results)
        with_results = [*positions, *results, in_place]
        return cls(indices, positions, len(wanted_results), [*positions, in_place], with_results)


class ProjectionLoop(NamedTuple):
    """What one projection's matmuls read and write, forward and backward."""

    input: Tensor
    buffer: LogitsBuffer
    input_gradient: Tensor | None
    weight_sums: Sequence[Tensor]
    column_sums: RegionOp | None
    bias_index: int | None


class LoopResults(NamedTuple):
    results: list[Tensor]  # for all rows. Backward has none
    kept: Sequence[Gradients]  # for each chunk, the tensors that its kernels saved for backward
    sums: Sums
    result_gradients: Gradients


class ChunkLoop(NamedTuple):
    """Forward if `kept` is None, which given `grads` goes backward too. Otherwise backward."""

    groups: Sequence[ChunkGroup]
    tensors: Sequence[Tensor]
    projections: Sequence[ProjectionLoop]
    wanted: WantedGradients
    grads: Gradients  # of the results, for all rows
    kept: Sequence[Gradients] | None
    has_first_logits: bool  # the buffers hold the first chunk's already
    add_matmul: Callable[[Tensor, Tensor, Tensor, int], bool]


def run_loop(
    chunking: Chunking,
    tensors: Sequence[Tensor],
    wanted: WantedGradients,
    grads: Gradients,
    *,
    kept: Sequence[Gradients] | None = None,
    first_logits: Sequence[LogitsBuffer] = (),
) -> LoopResults:
    sums: Sums = {}
    projections = list[ProjectionLoop]()
    has_several_chunks = chunking.groups[0].length < chunking.row_count
    buffers = first_logits or chunking.buffers(tensors)
    for indices, buffer in zip(chunking.projections, buffers, strict=True):
        x, dtype = tensors[indices.input], indices.dtype
        input_gradient, weight_sums = None, list[Tensor]()
        if indices.input in wanted.tensors:
            input_gradient = sums[indices.input] = x.new_empty(x.shape, dtype=dtype)
        if indices.weight in wanted.tensors:
            sum_dtype = dtype if indices.has_rounded_sum else widened_dtype(dtype)
            total = WeightSum(tensors[indices.weight], sum_dtype, has_several_chunks)
            sums[indices.weight], weight_sums = total, total.parts
        column_sums = indices.column_sums if indices.bias in wanted.tensors else None
        projections.append(
            ProjectionLoop(x, buffer, input_gradient, weight_sums, column_sums, indices.bias)
        )
    loop = ChunkLoop(
        chunking.groups,
        tensors,
        projections,
        wanted,
        grads,
        kept,
        bool(first_logits),
        weight_sum.add_matmul,
    )
    results, by_chunk, other_sums, result_gradients = native().run_chunk_loop(loop)
    sums.update((n, total) for n, total in enumerate(other_sums) if total is not None)
    return LoopResults(results, by_chunk, sums, result_gradients)


def widened_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
