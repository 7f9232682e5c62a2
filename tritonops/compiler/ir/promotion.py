"""PyTorch's type promotion, on guards."""

import functools
from collections.abc import Iterable

import torch

from .tensors import Scalar, View

PROMOTIONS = ("default", "int_to_float", "bool", "none")
ROUNDED = "rounded"  # as "default", but numbers too are rounded to a narrow common dtype


def category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether a dtype is less precise than the one it is computed in."""
    return dtype.is_floating_point and dtype.itemsize < 4


def promote_pair(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    # PyTorch refuses to promote float8. Here it ranks between the integers and the other floats.
    small = [dtype for dtype in (a, b) if dtype.is_floating_point and dtype.itemsize == 1]
    if not small or a == b:
        return a if a == b else torch.promote_types(a, b)
    other = b if a in small else a
    return torch.float32 if other in small else other if category(other) >= 2 else small[0]


def _combine(strong: torch.dtype, weak: torch.dtype) -> torch.dtype:
    """A weaker operand counts only if it is of a higher category."""
    if category(weak) <= category(strong):
        return strong
    if weak.is_complex and strong.is_floating_point:
        return strong.to_complex() if strong.itemsize > 1 else weak
    return weak


def common_dtype(operands: Iterable[View | Scalar], promotion: str) -> torch.dtype:
    """Tensors with dimensions are strongest, then 0-dim tensors, then Python numbers."""
    default = torch.get_default_dtype()
    ranks: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, View) or operand.is_tensor:
            ranks[0 if operand.shape else 1].append(operand.dtype)
        elif category(operand.dtype) == 3:
            ranks[2].append(promote_pair(default, torch.complex64))
        else:
            ranks[2].append(default if operand.dtype.is_floating_point else operand.dtype)
    *stronger, common = (functools.reduce(promote_pair, rank) for rank in ranks if rank)
    for dtype in reversed(stronger):
        common = _combine(dtype, common)
    return default if promotion == "int_to_float" and category(common) < 2 else common


def require_castable(name: str, result: torch.dtype, out: torch.dtype) -> None:
    if category(result) > category(out):
        raise RuntimeError(f"{name}: result type {result} can't be cast to out's type {out}")
