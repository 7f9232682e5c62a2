"""Cross-entropy and log-probabilities, of logits or of a linear layer's."""

import math
from typing import Any

import torch
from torch import Tensor

from ..frontend.fuse import fuse
from .linear import Ignoring, check_layer, layer_of, linear_loss, linear_losses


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
    ignoring = None if target.is_floating_point() else Ignoring(target, ignored)
    layers = [layer_of(input, linear_weight, linear_bias)]
    options = divisor, ignoring, input.shape[:-1], chunk_bytes
    return linear_losses(_linear_cross_entropy, layers, args, *options)  # type: ignore[no-any-return]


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


def widened(logits: Tensor, softcap: float | None = None) -> Tensor:
    x = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return x if softcap is None else softcap * torch.tanh(x * (1 / softcap))


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms whose difference is `log_softmax(x)`. Apart, they leave backward nothing to sum."""
    x = x - x.detach().amax(-1, keepdim=True)
    return x, x.exp().sum(-1).log()


def _picked(x: Tensor, norm: Tensor, target: Tensor) -> Tensor:
    return x.gather(-1, target.long().unsqueeze(-1)).squeeze(-1) - norm


def token_losses(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float
) -> Tensor:
    """Classes are the last dimension."""
    (x, norm), classes = _shifted(x), x.shape[-1]

    def weighted(shares: Tensor | float) -> Tensor:
        terms: Tensor = (norm.unsqueeze(-1) - x) * shares
        return (terms if weight is None else terms * weight).sum(-1)

    if target.is_floating_point():
        return weighted(target * (1 - smoothing) + smoothing / classes if smoothing else target)
    is_counted = target.long() != ignored  # as uint8, -100 would be class 156
    target = torch.where(is_counted, target.long(), 0)
    losses = -_picked(x, norm, target)
    losses = losses if weight is None else losses * _class_weights(weight, target)
    if smoothing:
        losses = (1 - smoothing) * losses + weighted(smoothing / classes)
    return torch.where(is_counted, losses, 0)


def _class_weights(weight: Tensor, target: Tensor) -> Tensor:
    return (
        weight.detach()
        .gather(0, target.long().clamp(0, weight.shape[0] - 1).reshape(-1))
        .view(target.shape)
    )


def _count(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """What a mean divides by."""
    if target.is_floating_point():
        return target.new_full((), math.prod(target.shape[:-1]), dtype=torch.float32)
    shares = 1.0 if weight is None else widened(_class_weights(weight, target))
    return torch.where(target.long() != ignored, shares, 0.0).sum()


fused_count = fuse(_count)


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
    return (losses / _count(target, weight, ignored) if reduction == "mean" else losses).to(dtype)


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
    x, norm = _shifted(widened(logits, softcap) * (1 / temperature))
    if not entropy:
        return _picked(x, norm, target)
    mean = (x.exp() * torch.where(x == -math.inf, 0, x)).sum(-1) / norm.exp()
    return _picked(x, norm, target), norm - mean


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
