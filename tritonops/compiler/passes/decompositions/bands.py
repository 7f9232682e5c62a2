"""Linear maps along one dimension, in which each element comes of a few neighbours.

Pads, average pools and upsampling are such *bands*, and their gradients are the transposes. Both
ways gather, so that neither needs atomics.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_TAPS = 16  # along one dimension
MOST_UNROLLED = 4  # of a tile's terms. More are a reduction

Places = Callable[[Tensor], Sequence[Tensor]]


def along(line: Tensor, x: Tensor, dim: int) -> Tensor:
    return line.view(-1, *[1] * (x.ndim - 1 - dim))


def following(first: Tensor, count: int) -> list[Tensor]:
    return [first + n for n in range(count)]


class Band(NamedTuple):
    """A matrix of (`length`, `source_length`). Places may be out of range, but must not repeat."""

    length: int
    source_length: int
    entry: Callable[[Tensor, Tensor], Tensor]  # at some rows and columns. Bools stand for 0 and 1
    columns: Places  # where each row may have entries
    rows: Places  # and each column

    def transposed(self) -> "Band":
        def entry(rows: Tensor, columns: Tensor) -> Tensor:
            return self.entry(columns, rows)

        return Band(self.source_length, self.length, entry, self.rows, self.columns)

    def __call__(self, x: Tensor, dim: int) -> Tensor:
        rows, terms = torch.arange(self.length, device=x.device), []
        for columns in self.columns(rows):
            inside = columns.clamp(0, self.source_length - 1)
            entry, term = along(self.entry(rows, inside), x, dim), x.index_select(dim, inside)
            term = term * entry if entry.is_floating_point() else term
            terms.append(term.masked_fill((entry == 0) | along(inside != columns, x, dim), 0))
        return functools.reduce(operator.add, terms)


class Tiles(NamedTuple):
    """A band whose windows lie side by side. It needs no gather, and so keeps wide accesses."""

    number: int  # of windows
    size: int
    whole: int  # the length that they lie in
    factor: int = 1  # which divides
    repeats: bool = False  # each element over its window. Otherwise it sums each window

    def transposed(self) -> "Tiles":
        return self._replace(repeats=not self.repeats)

    def windows(self, x: Tensor, dim: int) -> Tensor:
        return x.narrow(dim, 0, self.number * self.size).unflatten(dim, (self.number, self.size))

    def __call__(self, x: Tensor, dim: int) -> Tensor:
        if self.repeats:
            shape = *x.shape[: dim + 1], self.size, *x.shape[dim + 1 :]
            x = x.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)
            if (rest := self.whole - self.number * self.size) > 0:
                x = F.pad(x, [*[0] * (2 * (x.ndim - 1 - dim) + 1), rest])
        elif self.size > MOST_UNROLLED:
            x = self.windows(x, dim).sum(dim + 1)
        else:
            x = functools.reduce(operator.add, self.windows(x, dim).unbind(dim + 1))
        return x if self.factor == 1 else x / self.factor


Map = Band | Tiles | None  # None if it would have too many taps


def _ceiling(a: int, b: int) -> int:
    return int((a + b - 1) // b)


def window_readers(step: int, padding: int, reach: int) -> Places:
    """The windows that may hold each place."""
    count = _ceiling(reach, step)
    return lambda places: following((places + padding) // step - (count - 1), count)


def average(
    length: int,
    pooled: int,
    dtype: torch.dtype,
    window: Sequence[int],
    counts_padding: bool,
) -> Map:
    """The window has a size, a step and padding."""
    size, step, padding = window
    if size == step and not padding and pooled * size <= length:
        return Tiles(pooled, size, length, size)

    def entry(windows: Tensor, places: Tensor) -> Tensor:
        start, margin = windows * step - padding, padding if counts_padding else 0
        is_inside = (start <= places) & (places < start + size)
        count = (start + size).clamp(max=length + margin) - start.clamp(min=-margin)
        return is_inside / count.to(dtype)

    def columns(windows: Tensor) -> list[Tensor]:
        return following(windows * step - padding, size)

    rows = window_readers(step, padding, size)
    return Band(pooled, length, entry, columns, rows) if size <= MOST_TAPS else None


def adaptive_average(length: int, pooled: int, dtype: torch.dtype) -> Map:
    if length % pooled == 0:
        return Tiles(pooled, length // pooled, length, length // pooled)

    def entry(windows: Tensor, places: Tensor) -> Tensor:
        start, end = windows * length // pooled, ((windows + 1) * length + pooled - 1) // pooled
        return ((start <= places) & (places < end)) / (end - start).to(dtype)

    def overlapping(own: int, other: int) -> Places:
        return lambda places: following(places * other // own, _ceiling(other, own) + 1)

    if max(_ceiling(length, pooled), _ceiling(pooled, length)) >= MOST_TAPS:
        return None
    return Band(pooled, length, entry, overlapping(pooled, length), overlapping(length, pooled))


def _selection(
    length: int, source_length: int, source: Callable[[Tensor], Tensor], rows: Places
) -> Band:
    return Band(length, source_length, lambda a, b: source(a) == b, lambda a: [source(a)], rows)


def reflection(length: int, before: int, after: int) -> Band:
    def source(places: Tensor) -> Tensor:
        return length - 1 - (length - 1 - (places - before).abs()).abs()

    def rows(places: Tensor) -> list[Tensor]:
        early = torch.where(places > 0, before - places, -1)
        late = torch.where(places < length - 1, before + 2 * (length - 1) - places, -1)
        return [early, places + before, late]

    return _selection(before + length + after, length, source, rows)


def replication(length: int, before: int, after: int) -> Map:
    count = int(1 + (before + after if length == 1 else max(before, after, 0)))

    def rows(places: Tensor) -> list[Tensor]:
        return following(torch.where(places > 0, places + before, 0), count)

    band = _selection(
        before + length + after, length, lambda places: (places - before).clamp(0, length - 1), rows
    )
    return band if count <= MOST_TAPS else None


def _ratio(places: Tensor, dtype: torch.dtype, old: int, new: int, scale: float | None) -> Tensor:
    """Of lengths before and after upsampling, rounded as PyTorch's kernels round it."""
    if scale:
        return places.new_full((), 1 / scale, dtype=dtype)
    return places.new_full((), old, dtype=dtype) / (new if new > 0 else 1)


