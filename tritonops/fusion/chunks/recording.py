"""Records a function of one chunk as a region, once for each length of chunk."""

import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.cache import Bounded
from ...runtime.plan import Values
from ...runtime.torch_state import requires_grad
from ..function import CapturedCall, FinishedCall, FusedFunction
from ..regions.op import RegionOp
from .autograd import ChunkedCall, ChunkedHistory
from .loop import (
    ChunkGroup,
    Chunking,
    LogitsBuffer,
    Projection,
    ProjectionIndices,
    TensorIndex,
    widened_dtype,
)

MOST_RECORDINGS = 64  # of one function
_column_sums = FusedFunction(lambda x, dtype: x.sum(0, dtype=dtype))


class RecordedChunk(NamedTuple):
    call: CapturedCall  # without its values
    arguments: Values  # as in `ChunkGroup`


class RecordingCache:
    """For a function that reads no tensor but its arguments, and has no state."""

    def __init__(self) -> None:
        self.chunks: Bounded[RecordedChunk] = Bounded(MOST_RECORDINGS)
        self.histories: Bounded[ChunkedHistory] = Bounded(MOST_RECORDINGS)


class RowFunction(NamedTuple):
    """`function(*logits, *args)`, whose results have an entry for each row."""

    function: FusedFunction
    args: Values
    by_row: Collection[int]  # the positions of the `args` whose first dimension counts the rows
    cache: RecordingCache | None = None
    key: Hashable = None  # in the cache: all that the function reads, but for the tensors

    def of_rows(self, indices: Tensor) -> "RowFunction":
        pairs = enumerate(self.args)
        args = tuple(x.index_select(0, indices) if n in self.by_row else x for n, x in pairs)
        return self._replace(args=args)


class RecordedLoop(NamedTuple):
    chunking: Chunking
    tensors: list[Tensor]  # all that the chunks read
    history: ChunkedHistory
    call: CapturedCall

    def run(
        self, leading: torch.Size, divisor: Tensor | None, first_logits: Sequence[LogitsBuffer] = ()
    ) -> Any:
        call = ChunkedCall(self.chunking, leading, divisor)
        return self.call.arranged(call.forward(self.tensors, self.history, first_logits))


def record_loop(
    function: RowFunction,
    projections: Sequence[Projection],
    chunk_rows: int,
    rounded: Sequence[bool],
) -> RecordedLoop | None:
    """Nothing is computed here. None if the function is not one region, alike in all chunks.

    `rounded` has each projection's `has_rounded_sum`.
    """
    recorder = _ChunkRecorder(function, projections)
    row_count = projections[0].input.shape[0]
    chunks, groups, first = list[RecordedChunk](), list[ChunkGroup](), 0
    while first < row_count:
        length = min(chunk_rows, row_count - first)
        chunk = recorder.chunk_of(length)
        if chunk is None or (chunks and not _have_same_inputs(chunk, chunks[0])):
            return None
        op = chunk.call.captured.op
        # A random op's key is made when it is recorded, and each chunk needs its own.
        repeats = 1 if op.region.is_random else (row_count - first) // length
        chunks.append(chunk)
        groups.append(ChunkGroup(length, repeats, op, chunk.arguments, chunk.call.results))
        first += length * repeats
    chunking = Chunking(_indices_of(projections, rounded), groups, row_count)
    call = chunks[0].call
    return RecordedLoop(chunking, recorder.tensors, recorder.history_of(chunking, call), call)


def _have_same_inputs(a: RecordedChunk, b: RecordedChunk) -> bool:
    own, other = a.call.captured.op, b.call.captured.op
    return own is other or own.region.kinds == other.region.kinds


