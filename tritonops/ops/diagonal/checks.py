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


def _beside(name: str, label: str, values: Any, x: torch.Tensor) -> None:
    strided(name, label, values)
    if values.device != x.device and (values.ndim or values.device.type != "cpu"):
        common_device(name, (x, values))


def broadcasts(name: str, label: str, values: Any, x: torch.Tensor, length: int) -> None:
    """That `values` is a tensor beside `x` that broadcasts to `length` values a matrix."""
    _beside(name, label, values, x)
    shape = (*x.shape[:-2], length)
    sizes = zip(values.shape[::-1], shape[::-1])  # noqa: B905 - the ranks may differ
    if values.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        got = tuple(values.shape)
        raise RuntimeError(f"{name}: {label} of shape {got} does not broadcast to {shape}")


def diagonal_length(m: int, n: int, offset: int) -> int:
    return max(0, min(m, n - offset) if offset >= 0 else min(m + offset, n))


def updated_shape(name: str, x: Any, values: Any, offset: int) -> tuple[int, ...]:
    """The shape of `x` once its batch is broadcast against that of a diagonal's `values`."""
    matrices(name, x)
    if not isinstance(values, torch.Tensor):
        is_number = isinstance(values, (int, float, torch.SymInt, torch.SymFloat))
        if not is_number and as_scalar(values) is None:
            got = type(values).__name__
            raise TypeError(f"{name}: values must be a tensor or a number, got {got}")
        return tuple(x.shape)
    _beside(name, "values", values, x)
    length = diagonal_length(x.shape[-2], x.shape[-1], offset)
    batch = [1] * (values.ndim + 1 - x.ndim) + list(x.shape[:-2])
    for dim in range(-1, -values.ndim, -1):
        if batch[dim] == 1:
            batch[dim] = values.shape[dim - 1]
    sizes = zip(values.shape[::-1], [*batch, length][::-1])  # noqa: B905 - the ranks may differ
    if any(size != 1 and size != wanted for size, wanted in sizes):
        raise RuntimeError(
            f"{name}: values of shape {tuple(values.shape)} does not broadcast to "
            f"{(*batch, length)}, for the diagonals of x of shape {tuple(x.shape)}"
        )
    return (*batch, *x.shape[-2:])


def update_in_place(name: str, x: Any, values: Any, offset: int) -> None:
    shape = updated_shape(name, x, values, offset)
    if shape != tuple(x.shape):
        raise RuntimeError(
            f"{name}: x has shape {tuple(x.shape)}, which doesn't match the broadcast shape "
            f"{shape} that values of shape {tuple(values.shape)} give. "
            f"Use {name[:-1]}, which returns a new tensor"
        )


def band_scale(name: str, x: Any, scale: Any) -> None:
    matrices(name, x)
    broadcasts(name, "scale", scale, x, x.shape[-2])
    if scale.shape[-1:] != x.shape[-2:-1]:
        got, m = tuple(scale.shape), x.shape[-2]
        raise RuntimeError(f"{name}: scale needs shape ({m},) or (..., {m}), got {got}")
