"""What a plan may depend on. Nothing here keeps a tensor alive. C++ tells as much apart."""

import bisect
from typing import Any

import torch

from ..runtime.scalars import SCALAR_CLASSES, as_scalar

_BY_VALUE = {bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter


def guard_of(value: Any) -> object:
    """One value's guards, hashable."""
    kind = type(value)
    if kind is _Tensor or kind is _Parameter:
        try:
            address, dtype = value.data_ptr(), value.dtype
            return (
                dtype,
                value.shape,
                value.stride(),
                value.get_device() if address else value.device,  # an index is quicker to hash
                address % 16,
                dtype.is_complex and value.is_conj(),
                value.is_neg(),
                value.requires_grad,
            )
        except RuntimeError:
            return value.layout, value.is_nested
    if kind is float or kind is int:
        return kind, bisect.bisect(SCALAR_CLASSES, value)
    if kind in _BY_VALUE:
        return value
    if kind is complex:
        return kind, guard_of(value.real), guard_of(value.imag)
    return kind, guard_of(as_scalar(value))


def exactly(value: Any) -> object:
    """A constant, hashable so that 1, 1.0 and True differ, as do the zeros, and NaN is itself."""
    return type(value), value.hex() if type(value) is float else value
