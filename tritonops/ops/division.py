"""Quotients and remainders. An integer division by zero gives an unspecified value."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import divide, like, over
from ..compiler.ir.promotion import ROUNDED
from .formula import DEFAULT, INT_TO_FLOAT
from .publish import pointwise


@triton.jit
def _truncated(a, b):
    """Integer quotient and remainder, never by 0 or -1, which may be undefined."""
    is_minus_one = b == -1 if b.dtype.is_int_signed() else b != b
    safe = tl.where((b == 0) | is_minus_one, 1, b)
    quotient = a // safe
    return tl.where(is_minus_one, 0 - quotient, quotient), a - quotient * safe


@triton.jit
def _overshoots(rest, divisor):
    """Whether truncation gave a quotient above the floor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@pointwise(torch.fmod, promotion=ROUNDED, jumps=True)
def fmod(input, other):
    return (
        libdevice.fmod(input, other) if input.dtype.is_floating() else _truncated(input, other)[1]
    )


@pointwise(torch.remainder, promotion=ROUNDED, jumps=True)
def remainder(input, other):
    rest = fmod(input, other)
    return tl.where(_overshoots(rest, other), rest + other, rest)


@pointwise(torch.floor_divide, jumps=True)
def floor_divide(input, other):
    if input.dtype.is_floating():
        # As Python does it: flooring a rounded quotient would make 1 // 0.1 ten.
        rest, plain = libdevice.fmod(input, other), divide(input, other)
        quotient = divide(input - rest, other) - _overshoots(rest, other).to(rest.dtype)
        floor = libdevice.floor(quotient)
        floor += (quotient - floor > 0.5).to(floor.dtype)
        return tl.where(
            other == 0, plain, tl.where(quotient == 0, libdevice.copysign(floor, plain), floor)
        )
    else:
        quotient, rest = _truncated(input, other)
        return quotient - _overshoots(rest, other).to(quotient.dtype)


@pointwise(
    torch.div,
    promotion=lambda rounding_mode: DEFAULT if rounding_mode else INT_TO_FLOAT,
    takes_complex=True,
    aliases=["divide", "true_divide"],
)
def div(input, other, rounding_mode: tl.constexpr = None):
    if rounding_mode is None:
        return over(input, other)
    elif rounding_mode == "floor":
        return floor_divide(input, other)
    elif input.dtype.is_floating():
        return libdevice.trunc(divide(input, other))
    else:
        return _truncated(input, other)[0]


@pointwise(torch.reciprocal, promotion=INT_TO_FLOAT, takes_complex=True)
def reciprocal(input):
    if isinstance(input, tl.tuple):
        return over((like(input[0], 1), like(input[0], 0)), input)
    else:
        return divide(1, input)


@pointwise(torch.gcd)
def gcd(input, other):
    a, b = tl.broadcast(tl.abs(input) + tl.zeros((1,), input.dtype), tl.abs(other))
    while tl.max((b != 0).to(tl.int32)) > 0:
        a, b = tl.where(b != 0, b, a), _truncated(a, b)[1]
    return a


@pointwise(torch.lcm)
def lcm(input, other):
    # C++ widens narrow integers, so PyTorch takes the absolute value before the product wraps.
    WIDE: tl.constexpr = tl.int64 if input.dtype == tl.int64 else tl.int32
    return tl.abs(_truncated(input.to(WIDE), gcd(input, other).to(WIDE))[0] * other.to(WIDE))
