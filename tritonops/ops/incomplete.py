"""The regularised incomplete gamma functions, P and Q. Each is summed in float64."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import is_any, is_infinite, like
from .publish import pointwise
from .series import EULER, PI

LARGE = tl.constexpr(1e4)  # a shape beyond which the sums would take over a thousand terms


@pointwise(torch.igamma)
def igamma(input, other):
    return _both(input.to(tl.float64), other.to(tl.float64))[0].to(input.dtype)


@pointwise(torch.igammac)
def igammac(input, other):
    return _both(input.to(tl.float64), other.to(tl.float64))[1].to(input.dtype)


@triton.jit
def _both(a, x):
    """The smaller of the two is summed, and the other is what is left of 1."""
    a, x = tl.broadcast(a, x)
    is_zero, is_one = (x == 0) | is_infinite(a), ((a == 0) & (x > 0)) | is_infinite(x)
    # As in PyTorch, a limit that holds whatever the other operand is holds for NaN too.
    is_unknown = ((a != a) | (x != x)) & ~(is_zero | is_one)
    is_undefined = (a < 0) | (x < 0) | ((a == x) & is_zero) | is_unknown
    is_summed, is_lower = (a <= LARGE) & ~(is_zero | is_one | is_undefined), x < a + 1
    sum_of_lower = _series(a, tl.where(is_summed & is_lower, x, 0))
    sum_of_upper = _fraction(a, x, is_summed & ~is_lower)
    factor = libdevice.exp(a * libdevice.log(x) - x - libdevice.lgamma(a))
    small = factor * tl.where(is_lower, sum_of_lower, sum_of_upper)
    small = tl.where(a > LARGE, _uniform(a, x), small)
    is_lower = tl.where(a > LARGE, x < a, is_lower)
    lower, upper = tl.where(is_lower, small, 1 - small), tl.where(is_lower, 1 - small, small)
    upper = tl.where(is_lower & (a < 1), _upper_near_zero(a, x), upper)
    limit = tl.where(is_undefined, float("nan"), tl.where(is_zero, 0.0, 1.0))
    is_limit = is_zero | is_one | is_undefined
    return tl.where(is_limit, limit, lower), tl.where(is_limit, 1 - limit, upper)


@triton.jit
def _series(a, x):
    term, total, k = tl.zeros_like(x) + 1, tl.zeros_like(x), 0
    while is_any(term > 1e-17 * total):
        k += 1
        term, total = term * x / (a + k), total + term
    return total / a


@triton.jit
def _fraction(a, x, is_open):
    """Legendre's continued fraction, by Lentz's method."""
    above, below = tl.zeros_like(x) + float("inf"), 1 / (x + 1 - a)
    total, k = below, 0
    while is_any(is_open):
        k += 1
        numerator, denominator = k * (a - k), x + 1 - a + 2 * k
        above, below = denominator + numerator / above, 1 / (denominator + numerator * below)
        total *= tl.where(is_open, above * below, 1)
        is_open &= tl.abs(above * below - 1) > 1e-15
    return total


@triton.jit
def _upper_near_zero(a, x):
    """For a below 1 and x below 2, where `1 - P` would cancel."""
    log_gamma = a * (a * (PI * PI / 12 - a * 0.4006856343865314) - EULER)  # of 1 + a
    log = a * libdevice.log(x) - tl.where(a < 1e-4, log_gamma, libdevice.lgamma(1 + a))
    term, total = tl.zeros_like(x) + 1, tl.zeros_like(x)
    for k in range(1, 25):
        term *= -x / k
        total += term / (a + k)
    return -libdevice.expm1(log) - libdevice.exp(log) * a * total


@triton.jit
def _uniform(a, x):
    """The smaller, by Temme's expansion for a large a. It is 0 unless `eta` is within 0.4."""
    excess = (x - a) / a
    gap = tl.zeros_like(x)  # `excess - log1p(excess)`, without its cancellation
    for k in range(50, 1, -1):
        gap = like(x, 1.0) / k - excess * gap
    eta = excess * tl.sqrt(2 * gap)
    first = -2 / 135 + eta * (1 / 864 + eta * (1 / 2835 - eta * (139 / 777600)))
    first = -1 / 3 + eta * (1 / 12 + eta * first)
    second = -1 / 540 + eta * (eta / 378 - 1 / 288)
    rest = (first + (second + 25 / 6048 / a) / a) / tl.sqrt(2 * PI * a)
    z = tl.abs(eta) * tl.sqrt(0.5 * a)
    small = (0.5 * libdevice.erfcx(z) + tl.where(x < a, -rest, rest)) * libdevice.exp(-z * z)
    return tl.where(tl.abs(excess) < 0.5, small, 0)
