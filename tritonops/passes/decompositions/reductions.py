"""Means, variances, norms and losses."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...compat.tracers import decomposition_table
from ..checks import required
from .positions import positions_along
from .table import decomposes

aten = torch.ops.aten
Dims = int | list[int] | None


def _wide(x: Tensor) -> Tensor:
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
    """In two passes, which is stable however large the mean is.

    The second also finds the error of the first's mean, so that equal values have no variance.
    """
    if not x.is_floating_point():
        return NotImplemented
    count, rough = _count(x, dim), _wide(x).mean(dim, True)
    deviation = _wide(x) - rough
    error = deviation.mean(dim, True)
    excess = (error * error * count).clamp(max=torch.finfo(error.dtype).max)
    squares = ((deviation * deviation).sum(dim, True) - excess).clamp(min=0)
    freedom = count - (1 if correction is None else correction)
    spread = squares / (freedom if freedom > 0 else 0)
    centre = torch.where(rough.isfinite(), rough + error, rough)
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
    wide = _wide(x)
    powers = (wide - wide.amax(dim, True) if x.numel() else wide).exp()
    shares = powers * powers.sum(dim, True).reciprocal()  # one division a row
    return shares.to(wide.dtype if half_to_float else x.dtype).contiguous()


def _normalised(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    spread, centre = torch.var_mean(wide := _wide(x), dims, correction=0, keepdim=True)
    scale = (spread + eps).rsqrt()
    return (wide - centre) * scale, centre, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@decomposes(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    normalised, centre, scale = _normalised(x, list(range(x.ndim - len(shape), x.ndim)), eps)
    return _affine(normalised, weight, bias).to(x.dtype).contiguous(), centre, scale


@decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    normalised, centre, scale = _normalised(
        x.reshape(batch, groups, channels // groups, area), [2, 3], eps
    )
    weight, bias = (t if t is None else t.view(groups, -1, 1) for t in (weight, bias))
    normalised = _affine(normalised, weight, bias).to(x.dtype).reshape(x.shape)
    return aten.copy(x, normalised), centre.view(batch, groups), scale.view(batch, groups)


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
