"""What a generated `rows` kernel is made of. Its values are [rows, columns], or broadcast to that.

A program has a *span* of rows and columns. A *part* of it is (rows, their mask, columns, how far
each row's are moved on, their mask, geometry, the number of the program's share).
"""

import triton
import triton.language as tl

from .casts import apply_lazy_bits, as_parts, convert, decode, encode, round_to
from .scalars import larger, plus, smaller
from .tiles import divide, offset_along

__all__ = ["ends_of", "exp_into", "exp_total", "larger", "lines_of", "masked", "middle_of", "plus"]
__all__ += ["checked", "read", "smaller", "span_of", "write"]


@triton.jit
def aligned(x, WIDTH: tl.constexpr):
    """x is a multiple already. Rounding it down proves that to the compiler."""
    return x if WIDTH == 1 else (x >> (WIDTH.bit_length() - 1)) * WIDTH


@triton.jit
def span_of(geometry, TILING: tl.constexpr):
    """Its first row and the end of its rows, the same for its columns, and its share's number."""
    down, across = divide(tl.program_id(0).to(geometry[0].dtype), geometry, TILING.across)
    row, col = down * geometry[TILING.rows.step], across * geometry[TILING.cols.step]
    row_end = tl.minimum(row + geometry[TILING.rows.step], geometry[TILING.rows.count])
    col_end = tl.minimum(col + geometry[TILING.cols.step], geometry[TILING.cols.count])
    if TILING.transposed:
        row, row_end = aligned(row, TILING.width), aligned(row_end, TILING.width)
    else:
        col = aligned(col, TILING.width)
    return row, row_end, col, col_end, down if TILING.sums_rows else across


@triton.jit
def line(index, geometry, AXIS: tl.constexpr, STRIDES: tl.constexpr, FLAT: tl.constexpr):
    if FLAT:
        return index
    elif STRIDES is None:
        return index * 0
    else:
        return offset_along(index, geometry, AXIS, STRIDES)


@triton.jit
def lines_of(span, first, geometry, TILING: tl.constexpr):
    """A part with no columns."""
    rows = (first + tl.arange(0, TILING.rows.block))[:, None]
    head = 0
    if TILING.is_peeled:
        WALK: tl.constexpr = TILING.walks[TILING.leader]
        offset = line(rows, geometry, TILING.rows, WALK.row_strides, WALK.flat_rows)
        if WALK.start is not None:
            offset += geometry[WALK.start]
        head = tl.minimum((0 - offset) & (TILING.width - 1), span[3] - span[2])
    return rows, rows < span[1], 0, head, 0, geometry, span[4]


@triton.jit
def middle_of(lines, span, first, TILING: tl.constexpr):
    cols = (first + tl.arange(0, TILING.cols.block))[None, :]
    end = span[3] if TILING.transposed else aligned(span[3] - lines[3], TILING.width)
    return lines[0], lines[1], cols, lines[3], cols < end, lines[5], lines[6]


@triton.jit
def ends_of(lines, span, TILING: tl.constexpr):
    """What lies before each row's first whole vector, and after its last."""
    lane, head = tl.arange(0, 2 * TILING.width)[None, :], lines[3]
    is_head, end = lane < TILING.width, aligned(span[3] - head, TILING.width) + head
    cols = tl.where(is_head, span[2], end - TILING.width) + lane
    inside = tl.where(is_head, lane < head, cols < span[3])
    return lines[0], lines[1], cols, 0, inside, lines[5], lines[6]


