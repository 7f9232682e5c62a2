"""Pads, pools, upsampling and `unfold`, and their gradients."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import bands
from .bands import Band, Map, Tiles, along, following
from .norms import in_format_of
from .reductions import widened
from .table import decomposes, restates

aten = torch.ops.aten
Ints = Sequence[int]
# From the lengths of an input's last dimensions, the dtype of weights, and the op's settings.
Maps = Callable[..., Sequence[Map]]


def _mapped(x: Tensor, maps: Sequence[Map], like: Tensor) -> Tensor:
    result = widened(x)
    for dim, each in enumerate(maps, x.ndim - len(maps)):
        if each is None:
            return NotImplemented
        result = each(result, dim)
    return in_format_of(like, result)


def _linear(*names: str) -> Callable[[Maps], Maps]:
    """A name ends in its number of dimensions. A gradient's op takes the input or its shape."""

    def register(maps_of: Maps) -> Maps:
        def maps(rank: int, shape: Ints, x: Tensor, settings: Sequence[object]) -> Sequence[Map]:
            return maps_of(shape[-rank:], widened(x).dtype, *settings)

        def forward(x: Tensor, *settings: object, rank: int) -> Tensor:
            if not x.is_floating_point():
                return NotImplemented
            return _mapped(x, maps(rank, x.shape, x, settings), x)

        def pull_back(grad: Tensor, x: Tensor | Ints, *rest: Any, rank: int) -> Tensor:
            if not isinstance(x, Tensor):  # an upsampling's has the sizes of its result and input
                own = maps(rank, rest[0], grad, (x, *rest[1:]))
            else:
                own = maps(rank, x.shape, grad, rest or [grad.shape[-rank:]])
            transposes = [None if each is None else each.transposed() for each in own]
            return _mapped(grad, transposes, x if isinstance(x, Tensor) else grad)

        for name in names:
            rank, op = int(name[-2]), getattr(aten, name).default
            decomposes(op, rank=rank)(forward)
            decomposes(getattr(aten, f"{name}_backward").default, rank=rank)(pull_back)
        return maps_of

    return register


def _margins(lengths: Ints, widths: Ints) -> list[tuple[int, int, int]]:
    return list(zip(lengths, widths[-2::-2], widths[::-2], strict=True))


