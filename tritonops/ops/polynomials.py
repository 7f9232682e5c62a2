"""Orthogonal polynomials, by their recurrences in float64. A tile loops to its highest degree."""

import triton
import triton.language as tl
from torch import special
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import is_any
from .formula import INT_TO_FLOAT
from .publish import pointwise

FAR = tl.constexpr(2.0**20)  # a degree beyond which a closed form takes the place of the loop


@triton.jit
def _recur(x, n, first, STEP: tl.constexpr):
    """From 1 and `first`. `STEP(x, k, p, q)` gives degree k + 1 from p and q, the two before it."""
    q, degree = tl.broadcast(first, libdevice.trunc(n.to(tl.float64)))
    p, k = tl.zeros_like(q) + 1, tl.full((), 1, tl.int64)
    degree = tl.where(degree < 2.0**63, degree, -1)  # as the CPU casts it to an integer
    while is_any((k < degree) & (q == q)):
        p, q = q, tl.where(k < degree, STEP(x, k, p, q), q)
        k += 1
    return tl.where(degree >= 1, q, tl.where(degree == 0, 1, 0)).to(n.dtype)


@triton.jit
def _chebyshev_step(x, k, p, q):
    return 2 * x * q - p


@triton.jit
def _chebyshev(input, n, SLOPE: tl.constexpr, OFFSET: tl.constexpr, IS_SHIFTED: tl.constexpr):
    """The four kinds differ only in their first degree."""
    x = 2 * input.to(tl.float64) - 1 if IS_SHIFTED else input.to(tl.float64)
    first, degree = SLOPE * x + OFFSET, libdevice.trunc(n.to(tl.float64))
    is_far = (degree > FAR) & (degree < 2.0**63) & (tl.abs(x) <= 1)
    value = _recur(x, tl.where(is_far, 0, n), first, _chebyshev_step)
    if is_any(is_far):
        angle = libdevice.acos(x)
        sign = tl.where((x < 0) & (libdevice.fmod(degree, tl.zeros_like(degree) + 2) == 1), -1, 1)
        wave = (first - x) * libdevice.sin(degree * angle) / libdevice.sin(angle)
        at_ends = sign * (1 + degree * (first - x) * x)
        far = tl.where(tl.abs(x) == 1, at_ends, libdevice.cos(degree * angle) + wave)
        value = tl.where(is_far, far.to(n.dtype), value)
    return value


@pointwise(special.chebyshev_polynomial_t, promotion=INT_TO_FLOAT)
def special_chebyshev_polynomial_t(x, n):
    return _chebyshev(x, n, 1, 0, False)


@pointwise(special.chebyshev_polynomial_u, promotion=INT_TO_FLOAT)
def special_chebyshev_polynomial_u(x, n):
    return _chebyshev(x, n, 2, 0, False)


@pointwise(special.chebyshev_polynomial_v, promotion=INT_TO_FLOAT)
def special_chebyshev_polynomial_v(x, n):
    return _chebyshev(x, n, 2, -1, False)


@pointwise(special.chebyshev_polynomial_w, promotion=INT_TO_FLOAT)
def special_chebyshev_polynomial_w(x, n):
    return _chebyshev(x, n, 2, 1, False)


@pointwise(special.shifted_chebyshev_polynomial_t, promotion=INT_TO_FLOAT)
def special_shifted_chebyshev_polynomial_t(x, n):
    return _chebyshev(x, n, 1, 0, True)


@pointwise(special.shifted_chebyshev_polynomial_u, promotion=INT_TO_FLOAT)
def special_shifted_chebyshev_polynomial_u(x, n):
    return _chebyshev(x, n, 2, 0, True)


@pointwise(special.shifted_chebyshev_polynomial_v, promotion=INT_TO_FLOAT)
def special_shifted_chebyshev_polynomial_v(x, n):
    return _chebyshev(x, n, 2, -1, True)


@pointwise(special.shifted_chebyshev_polynomial_w, promotion=INT_TO_FLOAT)
def special_shifted_chebyshev_polynomial_w(x, n):
    return _chebyshev(x, n, 2, 1, True)


@triton.jit
def _physicists_step(x, k, p, q):
    return 2 * x * q - 2 * k * p


@pointwise(special.hermite_polynomial_h, promotion=INT_TO_FLOAT)
def special_hermite_polynomial_h(x, n):
    wide = x.to(tl.float64)
    return _recur(wide, n, 2 * wide, _physicists_step)


@triton.jit
def _probabilists_step(x, k, p, q):
    return x * q - k * p


@pointwise(special.hermite_polynomial_he, promotion=INT_TO_FLOAT)
def special_hermite_polynomial_he(x, n):
    wide = x.to(tl.float64)
    return _recur(wide, n, wide, _probabilists_step)


@triton.jit
def _laguerre_step(x, k, p, q):
    return ((2 * k + 1 - x) * q - k * p) / (k + 1)


@pointwise(special.laguerre_polynomial_l, promotion=INT_TO_FLOAT)
def special_laguerre_polynomial_l(x, n):
    wide = x.to(tl.float64)
    return _recur(wide, n, 1 - wide, _laguerre_step)


@triton.jit
def _legendre_step(x, k, p, q):
    return ((2 * k + 1) * x * q - k * p) / (k + 1)


@pointwise(special.legendre_polynomial_p, promotion=INT_TO_FLOAT)
def special_legendre_polynomial_p(x, n):
    wide = x.to(tl.float64)
    return _recur(wide, n, wide, _legendre_step)
