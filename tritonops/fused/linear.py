"""Any loss of a linear layer's logits, a chunk of rows at a time, so that they are never stored."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.safety.checkpoints import as_in_forward
from ..compat.dispatcher import excluding_key, pytree
from ..compiler.schedule.builder import PLAIN_TENSORS
from ..frontend.fuse import FusedOp, Made, fuse
from ..fusion.chunks.executor import Chunk, ChunkedLoss, Layer, Slot, empty_logits
from ..runtime.native.module import extension
from ..runtime.plan import Values
from ..runtime.torch_state import IS_DISABLED, PAUSED, RECORDER, eager_state, requires_grad

# Each chunk reads and writes all of the weight's float32 gradient. With fewer rows, that would take
# longer than the matmul that is added to it.
CHUNK_ROWS = 1024
CHUNK_BYTES = 2**25  # or more rows, if their logits take less than this


class Ignoring(NamedTuple):
    """A loss is zero in the rows where its target is this index."""

    target: Tensor
    index: int  # type: ignore[assignment]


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
    layers = [layer_of(input, linear_weight, linear_bias)]
    return linear_losses(loss, layers, args, leading=input.shape[:-1], chunk_bytes=chunk_bytes)


def layer_of(input: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
    is_cast = input.dtype != torch.float64 and not input.is_meta
    is_cast = is_cast and torch.is_autocast_enabled(input.device.type)
    dtype = torch.get_autocast_dtype(input.device.type) if is_cast else input.dtype
    return Layer(input.reshape(math.prod(input.shape[:-1]), input.shape[-1]), weight, bias, dtype)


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


def linear_losses(
    loss: Callable[..., Any],
    layers: Sequence[Layer],
    args: Values,
    divisor: Tensor | None = None,
    ignoring: Ignoring | None = None,
    leading: torch.Size | None = None,
    chunk_bytes: int | None = None,
) -> Any:
    """`linear_loss` of several layers' logits, whose rows have the shape `leading`.

    With a `divisor`, the first result is summed and divided by it, and its gradients are made while
    the logits exist. `ignoring` is for a loss with one result.
    """
    leading = layers[0].input.shape[:1] if leading is None else leading
    count = math.prod(leading)
    by_row = {
        n: x.reshape(count, *x.shape[len(leading) :])
        for n, x in enumerate(args)
        if isinstance(x, Tensor) and x.shape[: len(leading)] == leading
    }
    tensors = [x for layer in layers for x in layer[:-1] if x is not None]
    if _may_run_by_chunks() and count and all(type(x) in PLAIN_TENSORS for x in tensors):
        row_bytes = sum(max(len(layer.weight), 1) * layer.dtype.itemsize for layer in layers)
        rows = _chunk_rows(count, row_bytes, chunk_bytes)
        # A fused model is not to defer the walk's own calls, nor is a pause to cut it short.
        with excluding_key(RECORDER, True), excluding_key(PAUSED, False):
            if ignoring and rows < count and (counted := _counted_rows(ignoring)) is not None:
                layers = [x._replace(input=x.input.index_select(0, counted)) for x in layers]
                args = tuple(
                    by_row[n].index_select(0, counted) if n in by_row else x
                    for n, x in enumerate(args)
                )
                some = linear_losses(loss, layers, args, divisor, chunk_bytes=chunk_bytes)
                return (
                    some
                    if divisor is not None
                    else pytree.tree_map(
                        lambda x: x.new_zeros(count).index_copy(0, counted, x).view(leading), some
                    )
                )
            if recorded := _record(_fused(loss), layers, args, by_row, rows):
                chunks, read, (nodes, structure) = recorded
                dtypes = [layer.dtype for layer in layers]
                results = ChunkedLoss(chunks, dtypes, leading, divisor, nodes).forward(read)
                return results[0] if structure is None else structure.unflatten(results)
    plain = loss._fuses if isinstance(loss, FusedOp) else loss
    logits = [layer.cast().logits(slice(None)) for layer in layers]
    columns, structure = pytree.tree_flatten(
        plain(*logits, *(by_row.get(n, x) for n, x in enumerate(args)))
    )
    results = [x.reshape((*leading, *x.shape[1:])) for x in columns]
    if divisor is not None:
        results[0] = columns[0].sum() / divisor.to(columns[0].dtype)
    return pytree.tree_unflatten(results, structure)


def _may_run_by_chunks() -> bool:
    """Under dispatch modes and hooks too, as this is one op, which saves its inputs."""
    if torch.compiler.is_compiling() or IS_DISABLED:
        return False
    return as_in_forward(eager_state() is not None)


def _counted_rows(ignoring: Ignoring) -> Tensor | None:
    """None if too few are ignored to pay for gathering the rest. It waits for the device."""
    target, index = ignoring
    if target.is_meta or not extension.module or extension.module.is_capturing(target):
        return None
    counted = (target.reshape(-1).long() != index).nonzero().view(-1)
    return counted if 0 < 16 * len(counted) <= 15 * target.numel() else None


def _chunk_rows(count: int, row_bytes: int, chunk_bytes: int | None) -> int:
    """The chunks are as nearly equal as can be."""
    if chunk_bytes:
        most = max(chunk_bytes // row_bytes, 1)
    else:
        most = max(CHUNK_BYTES // row_bytes, CHUNK_ROWS)
    return math.ceil(count / math.ceil(count / most))


def _record(
    loss: FusedOp, layers: Sequence[Layer], args: Values, by_row: dict[int, Tensor], size: int
) -> tuple[list[Chunk], list[Tensor | None], Values] | None:
    """The chunks, all the tensors that they read, and its results' nodes and structure.

    None if the loss cannot be run by chunks. A whole one has `size` rows.
    """
    buffers = [empty_logits(x.input, size, len(x.weight), x.dtype) for x in layers]
    tensors: list[Tensor | None] = [x for own in layers for x in (own.input, own.weight, own.bias)]
    chunks, slots, count = list[Chunk](), dict[int, Slot](), len(layers[0].input)
    pieces = {n: x.split(size) if size < count else [x] for n, x in by_row.items()}

    def slot(tensor: Tensor) -> Slot:
        if id(tensor) not in slots:
            slots[id(tensor)] = Slot(len(tensors))
            tensors.append(tensor)
        return slots[id(tensor)]

    for number, first in enumerate(range(0, count, size)):
        length = min(size, count - first)
        logits = [
            buffer[:length].detach().requires_grad_(requires_grad(layer[:-1]))
            for buffer, layer in zip(buffers, layers, strict=True)
        ]
        own_args = [pieces[n][number] if n in pieces else x for n, x in enumerate(args)]
        call = loss._capture((*logits, *own_args), in_any_state=True)
        if isinstance(call, Made) or call.keeps:
            return None
        results, shared = call.results, (call.captured.nodes, call.structure)
        if any(result.shape[:1] != (length,) for result in results):
            got = ", ".join(str(list(result.shape)) for result in results)
            raise RuntimeError(
                f"linear_loss: loss must give one value a row, got {got} for {length} rows"
            )
        arguments = tuple(
            slot(x) if isinstance(x, Tensor) else x for x in call.values[len(layers) :]
        )
        chunks.append(Chunk(slice(first, first + length), call.op, arguments, results))
    return chunks, tensors, shared
