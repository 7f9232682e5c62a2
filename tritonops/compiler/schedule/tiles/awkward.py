"""Tiles for two layouts in which no dimension divides into vectors, though all of it does."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ....sizes import gcd
from ....strides import dense_strides, is_dense
from ...ir.tiles import VECTOR_BYTES, Grid, Stream, Tiling
from . import tiling
from .tiling import Cut, Slots, Space, assemble, full_width, is_flat

LEAST_ELEMENTS = 4096  # below which neither is worth its compilation
FOLDED_LINES = 16


def lay_out_awkward(space: Space, warp_size: int) -> tuple[Tiling, Grid] | None:
    sizes, streams = space.sizes, space.streams
    if len(sizes) < 2 or math.prod(sizes) < LEAST_ELEMENTS or not is_flat(sizes, streams[0]):
        return None
    if len(sizes) == 2 and all(s.strides == (1, 0) or _is_wide(sizes, s) for s in streams):
        return _odd_rows(space, warp_size)
    *block, _ = sizes
    is_batch = all(
        _is_aligned(s) and s.strides[-1] == math.prod(block) and is_dense(block, s.strides[:-1])
        for s in streams
    )
    return _small_blocks(space, warp_size) if is_batch and any(n % 4 for n in block) else None


def _is_aligned(stream: Stream) -> bool:
    return stream.alignment == VECTOR_BYTES and not stream.start and stream.parts == 1


def _is_wide(sizes: tuple[int, ...], stream: Stream) -> bool:
    return _is_aligned(stream) and is_flat(sizes, stream)


def _odd_rows(space: Space, warp_size: int) -> tuple[Tiling, Grid] | None:
    """A row broadcast over rows of odd length.

    A few rows in a run do divide into vectors. Those runs are a tile's lines, which then share one
    load of the broadcast row.
    """
    (length, count), streams = space.sizes, space.streams
    widths = [full_width(s) if s.strides[1] else 1 for s in streams]
    run, widest = max(widths) // gcd(max(widths), length), max(widths)
    if run == 1 or count < 2 * run * FOLDED_LINES or length * run < 4 * warp_size:
        return None
    whole = length * count // widest * widest
    folded = [s._replace(strides=(*s.strides, s.strides[1] * run)) for s in streams]
    place = Stream(dense_strides((length, run, 1), range(3)))
    lines = Space((length, run, -(-count // run)), (*folded, place), whole)
    cols = tiling.RULES.warps * warp_size * 4 * min(w for w in widths if w > 1) // FOLDED_LINES
    vectors = [(width, False) for width in (*widths, 1)]
    main, grid = assemble(lines, Cut([0, 1], [2], cols, FOLDED_LINES, tiling.RULES.warps, vectors))
    walks = [
        replace(walk, flat=True, col_strides=None) if walk.lines_differ else walk
        for walk in main.walks
    ]
    return _with_tail(replace(main, walks=tuple(walks)), grid, space, whole, widest)


def _small_blocks(space: Space, warp_size: int) -> tuple[Tiling, Grid] | None:
    """A batch of small blocks, such as 9 x 9 matrices, that some operands hold in another order.

    A tile is a whole number of blocks. It is loaded as it lies, and put in order in shared memory.
    """
    sizes, streams = space.sizes, space.streams
    widths, count = list(map(full_width, streams)), math.prod(sizes)
    lanes, least = (
        tiling.RULES.warps * warp_size * 2 * min(widths),
        math.lcm(count // sizes[-1], *widths),
    )
    if least > lanes or max(widths) > 2 * min(widths):
        return None
    whole, step = count // least * least, lanes // least * least
    flat = Space(sizes, tuple(s._replace(strides=streams[0].strides) for s in streams))
    cut = Cut(range(len(sizes)), (), lanes, 1, tiling.RULES.warps, [(w, False) for w in widths])
    main, grid = assemble(flat, cut)
    slots = Slots(grid.index_bits, grid.geometry)
    walks = [
        walk if is_flat(sizes, s) else replace(walk, gather=slots.add(*_gather_terms(sizes, s)))
        for walk, s in zip(main.walks, streams, strict=True)
    ]
    cols = replace(main.cols, count=slots.add(whole), step=slots.add(step))
    grid = grid._replace(geometry=tuple(slots.values), programs=max(1, -(-whole // step)))
    return _with_tail(replace(main, cols=cols, walks=tuple(walks)), grid, space, whole, lanes)


def _gather_terms(sizes: tuple[int, ...], stream: Stream) -> Iterator[int]:
    """Element n lies at `n * stride`, plus for each later dimension `n // run` times its jump.

    A tile's indices are small, so the upper half of a product gives each quotient exactly.
    """
    yield stream.strides[0]
    for dim in range(1, len(sizes)):
        reciprocal = -(-(1 << 32) // math.prod(sizes[:dim]))
        yield reciprocal - (reciprocal >> 31 << 32)  # as a signed number
        yield stream.strides[dim] - sizes[dim - 1] * stream.strides[dim - 1]


def _with_tail(
    main: Tiling, grid: Grid, space: Space, first: int, lanes: int
) -> tuple[Tiling, Grid]:
    """The elements from `first` on are taken one by one."""
    slots, scalars = Slots(grid.index_bits, grid.geometry), [(1, False)] * len(space.streams)
    tail, _ = assemble(
        space, Cut(range(len(space.sizes)), (), lanes, 1, grid.warps, scalars), slots
    )
    main = replace(main, tail=tail, tail_start=slots.add(first))
    return main, grid._replace(geometry=tuple(slots.values))
