"""Scalar functions that step around Triton's traps. A complex number is a (real, imag) pair."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..ir.scalar_function import ScalarFunction
from .conversions import negate


@triton.jit
def identity(x):
    return x


IDENTITY = ScalarFunction(identity)


@triton.jit
def like(x, VALUE: tl.constexpr):
    """A constant of x's type. A bare literal would pass through float32."""
    return tl.full((), VALUE, x.dtype)


@triton.jit
def plus(a, b):
    return (a[0] + b[0], a[1] + b[1]) if isinstance(a, tl.tuple) else a + b


@triton.jit
def minus(a, b):
    return (a[0] - b[0], a[1] - b[1]) if isinstance(a, tl.tuple) else a - b


@triton.jit
def negative(x):
    return (negate(x[0]), negate(x[1])) if isinstance(x, tl.tuple) else negate(x)


@triton.jit
def times(a, b):
    if isinstance(a, tl.tuple):
        return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
    else:
        return a * b


@triton.jit
def divide(a, b):
    """IEEE division of reals. One of the two may be a small integer literal."""
    DTYPE: tl.constexpr = (a + b).dtype
    a, b = tl.cast(a, DTYPE), tl.cast(b, DTYPE)
    return tl.div_rn(a, b) if DTYPE == tl.float32 else a / b


@triton.jit
def over(a, b):
    if isinstance(a, tl.tuple):
        # Smith's method: scaling by the larger part of b keeps its square from overflowing.
        is_flat = tl.abs(b[0]) >= tl.abs(b[1])
        large, small = tl.where(is_flat, b[0], b[1]), tl.where(is_flat, b[1], b[0])
        ratio = divide(small, large)
        scale = divide(1, large + small * ratio)
        real = tl.where(is_flat, a[0] + a[1] * ratio, a[0] * ratio + a[1]) * scale
        imag = tl.where(is_flat, a[1] - a[0] * ratio, a[1] * ratio - a[0]) * scale
        is_zero, infinity = (b[0] == 0) & (b[1] == 0), float("inf")
        return tl.where(is_zero, a[0] * infinity, real), tl.where(is_zero, a[1] * infinity, imag)
    else:
        return divide(a, b)


@triton.jit
def root(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def hypotenuse(a, b):
    length = libdevice.hypot(a, b)
    if length.dtype == tl.float64:
        # libdevice can be a last place high, which overflows at the largest double.
        a, b, negligible = tl.abs(a), tl.abs(b), 2.0**-27
        length = tl.where(b <= a * negligible, a, tl.where(a <= b * negligible, b, length))
    return length


@triton.jit
def magnitude(x):
    return hypotenuse(x[0], x[1]) if isinstance(x, tl.tuple) else tl.abs(x)


@triton.jit
def is_nonzero(x):
    return (x[0] != 0) | (x[1] != 0) if isinstance(x, tl.tuple) else x != 0


@triton.jit
def is_infinite(x):
    return tl.abs(x) == float("inf") if x.dtype.is_floating() else x != x


@triton.jit
def is_any(condition):
    """Over the whole tile, for a loop that all its lanes must leave together."""
    return tl.max(condition.to(tl.int32)) > 0 if len(condition.shape) > 0 else condition


@triton.jit
def select(condition, a, b):
    if isinstance(a, tl.tuple):
        return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])
    else:
        return tl.where(condition, a, b)


@triton.jit
def larger(a, b):
    """The maximum, or NaN if either is."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def first_largest(a, a_place, b, b_place):
    """The larger with its place. NaN is largest, and of equals the earlier wins."""
    is_earlier = a_place < b_place
    takes_a = (a > b) | ((a == b) & is_earlier) | ((a != a) & ((b == b) | is_earlier))
    return tl.where(takes_a, a, b), tl.where(takes_a, a_place, b_place)


@triton.jit
def first_smallest(a, a_place, b, b_place):
    is_earlier = a_place < b_place
    takes_a = (a < b) | ((a == b) & is_earlier) | ((a != a) & ((b == b) | is_earlier))
    return tl.where(takes_a, a, b), tl.where(takes_a, a_place, b_place)


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    """x with no more precision than DTYPE has."""
    return x.to(DTYPE).to(x.dtype)


@triton.jit
def random_word(key, serial, position):
    """One of the four words that Philox gives. The compiler shares the work among neighbours."""
    block, lane = position >> 2, position & 3
    low, high = block.to(tl.uint32), (block >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(key, low, high, low * 0 + serial.to(tl.uint32), low * 0)
    word = tl.where(lane < 2, tl.where(lane == 0, a, b), tl.where(lane == 2, c, d))
    return word.to(tl.int32, bitcast=True)


# The parts of an index that are not linear. See `schedule.indexing`.


@triton.jit
def quotient(index, magic, shift):
    return (index * magic) >> shift


@triton.jit
def remainder_of(index, quotient, divisor):
    return index - quotient * divisor


@triton.jit
def wrapped(index, length):
    return tl.where(index < length, index, index - length)


@triton.jit
def is_within(index, length):
    return (index >= 0) & (index < length)


@triton.jit
def both(a, b):
    return a & b
