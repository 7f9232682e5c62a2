"""Runs a function of some linear layers' outputs, a chunk of rows at a time.

This file chooses the chunks and records the function for each. loop.py goes over them, and
autograd.py makes that one differentiable op.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...capture.safety.checkpoints import as_in_forward
from ...compat.dispatcher import excluding_key, pytree
from ...compiler.schedule.builder import PLAIN_TENSORS
from ...runtime.native.module import extension
from ...runtime.plan import Values
from ...runtime.torch_state import IS_DISABLED, PAUSED, RECORDER, eager_state, requires_grad
from ..function import CapturedCall, FinishedCall, FusedFunction
from ..native import native
from .autograd import ChunkedCall
from .loop import Chunk, Chunking, Projection, ProjectionIndices, TensorIndex, empty_logits

# Each chunk reads and writes all of the weight's float32 gradient. With fewer rows, that would take
# longer than the matmul that is added to it.
CHUNK_ROWS = 1024
CHUNK_BYTES = 2**25  # or more rows, if their logits take less than this
# A large bfloat16 weight's gradient is summed in bfloat16 over this many chunks or fewer. Each adds
# a rounding: the error is at most 1.8 times eager's with 6 chunks, and may be 2.1 times with 8.
MOST_ROUNDED_CHUNKS = 6


class IgnoredRows(NamedTuple):
    """The function has one result, which is zero in the rows where the target is `ignore_index`."""

    target: Tensor
    ignore_index: int


def run_by_chunks(
    function: FusedFunction,
    projections: Sequence[Projection],
    args: Values,
    divisor: Tensor | None = None,
    ignored: IgnoredRows | None = None,
    leading: torch.Size | None = None,
    chunk_bytes: int | None = None,
) -> Any:
    """`function(*logits, *args)`, whose results have an entry for each row.

    The rows have the shape `leading`, and each tensor in `args` that begins so is split with them.
    With a `divisor`, the first result is summed and divided by it, and no other has a gradient.
    """
    leading = projections[0].input.shape[:1] if leading is None else leading
    count = math.prod(leading)
    by_row = {
        n: x.reshape(count, *x.shape[len(leading) :])
        for n, x in enumerate(args)
        if isinstance(x, Tensor) and x.shape[: len(leading)] == leading
    }
    is_plain = all(type(x) in PLAIN_TENSORS for each in projections for x in each.tensors)
    if _may_run_by_chunks() and count and is_plain:
        size = _rows_of_chunk(projections, count, chunk_bytes)
        # A fused model is not to defer the loop's own calls, nor is a pause to cut it short.
        with excluding_key(RECORDER, True), excluding_key(PAUSED, False):
            counted = _counted_rows(ignored) if ignored and size < count else None
            if counted is not None:
                projections = [each.of_rows(counted) for each in projections]
                args = _replaced(args, {n: x.index_select(0, counted) for n, x in by_row.items()})
                some = run_by_chunks(function, projections, args, divisor, chunk_bytes=chunk_bytes)
                spread = functools.partial(_among_zeros, counted, leading)
                return some if divisor is not None else pytree.tree_map(spread, some)
            if recorded := _record(function, projections, args, by_row, size):
                chunking, tensors, last = recorded
                call = ChunkedCall(chunking, leading, divisor)
                return last.arranged(call.forward(tensors, last.captured.nodes))

    logits = [each.cast().logits(slice(None)) for each in projections]
    columns, structure = pytree.tree_flatten(function.function(*logits, *_replaced(args, by_row)))
    results = [x.reshape((*leading, *x.shape[1:])) for x in columns]
    if divisor is not None:
        results[0] = columns[0].sum() / divisor.to(columns[0].dtype)
    return pytree.tree_unflatten(results, structure)


def call_last(*given: Any) -> object:
    """Fused once, this serves any function, which comes as its last argument, and keeps none."""
    *args, function = given
    return function(*args)


def _among_zeros(indices: Tensor, shape: torch.Size, x: Tensor) -> Tensor:
    return x.new_zeros(shape.numel()).index_copy(0, indices, x).view(shape)


def _replaced(args: Values, by_position: Mapping[int, Tensor]) -> Values:
    return tuple(by_position.get(n, x) for n, x in enumerate(args))


def _may_run_by_chunks() -> bool:
    """Under dispatch modes and hooks too, as this is one op, which saves its inputs."""
    if torch.compiler.is_compiling() or IS_DISABLED:
        return False
    return as_in_forward(eager_state() is not None)


def _counted_rows(ignored: IgnoredRows) -> Tensor | None:
    """None if too few are ignored to pay for gathering the rest. It waits for the device."""
    target, ignore_index = ignored
    if target.is_meta or not extension.module or native().is_capturing(target):
        return None
    counted = (target.reshape(-1).long() != ignore_index).nonzero().view(-1)
    return counted if 0 < 16 * len(counted) <= 15 * target.numel() else None


def _rows_of_chunk(projections: Sequence[Projection], count: int, chunk_bytes: int | None) -> int:
    """The chunks are as nearly equal as can be."""
    row_bytes = sum(max(len(each.weight), 1) * each.dtype.itemsize for each in projections)
    if chunk_bytes:
        most = max(chunk_bytes // row_bytes, 1)
    else:
        most = max(CHUNK_BYTES // row_bytes, CHUNK_ROWS)
        # Fewer and larger chunks need no float32 sum, which may save far more than they cost.
        larger = math.ceil(count / MOST_ROUNDED_CHUNKS)
        saved = sum(each.weight.nbytes for each in projections if _gains_by_rounded_sum(each))
        if 0 < 2 * (larger - most) * row_bytes <= saved:
            most = larger
    return math.ceil(count / math.ceil(count / most))


def _gains_by_rounded_sum(projection: Projection) -> bool:
    """A float32 sum of its weight's gradient would be large. In float16, a sum could overflow."""
    weight = projection.weight
    is_bfloat16 = weight.dtype == projection.dtype == torch.bfloat16
    return is_bfloat16 and requires_grad([weight]) and weight.nbytes > CHUNK_BYTES


