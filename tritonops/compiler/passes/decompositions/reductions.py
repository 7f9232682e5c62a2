"""Means, variances, distances, products and losses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....compat.tracers import decomposition_table
from ..checks import required
from .positions import positions_along
from .table import decomposes, restates

aten = torch.ops.aten
Dims = int | list[int] | None


def widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _dims(x: Tensor, dim: Dims) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [each % x.ndim for each in named] if x.ndim else []


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[each] for each in _dims(x, dim))


@decomposes(aten.mean.default, aten.mean.dim)
def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    x = x.to(dtype or x.dtype)
    return x.sum(dim, keepdim) / _count(x, dim)


@decomposes(aten.var.correction)
@decomposes(aten.std.correction, is_root=True)
@decomposes(aten.var_mean.correction, with_mean=True)
@decomposes(aten.std_mean.correction, is_root=True, with_mean=True)
def variance(
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    is_root: bool = False,
    with_mean: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    if not x.is_floating_point():
        return NotImplemented
    count, excluded = _count(x, dim), 1 if correction is None else correction
    if with_mean and keepdim and not (is_root or excluded or count == 1 or x.itemsize < 4):
        return NotImplemented  # the one form that has a rule
    centre = widened(x)
    spread, centre = (
        (centre - centre, centre.clone())
        if count == 1
        else torch.var_mean(centre, _dims(x, dim), correction=0, keepdim=True)
    )
    if excluded:
        spread = spread * count / (count - excluded if count > excluded else 0)
    results = [spread.sqrt() if is_root else spread, *[centre] * with_mean]
    results = [(t if keepdim else t.squeeze(_dims(x, dim))).to(x.dtype) for t in results]
    return tuple(results) if with_mean else results[0]


@decomposes(aten.max.default, extreme=torch.amax)
@decomposes(aten.min.default, extreme=torch.amin)
def extremum(x: Tensor, *, extreme: Callable[[Tensor], Tensor]) -> Tensor:
    return extreme(x)


@decomposes(aten.any.default, aten.any.dim, aten.any.dims, is_all=False)
@decomposes(aten.all.default, aten.all.dim, aten.all.dims, is_all=True)
def truth(x: Tensor, dim: Dims = None, keepdim: bool = False, *, is_all: bool) -> Tensor:
    decides = x == 0 if is_all else x != 0
    is_decided = decides if dim == [] else decides.sum(dim, keepdim, dtype=torch.bool)
    dtype = x.dtype if x.dtype == torch.uint8 else torch.bool
    return (~is_decided if is_all else is_decided).to(dtype)


@decomposes(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    wide = widened(x)
    powers = (wide - wide.amax(dim, True) if x.numel() else wide).exp()
    shares = powers * powers.sum(dim, True).reciprocal()  # one division a row
    return shares.to(wide.dtype if half_to_float else x.dtype).contiguous()


@decomposes(aten.convolution_backward.default)
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[object, ...]:
    """A bias's gradient is a sum of its own in PyTorch too."""
    _, *window, (needs_input, needs_weight, needs_bias) = rest
    if not needs_bias:
        return NotImplemented
    needs = needs_input, needs_weight, False
    others = aten.convolution_backward(grad, x, weight, None, *window, needs)
    return *others[:2], grad.sum([0, *range(2, grad.ndim)])


@restates(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    is_tracked = x.requires_grad and x.ndim and (dtype or x.dtype).is_floating_point
    return (
        _Cumprod.apply(x.to(dtype or x.dtype), dim) if is_tracked else x.cumprod(dim, dtype=dtype)
    )


class _Cumprod(torch.autograd.Function):
    """PyTorch's derivative looks at the data for zeros, and without data takes quadratic time."""

    @staticmethod
    def forward(context: Any, x: Tensor, dim: int) -> Tensor:
        context.x, context.dim = x, dim
        return x.cumprod(dim)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, dim = context.x, context.dim
        if torch.is_grad_enabled():
            return aten.cumprod_backward(grad, x, dim, x.cumprod(dim)), None

        def sums_from_here(factors: Tensor) -> Tensor:
            return (grad * factors.cumprod(dim)).flip(dim).cumsum(dim).flip(dim)

        zeros = (x == 0).cumsum(dim)
        is_first_zero = (x == 0) & (zeros == 1)
        at_zero = torch.where(is_first_zero, sums_from_here(x.masked_fill(is_first_zero, 1)), 0)
        return torch.where(zeros == 0, sums_from_here(x) / x, at_zero), None


@decomposes(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, p: float, _: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1).contiguous()


@decomposes(aten._cdist_backward.default)
def distances_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, lengths: Tensor) -> Tensor:
    gaps, lengths = a.unsqueeze(-2) - b.unsqueeze(-3), lengths.unsqueeze(-1)
    if p == math.inf:  # the gaps are computed again, and so may round otherwise than `lengths`
        slopes = gaps.abs() == gaps.abs().amax(-1, True)
    else:
        slopes = torch.where(gaps == 0, 0, (gaps.abs() / lengths) ** (p - 1)) * (p != 0)
    return (gaps.sign() * slopes * grad.unsqueeze(-1)).sum(-2).contiguous()


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    dim, target = min(x.ndim - 1, 1), target.long()
    is_counted = target != ignored
    share = grad / total_weight if reduction == 1 else grad
    share = share if weight is None else share * aten.index(weight, [target * is_counted])
    share = torch.where(is_counted, -share, 0)
    target, share = (t.unsqueeze(dim) if x.ndim > 1 else t for t in (target, share))
    return torch.where(positions_along(x, dim) == target, share, 0)


@decomposes(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: Tensor, target: Tensor, *rest: object) -> Tensor:
    are_chances = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    x = required(x, are_chances, "input and target must be between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *rest)
