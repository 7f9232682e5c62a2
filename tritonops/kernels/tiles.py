"""Kernel-side access to the tiles that `tiling` plans.

A `tile` is (first row, first column, geometry). Its values are 1-D, row after row. Each operand is
loaded as [vectors, width] in its own orientation, with one offset and one mask bit a vector, which
is what lets Triton emit 16-byte accesses. The compiler then moves values between threads if needed.
"""

import triton
import triton.language as tl

NO_POLICY = tl.constexpr("")


@triton.jit
def divide(index, geometry, SLOT: tl.constexpr, IS_SIZE: tl.constexpr = False):
    """Quotient and remainder by a multiplication, since a GPU has no integer divider."""
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    n = index.to(UNSIGNED)
    high = tl.umulhi(n, geometry[SLOT + 1].to(UNSIGNED))
    quotient = ((high if IS_SIZE else high + n) >> geometry[SLOT + 2].to(UNSIGNED)).to(index.dtype)
    return quotient, index - quotient * geometry[SLOT]


@triton.jit
def offset_along(index, geometry, AXIS: tl.constexpr, STRIDES: tl.constexpr):
    offset = 0
    for dim in tl.static_range(len(AXIS.divisors)):
        index, coordinate = divide(index, geometry, AXIS.divisors[dim], True)
        offset += coordinate * geometry[STRIDES + dim]
    return offset + index * geometry[STRIDES + len(AXIS.divisors)]


@triton.jit
def offset_at(rows, cols, geometry, TILING: tl.constexpr, WALK: tl.constexpr):
    offset = cols if WALK.flat else cols * 0
    if WALK.start is not None:
        offset += geometry[WALK.start]
    if WALK.col_strides is not None:
        offset += offset_along(cols, geometry, TILING.cols, WALK.col_strides)
    if WALK.row_strides is not None:
        offset += offset_along(rows, geometry, TILING.rows, WALK.row_strides)
    return offset


@triton.jit
def tile_of(program, geometry, TILING: tl.constexpr):
    program = program.to(geometry[0].dtype)
    if TILING.rows is None:
        step = TILING.cols.block if TILING.cols.step is None else geometry[TILING.cols.step]
        return program * 0, program * step, geometry
    else:
        down, across = divide(program, geometry, TILING.across)
        return down * TILING.rows.block, across * TILING.cols.block, geometry


@triton.jit
def tail_of(geometry, TILING: tl.constexpr):
    return geometry[0] * 0, geometry[TILING.tail_start], geometry


@triton.jit
def vectors(tile, TILING: tl.constexpr, WALK: tl.constexpr, WHOLE: tl.constexpr):
    """The row and column at which each of WALK's vectors begins, and whether it exists.

    Where all lines of the tile are equal it gives only the first, unless WHOLE.
    """
    first_row, first_col, geometry = tile
    PER_LINE: tl.constexpr = WALK.length // WALK.width
    vector = tl.arange(0, (WALK.lines if WHOLE or WALK.lines_differ else 1) * PER_LINE)
    line, along = vector // PER_LINE, vector % PER_LINE * WALK.width
    rows = first_row + (along if WALK.transposed else line)
    cols = first_col + (line if WALK.transposed else along)
    inside = cols < geometry[TILING.cols.count]
    if TILING.cols.step is not None:
        inside &= along < geometry[TILING.cols.step]
    if TILING.rows is not None:
        inside &= rows < geometry[TILING.rows.count]
    if TILING.limit is not None:
        inside &= offset_at(rows, cols, geometry, TILING, TILING.walks[-1]) < geometry[TILING.limit]
    return rows, cols, inside


