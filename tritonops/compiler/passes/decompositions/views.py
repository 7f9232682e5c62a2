"""Splits, pads and the gradients of views."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...ir.views import bounds
from .positions import positions_along
from .table import decomposes

aten = torch.ops.aten


@decomposes(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = list(itertools.accumulate(sizes, initial=0))
    if ends[-1] != x.shape[dim]:
        return NotImplemented
    return [aten.slice(x, dim, *pair) for pair in itertools.pairwise(ends)]


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    if size <= 0:
        return NotImplemented
    count = max(1, int((x.shape[dim] + size - 1) // size))
    return split_with_sizes(x, [*[size] * (count - 1), x.shape[dim] - size * (count - 1)], dim)


@decomposes(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, n) for n in range(x.shape[dim])]


@decomposes(aten.repeat.default)
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = list(zip(counts, [*[1] * (len(counts) - x.ndim), *x.shape], strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    spread = spread.expand([n for pair in pairs for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([a * b for a, b in pairs])


@decomposes(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not x.numel():
        return x.clone()
    return NotImplemented if dims else x.reshape(-1).roll(shifts, [0]).view(x.shape)


@decomposes(aten.constant_pad_nd.default)
def pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for n in range(len(widths) // 2):
        dim, ends = x.ndim - 1 - n, widths[2 * n : 2 * n + 2]
        before, after = (
            x.new_full((*x.shape[:dim], end if end > 0 else 0, *x.shape[dim + 1 :]), value)
            for end in ends
        )
        first, last = (-end if end < 0 else 0 for end in ends)
        x = torch.cat([before, aten.slice(x, dim, first, x.shape[dim] - last), after], dim)
    return x


@decomposes(aten.slice_scatter.default)
def slice_scatter(
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    dim, (first, last) = dim % x.ndim, bounds(x.shape[dim], start, end)
    if step != 1 and x.shape[dim] == step * part.shape[dim] and first < step:
        lanes = x.unflatten(dim, (part.shape[dim], step))
        return select_scatter(lanes, part, dim + 1, first).flatten(dim, dim + 1)
    if step != 1 and part.shape[dim]:
        offsets = positions_along(x, dim) - first
        is_inside = (offsets >= 0) & (offsets < last - first) & (offsets % step == 0)
        places = (offsets.view(-1) // step).clamp(0, part.shape[dim] - 1)
        return torch.where(is_inside, part.index_select(dim, places), x)
    return torch.cat(
        [aten.slice(x, dim, 0, first), part.to(x.dtype), aten.slice(x, dim, last)], dim
    )


@decomposes(aten.select_scatter.default)
def select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    index = index + x.shape[dim] if index < 0 else index
    return slice_scatter(x, part.unsqueeze(dim % x.ndim), dim, index, index + 1)


@decomposes(aten.slice_backward.default, scatter=slice_scatter)
@decomposes(aten.select_backward.default, scatter=select_scatter)
@decomposes(aten.diagonal_backward.default, scatter=torch.diagonal_scatter)
def among_zeros(
    grad: Tensor, sizes: Sequence[int], *where: int, scatter: Callable[..., Tensor]
) -> Tensor:
    return scatter(grad.new_zeros(sizes), grad, *where)


@decomposes(aten.view.dtype)
def reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Between widths. The lowest bits come first, on every GPU."""
    if x.itemsize == dtype.itemsize or x.is_complex() or dtype.is_complex:
        return NotImplemented
    if not x.ndim or x.stride(-1) != 1 or x.shape[-1] * x.itemsize % dtype.itemsize:
        return NotImplemented
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits, wanted = x.view(integers[x.itemsize]), integers[dtype.itemsize]
    if x.itemsize > dtype.itemsize:
        parts = [(bits >> 8 * n).to(wanted) for n in range(0, x.itemsize, dtype.itemsize)]
        return torch.stack(parts, -1).flatten(-2).view(dtype)
    count, width = dtype.itemsize // x.itemsize, 8 * x.itemsize
    parts = [(bits[..., n::count].to(wanted) & 2**width - 1) << width * n for n in range(count)]
    return functools.reduce(torch.bitwise_or, parts).view(dtype)
