"""Norms and softmaxes, with the signatures and results of `torch.nn.functional`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..frontend.fuse import fuse


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    return _rms_norm(input, _rank("rms_norm", input, normalized_shape), weight, eps)  # type: ignore[no-any-return]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    return _layer_norm(input, _rank("layer_norm", input, normalized_shape), weight, bias, eps)  # type: ignore[no-any-return]


@fuse
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.group_norm`."""
    return functional.group_norm(input, num_groups, weight, bias, eps)


@fuse
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.nn.functional.softmax`."""
    return functional.softmax(input, dim, dtype=dtype)


@fuse
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.nn.functional.log_softmax`."""
    return functional.log_softmax(input, dim, dtype=dtype)


@fuse
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual), x + residual)`, over the weight's dimensions."""
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, eps), total


def _rank(name: str, input: Tensor, shape: Sequence[int]) -> int:
    if not len(shape) or input.shape[-len(shape) :] != tuple(shape):
        got = f"{list(input.shape)} and {list(shape)}"
        raise RuntimeError(f"{name}: input's shape must end in normalized_shape, got {got}")
    return len(shape)


@fuse
def _rms_norm(input: Tensor, rank: int, weight: Tensor | None, eps: float | None) -> Tensor:
    return functional.rms_norm(input, list(input.shape[-rank:]), weight, eps)


@fuse
def _layer_norm(
    input: Tensor, rank: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return functional.layer_norm(input, input.shape[-rank:], weight, bias, eps)
