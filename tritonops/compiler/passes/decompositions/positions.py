"""Ops whose results depend on where an element lies."""

import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from .table import decomposes

aten = torch.ops.aten


def positions_along(x: Tensor, dim: int) -> Tensor:
    """Along one dimension, to be broadcast."""
    line = torch.arange(x.shape[dim], device=x.device)
    return line.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


@decomposes(aten.arange.start, aten.arange.start_step)
def arange(
    start: float,
    end: float,
    step: float = 1,
    *,
    dtype: torch.dtype | None = None,
    **options: object,
) -> Tensor:
    is_whole = not any(isinstance(x, float | torch.SymFloat) for x in (start, end, step))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    places = aten.arange.default(count, **options)
    values = (places if is_whole else places.double()) * step + start
    return values.to(dtype or (torch.int64 if is_whole else torch.get_default_dtype()))


@decomposes(aten.arange.default)
def arange_to(end: float, *, dtype: torch.dtype | None = None, **options: object) -> Tensor:
    return arange(0, end, 1, dtype=dtype, **options) if isinstance(end, float) else NotImplemented


@decomposes(aten.linspace.default)
def linspace(
    start: float, end: float, steps: int, *, dtype: torch.dtype | None = None, **options: object
) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    if not (dtype := dtype or torch.get_default_dtype()).is_floating_point:
        return NotImplemented
    places = aten.arange.default(steps, **options)
    first, last = (places.new_full((), x, dtype=torch.float64) for x in (start, end))
    step = (last - first) / (steps - 1 if steps > 1 else 1)
    is_early = places * 2 < steps
    return torch.where(is_early, first + step * places, last - step * (steps - 1 - places)).to(
        dtype
    )


@decomposes(aten.logspace.default)
def logspace(
    start: float,
    end: float,
    steps: int,
    base: float = 10.0,
    *,
    dtype: torch.dtype | None = None,
    **options: object,
) -> Tensor:
    if not (dtype := dtype or torch.get_default_dtype()).is_floating_point:
        return NotImplemented
    return (base ** linspace(start, end, steps, dtype=torch.float64, **options)).to(dtype)


@decomposes(aten.tril.default, keeps=operator.le)
@decomposes(aten.triu.default, keeps=operator.ge)
def triangle(x: Tensor, diagonal: int = 0, *, keeps: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """PyTorch's own takes a 64-bit difference for each element."""
    if x.ndim < 2:
        return NotImplemented
    rows, columns = (positions_along(x, dim) for dim in (-2, -1))
    if x.shape[-2] + x.shape[-1] + abs(diagonal) < 2**31:
        rows, columns = rows.int(), columns.int()
    return x.masked_fill(~keeps(columns, rows + diagonal), 0).contiguous()


@decomposes(aten.diagonal_scatter.default)
def diagonal_scatter(
    x: Tensor, part: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """PyTorch's own decomposition writes to a view, which no kernel follows."""
    if part.shape != x.diagonal(offset, dim1, dim2).shape:
        return NotImplemented
    moved = x.movedim((dim1, dim2), (-2, -1))
    line = part.to(x.dtype)
    if line.shape[-1] != moved.shape[-2 if offset >= 0 else -1]:
        places = torch.arange(moved.shape[-2 if offset >= 0 else -1], device=x.device)
        line = line[..., places.clamp(max=line.shape[-1] - 1)]
    is_on = positions_along(moved, -1) - positions_along(moved, -2) == offset
    updated = torch.where(is_on, line.unsqueeze(-1 if offset >= 0 else -2), moved)
    return aten.copy(x, updated.movedim((-2, -1), (dim1, dim2)))


@decomposes(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """With an offset, PyTorch's own would take a second kernel."""
    shape, rank = list(x.shape[:-1]), x.ndim + 1
    for dim in sorted((dim1 % rank, dim2 % rank)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return diagonal_scatter(x.new_zeros(shape), x, offset, dim1, dim2)
