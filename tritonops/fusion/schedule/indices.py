"""Coordinates as linear functions of a kernel's axes, and the changes of axes that keep them so."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...strides import contiguous_strides


class Linear(NamedTuple):
    start: int
    strides: tuple[int, ...]  # for each axis
    picks: tuple[tuple[int, int], ...] = ()  # (node, stride), for a coordinate that is data

    def bounds(self, sizes: Sequence[int]) -> tuple[int, int]:
        """Its least and greatest values, picks aside."""
        reaches = [stride * (size - 1) for stride, size in zip(self.strides, sizes, strict=True)]
        low, high = sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0)
        return self.start + low, self.start + high

    def split(self, axis: int, inner: int) -> "Linear":
        before, stride, after = self.strides[:axis], self.strides[axis], self.strides[axis + 1 :]
        return self._replace(strides=(*before, stride * inner, stride, *after))

    def from_point(self, axis: int, point: int) -> "Linear":
        return self._replace(start=self.start + point * self.strides[axis])

    def over(self, axes: Iterable[int | None]) -> "Linear":
        """With these axes, of which None is a new one."""
        return self._replace(strides=(*[0 if n is None else self.strides[n] for n in axes],))


Index = tuple[Linear, ...] | Linear  # a coordinate for each dimension, or a contiguous offset


class Split(Exception):
    """An axis has to be two, the faster of them `inner` long."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class NotLinear(Exception):
    pass


def constant(value: int, rank: int) -> Linear:
    return Linear(value, (0,) * rank)


def along(axes: Sequence[int], sizes: Sequence[int]) -> Linear:
    """Counts through these axes, the last of them fastest."""
    strides = dict(zip(axes, contiguous_strides([sizes[axis] for axis in axes]), strict=True))
    return Linear(0, (*[strides.get(axis, 0) for axis in range(len(sizes))],))


def total(start: int, terms: Iterable[tuple[Linear, int]], rank: int) -> Linear:
    """Of coordinates, each times a factor."""
    strides, picks = [0] * rank, list[tuple[int, int]]()
    for term, factor in terms:
        if factor:
            start += term.start * factor
            strides = [a + b * factor for a, b in zip(strides, term.strides, strict=True)]
            picks += [(node, stride * factor) for node, stride in term.picks]
    return Linear(start, (*strides,), (*picks,))


def flattened(index: Index, shape: Sequence[int], rank: int) -> Linear:
    if isinstance(index, Linear):
        return index
    return total(0, zip(index, contiguous_strides(shape), strict=True), rank)


def coordinates(
    index: Index, shape: Sequence[int], sizes: Sequence[int], ranges: Mapping[int, int]
) -> tuple[Linear, ...]:
    """`ranges` bound the picks."""
    if not isinstance(index, Linear):
        return index
    found: list[Linear] = []
    for size in reversed(shape[1:]):
        index, own = _divided(index, size, sizes, ranges)
        found.append(own)
    return (index, *reversed(found)) if shape else ()


def _divided(
    x: Linear, by: int, sizes: Sequence[int], ranges: Mapping[int, int]
) -> tuple[Linear, Linear]:
    """Quotient and remainder."""
    quotient = Linear(
        x.start // by,
        (*[0 if stride % by else stride // by for stride in x.strides],),
        (*[(node, stride // by) for node, stride in x.picks if not stride % by],),
    )
    rest = Linear(
        x.start % by,
        (*[stride if stride % by else 0 for stride in x.strides],),
        (*[(node, stride) for node, stride in x.picks if stride % by],),
    )
    low, high = rest.bounds(sizes)
    if low >= 0 and high + sum(stride * (ranges[node] - 1) for node, stride in rest.picks) < by:
        return quotient, rest
    for axis, stride in enumerate(rest.strides):
        if stride and not by % stride:
            inner = by // abs(stride)
            if inner < sizes[axis] and not sizes[axis] % inner:
                raise Split(axis, inner)
    raise NotLinear
