"""Scalar functions that step around Triton's traps. A complex number is a (real, imag) pair."""

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra import libdevice

from ..ir.scalar_function import ScalarFunction
from .conversions import negate

LOG2_E = tl.constexpr(1.4426950408889634)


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
def flushed_exp2(x):
    """One instruction, for float32. A subnormal result may be 0."""
    if target_info.is_cuda():
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )
    else:
        return tl.exp2(x)


@triton.jit
def flushed_reciprocal(x):
    """The same."""
    if target_info.is_cuda():
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )
    elif target_info.is_hip():
        return libdevice.fast_dividef(tl.zeros_like(x) + 1, x)
    else:
        return 1 / x


@triton.jit
def by_reciprocal(x, divisor):
    """For a float32 divisor that many share. It is scaled if its reciprocal might overflow."""
    scale = tl.where(tl.abs(divisor) < 2.0**-64, like(x, 2.0**64), like(x, 1))
    return x * scale * divide(1, divisor * scale)


@triton.jit
def plus_product(x, a, b):
    return tl.fma(a, b, x)


@triton.jit
def minus_product(x, a, b):
    return tl.fma(negate(a), b, x)


@triton.jit
def term_of_sum(x):
    """`exp(x)` of what is at most 0, to be added to 1: its error falls faster than it does."""
    return flushed_exp2(x * LOG2_E) if x.dtype == tl.float32 else libdevice.exp(x)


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
def log_of_sum(a, b):
    """Of their exponentials."""
    high = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    return high + libdevice.log1p(libdevice.exp(tl.where(a == b, 0, -tl.abs(a - b))))


@triton.jit
def pooled(a_mean, a_variance, a_count, b_mean, b_variance, b_count):
    """The moments of two sets together, by Welford's method."""
    count = a_count + b_count
    share = tl.where(a_count == 0, 1, b_count / count)
    gap = b_mean - a_mean
    step = gap * share
    variance = a_variance + share * (b_variance - a_variance) + step * (gap - step)
    return a_mean + step, variance, count


@triton.jit
def moments(means, variances, counts, AXIS: tl.constexpr):
    """Of all a tile's sets along an axis, in two rounds, which spares a division for each.

    The second also finds the error of the first's mean, so that equal values have no variance.
    """
    total, count = tl.reduce(tl.broadcast(means * counts, counts), AXIS, _both_sums, keep_dims=True)
    divisor = tl.maximum(count, 1)  # the count is 0 for the peeled ends of an aligned row
    rough = total / divisor
    gaps = means - rough
    terms = tl.broadcast(gaps * counts, variances * counts + gaps * counts * gaps)
    sums = tl.reduce(terms, AXIS, _both_sums, keep_dims=True)
    mean, variance, _ = _corrected(rough, sums, divisor)
    return mean, variance, count


@triton.jit
def moments_of_rows(pieces, masks, count):
    """The same of single elements, of which each row has `count`, in pieces."""
    total = tl.where(masks[0], pieces[0], 0)
    for n in tl.static_range(1, len(pieces)):
        total += tl.where(masks[n], pieces[n], 0)
    rough = tl.sum(total, 1, keep_dims=True) / count
    gaps = tl.where(masks[0], pieces[0] - rough, 0)
    squares = gaps * gaps
    for n in tl.static_range(1, len(pieces)):
        gap = tl.where(masks[n], pieces[n] - rough, 0)
        gaps, squares = gaps + gap, tl.fma(gap, gap, squares)
    return _corrected(rough, tl.reduce((gaps, squares), 1, _both_sums, keep_dims=True), count)


@triton.jit
def _corrected(rough, sums, count):
    error, variance = sums[0] / count, sums[1] / count
    variance = tl.where(variance < error * error, 0, variance - error * error)
    variance = tl.where(sums[1] == float("inf"), sums[1], variance)
    return tl.where(tl.abs(rough) < float("inf"), rough + error, rough), variance, count


@triton.jit
def _both_sums(a, other_a, b, other_b):
    return a + b, other_a + other_b


@triton.jit
def prefetch(pointers):
    """Start to load their sectors into the last-level cache. That takes no register."""
    if target_info.is_cuda():
        text: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    """x with no more precision than DTYPE has."""
    return x.to(DTYPE).to(x.dtype)


@triton.jit
def _philox_word(key, serial, block, lane, ROUNDS: tl.constexpr):
    """One of a block's four words. The compiler shares the work among neighbours.

    `tl.philox` gives the same, but takes two instructions for each product's two halves.
    """
    a, b = block.to(tl.uint32), (block >> 32).to(tl.uint32)
    c, d = a * 0 + serial.to(tl.uint32), a * 0
    low_key, high_key = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    for _ in tl.static_range(ROUNDS):
        of_a, of_c = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, b = (of_c >> 32).to(tl.uint32) ^ b ^ low_key, of_c.to(tl.uint32)
        c, d = (of_a >> 32).to(tl.uint32) ^ d ^ high_key, of_a.to(tl.uint32)
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return tl.where(lane < 2, tl.where(lane == 0, a, b), tl.where(lane == 2, c, d))


@triton.jit
def random_word(key, serial, first_block, position):
    word = _philox_word(key, serial, first_block + (position >> 2), position & 3, 10)
    return word.to(tl.int32, bitcast=True)


@triton.jit
def random_half_word(key, serial, first_block, position):
    """16 bits, for a mask. Seven rounds are the fewest with which Philox passes BigCrush."""
    word = _philox_word(key, serial, first_block + (position >> 3), (position >> 1) & 3, 7)
    return tl.where(position & 1 == 0, word & 0xFFFF, word >> 16).to(tl.int32)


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
def place_of(index, length):
    return tl.where(is_within(index, length), index, -1)


@triton.jit
def is_place(place):
    return place >= 0


@triton.jit
def is_at(column, place):
    return column == place


@triton.jit
def both(a, b):
    return a & b
