"""Any loss of a linear layer's logits, a chunk of rows at a time, so that they are never stored."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fusion.chunks.executor import call_last, run_by_chunks
from ..fusion.chunks.loop import Projection
from ..fusion.function import FusedFunction

_any_loss = FusedFunction(call_last)
_any_loss.name = "the loss of linear_loss"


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
    if not isinstance(loss, FusedFunction):
        loss, args = _any_loss, (*args, loss)
    projections = [projection_of(input, linear_weight, linear_bias)]
    return run_by_chunks(loss, projections, args, leading=input.shape[:-1], chunk_bytes=chunk_bytes)


def projection_of(input: Tensor, weight: Tensor, bias: Tensor | None) -> Projection:
    is_cast = input.dtype != torch.float64 and not input.is_meta
    is_cast = is_cast and torch.is_autocast_enabled(input.device.type)
    dtype = torch.get_autocast_dtype(input.device.type) if is_cast else input.dtype
    return Projection(
        input.reshape(math.prod(input.shape[:-1]), input.shape[-1]), weight, bias, dtype
    )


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
