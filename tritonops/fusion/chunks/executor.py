"""Runs a function of some linear layers' outputs, a chunk of rows at a time.

This file chooses the chunks, and recording.py records the function. loop.py goes over the chunks,
and autograd.py makes that one differentiable op.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...capture.safety.checkpoints import as_in_forward
from ...compat.dispatcher import excluding_key, pytree
from ...compiler.schedule.builder import PLAIN_TENSORS
from ...runtime.plan import Values
from ...runtime.torch_state import IS_DISABLED, PAUSED, RECORDER, eager_state, requires_grad
from ..function import FusedFunction
from ..native import native
from .ignored_rows import IgnoredRows as IgnoredRows
from .ignored_rows import find_counted_rows
from .loop import Projection
from .recording import RowFunction, record_loop

# Each chunk reads and writes all of the weight's float32 gradient. With fewer rows, that would take
# longer than the matmul that is added to it.
CHUNK_ROWS = 1024
CHUNK_BYTES = 2**25  # or more rows, if their logits take less than this
# A large bfloat16 weight's gradient is summed in bfloat16 over this many chunks or fewer. Each adds
# a rounding: the error is at most 1.8 times eager's with 6 chunks, and may be 2.1 times with 8.
MOST_ROUNDED_CHUNKS = 6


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
    by_row = {
        n: x.reshape(math.prod(leading), *x.shape[len(leading) :])
        for n, x in enumerate(args)
        if isinstance(x, Tensor) and x.shape[: len(leading)] == leading
    }
    args = tuple(by_row.get(n, x) for n, x in enumerate(args))
    of_rows = RowFunction(function, args, by_row)
    return run_row_function(of_rows, projections, leading, divisor, ignored, chunk_bytes)


def run_row_function(
    function: RowFunction,
    projections: Sequence[Projection],
    leading: torch.Size,
    divisor: Tensor | None,
    ignored: IgnoredRows | None,
    chunk_bytes: int | None = None,
) -> Any:
    """The same, for a caller that knows which arguments have rows."""
    is_plain = all(type(x) in PLAIN_TENSORS for each in projections for x in each.tensors)
    if _may_run_by_chunks() and 0 not in leading and is_plain:
        # A fused model is not to defer the loop's own calls, nor is a pause to cut it short.
        with excluding_key(RECORDER, True), excluding_key(PAUSED, False):
            found = _run_chunks(function, projections, leading, divisor, ignored, chunk_bytes)
        if found is not None:
            return found

    logits = [each.cast().logits(slice(None)) for each in projections]
    columns, structure = pytree.tree_flatten(function.function.function(*logits, *function.args))
    results = [x.reshape((*leading, *x.shape[1:])) for x in columns]
    if divisor is not None:
        results[0] = columns[0].sum() / divisor.to(columns[0].dtype)
    return pytree.tree_unflatten(results, structure)


def _run_chunks(
    function: RowFunction,
    projections: Sequence[Projection],
    leading: torch.Size,
    divisor: Tensor | None,
    ignored: IgnoredRows | None,
    chunk_bytes: int | None,
) -> Any:
    """None if the function is not one region."""
    count = leading.numel()
    size = _rows_of_chunk(projections, count, chunk_bytes)
    loop = record_loop(function, projections, size, _rounded_sums(projections, count, size))
    if loop is None:
        return None
    if ignored is None or size == count or native().is_capturing(ignored.target):
        return loop.run(leading, divisor)
    first_logits = [each.buffer(size) for each in projections]
    counted = find_counted_rows(ignored, projections, first_logits)
    if counted is None:
        return loop.run(leading, divisor, first_logits)

    # The chunks keep their size, which the first one has already, unless that costs a float32 sum.
    count = counted.shape[0]
    own_size = _rows_of_chunk(projections, count, chunk_bytes)
    rounded = _rounded_sums(projections, count, size)
    if not any(rounded) and any(own_rounded := _rounded_sums(projections, count, own_size)):
        size, rounded, first_logits = own_size, own_rounded, []
    function, projections = function.of_rows(counted), [x.of_rows(counted) for x in projections]
    loop = record_loop(function, projections, size, rounded)
    if loop is None:
        return None
    some = loop.run(counted.shape, divisor, first_logits)
    spread = functools.partial(_among_zeros, counted, leading)
    return some if divisor is not None else pytree.tree_map(spread, some)


def call_last(*given: Any) -> object:
    """Fused once, this serves any function, which comes as its last argument, and keeps none."""
    *args, function = given
    return function(*args)


def _among_zeros(indices: Tensor, shape: torch.Size, x: Tensor) -> Tensor:
    return x.new_zeros(shape.numel()).index_copy(0, indices, x).view(shape)


def _may_run_by_chunks() -> bool:
    """Under dispatch modes and hooks too, as this is one op, which saves its inputs."""
    if torch.compiler.is_compiling() or IS_DISABLED:
        return False
    return as_in_forward(eager_state() is not None)


def _rows_of_chunk(projections: Sequence[Projection], count: int, chunk_bytes: int | None) -> int:
    """The chunks are as nearly equal as can be."""
    row_bytes = sum(max(each.weight.shape[0], 1) * each.dtype.itemsize for each in projections)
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


def _rounded_sums(projections: Sequence[Projection], count: int, size: int) -> list[bool]:
    """For each, whether its weight's gradient is summed in the weight's own dtype."""
    return [count <= MOST_ROUNDED_CHUNKS * size and _gains_by_rounded_sum(x) for x in projections]


def _gains_by_rounded_sum(projection: Projection) -> bool:
    """A float32 sum of its weight's gradient would be large. In float16, a sum could overflow."""
    weight = projection.weight
    is_bfloat16 = weight.dtype == projection.dtype == torch.bfloat16
    return is_bfloat16 and requires_grad([weight]) and weight.nbytes > CHUNK_BYTES
