"""Sums, products and signs."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..compiler.codegen.conversions import negate
from ..compiler.codegen.scalars import magnitude, minus, negative, over, plus, times
from .formula import INT_TO_FLOAT, TENSORS, WITH_INTEGER
from .publish import pointwise, with_out


@triton.jit
def _scaled(factor, x):
    """A factor whose default is 1 arrives as None when it is."""
    if factor is not None:
        return times(factor, x)
    elif isinstance(x, tl.tuple):  # as in PyTorch, where 1 + 0j times an infinity has a NaN
        return x[0] - 0.0 * x[1], x[1] + 0.0 * x[0]
    else:
        return x


@pointwise(torch.add, takes_complex=True)
def add(input, other, alpha=1):
    return plus(input, _scaled(alpha, other))


@pointwise(torch.sub, takes_complex=True, aliases=["subtract"])
def sub(input, other, alpha=1):
    return minus(input, _scaled(alpha, other))


@pointwise(with_out(torch.rsub), takes_complex=True, layout=["other", "input"])
def rsub(input, other, alpha=1):
    return sub(other, input, alpha)


@pointwise(torch.mul, takes_complex=True, aliases=["multiply"])
def mul(input, other):
    return times(input, other)


@pointwise(torch.square, takes_complex=True, promotion=WITH_INTEGER)
def square(input):
    return times(input, input)


@pointwise(torch.addcmul, takes_complex=True)
def addcmul(input, tensor1, tensor2, value=1):
    product = times(tensor1, tensor2)
    if isinstance(input, tl.tuple) or not input.dtype.is_floating():
        return plus(input, _scaled(value, product))
    elif value is None:
        return tl.fma(tensor1, tensor2, input)
    else:
        # As PyTorch does: with no value to apply, the product is not rounded and cannot overflow.
        is_plain = value == 1
        factor = tl.where(is_plain, tensor1, value)
        return tl.fma(factor, tl.where(is_plain, tensor2, product), input)


@pointwise(torch.addcdiv, takes_complex=True)
def addcdiv(input, tensor1, tensor2, value=1):
    return plus(input, _scaled(value, over(tensor1, tensor2)))


@pointwise(torch.lerp, promotion=TENSORS)
def lerp(input, end, weight):
    gap = end - input  # taken from the nearer end, the result is exact at weights 0 and 1
    return tl.where(tl.abs(weight) < 0.5, input + weight * gap, end - gap * (1 - weight))


@pointwise(torch.neg, takes_complex=True, aliases=["negative"])
def neg(input):
    return negative(input)


@pointwise(torch.abs, takes_complex=True, aliases=["absolute"])
def abs(input):
    return magnitude(input)


@pointwise(torch.sign, jumps=True)
def sign(input):
    return (input > 0).to(input.dtype) - (input < 0).to(input.dtype)


@pointwise(torch.sgn, jumps=True)
def sgn(input):
    return sign(input)


@pointwise(torch.copysign, promotion=INT_TO_FLOAT)
def copysign(input, other):
    return libdevice.copysign(input, other)


@pointwise(torch.angle, promotion=INT_TO_FLOAT)
def angle(input):
    return tl.where(input != input, input, (input < 0).to(input.dtype) * 3.141592653589793)


@pointwise(
    torch.conj_physical,
    takes_complex=True,
    aliases=["_conj_physical"],
    accepts=lambda input, **_: torch.is_complex(input),  # a real tensor is returned as it is
)
def conj_physical(input):
    return (input[0], negate(input[1])) if isinstance(input, tl.tuple) else input
