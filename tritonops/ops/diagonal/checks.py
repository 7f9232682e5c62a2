"""Argument checks for the ops that PyTorch lacks. They hold on every device."""

import operator
from typing import Any

import torch

from ...compiler.schedule.builder import common_device
from ...runtime.scalars import as_scalar


def integer(name: str, label: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {label} must be an integer, got {value!r}") from None


def strided(name: str, label: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: {label} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise RuntimeError(f"{name}: {label} must be a strided tensor, got a {kind} one")


def matrices(name: str, x: Any) -> None:
    strided(name, "x", x)
    if x.ndim < 2:
        raise RuntimeError(f"{name}: x needs at least 2 dimensions, got shape {tuple(x.shape)}")


def broadcasts(name: str, label: str, values: Any, x: torch.Tensor, length: int) -> None:
    """That `values` is a tensor beside `x` that broadcasts to `length` values a matrix."""
    strided(name, label, values)
    if values.device != x.device and (values.ndim or values.device.type != "cpu"):
        common_device(name, (x, values))
    shape = (*x.shape[:-2], length)
    sizes = zip(values.shape[::-1], shape[::-1])  # noqa: B905 - the ranks may differ
    if values.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        got = tuple(values.shape)
        raise RuntimeError(f"{name}: {label} of shape {got} does not broadcast to {shape}")


def diagonal_length(m: int, n: int, offset: int) -> int:
    return max(0, min(m, n - offset) if offset >= 0 else min(m + offset, n))


def diagonal_update(name: str, x: Any, values: Any, offset: int) -> None:
    matrices(name, x)
    if isinstance(values, torch.Tensor):
        broadcasts(name, "values", values, x, diagonal_length(x.shape[-2], x.shape[-1], offset))
    elif (
        not isinstance(values, (int, float, torch.SymInt, torch.SymFloat))
        and as_scalar(values) is None
    ):
        raise TypeError(f"{name}: values must be a tensor or a number, got {type(values).__name__}")


def band_scale(name: str, x: Any, scale: Any) -> None:
    matrices(name, x)
    broadcasts(name, "scale", scale, x, x.shape[-2])
    if scale.shape[-1:] != x.shape[-2:-1]:
        got, m = tuple(scale.shape), x.shape[-2]
        raise RuntimeError(f"{name}: scale needs shape ({m},) or (..., {m}), got {got}")