def _record(
    function: FusedFunction,
    projections: Sequence[Projection],
    args: Values,
    by_row: Mapping[int, Tensor],
    size: int,
) -> tuple[Chunking, list[Tensor], CapturedCall] | None:
    """The chunks, all the tensors that they read, and the last one's call.

    None if the function is not one region. Nothing is computed here.
    """
    tensors, count = list[Tensor](), len(projections[0].input)
    known: dict[int, TensorIndex] = {}

    def append(x: Tensor) -> int:
        tensors.append(x)
        return len(tensors) - 1

    def index_of(x: Tensor) -> TensorIndex:
        if id(x) not in known:
            known[id(x)] = TensorIndex(append(x))
        return known[id(x)]

    chunking = Chunking([], [])
    for projection in projections:
        x, weight, bias, dtype = projection
        indices = append(x), append(weight), None if bias is None else append(bias)
        has_rounded_sum = count <= MOST_ROUNDED_CHUNKS * size and _gains_by_rounded_sum(projection)
        chunking.projections.append(ProjectionIndices(*indices, dtype, has_rounded_sum))
    buffers = [empty_logits(x.input, size, len(x.weight), x.dtype) for x in projections]
    pieces = {n: x.split(size) if size < count else [x] for n, x in by_row.items()}
    for number, first in enumerate(range(0, count, size)):
        length = min(size, count - first)
        logits = [
            buffer[:length].detach().requires_grad_(requires_grad(projection.tensors))
            for buffer, projection in zip(buffers, projections, strict=True)
        ]
        own_args = _replaced(args, {n: parts[number] for n, parts in pieces.items()})
        call = function.capture((*logits, *own_args), in_any_state=True)
        if isinstance(call, FinishedCall) or call.has_kept_result:
            return None
        if any(result.shape[:1] != (length,) for result in call.results):
            got = ", ".join(str(list(result.shape)) for result in call.results)
            raise RuntimeError(
                f"linear_loss: loss must give one value a row, got {got} for {length} rows"
            )
        last = call._replace(values=())  # which would keep these buffers alive
        others = call.values[len(projections) :]
        arguments = tuple(index_of(x) if isinstance(x, Tensor) else x for x in others)
        rows = slice(first, first + length)
        chunking.chunks.append(Chunk(rows, call.captured.op, arguments, call.results))
    return chunking, tensors, last
