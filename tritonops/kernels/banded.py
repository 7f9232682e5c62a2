"""Two passes over whole matrices, and a reduction along their diagonals.

The passes use the elementwise tiling, with one more stream that is computed rather than loaded:
`column - row`, shifted so that 0 is the diagonal, or the band's lower edge.
"""

import triton
import triton.language as tl

from .casts import apply_lazy_bits, as_parts, convert, decode, encode
from .tiles import (
    divide,
    load_tile,
    load_vectors,
    offset_along,
    offset_at,
    repeat,
    spread,
    store_tile,
    store_vectors,
    tail_of,
    tile_of,
    vectors,
)


@triton.jit
def segments(tile, JOB: tl.constexpr, TILING: tl.constexpr, WALK: tl.constexpr):
    """Where WALK's vectors lie in their matrices: each is one piece of a row, or at most two.

    Gives whether the vector exists, the change of distance from lane to lane, and for each piece
    (a row and a column in it, the distance extended to lane 0, its first lane, its last lane).
    """
    geometry = tile[2]
    DISTANCE: tl.constexpr = TILING.walks[JOB.distance]
    STEP: tl.constexpr = DISTANCE.row_strides if WALK.transposed else DISTANCE.col_strides
    LAST: tl.constexpr = WALK.width - 1
    step = (1 if DISTANCE.flat else 0) if STEP is None else geometry[STEP]
    rows, cols, inside = vectors(tile, TILING, WALK, True)
    distance = offset_at(rows, cols, geometry, TILING, DISTANCE)
    if JOB.is_ragged and WALK.flat and LAST > 0:
        split = tl.maximum(
            LAST - divide(cols + LAST, geometry, TILING.cols.divisors[0], True)[1], 0
        )
        beyond = offset_at(rows, cols + LAST, geometry, TILING, DISTANCE) - LAST * step
        pieces = (rows, cols, distance, 0, split - 1), (rows, cols + LAST, beyond, split, LAST)
    else:
        pieces = ((rows, cols, distance, 0, LAST),)
    return inside, step, pieces


@triton.jit
def diagonal_value(operands, rows, cols, hit, geometry, JOB: tl.constexpr, TILING: tl.constexpr):
    """The value for each piece that is hit, and which those really are."""
    SPEC: tl.constexpr = JOB.values
    if SPEC.format is None:
        return as_parts(operands[SPEC.operand]), hit
    else:
        offsets = offset_at(rows, cols, geometry, TILING, TILING.walks[SPEC.walk])
        if JOB.cycle is not None:
            element = offset_at(rows, cols, geometry, TILING, TILING.walks[SPEC.walk + 1])
            hit &= element < geometry[JOB.cycle + 3]
            offsets += divide(element, geometry, JOB.cycle)[1] * geometry[JOB.cycle + 4]
        stored = load_vectors(operands[SPEC.operand], offsets, hit, 1, SPEC.format.parts)
        return decode(apply_lazy_bits(stored, SPEC), SPEC.format), hit


@triton.jit
def set_diagonal(operands, tile, JOB: tl.constexpr, TILING: tl.constexpr):
    """Copy a tile, or zeros, with the diagonal's values put in or added: one load for each."""
    FORMAT: tl.constexpr = JOB.out.format
    WIDTH: tl.constexpr = TILING.walks[0].width
    if JOB.source is None:
        parts = encode((tl.zeros((), tl.int8),), FORMAT)
    else:
        parts = load_tile(operands[1], tile, TILING, TILING.walks[1], FORMAT.parts)
        parts = apply_lazy_bits(parts, JOB.source)
    inside, step, pieces = segments(tile, JOB, TILING, TILING.walks[0])
    lanes = tl.arange(0, inside.numel * WIDTH) % WIDTH
    for n in tl.static_range(len(pieces)):
        rows, cols, distance, first, last = pieces[n]
        lane = tl.where(step < 0, distance, -distance)
        hit = inside & (lane >= first) & (lane <= last)
        value, hit = diagonal_value(operands, rows, cols, hit, tile[2], JOB, TILING)
        value = convert(value, FORMAT) if JOB.adds else encode(value, FORMAT)
        is_here = repeat(tl.where(hit, lane, -1).to(tl.int32), WIDTH) == lanes
        updated = ()
        for p in tl.static_range(len(parts)):
            new = repeat(value[p].broadcast_to(inside.numel), WIDTH)
            if JOB.adds:
                old = decode(parts, FORMAT)[p]
                new = encode((old | new if old.dtype == tl.int1 else old + new,), FORMAT)[0]
            updated = updated + (tl.where(is_here, new, parts[p]),)
        parts = updated
    store_tile(operands[0], apply_lazy_bits(parts, JOB.out), tile, TILING, TILING.walks[0])


