"""Special functions that no vendor's library has. Each is summed in float64, and rounded once."""

import math

import torch
import triton
import triton.language as tl
from torch import special
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import is_any, is_infinite, like
from .formula import INT_TO_FLOAT
from .publish import pointwise

PI, EULER = tl.constexpr(math.pi), tl.constexpr(0.5772156649015329)
BERNOULLI = tl.constexpr((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510))


@pointwise(torch.digamma, promotion=INT_TO_FLOAT)
def digamma(input):
    x = input.to(tl.float64)
    y, total = tl.where(x < 0, 1 - x, x), tl.zeros_like(x)
    for _ in range(10):  # up to where the asymptotic series holds
        total -= 1 / y
        y += 1
    series, inverse = tl.zeros_like(x), 1 / (y * y)
    for k in tl.static_range(8, 0, -1):
        series = (series + BERNOULLI[k - 1] / (2 * k)) * inverse
    total += libdevice.log(y) - 0.5 / y - series
    part = x - libdevice.trunc(x)
    reflected = tl.where(part == 0, float("nan"), total - PI / libdevice.tan(PI * part))
    return tl.where(x < 0, reflected, total).to(input.dtype)


@pointwise(special.zeta, promotion=INT_TO_FLOAT)
def special_zeta(input, other):
    """By Euler and Maclaurin's formula, after ten terms and any that are negative."""
    x, q = tl.broadcast(input.to(tl.float64), other.to(tl.float64))
    is_pole = (q <= 0) & (q == libdevice.floor(q))
    is_undefined = (q <= 0) & (x != libdevice.floor(x))
    # Terms far below zero are a series of their own, which the same formula sums.
    skipped = tl.where((q < -20) & ~is_pole & ~is_undefined, libdevice.floor(-q) - 10, 0)
    start = q + skipped
    count = 10 + tl.where((start < 0) & ~is_pole & ~is_undefined, libdevice.ceil(-start), 0)
    total, k = tl.zeros_like(x), 0
    while is_any(k < count):
        total += tl.where(k < count, libdevice.pow(start + k, -x), 0)
        k += 1
    if is_any(skipped > 0):
        sign = libdevice.pow(tl.zeros_like(x) - 1, x)
        total += tl.where(skipped > 0, sign * (_tail(x, 1 - start) - _tail(x, 1 - q)), 0)
    total += _tail(x, start + count)
    total = tl.where(is_pole, float("inf"), tl.where(is_undefined, float("nan"), total))
    return tl.where(x < 1, float("nan"), tl.where(x == 1, float("inf"), total)).to(input.dtype)


@triton.jit
def _tail(x, end):
    """The sum of `(end + k) ** -x` over all k, for an `end` of about ten or more."""
    last = libdevice.pow(end, -x)
    rest, term = last * (end / (x - 1) + 0.5), last * x / (2 * end)
    for j in tl.static_range(1, 9):
        rest += term * BERNOULLI[j - 1]
        term = term * ((x + 2 * j - 1) / end) * ((x + 2 * j) / end) / ((2 * j + 1) * (2 * j + 2))
    return tl.where(last == 0, 0, rest)


@pointwise(torch.polygamma, promotion=INT_TO_FLOAT)
def polygamma(n, input):
    order, x = tl.broadcast(n.to(tl.float64), input.to(tl.float64))
    total = digamma(x)
    if is_any(order > 0):
        factor = tl.where(order % 2 == 0, -1, 1) * libdevice.exp(libdevice.lgamma(order + 1))
        total = factor * special_zeta(order + 1, x)
    return total.to(input.dtype)


@pointwise(special.ndtri, promotion=INT_TO_FLOAT)
def special_ndtri(input):
    """Newton's method on the logarithm of the tail, which is concave."""
    p = input.to(tl.float64)
    tail = tl.where(p > 0.5, 1 - p, p)
    target = libdevice.log(2 * tail)
    t = tl.where(tail > 1e-4, libdevice.erfinv(1 - 2 * tail), tl.sqrt(-target))
    for _ in range(5):
        scaled = libdevice.erfcx(t)
        step = (libdevice.log(scaled) - t * t - target) * scaled * 0.886226925452758  # sqrt(pi) / 2
        t += tl.where(tail > 1e-4, 0, step)
    t = tl.where(tail == 0, float("inf"), t) * 1.4142135623730951
    return tl.where(p < 0.5, -t, t).to(input.dtype)


