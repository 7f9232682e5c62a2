"""Logical and bitwise ops."""

import torch
import triton
import triton.language as tl

from .formula import BOOL
from .publish import pointwise


@pointwise(torch.logical_and, promotion=BOOL)
def logical_and(input, other):
    return (input != 0) & (other != 0)


@pointwise(torch.logical_or, promotion=BOOL)
def logical_or(input, other):
    return (input != 0) | (other != 0)


@pointwise(torch.logical_xor, promotion=BOOL)
def logical_xor(input, other):
    return (input != 0) ^ (other != 0)


@pointwise(torch.logical_not, promotion=BOOL)
def logical_not(input):
    return input == 0


@pointwise(torch.bitwise_and)
def bitwise_and(input, other):
    return input & other


@pointwise(torch.bitwise_or)
def bitwise_or(input, other):
    return input | other


@pointwise(torch.bitwise_xor)
def bitwise_xor(input, other):
    return input ^ other


@pointwise(torch.bitwise_not)
def bitwise_not(input, DTYPE: tl.constexpr):
    return input == 0 if DTYPE == tl.int1 else ~input


@triton.jit
def _is_too_far(places):
    """Such a shift is undefined in Triton. In PyTorch it moves every bit out."""
    return (places < 0) | (places >= places.dtype.primitive_bitwidth)


@pointwise(torch.bitwise_left_shift, aliases=["__lshift__"])
def bitwise_left_shift(input, other):
    return tl.where(_is_too_far(other), 0, input << other)


@pointwise(torch.bitwise_right_shift, aliases=["__rshift__"])
def bitwise_right_shift(input, other):
    return tl.where(_is_too_far(other), 0 - (input < 0).to(input.dtype), input >> other)
