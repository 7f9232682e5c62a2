"""Comparisons, and choices made by them."""

import torch
import triton.language as tl

from ..compiler.codegen.scalars import is_nonzero, larger, select, smaller
from .formula import BOOL, CONTIGUOUS, FIRST
from .publish import pointwise, with_out


@pointwise(torch.eq, promotion=BOOL, takes_complex=True)
def eq(input, other):
    if isinstance(input, tl.tuple):
        return (input[0] == other[0]) & (input[1] == other[1])
    else:
        return input == other


@pointwise(torch.ne, promotion=BOOL, takes_complex=True, aliases=["not_equal"])
def ne(input, other):
    return ~eq(input, other)


@pointwise(torch.lt, promotion=BOOL, aliases=["less"])
def lt(input, other):
    return input < other


@pointwise(torch.le, promotion=BOOL, aliases=["less_equal"])
def le(input, other):
    return input <= other


@pointwise(torch.gt, promotion=BOOL, aliases=["greater"])
def gt(input, other):
    return input > other


@pointwise(torch.ge, promotion=BOOL, aliases=["greater_equal"])
def ge(input, other):
    return input >= other


@pointwise(torch.maximum, aliases=["max"])
def maximum(input, other):
    return larger(input, other)


@pointwise(torch.minimum, aliases=["min"])
def minimum(input, other):
    return smaller(input, other)


@pointwise(torch.fmax)
def fmax(input, other):
    return tl.where((input >= other) | (other != other), input, other)


@pointwise(torch.fmin)
def fmin(input, other):
    return tl.where((input <= other) | (other != other), input, other)


@pointwise(torch.clamp, aliases=["clip"])
def clamp(input, min=None, max=None):
    if min is not None:
        input = larger(input, min)
    return input if max is None else smaller(input, max)


@pointwise(torch.clamp_min)
def clamp_min(input, min):
    return larger(input, min)


@pointwise(torch.clamp_max)
def clamp_max(input, max):
    return smaller(input, max)


@pointwise(torch.heaviside, jumps=True)
def heaviside(input, values):
    return tl.where(input == 0, values, (input > 0).to(input.dtype))


@pointwise(torch.where, takes_complex=True)
def where(condition, input, other):
    return select(is_nonzero(condition), input, other)


@pointwise(with_out(torch.masked_fill), promotion=FIRST, takes_complex=True, layout=CONTIGUOUS)
def masked_fill(input, mask, value):
    return select(is_nonzero(mask), value, input)
