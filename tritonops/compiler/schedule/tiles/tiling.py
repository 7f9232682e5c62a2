"""Cut an iteration space into tiles, and choose how each operand is accessed.

Dimensions are laid along two axes, columns and rows, and each axis numbers its elements in one run,
so an odd size wastes no lanes. Most layouts need only columns. Rows come in when an operand is
transposed against the output: it is then read along the rows while the output is written along the
columns.

"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ....sizes import gcd
from ....strides import coalesce, dense_strides
from ...ir.tiles import INT32_MAX, SECTOR_BYTES, VECTOR_BYTES, Axis, Grid, Stream, TileWalk, Tiling


@dataclass(frozen=True)
class Rules:
    """The tuned numbers. `python -m perf.sweep` measures the alternatives."""

    warps: int = 4
    vectors: int = 2  # for each thread, of the widest operand
    heavy_elements: int = 8  # for each thread, of a function that calls the math library
    light_operands: int = 4  # with more, a thread takes one vector of each
    pieces: int = 2  # into which a row is cut, so that they share the loads of a column broadcast
    list_accesses: int = 8  # tiles times tensors for each program, to make up for reading a table
    own_widths: bool = True
    load_policy: str = ""
    store_policy: str = ""
    # Bytes of the widest element → rows, columns and warps of a transposing tile.
    tiles: dict[int, tuple[int, int, int]] = field(
        default_factory=lambda: {
            1: (128, 128, 8),
            2: (64, 128, 8),
            4: (64, 64, 8),
            8: (32, 32, 4),
            16: (32, 32, 8),
        }
    )


RULES = Rules()


class Space(NamedTuple):
    """Sizes and streams with the fastest dimension first."""

    sizes: tuple[int, ...]
    streams: tuple[Stream, ...]
    limit: int | None = None
    reach: int = 0  # of any index that the kernel works out besides the streams


class Cut(NamedTuple):
    """The dimensions on each axis, the tile's shape, and each stream's (width, transposed)."""

    col_dims: Sequence[int]
    row_dims: Sequence[int]
    cols: int
    rows: int
    warps: int
    vectors: Sequence[tuple[int, bool]]


def arrange(shape: Sequence[int], streams: Sequence[Stream], limit: int | None = None) -> Space:
    """The same elements in the fewest dimensions, ordered as the first stream lies in memory."""
    order = sorted(range(len(shape)), key=lambda dim: -streams[0].strides[dim])
    sizes, strides = coalesce(
        [shape[dim] for dim in order], *([s.strides[dim] for dim in order] for s in streams)
    )
    if not sizes:
        sizes, strides = (1,), tuple((int(stream.itemsize > 0),) for stream in streams)
    pairs = zip(streams, strides, strict=True)
    return Space(sizes[::-1], tuple(s._replace(strides=new[::-1]) for s, new in pairs), limit)


def lay_out(
    space: Space, warp_size: int, widest: int | None = None, most_elements: int | None = None
) -> tuple[Tiling, Grid]:
    """Tile a space. A kernel that looks inside its vectors caps their width with `widest`."""
    most = widest or VECTOR_BYTES
    crossings = (_crossing(space.sizes, stream) for stream in space.streams if stream.itemsize)
    if crossing := next(filter(None, crossings), None):
        return assemble(space, _cut_squares(space, crossing, most))
    cut = _cut_runs(space, warp_size, most, most_elements)
    if widest is None and space.limit is None:
        space, cut = _fold_rows(space, cut)
    return assemble(space, cut)


def _crossing(sizes: Sequence[int], stream: Stream) -> int | None:
    """The dimension along which a stream's memory goes on, if the output's order would waste it."""
    run, strides = 1, list(map(abs, stream.strides))
    for dim, stride in enumerate(strides):
        if stride == 0 or run * stream.itemsize >= 2 * SECTOR_BYTES:
            break
        later = [(step, n) for n, step in enumerate(strides) if n > dim and step]
        if later and min(later)[0] < stride:
            crossing = min(later)[1]
            # One warp covers a tiny transposed block whole, in whatever order it reads it. Two
            # still beat a tile if no side of the block divides into vectors.
            block = sizes[: crossing + 1]
            is_tiny = math.prod(block) <= (64 if all(size % 4 for size in block) else 32)
            return None if is_tiny else crossing
        run *= sizes[dim]
    return None


def full_width(stream: Stream) -> int:
    return VECTOR_BYTES // stream.itemsize


def is_flat(sizes: Sequence[int], stream: Stream) -> bool:
    return stream.strides == dense_strides(sizes, range(len(sizes)))


def _aligned_width(sizes: Sequence[int], stream: Stream, dim: int) -> int:
    """The widest vectors along `dim` that are aligned and stay within one run of that dimension."""
    if stream.strides[dim] != 1 or not stream.itemsize:
        return 1
    others = (stride for n, stride in enumerate(stream.strides) if n != dim)
    return gcd(stream.alignment // stream.itemsize, stream.start, sizes[dim], *others)


def _cut_runs(space: Space, warp_size: int, most: int, most_elements: int | None) -> Cut:
    sizes, streams, limit, _ = space
    moving = [stream for stream in streams if stream.itemsize and stream.strides[0]]
    fewest = min(map(full_width, moving))
    # Narrow operands need more elements for a full access, at a cost in the wide ones' registers.
    per_thread = max(RULES.vectors * fewest, min(max(map(full_width, moving)), 4 * fewest))
    if most_elements:  # though a thread takes at least one vector of each operand
        most_elements = most_elements if len(moving) <= RULES.light_operands else 1
        per_thread = min(per_thread, max(most_elements, *map(full_width, moving)))
    if not RULES.own_widths:
        per_thread, most = RULES.vectors * fewest, min(most, fewest)
    most = min(most, per_thread)
    flat = [stream for stream in moving if limit is None and is_flat(sizes, stream)]
    runs = [stream for stream in moving if stream not in flat and stream.strides[0] == 1]
    # One width for all that fall short, or each combination of widths would be a compilation.
    short = [w for s in runs if (w := _aligned_width(sizes, s, 0)) < full_width(s)]

    def width(stream: Stream) -> int:
        if stream in flat:
            return gcd(most, stream.alignment // stream.itemsize, stream.start)
        if stream in runs:
            return min(most, full_width(stream), *short)
        is_repeated = stream.itemsize and not stream.strides[0]
        return gcd(sizes[0], width(streams[0])) if is_repeated else 1

    vectors = [(width(stream), False) for stream in streams]
    block = RULES.warps * warp_size * per_thread
    return Cut(range(len(sizes)), (), block, 1, RULES.warps, vectors)


def _fold_rows(space: Space, cut: Cut) -> tuple[Space, Cut]:
    """Give a thread several pieces of one row, where an operand is constant along the row."""
    (length, *outer), streams = space.sizes, space.streams
    widths = [width for width, _ in cut.vectors]
    step = 2 * max(widths)  # keeps the pieces on sector boundaries
    is_worth_it = (
        RULES.pieces > 1
        and any(s.itemsize and any(s.strides) and not s.strides[0] for s in streams)
        and all(
            _aligned_width(space.sizes, s, 0) >= w > 1
            for s, w in zip(streams, widths, strict=True)
            if s.strides[0]
        )
        and length >= 4 * step * RULES.pieces
    )
    if not is_worth_it:
        return space, cut
    piece = -(-length // (RULES.pieces * step)) * step
    place_in_row = Stream((1, *[0] * len(outer)))
    folded = [
        s._replace(strides=(*s.strides, piece * s.strides[0])) for s in (*streams, place_in_row)
    ]
    return Space((piece, *outer, RULES.pieces), tuple(folded), length), cut._replace(
        row_dims=[len(outer) + 1],
        cols=cut.cols // RULES.pieces,
        rows=RULES.pieces,
        vectors=[*cut.vectors, (1, False)],
    )


def _fitted(rows: int, cols: int, row_count: int, col_count: int) -> tuple[int, int]:
    """A tile of the same area that leaves fewer lanes idle."""
    is_large = row_count * col_count >= 64 * rows * cols  # each shape of tile is a compilation
    for narrow in (4, 16, 32, 64) if is_large else (4, 16):
        if col_count <= narrow <= cols:
            return rows * cols // narrow, narrow
        if row_count <= narrow <= rows:
            return narrow, rows * cols // narrow
    return rows, cols


def _cut_squares(space: Space, crossing: int, most: int) -> Cut:
    sizes, streams = space.sizes, space.streams
    rows, cols, warps = RULES.tiles[max(stream.itemsize for stream in streams)]
    col_dims, row_dims = list(range(crossing)), [crossing]
    # A short dimension fits one tile, and would straddle tiles if others were numbered after it.
    is_short = sizes[crossing] <= rows and math.prod(sizes[:crossing]) > sizes[crossing]
    (col_dims if is_short else row_dims).extend(range(crossing + 1, len(sizes)))
    col_count, row_count = (math.prod(sizes[dim] for dim in dims) for dims in (col_dims, row_dims))
    rows, cols = _fitted(rows, cols, row_count, col_count)

    def is_transposed(stream: Stream) -> bool:
        along_rows, along_cols = stream.strides[crossing], stream.strides[0]
        if not any(stream.strides[dim] for dim in col_dims):
            return True
        return 0 < along_rows < along_cols

    def vector(stream: Stream) -> tuple[int, bool]:
        if not stream.itemsize:
            return 1, False
        dim, block = (crossing, rows) if is_transposed(stream) else (0, cols)
        full = min(most, block, full_width(stream))
        return (full if _aligned_width(sizes, stream, dim) >= full else 1), is_transposed(stream)

    return Cut(col_dims, row_dims, cols, rows, warps, [vector(stream) for stream in streams])


class Slots:
    """Collects the integers that a kernel is given at launch."""

    def __init__(self, bits: int, values: Sequence[int] = ()) -> None:
        self.bits, self.values = bits, list(values)

    def add(self, *values: int) -> int:
        self.values += values
        return len(self.values) - len(values)

    def add_divisor(self, divisor: int) -> int:
        """The divisor, then the multiplier and shift that divide by it (Granlund-Montgomery)."""
        shift = (divisor - 1).bit_length()
        magic = (1 << self.bits) * ((1 << shift) - divisor) // divisor + 1
        signed = magic - (magic >> (self.bits - 1) << self.bits)
        return self.add(divisor, signed, shift)

    def add_size(self, size: int) -> int:
        """The same for a divisor above 1, whose quotient then takes one addition less."""
        shift = (size - 1).bit_length() - 1
        magic = -(-(1 << (self.bits + shift)) // size)
        return self.add(size, magic - (magic >> (self.bits - 1) << self.bits), shift)

    def add_axis(self, sizes: Sequence[int], block: int, count: int) -> Axis:
        return Axis(block, self.add(count), tuple(map(self.add_size, sizes[:-1])))


def index_bits(space: Space, padding: int) -> int:
    """32, unless an offset or the index of a padded tile does not fit."""
    reaches = [math.prod(space.sizes) + padding, space.reach]
    for stream in space.streams:
        steps = zip(space.sizes, stream.strides, strict=True)
        last = abs(stream.start) + sum((size - 1) * abs(stride) for size, stride in steps)
        reaches.append(stream.parts * (last + 1))
    return 32 if all(reach <= INT32_MAX for reach in reaches) else 64


def assemble(space: Space, cut: Cut, slots: Slots | None = None) -> tuple[Tiling, Grid]:
    sizes, streams, limit, _ = space
    slots = slots or Slots(index_bits(space, cut.rows * cut.cols))

    def add_strides(stream: Stream, dims: Sequence[int]) -> int | None:
        strides = [stream.strides[dim] for dim in dims]
        return slots.add(*strides) if any(strides) else None

    def walk(stream: Stream, width: int, transposed: bool) -> TileWalk:
        has_start = stream.start or not (stream.itemsize or stream.is_position)
        start = slots.add(stream.start) if has_start else None
        if not cut.row_dims and is_flat(sizes, stream):
            return TileWalk(width, False, 1, cut.cols, True, False, True, start, None, None)
        repeats = stream.strides[(cut.row_dims if transposed else cut.col_dims)[0]] == 0
        strides = add_strides(stream, cut.row_dims), add_strides(stream, cut.col_dims)
        shape = (cut.cols, cut.rows) if transposed else (cut.rows, cut.cols)
        differ = strides[transposed] is not None
        return TileWalk(width, transposed, *shape, differ, repeats, False, start, *strides)

    walks = tuple(walk(s, *vector) for s, vector in zip(streams, cut.vectors, strict=True))
    col_sizes, row_sizes = ([sizes[dim] for dim in dims] for dims in (cut.col_dims, cut.row_dims))
    widest = max((walk.width for walk in walks if walk.flat), default=1)
    count = math.prod(col_sizes)
    cols = slots.add_axis(col_sizes, cut.cols, count - count % widest)
    across = max(1, -(-(count - count % widest) // cut.cols))
    down = -(-math.prod(row_sizes) // cut.rows)
    tiling = Tiling(
        cols,
        slots.add_axis(row_sizes, cut.rows, math.prod(row_sizes)) if row_sizes else None,
        slots.add_divisor(across) if row_sizes else None,
        walks,
        None if limit is None else slots.add(limit),
        None,
        RULES.load_policy,
        RULES.store_policy,
    )
    if (len(sizes) == 1 and widest > 1) or sizes[0] % widest:  # even if empty, to share the code
        tail_cols = replace(cols, block=widest, count=slots.add(count))
        scalar = tuple(replace(walk, width=1, length=widest) for walk in walks)
        tail = replace(tiling, cols=tail_cols, walks=scalar)
        tiling = replace(tiling, tail=tail, tail_start=cols.count)
    return tiling, Grid(tuple(slots.values), slots.bits, across * down, cut.warps)
