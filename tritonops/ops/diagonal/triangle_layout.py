"""Where the elements of a matrix's triangle lie in the vector that holds them row after row.

An upper triangle is a lower one rotated by 180 degrees: its rows, its columns and its vector all
count from their ends. So the arithmetic here is that of a lower triangle.
"""

import math

import torch
from torch import Tensor


class Triangle:
    """What `torch.tril`, or `torch.triu`, keeps of a matrix. The sizes may be symbolic.

    A row's *edge* is its last column in the triangle, were the matrix wide enough. The rows with
    edges 0, 1, 2 and so on have 1, 2, 3 and so on elements, up to the matrix's width.
    """

    def __init__(self, rows: int, cols: int, offset: int, is_upper: bool) -> None:
        self.rows = rows
        self.cols = cols
        self.is_upper = is_upper
        self.offset = max(-rows, min(offset, cols))  # a huge one would overflow
        self.edge = cols - rows - self.offset if is_upper else self.offset  # of the first row
        self.skipped = self._elements_before(self.edge)  # in rows that the matrix lacks
        self.length = self._elements_before(self.edge + rows) - self.skipped

    def _elements_before(self, edge: int) -> int:
        edge = max(edge, 0)
        short_rows = min(edge, self.cols)
        return short_rows * (short_rows + 1) // 2 + (edge - short_rows) * self.cols

    def _elements_before_each(self, edges: Tensor) -> Tensor:
        short_rows = edges.clamp(max=self.cols)
        return ((short_rows * (short_rows + 1)) >> 1) + (edges - short_rows) * self.cols

    def _turned(self, index: Tensor, count: int) -> Tensor:
        return count - 1 - index if self.is_upper else index

    def packed_indices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """For each element of the matrix, its place in the vector, and whether it has one."""
        rows = self._turned(torch.arange(self.rows, device=device), self.rows)
        cols = self._turned(torch.arange(self.cols, device=device), self.cols)
        edges = rows[:, None] + self.edge
        places = self._elements_before_each(edges) + cols - self.skipped
        return self._turned(places, self.length), cols <= edges

    def matrix_indices(self, device: torch.device) -> Tensor:
        """For each element of the vector, its place in the flattened matrix."""
        places = self._turned(torch.arange(self.length, device=device), self.length) + self.skipped
        # The root is rounded to the edge or to one more, and integers then decide between the two.
        edges = (2 * places).double().sqrt().add(0.25).long()
        edges = edges - (((edges * (edges + 1)) >> 1) > places).long()
        in_short_rows = self._elements_before(self.cols)
        if self.skipped + self.length > in_short_rows:  # some rows are cut off by the width
            full_rows = (places - in_short_rows) // self.cols
            edges = torch.where(full_rows < 0, edges, self.cols + full_rows)
        cols = places - self._elements_before_each(edges)
        return self._turned((edges - self.edge) * self.cols + cols, self.rows * self.cols)


def side_of(name: str, length: int, offset: int, is_upper: bool) -> int:
    """Of the square matrix whose triangle has `length` elements."""
    extra = -offset if is_upper else offset  # diagonals beyond the main one
    # Unlike `isqrt`, `sqrt` takes a symbolic length. Its answer is checked in integers below.
    if extra <= 0:
        side = (int(math.sqrt(8 * length + 1)) - 1) // 2 - extra
    elif length <= (extra + 1) ** 2:  # the triangle covers the matrix
        side = int(math.sqrt(length))
    else:
        side = (int(math.sqrt(8 * (length + extra * (extra + 1)) + 1)) - 1) // 2 - extra
    fewer = Triangle(side, side, offset, is_upper).length
    if fewer != length:
        more = Triangle(side + 1, side + 1, offset, is_upper).length
        raise RuntimeError(
            f"{name}: the last dimension has length {length}, which fills no triangle with offset "
            f"{offset}: a {side} x {side} matrix takes {fewer}, "
            f"and a {side + 1} x {side + 1} one takes {more}"
        )
    return side