@triton.jit
def _scaled_i(input, ORDER: tl.constexpr):
    x = tl.abs(input.to(tl.float64))
    near = libdevice.cyl_bessel_i1(x) if ORDER else libdevice.cyl_bessel_i0(x)
    term = 1 / tl.sqrt(2 * PI * x)
    far = term
    for k in tl.static_range(1, 6):
        term *= ((2 * k - 1) ** 2 - 4 * ORDER) / (8 * k) / x
        far += term
    return tl.where(x < 600, near * libdevice.exp(-x), far).to(input.dtype)


@pointwise(special.i0e, promotion=INT_TO_FLOAT)
def special_i0e(input):
    return _scaled_i(input, 0)


@pointwise(special.i1e, promotion=INT_TO_FLOAT)
def special_i1e(input):
    return tl.where(input < 0, -1, 1) * _scaled_i(input, 1)


@triton.jit
def _bessel_k(input, ORDER: tl.constexpr, IS_SCALED: tl.constexpr):
    """Its power series below 2, and above that its integral by the trapezoid rule."""
    x = input.to(tl.float64)
    log, harmonic = libdevice.log(0.5 * x) + EULER, like(x, 0.0)
    term, near = (0.5 * x, 1 / x) if ORDER else (tl.zeros_like(x) + 1, tl.zeros_like(x))
    for k in range(1, 15):
        following = harmonic + like(x, 1.0) / k
        near += term * (log - 0.5 * (harmonic + following) if ORDER else harmonic - log)
        term, harmonic = term * x * x / (4 * k * (k + ORDER)), following
    far = 0.3 / tl.sqrt(2 * x)
    for k in range(1, 22):
        square = k * k * like(x, 0.09)
        far += 0.6 * libdevice.exp(-square) * (1 + ORDER * square / x) / tl.sqrt(2 * x + square)
    if IS_SCALED:
        near *= libdevice.exp(x)
    else:
        far *= libdevice.exp(-x)
    return tl.where(x == 0, float("inf"), tl.where(x <= 2, near, far)).to(input.dtype)


@pointwise(special.modified_bessel_k0, promotion=INT_TO_FLOAT)
def special_modified_bessel_k0(input):
    return _bessel_k(input, 0, False)


@pointwise(special.modified_bessel_k1, promotion=INT_TO_FLOAT)
def special_modified_bessel_k1(input):
    return _bessel_k(input, 1, False)


@pointwise(special.scaled_modified_bessel_k0, promotion=INT_TO_FLOAT)
def special_scaled_modified_bessel_k0(input):
    return _bessel_k(input, 0, True)


@pointwise(special.scaled_modified_bessel_k1, promotion=INT_TO_FLOAT)
def special_scaled_modified_bessel_k1(input):
    return _bessel_k(input, 1, True)


@pointwise(special.airy_ai, promotion=INT_TO_FLOAT)
def special_airy_ai(input):
    """Its power series from -7 to 2, an integral above that, and its asymptotic waves below."""
    x = input.to(tl.float64)
    even, odd = tl.zeros_like(x) + 0.3550280538878172, x * -0.2588194037928068  # Ai(0), x Ai'(0)
    near = even + odd
    for k in range(3, 100, 3):
        even, odd = even * x * x * x / (k * (k - 1)), odd * x * x * x / (k * (k + 1))
        near += even + odd
    root = tl.sqrt(tl.abs(x))
    phase, fourth = tl.abs(x) * root * 2 / 3, tl.sqrt(root)
    area = tl.zeros_like(x) + 0.5
    for k in range(1, 32):
        u = k * like(x, 0.2)
        area += libdevice.exp(-u * u) * libdevice.cos(u * u * u / (3 * root * fourth))
    term, real, imaginary = tl.zeros_like(x) + 1, tl.zeros_like(x), tl.zeros_like(x)
    for k in range(1, 25):  # times i each turn, which 24 turns undo
        real, imaginary = -imaginary, real + term
        term = term * ((6 * k - 5) * (6 * k - 1)) / (72 * k * phase)
    waves = real * libdevice.cos(phase - PI / 4) - imaginary * libdevice.sin(phase - PI / 4)
    far = tl.where(x > 0, area * 0.2 * libdevice.exp(-phase) / PI, waves / tl.sqrt(like(x, PI)))
    value = tl.where((x < -7) | (x > 2), far / fourth, near)
    return tl.where(is_infinite(x), float("nan"), value).to(input.dtype)
