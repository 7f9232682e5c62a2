"""The *guards* of a value: all that a plan may depend on.

They keep no tensor alive. The C++ module tells the same values apart.
"""

import bisect
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from ..runtime.scalars import SCALAR_CLASSES, as_scalar

_BY_VALUE = {bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_TENSOR_GUARDS = 8  # the length of a strided tensor's tuple, and of no other


def guard_of(value: Any) -> Hashable:
    """A number is known by its type and its range, and a tensor by all but its data."""
    kind: type = type(value)
    if kind is _Tensor or kind is _Parameter:
        try:
            address = value.data_ptr()
            dtype = value.dtype
            return (
                value.shape,
                value.stride(),
                dtype,
                value.get_device() if address else value.device,  # an index is quicker to hash
                address % 16,
                dtype.is_complex and value.is_conj(),
                value.is_neg(),
                value.requires_grad,
            )
        except RuntimeError:  # it is sparse or nested
            return value.layout, value.is_nested
    if kind is float or kind is int:
        return kind, bisect.bisect(SCALAR_CLASSES, value)
    if kind in _BY_VALUE:
        return value  # type: ignore[no-any-return]
    if kind is complex:
        return kind, guard_of(value.real), guard_of(value.imag)
    return kind, guard_of(as_scalar(value))


def exactly(value: Hashable) -> Hashable:
    """A key for a constant. 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""
    return type(value), value.hex() if type(value) is float else value


def split_off_sizes(guards: Iterable[Hashable]) -> tuple[list[Hashable], list[int]] | None:
    """The guards without sizes and strides, and those integers as `TracedLayouts` takes them.

    None if a tensor is empty, since planning resizes an empty `out`.
    """
    rest: list[Hashable] = []
    layouts: dict[tuple[tuple[int, ...], ...], int] = {}
    for guard in guards:
        if type(guard) is tuple and len(guard) == _TENSOR_GUARDS:
            layout_number = layouts.setdefault(guard[:2], len(layouts))
            rest.append((layout_number, len(guard[0]), guard[2:]))
        else:
            rest.append(guard)
    sizes: list[int] = []
    for shape, strides in layouts:
        if 0 in shape:
            return None
        sizes += shape
        sizes += strides
    # A size program pins each 0 and 1, so calls that differ there have no plan to share.
    rest += [number < 2 for number in sizes]
    return rest, sizes


def without_layout(guard: Hashable) -> Hashable:
    """A strided tensor's guards other than its shape and its strides."""
    assert isinstance(guard, tuple) and len(guard) == _TENSOR_GUARDS
    return guard[2:]
