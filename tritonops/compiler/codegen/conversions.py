"""Scalar functions that convert with PyTorch's rounding, and that move bits."""

import triton
import triton.language as tl
from triton.language import target_info

from ...compat.jit import compiled_capability


@triton.jit
def as_tensor(result):
    """A user's function may return a constant."""
    return result if isinstance(result, tl.tensor) else tl.core.to_tensor(result)


@triton.jit
def decode_float8(codes, TYPE: tl.constexpr):
    magnitude = (codes & 0x7F).to(tl.int32)
    # Lined up as a float32 the bits are right but for the exponent's bias, subnormals included.
    value = (magnitude << (23 - TYPE.mantissa_bits)).to(tl.float32, bitcast=True)
    bits = (value * 2.0 ** (127 - TYPE.bias)).to(tl.int32, bitcast=True)
    special = tl.where(
        (magnitude == TYPE.largest + 1) & (magnitude != 0x7F), 0x7F800000, 0x7FC00000
    )
    bits = tl.where(magnitude > TYPE.largest, special, bits)
    if not TYPE.has_negative_zero:
        bits = tl.where(codes == 0x80, 0x7FC00000, bits)
    return (bits | (codes.to(tl.int32) >> 7 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def encode_float8(values, TYPE: tl.constexpr):
    # Before sm_90, Triton's conversion may go through float16, and so round twice.
    if TYPE.has_negative_zero and target_info.is_cuda() and compiled_capability() >= 90:
        return encode_float8_in_hardware(values, TYPE)
    else:
        return encode_float8_by_bits(values, TYPE)


@triton.jit
def encode_float8_in_hardware(values, TYPE: tl.constexpr):
    """NVIDIA's instruction turns all that is too large into the largest, and drops a NaN's sign."""
    narrow = values.to(tl.float8e4nv if TYPE.mantissa_bits == 3 else tl.float8e5)
    code = narrow.to(tl.uint8, bitcast=True)
    if TYPE.overflow != TYPE.largest:
        # Each bound is halfway from the largest value, 448 or 57,344, to the next. Ties go to even.
        overflows = tl.abs(values) > 464 if TYPE.mantissa_bits == 3 else tl.abs(values) >= 61440
        code = tl.where(overflows, TYPE.overflow, code)
    return code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def encode_float8_by_bits(values, TYPE: tl.constexpr):
    DROPPED: tl.constexpr = 23 - TYPE.mantissa_bits
    bits = values.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    half_to_even = (1 << (DROPPED - 1)) - 1 + ((magnitude >> DROPPED) & 1)
    normal = (magnitude - ((127 - TYPE.bias) << 23) + half_to_even) >> DROPPED
    # Adding a number whose last place is the smallest subnormal rounds to a multiple of that.
    ANCHOR: tl.constexpr = DROPPED + 1 - TYPE.bias
    anchored = (tl.abs(values) + 2.0**ANCHOR).to(tl.int32, bitcast=True)
    code = tl.where(magnitude < (128 - TYPE.bias) << 23, anchored - ((127 + ANCHOR) << 23), normal)
    code = tl.where(code > TYPE.largest, TYPE.overflow, code)
    code = tl.where(magnitude > 0x7F800000, 0x7F if TYPE.has_negative_zero else 0x80, code)
    signed = code | ((bits >> 24) & 0x80)
    return (signed if TYPE.has_negative_zero else tl.where(code == 0, 0, signed)).to(tl.uint8)


@triton.jit
def decode_part(stored, FORMAT: tl.constexpr):
    if FORMAT.float8 is not None:
        TYPE: tl.constexpr = FORMAT.float8  # Triton 3.6 cannot pass on a bare attribute
        return decode_float8(stored, TYPE)
    elif FORMAT.compute == tl.int1:
        return stored != 0
    else:
        return stored.to(FORMAT.compute)


@triton.jit
def to_compute(part, COMPUTE: tl.constexpr):
    if COMPUTE == tl.int1:
        return part if part.dtype == tl.int1 else part != 0
    elif COMPUTE.is_int() and COMPUTE.primitive_bitwidth < 32 and part.dtype.is_floating():
        # PyTorch goes through a wide integer, which wraps where a direct conversion saturates.
        return part.to(tl.int64 if COMPUTE == tl.uint8 else tl.int32).to(COMPUTE)
    else:
        return part.to(COMPUTE)


@triton.jit
def encode_part(part, FORMAT: tl.constexpr):
    if FORMAT.float8 is not None:
        TYPE: tl.constexpr = FORMAT.float8
        return encode_float8(part, TYPE)
    else:
        return part.to(FORMAT.storage)


@triton.jit
def negate(part):
    return part * -1.0 if part.dtype.is_floating() else 0 - part  # -x loses -0.0 on Triton 3.6


@triton.jit
def reinterpret(x, OLD: tl.constexpr, NEW: tl.constexpr):
    """The same bits, for formats of one width."""
    return decode_part(encode_part(x, OLD).to(NEW.storage, bitcast=True), NEW)


@triton.jit
def half_of(pair, WHICH: tl.constexpr, FORMAT: tl.constexpr):
    """Of two neighbours that were read as one integer."""
    BITS: tl.constexpr = FORMAT.storage.primitive_bitwidth
    half = (pair >> (WHICH * BITS)).to(tl.core.get_int_dtype(BITS, False))
    return decode_part(half.to(FORMAT.storage, bitcast=True), FORMAT)


@triton.jit
def pair_of(low, high, FORMAT: tl.constexpr, PAIR: tl.constexpr):
    BITS: tl.constexpr = FORMAT.storage.primitive_bitwidth
    low = encode_part(low, FORMAT).to(tl.core.get_int_dtype(BITS, False), bitcast=True)
    high = encode_part(high, FORMAT).to(tl.core.get_int_dtype(BITS, False), bitcast=True)
    return low.to(PAIR.storage) | (high.to(PAIR.storage) << BITS)


@triton.jit
def widened(x):
    """bfloat16 as float32, two at a time. NVIDIA's own cast takes three instructions for two."""
    if target_info.is_cuda():
        return tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", [x], tl.float32, True, 2
        )
    else:
        return x.to(tl.float32)


@triton.jit
def bfloat16_rounding(x):
    """Of a float32, as a float32. Paired with a zero, the rounded bits are already in place."""
    if target_info.is_cuda() and compiled_capability() >= 80:
        text: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        bits = tl.inline_asm_elementwise(text, "=r,f", [x], tl.int32, True, 1)
        return bits.to(tl.float32, bitcast=True)
    else:
        return x.to(tl.bfloat16).to(tl.float32)