@triton.jit
def spread(pointer, offsets, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    """[vectors, WIDTH * PARTS] pointers."""
    # The offsets are multiples of WIDTH already. Rounding them down proves it to the compiler.
    aligned = (offsets >> (WIDTH.bit_length() - 1)) * (WIDTH * PARTS)
    return pointer + (aligned[:, None] + tl.arange(0, WIDTH * PARTS)[None, :])


@triton.jit
def load_vectors(
    pointer,
    offsets,
    mask,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    POLICY: tl.constexpr = NO_POLICY,
):
    """A tuple of PARTS 1-D tensors. What is masked off is undefined."""
    if WIDTH * PARTS == 1:
        return (tl.load(pointer + offsets, mask, eviction_policy=POLICY),)
    else:
        data = tl.load(
            spread(pointer, offsets, WIDTH, PARTS), mask[:, None], eviction_policy=POLICY
        )
        if PARTS == 1:
            return (data.reshape(data.numel),)
        else:
            return data.reshape(data.numel // 2, 2).split()


@triton.jit
def store_vectors(
    pointer, offsets, mask, parts, WIDTH: tl.constexpr, POLICY: tl.constexpr = NO_POLICY
):
    data = parts[0] if len(parts) == 1 else tl.join(parts[0], parts[1])
    if WIDTH * len(parts) == 1:
        tl.store(pointer + offsets, data, mask, cache_modifier=POLICY)
    else:
        pointers = spread(pointer, offsets, WIDTH, len(parts))
        tl.store(pointers, data.reshape(pointers.shape), mask[:, None], cache_modifier=POLICY)


@triton.jit
def repeat(values, WIDTH: tl.constexpr):
    """One value a vector becomes one an element."""
    return values[:, None].broadcast_to(values.numel, WIDTH).reshape(values.numel * WIDTH)


@triton.jit
def to_tile_order(values, WALK: tl.constexpr):
    LINES: tl.constexpr = WALK.lines
    LENGTH: tl.constexpr = WALK.length
    if LINES > 1 or WALK.transposed:
        values = values.reshape(values.numel // LENGTH, LENGTH).broadcast_to(LINES, LENGTH)
        values = (values.trans() if WALK.transposed else values).reshape(LINES * LENGTH)
    return values


@triton.jit
def gathered(values, geometry, AXIS: tl.constexpr, TERMS: tl.constexpr):
    """See `_gather_terms` in layout/awkward.py."""
    n = tl.arange(0, AXIS.block).to(tl.uint32)
    places = n * geometry[TERMS].to(tl.uint32)
    for dim in tl.static_range(len(AXIS.divisors)):
        quotient = tl.umulhi(n, geometry[TERMS + 2 * dim + 1].to(tl.uint32))
        places += quotient * geometry[TERMS + 2 * dim + 2].to(tl.uint32)
    return tl.gather(
        values, (places & (AXIS.block - 1)).to(tl.int32), 0
    )  # idle lanes may overshoot


@triton.jit
def load_tile(
    pointer, tile, TILING: tl.constexpr, WALK: tl.constexpr, PARTS: tl.constexpr, wanted=None
):
    """An operand's parts, as stored. `wanted` may switch off some of its vectors."""
    rows, cols, inside = vectors(tile, TILING, WALK, wanted is not None)
    if wanted is not None:
        inside &= wanted
    offsets = offset_at(rows, cols, tile[2], TILING, WALK)
    loaded = load_vectors(
        pointer, offsets, inside, 1 if WALK.repeats else WALK.width, PARTS, TILING.load_policy
    )
    parts = ()
    for n in tl.static_range(PARTS):
        values = repeat(loaded[n], WALK.width) if WALK.repeats else loaded[n]
        if WALK.gather is not None:
            values = gathered(values, tile[2], TILING.cols, WALK.gather)
        parts = parts + (to_tile_order(values, WALK),)
    return parts


@triton.jit
def places_of(tile, TILING: tl.constexpr, WALK: tl.constexpr):
    """The offsets themselves, of a walk that is one element wide."""
    rows, cols, _ = vectors(tile, TILING, WALK, True)
    return offset_at(rows, cols, tile[2], TILING, WALK)


@triton.jit
def store_tile(pointer, parts, tile, TILING: tl.constexpr, WALK: tl.constexpr):
    """Store parts that are tiles, or scalars that stand for all elements."""
    LINES: tl.constexpr = WALK.lines
    LENGTH: tl.constexpr = WALK.length
    ordered = ()
    for n in tl.static_range(len(parts)):
        values = parts[n].broadcast_to(LINES * LENGTH)
        if WALK.transposed:
            values = values.reshape(LENGTH, LINES).trans().reshape(LINES * LENGTH)
        ordered = ordered + (values,)
    rows, cols, inside = vectors(tile, TILING, WALK, True)
    offsets = offset_at(rows, cols, tile[2], TILING, WALK)
    store_vectors(pointer, offsets, inside, ordered, WALK.width, TILING.store_policy)
