"""Arithmetic on one kernel's indices. What is not linear in its axes becomes an instruction."""

from collections.abc import Sequence

import torch

from ..codegen import scalars
from ..ir.index import Index, Where, total, value_of
from ..ir.kernel import Check, Compute, Count, Given, Kernel
from ..ir.operations import Cast, operation
from ..ir.scalar_function import ScalarFunction
from ..ir.tiles import INT32_MAX

_QUOTIENT, _REMAINDER, _WRAPPED, _IS_WITHIN, _BOTH = map(
    ScalarFunction,
    (scalars.quotient, scalars.remainder_of, scalars.wrapped, scalars.is_within, scalars.both),
)


class SplitAxis(Exception):
    """An axis has to be two, the faster of them `inner` long. Then an index stays linear."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class NeedsBuffer(Exception):
    """This kernel cannot compute a node where it is wanted, and must read it instead."""


class Indexing:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.rank = kernel, len(kernel.sizes)
        self.ranges: dict[int, int] = {}  # each term of an index lies in `range(ranges[term])`
        self.whole_axes: set[int] = set()  # which must not be split

    def bounds(self, index: Index) -> tuple[int, int]:
        return index.bounds(self.kernel.sizes, self.ranges)

    def count(self, index: Index) -> int:
        return self.kernel.add(Count(index, max(map(abs, self.bounds(index)))))

    def number(self, value: int) -> int:
        """One that comes with the launch, so that other sizes share the code."""
        return self.kernel.add(Given(None, value, -1))

    def call(
        self,
        function: ScalarFunction,
        operands: Sequence[int],
        dtypes: Sequence[torch.dtype],
        result: torch.dtype,
    ) -> int:
        casts = [Cast.to(dtype) for dtype in dtypes]
        return self.kernel.add(Compute(operation(function, casts, result), tuple(operands)))

    def _integer(self, function: ScalarFunction, operands: Sequence[int], length: int) -> Index:
        term = self.call(function, operands, [torch.int64] * len(operands), torch.int64)
        self.ranges[term] = length
        return value_of(term, self.rank)

    def checked(self, index: int, length: int, message: str, mask: int | None) -> int:
        operands = index, self.number(length), *([] if mask is None else [mask])
        term = self.kernel.add(Check(operands, message))
        self.ranges[term] = length
        return term

    def wrapped(self, index: Index, shift: int, length: int) -> Index:
        """`(index - shift) % length`, of an index in `range(length)`."""
        if not shift % length:
            return index
        moved = self.count(index.shifted(-shift % length))
        return self._integer(_WRAPPED, [moved, self.number(length)], length)

    def within(self, index: Index, length: int, outer: int | None) -> int:
        """A mask of where an index is in `range(length)`, inside an `outer` mask."""
        operands = self.count(index), self.number(length)
        mask = self.call(_IS_WITHIN, operands, [torch.int64] * 2, torch.bool)
        return (
            mask if outer is None else self.call(_BOTH, [mask, outer], [torch.bool] * 2, torch.bool)
        )

    def coordinates(self, where: Where, shape: Sequence[int]) -> tuple[Index, ...]:
        if not isinstance(where, Index):
            return where
        fastest_first = []
        for size in reversed(shape[1:]):
            where, coordinate = self._divided(where, size)
            fastest_first.append(coordinate)
        return (where, *reversed(fastest_first)) if shape else ()

    def _divided(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Quotient and remainder."""
        quotient, rest = index.divided(divisor)
        low, high = self.bounds(rest)
        if low >= 0 and high < divisor:
            return quotient, rest
        for axis, stride in enumerate(rest.strides):
            if stride and not divisor % stride and axis not in self.whole_axes:
                inner, size = divisor // abs(stride), self.kernel.sizes[axis]
                if inner < size and not size % inner:
                    raise SplitAxis(axis, inner)
        borrowed = low // divisor  # which leaves no negative number to divide
        high -= borrowed * divisor
        if high > INT32_MAX or divisor > INT32_MAX:
            raise NeedsBuffer
        dividend = self.count(rest.shifted(-borrowed * divisor))
        shift = 31 + (divisor - 1).bit_length()  # exact for every dividend below 2 ** 31
        magic = self.number(-(-(1 << shift) // divisor)), self.number(shift)
        carried = self._integer(_QUOTIENT, [dividend, *magic], high // divisor + 1)
        operands = [dividend, carried.terms[0][0], self.number(divisor)]
        remainder = self._integer(_REMAINDER, operands, divisor)
        return total(borrowed, [(quotient, 1), (carried, 1)], self.rank), remainder
