"""Any loss of a linear layer's logits, a chunk of rows at a time, so that they are never stored."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..compat.dispatcher import excluding_key, pytree
from ..frontend.fuse import FusedOp, Made, fuse
from ..runtime.plan import Values
from ..runtime.torch_state import RECORDER, autocast_dtype, eager_state, requires_grad
from ..schedule.builder import PLAIN_TENSORS
from .chunks import Chunk, ChunkedLoss, Slot, empty_logits

# Each chunk reads and writes all of the weight's float32 gradient. With fewer rows, that would take
# longer than the matmul that is added to it.
CHUNK_ROWS = 1024
CHUNK_BYTES = 2**25  # or more rows, if their logits take less than this


def linear_loss(
    loss: Callable[..., Any],
    input: Tensor,
    linear_weight: Tensor,
    *args: Any,
    linear_bias: Tensor | None = None,
    chunk_bytes: int | None = None,
) -> Any:
    """`loss(linear(input, linear_weight, linear_bias), *args)`, without storing the logits.

    `loss` is given (rows, classes), and gives one value a row, or a tuple of such. Tensors in
    `args` that begin with `input`'s leading dimensions are cut up with it. `chunk_bytes` bounds the
    logits that exist at a time.
    """
    check_layer("linear_loss", input, linear_weight, linear_bias, chunk_bytes)
    return _run(loss, None, input, linear_weight, linear_bias, args, chunk_bytes)


def total_linear_loss(
    loss: Callable[..., Any],
    divisor: Tensor | None,
    input: Tensor,
    linear_weight: Tensor,
    *args: Any,
    linear_bias: Tensor | None = None,
    chunk_bytes: int | None = None,
) -> Tensor:
    """The sum of `linear_loss` over a constant. Its gradients are made while the logits exist."""
    divisor = input.new_ones((), dtype=torch.float32) if divisor is None else divisor.detach()
    return _run(loss, divisor, input, linear_weight, linear_bias, args, chunk_bytes)  # type: ignore[no-any-return]


def check_layer(
    name: str, input: Tensor, weight: Tensor, bias: Tensor | None, chunk_bytes: int | None
) -> None:
    if weight.ndim != 2 or not input.ndim or input.shape[-1] != weight.shape[1]:
        shapes = f"{list(input.shape)} and {list(weight.shape)}"
        raise RuntimeError(
            f"{name}: input and linear_weight must be (..., H) and (classes, H), got {shapes}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(
            f"{name}: linear_bias must have shape [{len(weight)}], got {list(bias.shape)}"
        )
    is_cast = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    for label, x in (("input", input), ("linear_weight", weight), ("linear_bias", bias)):
        if x is not None and (
            not x.is_floating_point() or (x.dtype != input.dtype and not is_cast)
        ):
            raise RuntimeError(
                f"{name}: {label} is {x.dtype}, but must be of input's floating dtype"
            )
    if chunk_bytes is not None and (type(chunk_bytes) is not int or chunk_bytes < 1):
        raise ValueError(f"{name}: chunk_bytes must be a positive integer, got {chunk_bytes!r}")


@functools.lru_cache(maxsize=64)
def _fused(loss: Callable[..., Any]) -> FusedOp:
    return loss if isinstance(loss, FusedOp) else fuse(loss)


def _run(
    loss: Callable[..., Any],
    divisor: Tensor | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    args: Values,
    chunk_bytes: int | None,
) -> Any:
    leading, count = input.shape[:-1], math.prod(input.shape[:-1])
    by_row = {
        n: x.reshape(count, *x.shape[len(leading) :])
        for n, x in enumerate(args)
        if isinstance(x, Tensor) and x.shape[: len(leading)] == leading
    }
    layer = input.reshape(count, input.shape[-1]), weight, bias
    is_eager = not torch.compiler.is_compiling() and eager_state() is not None
    if is_eager and count and all(x is None or type(x) in PLAIN_TENSORS for x in layer):
        dtype = input.dtype if input.dtype == torch.float64 else autocast_dtype() or input.dtype
        rows = _chunk_rows(count, max(len(weight), 1) * dtype.itemsize, chunk_bytes)
        with excluding_key(RECORDER, True):  # a fused model is not to defer the walk's own calls
            if recorded := _record(_fused(loss), layer, args, by_row, rows, dtype):
                chunks, tensors, (stages, structure) = recorded
                results = ChunkedLoss(chunks, dtype, leading, divisor, stages).forward(tensors)
                is_single = structure is None or divisor is not None
                return results[0] if is_single else structure.unflatten(results)
    plain = loss._fuses if isinstance(loss, FusedOp) else loss
    results = plain(functional.linear(*layer), *(by_row.get(n, x) for n, x in enumerate(args)))
    if divisor is not None:
        return results.sum() / divisor
    return pytree.tree_map(lambda x: x.reshape((*leading, *x.shape[1:])), results)


def _chunk_rows(count: int, row_bytes: int, chunk_bytes: int | None) -> int:
    """The chunks are as nearly equal as can be."""
    if chunk_bytes:
        most = max(chunk_bytes // row_bytes, 1)
    else:
        most = max(CHUNK_BYTES // row_bytes, CHUNK_ROWS)
    return math.ceil(count / math.ceil(count / most))


def _record(
    loss: FusedOp,
    layer: Values,
    args: Values,
    by_row: dict[int, Tensor],
    size: int,
    dtype: torch.dtype,
) -> tuple[list[Chunk], list[Tensor | None], Values] | None:
    """The chunks, all the tensors that they read, and its results' stages and structure.

    None if the loss cannot be run by chunks. A whole one has `size` rows.
    """
    logits = empty_logits(layer[0], size, len(layer[1]), dtype)
    is_tracked = requires_grad(layer)
    chunks, tensors, slots = list[Chunk](), list(layer), dict[int, Slot]()
    pieces = {n: x.split(len(logits)) for n, x in by_row.items()}

    def slot(tensor: Tensor) -> Slot:
        if id(tensor) not in slots:
            slots[id(tensor)] = Slot(len(tensors))
            tensors.append(tensor)
        return slots[id(tensor)]

    count = len(layer[0])
    for number, first in enumerate(range(0, count, len(logits))):
        rows = slice(first, min(first + len(logits), count))
        own_logits = logits[: rows.stop - first].detach().requires_grad_(is_tracked)
        own_args = [pieces[n][number] if n in pieces else x for n, x in enumerate(args)]
        call = loss._capture((own_logits, *own_args))
        if isinstance(call, Made) or call.keeps:
            return None
        results, shared = call.results, (call.captured.stages, call.structure)
        if any(result.shape[:1] != own_logits.shape[:1] for result in results):
            got = ", ".join(str(list(result.shape)) for result in results)
            raise RuntimeError(
                f"linear_loss: loss must give one value a row, got {got} for {len(own_logits)} rows"
            )
        arguments = tuple(slot(x) if isinstance(x, Tensor) else x for x in call.values[1:])
        chunks.append(Chunk(rows, call.op, arguments, results))
    return chunks, tensors, shared
