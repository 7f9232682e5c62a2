"""How many rows go into a chunk of a wide stretch, and which rows those are."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Each chunk reads all of a weight, and reads and writes its float32 gradient. With this many rows,
# a matmul still does 512 operations for each of those bytes, where an H100 needs about 300.
LEAST_ROWS = 2048
# A chunk's widest tensor is no smaller, so that its kernels outlast the host's work for them.
LEAST_BYTES = 2**25


def is_worth_chunking(rows: int, row_bytes: int) -> bool:
    """Whether there are two chunks or more. It only compares, so it takes traced sizes too."""
    return rows >= 2 * LEAST_ROWS and rows * row_bytes >= 2 * LEAST_BYTES


def least_rows(row_bytes: int) -> int:
    return max(LEAST_ROWS, math.ceil(LEAST_BYTES / row_bytes))


class RowRange(NamedTuple):
    """Consecutive rows, which are also a slice of each leading dimension."""

    slices: tuple[slice, ...]
    first: int


def row_ranges(leading: Sequence[int], least: int) -> Iterator[RowRange]:
    """Chunks of about `least` rows, and always of fewer than twice as many.

    A chunk is some whole samples or a part of one, so it keeps the rank, and is dense if all is.
    """
    rows_below = [math.prod(leading[dim + 1 :]) for dim in range(len(leading))]
    dim = next(dim for dim, rows in enumerate(rows_below) if rows < 2 * least)
    size = leading[dim]
    parts = min(max(size * rows_below[dim] // least, 1), size)
    bounds = [size * part // parts for part in range(parts + 1)]
    for number, outer in enumerate(itertools.product(*map(range, leading[:dim]))):
        for start, stop in itertools.pairwise(bounds):
            slices = *(slice(index, index + 1) for index in outer), slice(start, stop)
            yield RowRange(slices, (number * size + start) * rows_below[dim])