@triton.jit
def offsets_of(part, indices, TILING: tl.constexpr, WALK: tl.constexpr, IS_WIDE: tl.constexpr):
    WIDTH: tl.constexpr = WALK.width if IS_WIDE else 1
    rows, _, cols, head, _, geometry, _ = part
    offset = geometry[0] * 0 if WALK.start is None else geometry[WALK.start]
    if WALK.factors is not None:
        for n in tl.static_range(len(indices)):
            offset += indices[n].to(geometry[0].dtype) * geometry[WALK.factors + n]
    if WALK.by_row and (WIDTH == 1 or not TILING.transposed):
        offset += line(rows, geometry, TILING.rows, WALK.row_strides, WALK.flat_rows)
    if WALK.by_col and (WIDTH == 1 or TILING.transposed):
        offset += line(cols + head, geometry, TILING.cols, WALK.col_strides, WALK.flat_cols)
    if WIDTH == 1:
        return offset
    elif TILING.transposed:
        run = line(rows, geometry, TILING.rows, WALK.row_strides, WALK.flat_rows)
        if not WALK.flat_rows:
            run = tl.max_contiguous(tl.multiple_of(run, [WIDTH, 1]), [WIDTH, 1])
        return aligned(offset, WIDTH) + run
    else:
        run = line(cols, geometry, TILING.cols, WALK.col_strides, WALK.flat_cols)
        if not WALK.flat_cols:
            run = tl.max_contiguous(tl.multiple_of(run, [1, WIDTH]), [1, WIDTH])
        return aligned(offset + head, WIDTH) + run


@triton.jit
def mask_of(part, WALK: tl.constexpr):
    if WALK.by_row and WALK.by_col:
        return part[1] & part[4]
    else:
        return part[1] if WALK.by_row else part[4]


@triton.jit
def read(operands, part, indices, TILING: tl.constexpr, SPEC: tl.constexpr, IS_WIDE: tl.constexpr):
    """A number, a position, or a tensor's elements. What is masked off is undefined."""
    if SPEC.walk is None:
        value = as_parts(operands[SPEC.operand])
    else:
        WALK: tl.constexpr = TILING.walks[SPEC.walk]
        offsets = offsets_of(part, indices, TILING, WALK, IS_WIDE)
        if SPEC.format is None:
            value = (offsets,)
        else:
            if WALK.by_row and not WALK.by_col and TILING.rows.block == 1:
                # As a scalar, which Triton does not load again for each element of a thread.
                stored = tl.load(operands[SPEC.operand] + tl.max(offsets))
            elif WALK.by_row and not WALK.by_col and not TILING.transposed:
                inside = tl.max(part[1].to(tl.int32), 1) > 0  # nor a tensor of one dimension
                stored = tl.load(operands[SPEC.operand] + tl.max(offsets, 1), inside)[:, None]
            elif WALK.by_row or WALK.by_col:
                stored = tl.load(operands[SPEC.operand] + offsets, mask_of(part, WALK))
            else:
                stored = tl.load(operands[SPEC.operand] + offsets)
            value = decode(apply_lazy_bits((stored,), SPEC), SPEC.format)
    return convert(value, SPEC.arrives_as)[0]


@triton.jit
def write(operands, part, value, TILING: tl.constexpr, SPEC: tl.constexpr, IS_WIDE: tl.constexpr):
    WALK: tl.constexpr = TILING.walks[SPEC.walk]
    stored = apply_lazy_bits(encode(round_to((value,), SPEC.rounded_to), SPEC.format), SPEC)
    offsets = offsets_of(part, (part[6],), TILING, WALK, IS_WIDE)
    tl.store(operands[SPEC.operand] + offsets, stored[0], mask_of(part, WALK))


@triton.jit
def checked(index, length, mask, MESSAGE: tl.constexpr, COMMENT: tl.constexpr):
    """An index that is asserted to be in range, where `mask` says that it exists.

    A simulator learns the value from the COMMENT in the assembly. No instruction comes of that.
    """
    index = index.to(tl.int64)
    is_outside = index.to(tl.uint64) >= length
    fails = is_outside & mask
    tl.inline_asm_elementwise(COMMENT, "=vr,vr,vl", [fails.to(tl.int32), index], tl.int32, False, 1)
    tl.device_assert(~fails, MESSAGE)
    return tl.where(is_outside, 0, index)


@triton.jit
def masked(value, mask, neutral):
    return tl.where(mask, value.to(neutral.dtype), neutral)


@triton.jit
def exp_into(peak, total, x, EXP: tl.constexpr):
    """Add exp(x) to a sum that is kept as `total * exp(peak)`, which cannot overflow."""
    ratio = EXP(tl.where(x == peak, 0, -tl.abs(x - peak)))
    return larger(peak, x), tl.where(x > peak, total * ratio + 1, total + ratio)


@triton.jit
def exp_total(peak, total, shift, EXP: tl.constexpr):
    return total * EXP(peak - shift)
