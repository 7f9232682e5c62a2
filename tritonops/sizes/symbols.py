"""Takes sizes through PyTorch's fake kernels, which compute on `SymInt`s and not on `Size`s.

A call is made once with a symbol for each size. What the kernels do with them is recorded as a
size formula, which then serves for other calls.
"""

from collections.abc import Sequence
from typing import cast

import torch

from ..compat.symbolic import SymbolicNode
from .algebra import Algebra, Number
from .formula import CallArguments, Expression, Layout, SizeFormula, integers_of, is_layout

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


class Symbols:
    """`values` are the given ones, with a symbol for each size, stride and integer above 1."""

    def __init__(self, values: CallArguments) -> None:
        self._algebra = Algebra(list(integers_of(values)))
        self._count = 0  # of the integers that have been taken
        self.values: CallArguments = tuple(self._symbolic(value) for value in values)

    def formula(self, results: Sequence[float | Symbolic]) -> SizeFormula:
        """It gives these for other calls, and has the guards of all that was done so far."""
        return self._algebra.formula([_number_of(result) for result in results])

    def has_pinned_any(self) -> bool:
        """Whether some code has asked for a symbol's value, as opposed to comparing it."""
        return self._algebra.has_pinned_any

    def _symbolic(self, value: object) -> object:
        if is_layout(value):
            return self._symbolic_layout(value)
        return self._wrapped(self._next_integer()) if type(value) is int else value

    def _next_integer(self) -> Number:
        self._count += 1
        return self._algebra.integer(self._count - 1)

    def _symbolic_layout(self, layout: Layout) -> Layout:
        """A stride that continues a faster dimension is a product, so that views stay views."""
        algebra = self._algebra
        shape = [self._next_integer() for _ in layout.shape]
        strides = [Number.of(1)] * len(shape)
        products = dict[int, Number]()  # size times stride of faster dimensions, by its value
        for dim in sorted(range(len(shape)), key=lambda dim: (layout.strides[dim], -dim)):
            size, stride = layout.shape[dim], layout.strides[dim]
            if size <= 1:  # its stride addresses nothing, but can decide a result's memory format
                strides[dim] = algebra.integer(self._count + dim)
                continue
            strides[dim] = algebra.integer(self._count + dim, products.get(stride))
            products[size * stride] = algebra.apply("mul", shape[dim], strides[dim])
        self._count += len(shape)
        wrapped_shape = tuple(map(self._wrapped, shape))
        return layout._replace(shape=wrapped_shape, strides=tuple(map(self._wrapped, strides)))

    def _wrapped(self, number: Number) -> int | torch.SymInt:
        if self._algebra.is_constant(number):
            return cast(int, number.value)
        return torch.SymInt(_Node(self._algebra, number))  # type: ignore[arg-type]


class _Node(SymbolicNode):
    def __init__(self, algebra: Algebra, number: Number) -> None:
        self.algebra, self.number, self.hint = algebra, number, number.value

    def is_constant(self) -> bool:
        return self.algebra.is_constant(self.number)

    def pin(self) -> None:
        self.algebra.has_pinned_any |= not self.is_constant()
        self.apply("eq", self.wrap(self.hint))

    def wrap(self, value: float) -> "_Node":
        return _Node(self.algebra, Number.of(value))

    def apply(self, function: str, *others: "_Node") -> "_Node":
        operands = self.number, *(other.number for other in others)
        return _Node(self.algebra, self.algebra.apply(function, *operands))


def _node_of(size: Symbolic) -> _Node:
    return cast(_Node, size.node)


def _number_of(size: float | Symbolic) -> Number:
    return _node_of(size).number if isinstance(size, Symbolic) else Number.of(size)


def expression_of(size: Symbolic) -> Expression:
    """Equal for symbols that are known to be equal by now."""
    return _node_of(size).algebra.simplified(_number_of(size))


def example_size(size: float | Symbolic) -> int:
    """As it was in the call that was traced."""
    return cast(int, _node_of(size).hint if isinstance(size, Symbolic) else size)
