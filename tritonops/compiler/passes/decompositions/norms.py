"""Layer, group, batch and instance norm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .bands import along
from .reductions import widened
from .table import decomposes, restates

aten = torch.ops.aten
Optional = Tensor | None


def _moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    return torch.var_mean(widened(x), tuple(dims), correction=0, keepdim=True)


def _affine(x: Tensor, weight: Optional, bias: Optional) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _spread(x: Tensor, vector: Tensor) -> Tensor:
    return along(widened(vector), x, 1)


def _by_channel(x: Tensor, *vectors: Optional) -> list[Optional]:
    return [None if vector is None else _spread(x, vector) for vector in vectors]


def in_format_of(x: Tensor, result: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """In the memory format that PyTorch's kernels give."""
    is_last = x.ndim in (4, 5) and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return result.to(dtype or x.dtype).clone(
        memory_format=last if is_last else torch.contiguous_format
    )


@decomposes(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    spread, centre = _moments(x, range(x.ndim - len(shape), x.ndim))
    scale = (spread + eps).rsqrt()
    return (
        _affine((widened(x) - centre) * scale, weight, bias).to(x.dtype).contiguous(),
        centre,
        scale,
    )


@decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = x.reshape(batch, groups, channels // groups, area)
    spread, centre = _moments(grouped, [2, 3])
    scale = (spread + eps).rsqrt()
    weight, bias = (t if t is None else t.view(groups, -1, 1) for t in (weight, bias))
    normalised = _affine((widened(grouped) - centre) * scale, weight, bias).to(x.dtype)
    result = aten.copy(x, normalised.reshape(x.shape))
    return result, centre.view(batch, groups), scale.view(batch, groups)


def _require_alike(x: Tensor, *vectors: Optional) -> None:
    """PyTorch's kernels refuse the rest, but not for fake tensors."""
    given = [v for v in vectors if v is not None]
    dtypes, shapes = {v.dtype for v in given}, (v.shape for v in given)
    is_plain = x.is_floating_point() and (dtypes <= {x.dtype} or dtypes == {widened(x).dtype})
    if not is_plain or any(shape != x.shape[1:2] for shape in shapes):
        raise RuntimeError("a norm's parameters do not suit its input")


def _moved(running: Tensor, value: Tensor, momentum: float) -> Tensor:
    share = torch.scalar_tensor(momentum, dtype=value.dtype, device=value.device)
    return (widened(running) * (1 - share) + value * share).to(running.dtype)


def _unbiased(spread: Tensor, count: int) -> Tensor:
    return spread * count / (count - 1)


@restates(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> list[Tensor]:
    """Its result, and then the running statistics' new values."""
    _require_alike(x, weight, bias, mean, variance)
    if training and mean is None and variance is None:
        return [aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)[0]]
    functional = aten._native_batch_norm_legit_functional
    result, *_, mean, variance = functional(
        x, weight, bias, mean, variance, training, momentum, eps
    )
    return [result, mean, variance] if training else [result]


@restates(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> list[Tensor]:
    if not training:
        return [
            batch_norm(x, weight, bias, mean, variance, False, momentum, eps, _)[0].contiguous()
        ]
    _require_alike(x, weight, bias, mean, variance)
    rows = torch.layer_norm(widened(x), x.shape[2:], eps=eps)
    result = _affine(rows, *_by_channel(x, weight, bias)).to(x.dtype)
    if mean is None and variance is None:
        return [result]
    assert mean is not None and variance is not None
    spread, centre = (t.mean(0).view(-1) for t in _moments(x.detach(), range(2, x.ndim)))
    spread = _unbiased(spread, math.prod(x.shape[2:]))
    return [result, _moved(mean, centre, momentum), _moved(variance, spread, momentum)]


@decomposes(aten._native_batch_norm_legit_functional.default)
def batch_norm_with_statistics(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        results = batch_norm_by_running(x, weight, bias, mean, variance, momentum, eps)
        return *results, mean.clone(), variance.clone()
    spread, centre = (t.view(-1) for t in _moments(x, _all_but_channels(x)))
    spread = _unbiased(spread, math.prod(x.shape[dim] for dim in _all_but_channels(x)))
    moved = _moved(mean, centre, momentum), _moved(variance, spread, momentum)
    return *batch_norm_by_batch(x, weight, bias, True, momentum, eps), *moved


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channels(
    x: Tensor, weight: Optional, bias: Optional, centre: Tensor, spread: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    centre, scale = widened(centre).view(-1), (widened(spread).view(-1) + eps).rsqrt()
    factor, bias = _by_channel(x, _affine(scale, weight, None), bias)
    result = _affine(widened(x) - _spread(x, centre), factor, bias)
    return in_format_of(x, result), centre.clone(), scale


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_by_batch(
    x: Tensor, weight: Optional, bias: Optional, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    spread, centre = _moments(x, _all_but_channels(x))
    return _by_channels(x, weight, bias, centre, spread, eps)


@decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_by_running(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Tensor,
    variance: Tensor,
    _: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return _by_channels(x, weight, bias, mean, variance, eps)


@decomposes(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Optional,
    running_mean: Tensor,
    running_variance: Tensor,
    centre: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    needs: Sequence[bool],
) -> tuple[Optional, ...]:
    if not training:
        centre, scale = running_mean, (widened(running_variance) + eps).rsqrt()
    dims, scale, (factor,) = _all_but_channels(x), _spread(x, scale), _by_channel(x, weight)
    grad, deviation = widened(grad), widened(x) - _spread(x, centre)
    total, slope = grad.sum(dims, True), (grad * deviation).sum(dims, True) * scale
    if training:
        count = math.prod(x.shape[dim] for dim in dims)
        grad = grad - total / count - deviation * (slope * scale / count)
    sums = (t.view(-1).to(x.dtype if weight is None else weight.dtype) for t in (slope, total))
    grads = in_format_of(x, grad * _affine(scale, factor, None)), *sums
    return tuple(t if is_needed else None for t, is_needed in zip(grads, needs, strict=True))
