"""Error, gamma and Bessel functions."""

import torch
import triton
import triton.language as tl
from torch import special
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import divide, is_infinite
from .formula import CONTIGUOUS, INT_TO_FLOAT
from .publish import pointwise


@triton.jit
def _nan_at_infinity(x, value):
    """PyTorch's Bessel functions do not take the limit, as libdevice's do."""
    return tl.where(is_infinite(x), float("nan"), value)


@pointwise(torch.erf, promotion=INT_TO_FLOAT)
def erf(input):
    return libdevice.erf(input)


@pointwise(torch.erfc, promotion=INT_TO_FLOAT)
def erfc(input):
    return libdevice.erfc(input)


@pointwise(torch.erfinv, promotion=INT_TO_FLOAT)
def erfinv(input):
    return libdevice.erfinv(input)


@pointwise(special.erfcx, promotion=INT_TO_FLOAT)
def special_erfcx(input):
    return libdevice.erfcx(input)


@pointwise(special.log_ndtr, promotion=INT_TO_FLOAT)
def special_log_ndtr(input):
    t = input * 0.7071067811865476
    tail = libdevice.log(0.5 * libdevice.erfcx(-t)) - t * t
    return tl.where(input < -1, tail, libdevice.log1p(-0.5 * libdevice.erfc(t)))


@pointwise(torch.lgamma, promotion=INT_TO_FLOAT)
def lgamma(input):
    return libdevice.lgamma(input)


@pointwise(torch.mvlgamma, promotion=INT_TO_FLOAT, layout=CONTIGUOUS)
def mvlgamma(input, p):
    total = tl.zeros_like(input) + p * (p - 1) * 0.28618247146235004  # log(pi) / 4
    for j in range(p.to(tl.int32)):
        total += libdevice.lgamma(input - 0.5 * j)
    return total


@pointwise(special.entr, promotion=INT_TO_FLOAT)
def special_entr(input):
    return tl.where(
        input < 0, float("-inf"), tl.where(input == 0, 0, -input * libdevice.log(input))
    )


@pointwise(special.xlog1py, promotion=INT_TO_FLOAT)
def special_xlog1py(input, other):
    return tl.where((input == 0) & (other == other), 0, input * libdevice.log1p(other))


@pointwise(torch.i0, promotion=INT_TO_FLOAT)
def i0(input):
    return _nan_at_infinity(input, libdevice.cyl_bessel_i0(input))


@pointwise(special.i1, promotion=INT_TO_FLOAT)
def special_i1(input):
    return _nan_at_infinity(input, libdevice.cyl_bessel_i1(input))


@pointwise(special.bessel_j0, promotion=INT_TO_FLOAT)
def special_bessel_j0(input):
    return _nan_at_infinity(input, libdevice.j0(input))


@pointwise(special.bessel_j1, promotion=INT_TO_FLOAT)
def special_bessel_j1(input):
    return _nan_at_infinity(input, libdevice.j1(input))


@pointwise(special.bessel_y0, promotion=INT_TO_FLOAT)
def special_bessel_y0(input):
    return _nan_at_infinity(input, libdevice.y0(input))


@pointwise(special.bessel_y1, promotion=INT_TO_FLOAT)
def special_bessel_y1(input):
    return _nan_at_infinity(input, libdevice.y1(input))


@pointwise(special.spherical_bessel_j0, promotion=INT_TO_FLOAT)
def special_spherical_bessel_j0(input):
    ratio = divide(libdevice.sin(input), input)
    return tl.where(input == 0, 1, tl.where(is_infinite(input), 0, ratio))


@pointwise(special.modified_bessel_i0, promotion=INT_TO_FLOAT)
def special_modified_bessel_i0(input):
    return i0(input)


@pointwise(special.modified_bessel_i1, promotion=INT_TO_FLOAT)
def special_modified_bessel_i1(input):
    return special_i1(input)
