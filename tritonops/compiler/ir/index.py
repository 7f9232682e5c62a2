"""An index: an integer at each point of a kernel's axes.

It is linear in the axes, plus multiples of instructions' values. Those carry all that is not
linear: a quotient, a remainder, or an index that was loaded.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...strides import contiguous_strides


class Index(NamedTuple):
    start: int
    strides: tuple[int, ...]  # for each axis
    terms: tuple[tuple[int, int], ...] = ()  # an instruction, and the factor of its value

    @property
    def instructions(self) -> tuple[int, ...]:
        return tuple([instruction for instruction, _ in self.terms])

    def bounds(self, sizes: Sequence[int], ranges: Mapping[int, int] = {}) -> tuple[int, int]:
        """Its least and greatest values. A term's instruction lies in `range(ranges[it])`."""
        reaches = [stride * (size - 1) for stride, size in zip(self.strides, sizes, strict=True)]
        reaches += [factor * (ranges[term] - 1) for term, factor in self.terms]
        low, high = sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0)
        return self.start + low, self.start + high

    def shifted(self, amount: int) -> "Index":
        return self._replace(start=self.start + amount)

    def split(self, axis: int, inner: int) -> "Index":
        before, stride, after = self.strides[:axis], self.strides[axis], self.strides[axis + 1 :]
        return self._replace(strides=(*before, stride * inner, stride, *after))

    def over(self, axes: Iterable[int | None]) -> "Index":
        """With these axes, of which None is a new one."""
        return self._replace(strides=tuple([0 if n is None else self.strides[n] for n in axes]))

    def divided(self, divisor: int) -> tuple["Index", "Index"]:
        """A quotient, of all that divides evenly, and a rest, which may exceed the divisor."""
        quotient = Index(
            self.start // divisor,
            tuple([0 if stride % divisor else stride // divisor for stride in self.strides]),
            tuple((term, by // divisor) for term, by in self.terms if not by % divisor),
        )
        rest = Index(
            self.start % divisor,
            tuple([stride if stride % divisor else 0 for stride in self.strides]),
            tuple((term, by) for term, by in self.terms if by % divisor),
        )
        return quotient, rest


Where = tuple[Index, ...] | Index  # a coordinate for each dimension, or a contiguous offset


def constant(value: int, rank: int) -> Index:
    return Index(value, (0,) * rank)


def value_of(instruction: int, rank: int) -> Index:
    return Index(0, (0,) * rank, ((instruction, 1),))


def along(axes: Sequence[int], sizes: Sequence[int]) -> Index:
    """Counts through these axes, the last of them fastest."""
    strides = dict(zip(axes, contiguous_strides([sizes[axis] for axis in axes]), strict=True))
    return Index(0, tuple([strides.get(axis, 0) for axis in range(len(sizes))]))


def total(start: int, parts: Iterable[tuple[Index, int]], rank: int) -> Index:
    """Of indices, each times a factor."""
    strides, terms = [0] * rank, list[tuple[int, int]]()
    for part, factor in parts:
        if factor:
            start += part.start * factor
            strides = [a + b * factor for a, b in zip(strides, part.strides, strict=True)]
            terms += [(term, by * factor) for term, by in part.terms]
    return Index(start, tuple(strides), tuple(terms))


def flattened(where: Where, shape: Sequence[int], rank: int) -> Index:
    if isinstance(where, Index):
        return where
    return total(0, zip(where, contiguous_strides(shape), strict=True), rank)