@_linear("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(lengths: Ints, _: torch.dtype, widths: Ints) -> list[Map]:
    return [*itertools.starmap(bands.reflection, _margins(lengths, widths))]


@_linear("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(lengths: Ints, _: torch.dtype, widths: Ints) -> list[Map]:
    return [*itertools.starmap(bands.replication, _margins(lengths, widths))]


@restates(aten.pad.default)
def pad(x: Tensor, widths: Ints, mode: str, value: float | None) -> Tensor:
    """PyTorch's circular one writes to views."""
    if mode != "circular" or min(widths) < 0:
        return aten.pad(x, widths, mode, value)
    first = x.ndim - len(widths) // 2
    for dim, (length, before, after) in enumerate(_margins(x.shape[first:], widths), first):
        x = torch.cat([x.narrow(dim, length - before, before), x, x.narrow(dim, 0, after)], dim)
    return x.contiguous()


def _for_each(rank: int, *settings: Ints) -> list[tuple[int, ...]]:
    """By dimension."""
    return list(zip(*([*x] * (rank // len(x)) for x in settings), strict=True))


def _window_count(length: int, reach: int, step: int, padding: int, rounds_up: bool) -> int:
    count = (length + 2 * padding - reach + (step - 1) * rounds_up) // step + 1
    return count - 1 if rounds_up and (count - 1) * step >= length + padding else count


@_linear("avg_pool2d", "avg_pool3d")
def average_pool(
    lengths: Ints,
    dtype: torch.dtype,
    sizes: Ints,
    steps: Ints = (),
    padding: Ints = (0,),
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[Map]:
    maps: list[Map] = []
    for length, window in zip(
        lengths, _for_each(len(lengths), sizes, steps or sizes, padding), strict=True
    ):
        size, step, margin = window
        count = _window_count(length, size, step, margin, rounds_up)
        maps.append(
            None if divisor else bands.average(length, count, dtype, window, counts_padding)
        )
    return maps


@_linear("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_pool(lengths: Ints, dtype: torch.dtype, pooled: Ints) -> list[Map]:
    return [bands.adaptive_average(*pair, dtype) for pair in zip(lengths, pooled, strict=True)]


@restates(aten.adaptive_avg_pool2d.default)
def pool_of_images(x: Tensor, pooled: Ints) -> Tensor:
    """Over a whole image, PyTorch's changes its result's strides in place."""
    is_whole = all(size == 1 for size in pooled)
    return x.mean((-2, -1), True) if is_whole else aten.adaptive_avg_pool2d(x, pooled)


@_linear("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def nearest(lengths: Ints, _: torch.dtype, new: Ints, *scales: float | None) -> list[Map]:
    return [bands.nearest(*each, 0.0) for each in itertools.zip_longest(lengths, new, scales)]


@_linear("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d")
def nearest_exact(lengths: Ints, _: torch.dtype, new: Ints, *scales: float | None) -> list[Map]:
    return [bands.nearest(*each, 0.5) for each in itertools.zip_longest(lengths, new, scales)]


@_linear("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def interpolation(
    lengths: Ints, dtype: torch.dtype, new: Ints, aligns: bool, *scales: float | None
) -> list[Map]:
    each = itertools.zip_longest(lengths, new, scales)
    return [bands.linear(length, size, dtype, scale, aligns) for length, size, scale in each]


def _taps(
    x: Tensor, dim: int, length: int, window: Ints, rounds_up: bool
) -> Iterable[tuple[Tensor, Tensor]]:
    """Each window's elements in turn, with their places. Padding repeats the nearest of them."""
    size, step, padding, gap = window
    count = _window_count(length, (size - 1) * gap + 1, step, padding, rounds_up)
    start = torch.arange(count, device=x.device) * step - padding
    if (size, padding, gap) == (step, 0, 1) and count * size <= length:
        return zip(
            Tiles(count, size, length).windows(x, dim).unbind(dim + 1),
            following(start, size),
            strict=True,
        )
    first, last = (gap - 1 - start).clamp(min=0) // gap, (length - 1 - start) // gap
    places = [start + gap * first.clamp(min=n).minimum(last) for n in range(size)]
    return [(x.index_select(dim, own), own) for own in places]


@decomposes(aten.max_pool2d_with_indices.default, rank=2)
@decomposes(aten.max_pool3d_with_indices.default, rank=3)
def max_pool(
    x: Tensor,
    sizes: Ints,
    steps: Ints = (),
    padding: Ints = (0,),
    gaps: Ints = (1,),
    rounds_up: bool = False,
    *,
    rank: int,
) -> tuple[Tensor, Tensor]:
    """A dimension at a time, the last first, so that of equals the earliest wins."""
    if max(sizes) > bands.MOST_TAPS or not x.is_floating_point():
        return NotImplemented
    best, where, stride = x, x.new_zeros(x.shape, dtype=torch.int64), 1
    windows = _for_each(rank, sizes, steps or sizes, padding, gaps)
    for dim, window in reversed(list(enumerate(windows, x.ndim - rank))):
        values, places = (_taps(t, dim, x.shape[dim], window, rounds_up) for t in (best, where))
        for n, ((value, own), (place, _)) in enumerate(zip(values, places, strict=True)):
            place = along(own, x, dim) * stride + (0 if dim == x.ndim - 1 else place)
            if n:
                wins = (value > best) | value.isnan()
                value, place = value.where(wins, best), place.where(wins, where)
            best, where = value, place.expand(value.shape)
        stride *= x.shape[dim]
    return in_format_of(x, best), in_format_of(x, where, torch.int64)


@decomposes(aten.max_pool2d_with_indices_backward.default, rank=2)
@decomposes(aten.max_pool3d_with_indices_backward.default, rank=3)
def max_pool_backward(
    grad: Tensor,
    x: Tensor,
    sizes: Ints,
    steps: Ints,
    padding: Ints,
    gaps: Ints,
    _: bool,
    winners: Tensor,
    *,
    rank: int,
) -> Tensor:
    """Each element asks each window that holds it whether it has won."""
    first, pairs = x.ndim - rank, [(widened(grad), winners)]
    windows = _for_each(rank, sizes, steps or sizes, padding, gaps)
    for dim, (size, step, margin, gap) in enumerate(windows, first):
        count, length = grad.shape[dim], x.shape[dim]
        if (size, margin, gap) == (step, 0, 1) and count * size <= length:
            tiles = Tiles(count, size, length, repeats=True)
            pairs = [(tiles(own, dim), tiles(won, dim)) for own, won in pairs]
            continue
        readers = bands.window_readers(step, margin, (size - 1) * gap + 1)
        each = [(n, n.clamp(0, count - 1)) for n in readers(torch.arange(length, device=x.device))]
        pairs = [
            (own.index_select(dim, n).where(along(n == given, x, dim), 0), won.index_select(dim, n))
            for (own, won), (given, n) in itertools.product(pairs, each)
        ]
    places = torch.arange(math.prod(x.shape[first:]), device=x.device).view(x.shape[first:])
    terms = (own.where(won == places, 0) for own, won in pairs)
    return in_format_of(x, functools.reduce(operator.add, terms))


@decomposes(aten.unfold_backward.default)
def unfold_backward(grad: Tensor, shape: Ints, dim: int, size: int, step: int) -> Tensor:
    if not shape:
        return grad.sum()
    dim %= len(shape)
    count, length = grad.shape[dim], shape[dim]
    readers = bands.window_readers(step, 0, size)
    if size > bands.MOST_TAPS * step:
        return NotImplemented

    def copies(places: Tensor) -> list[Tensor]:
        offsets = [(window, places - window * step) for window in readers(places)]
        return [torch.where(own < size, window * size + own, -1) for window, own in offsets]

    band = Band(length, count * size, lambda rows, _: rows >= 0, copies, copies)
    return band(grad.movedim(-1, dim + 1).flatten(dim, dim + 1), dim).contiguous()


@restates(aten.im2col.default)
def patches(x: Tensor, sizes: Ints, gaps: Ints, padding: Ints, steps: Ints) -> Tensor:
    x = F.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    for size, gap, step in zip(sizes, gaps, steps, strict=True):
        x = x.unfold(x.ndim - 2, (size - 1) * gap + 1, step)[..., ::gap]
    return (
        x.movedim((-2, -1), (-4, -3))
        .flatten(-2)
        .flatten(-4, -2)
        .clone(memory_format=torch.contiguous_format)
    )
