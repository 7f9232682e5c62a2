"""What a plan may depend on. Nothing here keeps a tensor alive."""

import bisect
import math
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from .call import pick
from .operands import as_number
from .plan import Values


def _number_classes() -> list[float]:
    """Bounds between which PyTorch accepts or refuses all numbers alike, for every dtype."""
    floats = (torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.bfloat16, torch.float)
    largest = [0, 255, *(2**bits - 1 for bits in (7, 15, 31, 63))]
    largest += [torch.finfo(dtype).max for dtype in (*floats, torch.double)]
    least = [-(2**bits) for bits in (7, 15, 31, 63)] + [-bound for bound in largest]
    return sorted({*least, *(math.nextafter(bound, math.inf) for bound in largest), 2**63})


_CLASSES = _number_classes()
_BY_VALUE = {bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_data_ptr = torch.Tensor.data_ptr


def describe(value: Any) -> Any:
    """One value's facts, hashable."""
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
        return kind, bisect.bisect(_CLASSES, value)
    if kind in _BY_VALUE:
        return value
    if kind is complex:
        return kind, describe(value.real), describe(value.imag)
    return kind, describe(as_number(value))


def exactly(value: Any) -> Any:
    """A constant, hashable so that 1, 1.0 and True differ, as do the zeros, and NaN is itself."""
    return type(value), value.hex() if type(value) is float else value


class Guard:
    """Recognises values that `describe` would not tell from these, in a third of the time.

    Dynamo's checker compares all but the addresses. It never accepts one tensor twice.
    """

    def __init__(self, values: Values) -> None:
        tensors = [n for n, value in enumerate(values) if isinstance(value, torch.Tensor)]
        others = [n for n, value in enumerate(values) if not isinstance(value, torch.Tensor)]
        self.count, self.tensors, self.others = len(values), pick(tensors), others and pick(others)
        static: Any = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
        self.check = TensorGuards(*self.tensors(values), **static).check
        self.residues = [p % 16 if p else None for p in map(_data_ptr, self.tensors(values))]
        self.facts = [describe(values[n]) for n in others]

    def holds(self, values: Values) -> bool:
        return (
            len(values) == self.count
            and self.check(*(tensors := self.tensors(values)))
            and [p % 16 if p else None for p in map(_data_ptr, tensors)] == self.residues
            and (not self.others or [*map(describe, self.others(values))] == self.facts)
        )
