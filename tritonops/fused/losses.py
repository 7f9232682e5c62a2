"""Cross-entropy and log-probabilities, of logits or of a linear layer's."""

import math
from typing import Any

import torch
from torch import Tensor

from ..frontend.fuse import fuse
from ..fusion.chunks.cross_entropy import (
    fused_count,
    mean_count,
    picked,
    shifted,
    token_losses,
    widened,
)
from ..fusion.chunks.executor import IgnoredRows, run_by_chunks
from .linear import check_layer, linear_loss, projection_of


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if not input.ndim or not input.is_floating_point():
        got = f"{input.dtype} of shape {list(input.shape)}"
        raise RuntimeError(f"cross_entropy: input must hold a float for each class, got {got}")
    dim = min(input.ndim - 1, 1)
    options = weight, ignore_index, reduction, label_smoothing
    _check("cross_entropy", input.shape, dim, target, *options)
    is_autocast = torch.is_autocast_enabled(input.device.type) if not input.is_meta else False
    dtype = torch.promote_types(input.dtype, torch.float32) if is_autocast else input.dtype
    dtype = torch.promote_types(dtype, target.dtype)
    return _cross_entropy(input, target, dim, dtype, *options)  # type: ignore[no-any-return]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    chunk_bytes: int | None = None,
) -> Tensor:
    """The cross-entropy of `linear(input, linear_weight, linear_bias)`, which is never stored.

    `input` is (..., H), and `target` is (...), or (..., classes) for probabilities.
    """
    name, ignored = "linear_cross_entropy", -100 if ignore_index is None else ignore_index
    check_layer(name, input, linear_weight, linear_bias, chunk_bytes)
    shape = (*input.shape[:-1], len(linear_weight))
    _check(name, shape, len(shape) - 1, target, weight, ignored, reduction, label_smoothing)
    _check_positive(name, softcap=softcap)
    # In a tuple, class weights cannot be taken for something to cut up.
    args = target, (weight,), ignored, label_smoothing, softcap
    divisor = fused_count(target, weight, ignored) if reduction == "mean" else None
    divisor = input.new_ones((), dtype=torch.float32) if reduction == "sum" else divisor
    ignored_rows = None if target.is_floating_point() else IgnoredRows(target, ignored)
    projections = [projection_of(input, linear_weight, linear_bias)]
    options = divisor, ignored_rows, input.shape[:-1], chunk_bytes
    return run_by_chunks(_linear_cross_entropy, projections, args, *options)  # type: ignore[no-any-return]


def linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    chunk_bytes: int | None = None,
) -> Any:
    """Each target's log-probability under a linear layer, and with `entropy` each token's too."""
    name = "linear_logprobs"
    check_layer(name, input, linear_weight, linear_bias, chunk_bytes)
    _check_indices(name, target, input.shape[:-1])
    _check_positive(name, temperature=temperature, softcap=softcap)
    args = target, temperature, softcap, entropy
    return linear_loss(
        _linear_logprobs,
        input,
        linear_weight,
        *args,
        linear_bias=linear_bias,
        chunk_bytes=chunk_bytes,
    )


@fuse
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    dim: int,
    dtype: torch.dtype,
    weight: Tensor | None,
    ignored: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    target = target.movedim(dim, -1) if target.is_floating_point() else target
    losses = token_losses(widened(x).movedim(dim, -1), target, weight, ignored, smoothing)
    losses = losses if reduction == "none" else losses.sum()
    return (losses / mean_count(target, weight, ignored) if reduction == "mean" else losses).to(
        dtype
    )


@fuse
def _linear_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: tuple[Tensor | None],
    ignored: int,
    smoothing: float,
    softcap: float | None,
) -> Tensor:
    return token_losses(widened(logits, softcap), target, weight[0], ignored, smoothing)


@fuse
def _linear_logprobs(
    logits: Tensor, target: Tensor, temperature: float, softcap: float | None, entropy: bool
) -> Tensor | tuple[Tensor, Tensor]:
    x, norm = shifted(widened(logits, softcap) * (1 / temperature))
    if not entropy:
        return picked(x, norm, target)
    mean = (x.exp() * torch.where(x == -math.inf, 0, x)).sum(-1) / norm.exp()
    return picked(x, norm, target), norm - mean


def _check(
    name: str,
    shape: tuple[int, ...],
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignored: int,
    reduction: str,
    smoothing: float,
) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{name}: reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"{name}: label_smoothing must be between 0 and 1, got {smoothing}")
    if weight is not None and weight.shape != (shape[dim],):
        raise RuntimeError(
            f"{name}: weight must have shape [{shape[dim]}], got {list(weight.shape)}"
        )
    if not target.is_floating_point() or target.shape != shape:
        _check_indices(name, target, (*shape[:dim], *shape[dim + 1 :]))
        if weight is not None and weight.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name}: weight cannot require grad when target holds indices")
    elif ignored >= 0:
        raise RuntimeError(f"{name}: ignore_index needs a target of class indices")


def _check_indices(name: str, target: Tensor, shape: tuple[int, ...]) -> None:
    if target.shape != shape:
        raise ValueError(f"{name}: target must have shape {list(shape)}, got {list(target.shape)}")
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise RuntimeError(f"{name}: target must hold class indices, got {target.dtype}")


def _check_positive(name: str, **numbers: float | None) -> None:
    for label, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            raise ValueError(f"{name}: {label} must be positive, got {number}")
