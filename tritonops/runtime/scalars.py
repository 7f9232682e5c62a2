"""Python's numbers, as PyTorch takes them."""

import math
import numbers
from typing import Any

import torch

from ..compiler.ir.formats import SCALAR_DTYPES


def as_scalar(value: object) -> Any:
    """The Python number that a value is, such as NumPy's scalars, or None."""
    if type(value) in SCALAR_DTYPES:
        return value
    if type(value).__module__ == "numpy" and type(value).__name__.startswith("bool"):
        return bool(value)
    kinds: Any = ((numbers.Integral, int), (numbers.Real, float), (numbers.Complex, complex))
    return next((kind(value) for family, kind in kinds if isinstance(value, family)), None)


def _number_classes() -> list[float]:
    """Bounds between which PyTorch accepts or refuses all numbers alike, for every dtype."""
    floats: Any = (torch.float8_e4m3fnuz, torch.float8_e4m3fn, torch.float8_e5m2)
    floats += (torch.half, torch.bfloat16, torch.float)
    largest = [0, 255, *(2**bits - 1 for bits in (7, 15, 31, 63))]
    largest += [torch.finfo(dtype).max for dtype in (*floats, torch.double)]
    least = [-(2**bits) for bits in (7, 15, 31, 63)] + [-bound for bound in largest]
    one = 1, math.nextafter(1, 2)  # which as a factor is left out of a kernel
    return sorted({*least, *one, *(math.nextafter(bound, math.inf) for bound in largest), 2**63})


SCALAR_CLASSES = _number_classes()
