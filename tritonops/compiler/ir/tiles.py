"""A kernel's tiles, as they are compiled in.

They hold no size or stride, only the *slot* at which the kernel finds it among the integers that it
is launched with, its *geometry*. So one compiled kernel serves all sizes.
"""

from dataclasses import dataclass
from typing import NamedTuple

VECTOR_BYTES = 16  # the widest access that a thread can make
SECTOR_BYTES = 32  # the least that memory delivers
INT32_MAX = 2**31 - 1


class GpuSizes(NamedTuple):
    warp: int
    multiprocessors: int


class Stream(NamedTuple):
    """An operand's way through the iteration space, in elements."""

    strides: tuple[int, ...]
    start: int = 0
    itemsize: int = 0  # 0 for a coordinate, which is computed but has no say in the tiling
    alignment: int = VECTOR_BYTES  # of the pointer, in bytes
    parts: int = 1  # a complex element takes two offsets
    is_position: bool = False  # a coordinate whose start, if it is 0, is compiled in


@dataclass(frozen=True)
class Axis:
    block: int  # elements in a tile
    count: int  # slot of the axis's length
    divisors: tuple[int, ...]  # slots of the sizes of its dimensions, fastest first, but the last
    step: int | None = None  # slot of the elements that a tile takes, if fewer than `block`


@dataclass(frozen=True)
class TileWalk:
    """How a kernel reaches one stream."""

    width: int  # elements in a vector
    transposed: bool  # vectors and lines run along the rows
    lines: int  # the tile's shape, as this walk sees it
    length: int
    lines_differ: bool
    repeats: bool  # all of a vector is one element
    flat: bool  # the offset grows with the column index
    start: int | None  # slots, and None for what is always 0
    row_strides: int | None
    col_strides: int | None
    gather: int | None = None  # slots of the terms by which a tile, loaded flat, is put in order


@dataclass(frozen=True)
class Tiling:
    cols: Axis
    rows: Axis | None
    across: int | None  # slot of the number of tiles side by side
    walks: tuple[TileWalk, ...]
    limit: int | None  # slot of a bound: where the last stream reaches it, nothing is touched
    tail: "Tiling | None" = None  # for the elements past the last whole vector
    load_policy: str = ""
    store_policy: str = ""
    tail_start: int | None = None  # slot of the tail's first element


class Grid(NamedTuple):
    geometry: tuple[int, ...]
    index_bits: int
    programs: int
    warps: int


@dataclass(frozen=True)
class RowWalk:
    width: int  # elements in an access
    by_row: bool
    by_col: bool
    start: int | None  # slots, and None for what is always 0
    row_strides: int | None
    col_strides: int | None
    factors: int | None
    flat_rows: bool  # the offset grows with the index
    flat_cols: bool
    repeats: bool  # one element serves a whole vector, as a channel's weight does in a group norm


class Groups(NamedTuple):
    """Runs of rows, each of which has programs of its own. These are slots."""

    rows: int
    programs: int


@dataclass(frozen=True)
class RowTiling:
    rows: Axis  # `step` is what one program takes
    cols: Axis
    across: int  # slot of the number of programs that share a row
    width: int
    transposed: bool  # vectors run down the columns
    is_looped: bool
    is_peeled: bool  # each row's vectors begin where the `leader`'s memory is aligned
    sums_rows: bool
    leader: int
    walks: tuple[RowWalk, ...]
    groups: Groups | None = None
    pieces: int = 1  # if more, a row is exactly so many tiles, which all stay in registers
    prefetches: bool = False  # each turn of a loop down the rows starts to load the next's

    @property
    def width_along(self) -> int:
        return 1 if self.transposed else self.width
