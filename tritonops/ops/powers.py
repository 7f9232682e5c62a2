"""Powers, exponentials and logarithms."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import divide, hypotenuse, larger, like, root
from ..compiler.ir.promotion import ROUNDED
from .formula import DOUBLE, INT_TO_FLOAT
from .publish import pointwise


@triton.jit
def _integer_power(base, exponent):
    base, exponent = tl.broadcast(base + tl.zeros((1,), base.dtype), exponent)
    is_unit = tl.abs(base) == 1
    result = tl.where((exponent < 0) & ~is_unit, 0, like(base, 1))
    exponent = tl.where(exponent < 0, exponent & 1, exponent)
    while tl.max((exponent != 0).to(tl.int32)) > 0:
        result = tl.where((exponent & 1) != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result


@triton.jit
def _power_by_number(x, exponent):
    """PyTorch's short cuts, which differ from pow at -0 and -inf. All threads take one branch."""
    if exponent == 2:
        x = x * x
    elif exponent == 3:
        x = x * x * x
    elif exponent == 0.5:
        x = root(x)
    elif exponent == -0.5:
        x = libdevice.rsqrt(x)
    elif exponent == -1:
        x = divide(1, x)
    elif exponent == -2:
        x = divide(1, x * x)
    elif exponent != 1:
        x = libdevice.pow(x, exponent)
    return x


@pointwise(torch.pow, promotion=ROUNDED)
def pow(input, exponent, SECOND: tl.constexpr):
    if input.dtype.is_int():
        return _integer_power(input, exponent)
    elif SECOND is None:
        return _power_by_number(input, exponent)
    else:
        return libdevice.pow(input, exponent)


@pointwise(torch.float_power, promotion=DOUBLE)
def float_power(input, exponent, SECOND: tl.constexpr):
    return pow(input, exponent, SECOND)


@pointwise(torch.sqrt, promotion=INT_TO_FLOAT)
def sqrt(input):
    return root(input)


@pointwise(torch.rsqrt, promotion=INT_TO_FLOAT)
def rsqrt(input):
    return libdevice.rsqrt(input)


@pointwise(torch.hypot, promotion=INT_TO_FLOAT)
def hypot(input, other):
    return hypotenuse(input, other)


@pointwise(torch.exp, promotion=INT_TO_FLOAT)
def exp(input):
    return libdevice.exp(input)


@pointwise(torch.exp2, promotion=INT_TO_FLOAT)
def exp2(input):
    return libdevice.exp2(input)


@pointwise(torch.expm1, promotion=INT_TO_FLOAT)
def expm1(input):
    return libdevice.expm1(input)


@pointwise(torch.log, promotion=INT_TO_FLOAT)
def log(input):
    return libdevice.log(input)


@pointwise(torch.log2, promotion=INT_TO_FLOAT)
def log2(input):
    return libdevice.log2(input)


@pointwise(torch.log10, promotion=INT_TO_FLOAT)
def log10(input):
    return libdevice.log10(input)


@pointwise(torch.log1p, promotion=INT_TO_FLOAT)
def log1p(input):
    return libdevice.log1p(input)


@pointwise(torch.logaddexp)
def logaddexp(input, other):
    gap = tl.where(input == other, 0, tl.abs(input - other))  # equal infinities have no gap
    return larger(input, other) + log1p(exp(-gap))


@pointwise(torch.logaddexp2)
def logaddexp2(input, other):
    gap = tl.where(input == other, 0, tl.abs(input - other))
    return larger(input, other) + log1p(exp2(-gap)) * 1.4426950408889634


@pointwise(torch.xlogy, promotion=INT_TO_FLOAT)
def xlogy(input, other):
    return tl.where((input == 0) & (other == other), 0, input * log(other))


@pointwise(torch.logit, promotion=INT_TO_FLOAT)
def logit(input, eps=None):
    if eps is not None:
        clamped = tl.where(input < eps, eps, tl.where(input > 1 - eps, 1 - eps, input))
        input = tl.where(eps < 0, input, clamped)
    return log(divide(input, 1 - input))
