"""A chunk's piece of a tensor, and a whole gradient from those of its pieces."""

import torch
from torch import Tensor

from .sizes import RowRange


def piece_of(x: Tensor, rows: RowRange) -> Tensor:
    """A view of its rows in the chunk. A dimension that broadcasts stays as it is."""
    pairs = zip(rows.slices, x.shape, strict=False)
    return x[tuple(slice(None) if size == 1 else part for part, size in pairs)]


class GradientSum:
    """The gradient of one input. `leading` is the shape of the rows, if the input is cut by them.

    Where several chunks add to an element, the sum is in float32, so that it is rounded once.
    """

    def __init__(self, input: Tensor, leading: torch.Size | None) -> None:
        self.input, self.is_by_row = input, leading is not None
        self.is_shared = input.shape[:-1] != leading
        self.total: Tensor | None = None

    def add(self, rows: RowRange, grad: Tensor) -> None:
        if self.total is None:
            self.total = self._new_total(grad)
        piece = piece_of(self.total, rows) if self.is_by_row else self.total
        if self.is_shared:
            piece.add_(grad)
        else:
            piece.copy_(grad)

    def finish(self) -> Tensor | None:
        total, self.total = self.total, None
        return None if total is None else total.to(self.input.dtype)

    def _new_total(self, grad: Tensor) -> Tensor:
        if not self.is_shared:
            return grad.new_empty(self.input.shape, dtype=self.input.dtype)
        dtype = torch.promote_types(self.input.dtype, torch.float32)
        return grad.new_zeros(self.input.shape, dtype=dtype)