def _reach(count: int, old: int, new: int, scale: float | None) -> int:
    """How many new places lie among `count` old ones."""
    return math.ceil(count * scale) if scale else _ceiling(count * new, old)


def nearest(length: int, new: int, scale: float | None, shift: float) -> Map:
    for size in (1, 2, 4, 8):  # whose ratios are exact
        if new == size * length and scale in (None, size):
            return Tiles(length, size, new, repeats=True)

    def source(places: Tensor) -> Tensor:
        ratio = _ratio(places, torch.float32, length, new, scale)
        return ((places + shift).float() * ratio).long().clamp(max=length - 1)

    def rows(places: Tensor) -> list[Tensor]:
        first = places / _ratio(places, torch.float32, length, new, scale) - shift
        return following(first.floor().long(), count)

    count, is_covered = _reach(1, length, new, scale) + 2, not scale or new <= length * scale
    return _selection(new, length, source, rows) if is_covered and count <= MOST_TAPS else None


def linear(length: int, new: int, dtype: torch.dtype, scale: float | None, aligns: bool) -> Map:
    if new == length:
        return Tiles(length, 1, new, repeats=True)
    if length == 1:
        return Tiles(1, new, new, repeats=True)
    spans, shift = ((length - 1, new - 1, None), 0.0) if aligns else ((length, new, scale), 0.5)

    def between(places: Tensor) -> tuple[Tensor, Tensor]:
        """The source before each, and the share of the next."""
        exact = ((places.to(dtype) + shift) * _ratio(places, dtype, *spans) - shift).clamp(min=0)
        first = exact.long().clamp(max=length - 1)
        return first, torch.where(first < length - 1, exact - first, 0)

    def entry(places: Tensor, sources: Tensor) -> Tensor:
        first, share = between(places)
        return (sources == first) * (1 - share) + (sources == first + 1) * share

    def rows(sources: Tensor) -> list[Tensor]:
        before = (sources.to(dtype) - 1 + shift) / _ratio(sources, dtype, *spans) - shift
        return following((before.floor().long() + 1).clamp(min=0), count)

    count, is_covered = max(_reach(2, *spans), 1), aligns or not scale or new <= length * scale
    band = Band(new, length, entry, lambda places: following(between(places)[0], 2), rows)
    return band if is_covered and count <= MOST_TAPS else None
