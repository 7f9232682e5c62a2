"""How each dtype is stored, and what it is computed in."""

from dataclasses import dataclass

import torch
import triton.language as tl


@dataclass(frozen=True)
class Float8:
    """A float8 type, as integer arithmetic needs it on a GPU that has no instructions for it."""

    mantissa_bits: int
    bias: int
    largest: int  # the code of the largest finite value
    overflow: int  # the code that anything larger becomes
    has_negative_zero: bool = True  # AMD's types use that code for their only NaN


@dataclass(frozen=True)
class Format:
    storage: tl.dtype
    compute: tl.dtype
    parts: int = 1  # 2 for complex numbers
    float8: Float8 | None = None


# torch 2.11 turns what is too large for float8_e4m3fn into NaN, and 2.14 into 448.
_HUGE = torch.tensor(1e9, dtype=torch.float32, device="cpu").to(torch.float8_e4m3fn)
_E4M3_OVERFLOW = int(_HUGE.view(torch.uint8))

FORMATS = {
    torch.bool: Format(tl.uint8, tl.int1),
    torch.uint8: Format(tl.uint8, tl.uint8),
    torch.int8: Format(tl.int8, tl.int8),
    torch.int16: Format(tl.int16, tl.int16),
    torch.int32: Format(tl.int32, tl.int32),
    torch.int64: Format(tl.int64, tl.int64),
    torch.float8_e4m3fn: Format(tl.uint8, tl.float32, float8=Float8(3, 7, 0x7E, _E4M3_OVERFLOW)),
    torch.float8_e5m2: Format(tl.uint8, tl.float32, float8=Float8(2, 15, 0x7B, 0x7C)),
    torch.float8_e4m3fnuz: Format(tl.uint8, tl.float32, float8=Float8(3, 8, 0x7F, 0x80, False)),
    torch.float8_e5m2fnuz: Format(tl.uint8, tl.float32, float8=Float8(2, 16, 0x7F, 0x80, False)),
    torch.float16: Format(tl.float16, tl.float32),
    torch.bfloat16: Format(tl.bfloat16, tl.float32),
    torch.float32: Format(tl.float32, tl.float32),
    torch.float64: Format(tl.float64, tl.float64),
    torch.complex64: Format(tl.float32, tl.float32, parts=2),
    torch.complex128: Format(tl.float64, tl.float64, parts=2),
}

# Itemsize → a dtype that moves that many bytes untouched.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

# What each of Python's numbers is to PyTorch.
SCALAR_DTYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}