def _indices_of(
    projections: Sequence[Projection], rounded: Sequence[bool]
) -> list[ProjectionIndices]:
    """Their tensors come first among the loop's."""
    found, first = list[ProjectionIndices](), 0
    for (x, _, bias, dtype), has_rounded_sum in zip(projections, rounded, strict=True):
        bias_index = None if bias is None else first + 2
        sums = _column_sums_op(dtype, x.device) if requires_grad([bias]) else None
        found.append(ProjectionIndices(first, first + 1, bias_index, dtype, has_rounded_sum, sums))
        first += 2 if bias is None else 3
    return found


@functools.cache
def _column_sums_op(dtype: torch.dtype, device: torch.device) -> RegionOp:
    logits = torch.empty((2, 8), dtype=dtype, device=device)
    call = _column_sums.capture((logits, widened_dtype(dtype)), in_any_state=True)
    assert isinstance(call, CapturedCall)
    return call.captured.op


class _ChunkRecorder:
    """Collects the loop's tensors: the projections', the arguments, and others that are read."""

    def __init__(self, function: RowFunction, projections: Sequence[Projection]) -> None:
        self.function, self.projections, self.cache = function, projections, function.cache
        self.tensors = [x for each in projections for x in each.tensors]
        self.arguments = list[TensorIndex]()
        for n, x in enumerate(function.args):
            if isinstance(x, Tensor):
                self.arguments.append(TensorIndex(len(self.tensors), n in function.by_row))
                self.tensors.append(x)
        self.captured_tensors: dict[int, TensorIndex] = {}  # by the tensor's id
        self.key = self._key() if self.cache else None

    def _key(self) -> Hashable:
        """All that a recording depends on, but for the number of rows."""
        key = [self.function.key, self.tensors[0].device, torch.is_grad_enabled()]
        key += [(x.dtype, x.requires_grad) for x in self.tensors]
        key += [(each.dtype, each.weight.shape[0]) for each in self.projections]
        for index, has_rows in self.arguments:
            x = self.tensors[index]
            key.append((x.shape[1:] if has_rows else x.shape, x.stride()))
        return tuple(key)

    def chunk_of(self, length: int) -> RecordedChunk | None:
        if self.cache and (chunk := self.cache.chunks.get((self.key, length))):
            return chunk
        chunk = self._record(length)
        if chunk and self.cache and not self.captured_tensors:
            self.cache.chunks.keep((self.key, length), chunk)
        return chunk

    def history_of(self, chunking: Chunking, call: CapturedCall) -> ChunkedHistory:
        if not self.cache or self.captured_tensors:
            return ChunkedHistory.of(chunking, self.tensors, call.captured.nodes)
        if (history := self.cache.histories.get(self.key)) is None:
            history = ChunkedHistory.of(chunking, self.tensors, call.captured.nodes)
            self.cache.histories.keep(self.key, history)
        return history

    def _record(self, length: int) -> RecordedChunk | None:
        args, by_row = self.function.args, self.function.by_row
        logits = [
            each.empty_logits(length).detach().requires_grad_(requires_grad(each.tensors))
            for each in self.projections
        ]
        own_args = (x[:length] if n in by_row else x for n, x in enumerate(args))
        call = self.function.function.capture((*logits, *own_args), in_any_state=True)
        if isinstance(call, FinishedCall) or call.has_kept_result:
            return None
        if any(result.shape[:1] != (length,) for result in call.results):
            got = ", ".join(str(list(result.shape)) for result in call.results)
            raise RuntimeError(
                f"linear_loss: loss must give one value a row, got {got} for {length} rows"
            )
        others = call.values[len(logits) + len(self.arguments) :]
        arguments = *self.arguments, *(self._other(x) for x in others)
        return RecordedChunk(call._replace(values=()), arguments)

    def _other(self, value: object) -> object:
        """A scalar, or the index of a tensor that the function has read from elsewhere."""
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self.captured_tensors:
            self.captured_tensors[id(value)] = TensorIndex(len(self.tensors), has_rows=False)
            self.tensors.append(value)
        return self.captured_tensors[id(value)]
