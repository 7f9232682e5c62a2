"""The cross-entropy of each row, written so that its gradient takes one pass over the logits."""

import math

import torch
from torch import Tensor

from ..function import FusedFunction


def widened(logits: Tensor, softcap: float | None = None) -> Tensor:
    x = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return x if softcap is None else softcap * torch.tanh(x * (1 / softcap))


def shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms whose difference is `log_softmax(x)`. Apart, they leave backward nothing to sum."""
    x = x - x.detach().amax(-1, keepdim=True)
    return x, x.exp().sum(-1).log()


def picked(x: Tensor, norm: Tensor, target: Tensor) -> Tensor:
    return x.gather(-1, target.long().unsqueeze(-1)).squeeze(-1) - norm


def token_losses(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float
) -> Tensor:
    """Classes are the last dimension."""
    (x, norm), classes = shifted(x), x.shape[-1]

    def weighted(shares: Tensor | float) -> Tensor:
        terms: Tensor = (norm.unsqueeze(-1) - x) * shares
        return (terms if weight is None else terms * weight).sum(-1)

    if target.is_floating_point():
        return weighted(target * (1 - smoothing) + smoothing / classes if smoothing else target)
    is_counted = target.long() != ignored  # as uint8, -100 would be class 156
    target = torch.where(is_counted, target.long(), 0)
    losses = -picked(x, norm, target)
    losses = losses if weight is None else losses * _class_weights(weight, target)
    if smoothing:
        losses = (1 - smoothing) * losses + weighted(smoothing / classes)
    return torch.where(is_counted, losses, 0)


def _class_weights(weight: Tensor, target: Tensor) -> Tensor:
    classes = target.long().clamp(0, weight.shape[0] - 1).reshape(-1)
    return weight.detach().gather(0, classes).view(target.shape)


def mean_count(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """What a mean divides by."""
    if target.is_floating_point():
        return target.new_full((), math.prod(target.shape[:-1]), dtype=torch.float32)
    shares = 1.0 if weight is None else widened(_class_weights(weight, target))
    return torch.where(target.long() != ignored, shares, 0.0).sum()


fused_count = FusedFunction(mean_count)