@triton.jit
def band_masks(tile, JOB: tl.constexpr, TILING: tl.constexpr, WALK: tl.constexpr):
    """Which vectors reach into the band, and [vectors, width] of the elements that lie in it."""
    breadth = tile[2][JOB.breadth]
    inside, step, pieces = segments(tile, JOB, TILING, WALK)
    lanes = tl.arange(0, WALK.width)[None, :]
    reaches = inside & False
    for n in tl.static_range(len(pieces)):
        _, _, distance, first, last = pieces[n]
        begin, end = distance + first * step, distance + last * step
        reaches |= (
            (first <= last) & (tl.maximum(begin, end) >= 0) & (tl.minimum(begin, end) <= breadth)
        )
        if n == 0:
            distances = distance[:, None]
        else:
            distances = tl.where(lanes >= first[:, None], distance[:, None], distances)
    distances = distances + lanes * step
    UNSIGNED: tl.constexpr = tl.uint64 if breadth.dtype == tl.int64 else tl.uint32
    return reaches, distances.to(UNSIGNED) <= breadth.to(UNSIGNED)  # and so not negative either


@triton.jit
def keep_band(operands, tile, JOB: tl.constexpr, TILING: tl.constexpr):
    """Copy what a tile has of the band, and zero the rest without loading it."""
    SOURCE: tl.constexpr = TILING.walks[1]
    if JOB.skips_loads:
        wanted = band_masks(tile, JOB, TILING, SOURCE)[0]
        parts = load_tile(operands[1], tile, TILING, SOURCE, JOB.out.format.parts, wanted)
    else:
        parts = load_tile(operands[1], tile, TILING, SOURCE, JOB.out.format.parts)
    kept = band_masks(tile, JOB, TILING, TILING.walks[0])[1]
    parts = apply_lazy_bits(apply_lazy_bits(parts, JOB.source), JOB.out)
    banded = ()
    for p in tl.static_range(len(parts)):
        banded = banded + (tl.where(kept.reshape(kept.numel), parts[p], tl.zeros_like(parts[p])),)
    store_tile(operands[0], banded, tile, TILING, TILING.walks[0])


@triton.jit
def clear_outside_band(operands, tile, JOB: tl.constexpr, TILING: tl.constexpr):
    """Zero what a tile has outside the band: whole vectors, then single elements at its edge."""
    WALK: tl.constexpr = TILING.walks[0]
    reaches, kept = band_masks(tile, JOB, TILING, WALK)
    rows, cols, inside = vectors(tile, TILING, WALK, True)
    offsets = offset_at(rows, cols, tile[2], TILING, WALK)
    zeros = encode((tl.zeros((kept.numel,), tl.int8),), JOB.out.format)
    store_vectors(operands[0], offsets, inside & ~reaches, zeros, WALK.width)
    if WALK.width > 1:
        tl.store(
            spread(operands[0], offsets, WALK.width, 1), 0, (inside & reaches)[:, None] & ~kept
        )


@triton.jit
def banded(operands, geometry, PASS: tl.constexpr, JOB: tl.constexpr, TILING: tl.constexpr):
    """Each program runs PASS over one tile, and the first also over a ragged tail."""
    PASS(operands, tile_of(tl.program_id(0), geometry, TILING), JOB, TILING)
    if TILING.tail is not None:  # noqa: SIM102 - decided at compile time, the next at run time
        if tl.program_id(0) == 0:
            PASS(operands, tail_of(geometry, TILING), JOB, TILING.tail)


@triton.jit
def sum_diagonals(operands, geometry, JOB: tl.constexpr):
    """Each program sums the diagonals of a few matrices, in an order that never changes."""
    BATCH: tl.constexpr = JOB.batch
    SUM: tl.constexpr = JOB.out.format
    length, stride = geometry[JOB.length], geometry[JOB.length + 1]
    matrices = tl.program_id(0).to(length.dtype) * BATCH.block + tl.arange(0, BATCH.block)
    exists = matrices < geometry[BATCH.count]
    starts = offset_along(matrices, geometry, BATCH, JOB.strides)
    real = tl.zeros((BATCH.block * JOB.lanes,), SUM.compute)
    imag = tl.zeros_like(real)
    for first in range(0, length, JOB.lanes):
        along = (first + tl.arange(0, JOB.lanes))[None, :]
        inside = (exists[:, None] & (along < length)).reshape(real.numel)
        offsets = (starts[:, None] + along * stride).reshape(real.numel)
        stored = load_vectors(operands[1], offsets, inside, 1, SUM.parts)
        value = convert(decode(apply_lazy_bits(stored, JOB.source), JOB.source.format), SUM)
        real += tl.where(inside, value[0], 0)
        imag += tl.where(inside, value[-1], 0)
    total = (tl.sum(real.reshape(BATCH.block, JOB.lanes), 1),)
    if SUM.parts == 2:
        total = total + (tl.sum(imag.reshape(BATCH.block, JOB.lanes), 1),)
    store_vectors(operands[0], matrices, exists, encode(total, SUM), 1)
