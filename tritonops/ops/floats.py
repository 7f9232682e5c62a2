"""Rounding, and the make-up of floating-point numbers."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import divide, is_infinite, like
from .formula import BOOL, FIRST, INT_TO_FLOAT
from .publish import pointwise, with_out


@pointwise(torch.floor, jumps=True)
def floor(input):
    return libdevice.floor(input) if input.dtype.is_floating() else input


@pointwise(torch.ceil, jumps=True)
def ceil(input):
    return libdevice.ceil(input) if input.dtype.is_floating() else input


@pointwise(torch.trunc, aliases=["fix"], jumps=True)
def trunc(input):
    return libdevice.trunc(input) if input.dtype.is_floating() else input


@pointwise(torch.frac, jumps=True)
def frac(input):
    return input - trunc(input)


@pointwise(torch.round, jumps=True)
def round(input, decimals=0):
    if input.dtype.is_floating():
        if decimals == 0:
            input = libdevice.nearbyint(input)
        else:
            power = tl.full((), 1, tl.float64)  # by products, which are exact where pow may not be
            for _ in range(tl.minimum(tl.abs(decimals), 309).to(tl.int32)):
                power *= 10
            scale = power.to(input.dtype)
            to_tens = libdevice.nearbyint(divide(input, scale)) * scale
            input = tl.where(
                decimals < 0, to_tens, divide(libdevice.nearbyint(input * scale), scale)
            )
    return input


@pointwise(torch.frexp, results=2, jumps=True)
def frexp(input):
    is_ordinary = (input != 0) & (tl.abs(input) < float("inf"))
    exponent = tl.where(is_ordinary, libdevice.ilogb(input) + 1, 0)
    return libdevice.ldexp(input, -exponent), exponent


@pointwise(torch.ldexp, promotion=INT_TO_FLOAT)
def ldexp(input, other, INPUT: tl.constexpr, SECOND: tl.constexpr):
    # PyTorch scales exactly only a float by an integer. Otherwise the power alone may overflow.
    if INPUT is not None and INPUT.is_floating() and SECOND is not None and SECOND.is_int():
        return libdevice.ldexp(input, tl.minimum(tl.maximum(other, -9999), 9999).to(tl.int32))
    else:
        return input * libdevice.exp2(other)


@pointwise(torch.nextafter, jumps=True)
def nextafter(input, other, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth > 16:
        return libdevice.nextafter(input, other)
    else:
        # Neighbouring floats have neighbouring bits, counted away from zero.
        start = tl.where(input == 0, libdevice.copysign(input, other), input)
        step = tl.where((input == 0) | ((other > input) == (input > 0)), 1, -1).to(tl.int16)
        moved = (start.to(DTYPE).to(tl.int16, bitcast=True) + step).to(DTYPE, bitcast=True)
        is_apart = (input < other) | (input > other)
        return tl.where(
            is_apart, moved.to(input.dtype), tl.where(input == other, other, input + other)
        )


@triton.constexpr_function
def _largest(dtype):
    return torch.finfo(getattr(torch, dtype.codegen_name())).max


@pointwise(torch.nan_to_num, promotion=FIRST, jumps=True)
def nan_to_num(input, nan=None, posinf=None, neginf=None, DTYPE: tl.constexpr = None):
    result = input
    if input.dtype.is_floating():
        largest = like(input, _largest(DTYPE))
        result = tl.where(input != input, 0 if nan is None else nan, result)
        result = tl.where(input == float("inf"), largest if posinf is None else posinf, result)
        result = tl.where(input == float("-inf"), -largest if neginf is None else neginf, result)
    return result


@pointwise(with_out(torch.isnan), promotion=BOOL)
def isnan(input):
    return input != input


@pointwise(with_out(torch.isinf), promotion=BOOL)
def isinf(input):
    return is_infinite(input)


@pointwise(with_out(torch.isfinite), promotion=BOOL)
def isfinite(input):
    return (input == input) & ~is_infinite(input)


@pointwise(torch.isposinf, promotion=BOOL)
def isposinf(input):
    return is_infinite(input) & (input > 0)


@pointwise(torch.isneginf, promotion=BOOL)
def isneginf(input):
    return is_infinite(input) & (input < 0)


@pointwise(torch.signbit, promotion=BOOL)
def signbit(input):
    return (libdevice.copysign(like(input, 1), input) if input.dtype.is_floating() else input) < 0
