"""Take sizes through PyTorch's fake kernels, which compute on `SymInt`s and not on `Size`s.

A call is made once with a symbol for each size. PyTorch answers with SymPy expressions and guards.
Computing those on `Size`s records them in the caller's size program, like any other arithmetic.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeGuard, cast

import torch

from ..compat.tracers import symbol_source
from ..refusals import Unsupported
from ..strides import is_dense
from .program import Size

Values = tuple[Any, ...]
Sizes = Callable[[Values], Values | None]  # from a call's values, or None if a guard fails
Integer = int | torch.SymInt
_Formula = Callable[[Sequence[int]], Any]  # from a call's integers, as `_integers` lists them

_LIMIT = 2**62  # an integer from here on means "to the end", as in a slice, and is no size


class _Layout(Protocol):
    """The part of a `TensorSpec` that matters here."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def _replace(self, shape: tuple[Integer, ...], strides: tuple[Integer, ...]) -> Self: ...


def _is_layout(value: object) -> TypeGuard[_Layout]:
    return isinstance(value, tuple) and hasattr(value, "strides")


def _integers(values: Values) -> Iterator[int]:
    """Each size, stride and integer. The stride of a dimension of size 1 means nothing, so is 0."""
    for value in values:
        if _is_layout(value):
            yield from value.shape
            for size, stride in zip(value.shape, value.strides, strict=True):
                yield stride if size > 1 else 0
        elif type(value) is int or isinstance(value, Size):
            yield cast(int, value)


class Symbols:
    """`values` are the given ones, with a symbol for each size, stride and integer above 1."""

    def __init__(self, values: Values) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.environment = ShapeEnv(duck_shape=False)
        self._expressions: list[object] = []  # what each of `_integers` must equal
        self._positions: dict[object, int] = {}  # of each symbol among those integers
        self.values: Values = tuple(self._symbolic(value) for value in values)

    def sizes(self, wanted: Sequence[object]) -> Sizes:
        """The function that computes these expressions for another call.

        That call's values may hold `Size`s, whose program then gains PyTorch's guards.
        """
        free = list(self._positions.values())
        expected = [self._formula(expression) for expression in self._expressions]
        guards = [self._formula(guard.expr) for guard in self.environment.guards]
        results = [self._formula(expression) for expression in wanted]

        def holds(integers: Sequence[int]) -> bool:
            return (
                all(1 < integers[n] < _LIMIT for n in free)
                and all(integers[n] == formula(integers) for n, formula in enumerate(expected))
                and all(guard(integers) for guard in guards)
            )

        def evaluate(values: Values) -> Values | None:
            integers = list(_integers(values))
            try:
                return tuple(result(integers) for result in results) if holds(integers) else None
            except ZeroDivisionError:
                return None

        return evaluate

    def _symbolic(self, value: object) -> object:
        if _is_layout(value):
            return self._symbolic_layout(value)
        return self._symbolic_integer(value) if type(value) is int else value

    def _symbolic_layout(self, layout: _Layout) -> _Layout:
        """A stride that continues a faster dimension is a product, so that views stay views."""
        shape = [self._symbolic_integer(size) for size in layout.shape]
        strides: list[Integer] = [1] * len(shape)
        first = len(self._expressions)
        self._expressions += [0] * len(shape)
        products: dict[int, Integer] = {}  # size times stride of faster dimensions, by its value
        for dim in sorted(range(len(shape)), key=lambda dim: (layout.strides[dim], -dim)):
            size, stride = layout.shape[dim], layout.strides[dim]
            if size <= 1:
                strides[dim] = products.get(stride, 1)
                continue
            if stride in products:
                strides[dim] = products[stride]
            else:
                strides[dim] = self._symbol(stride, first + dim)
            self._expressions[first + dim] = expression_of(strides[dim])
            products[size * stride] = shape[dim] * strides[dim]
        return layout._replace(shape=tuple(shape), strides=tuple(strides))

    def _symbolic_integer(self, number: int) -> Integer:
        symbol = self._symbol(number, len(self._expressions))
        self._expressions.append(expression_of(symbol))
        return symbol

    def _symbol(self, number: int, position: int) -> Integer:
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        if not 1 < number < _LIMIT:
            return number
        source = symbol_source(f"integer{position}")
        symbol = self.environment.create_symbol(number, source, DimDynamic.DYNAMIC)
        self._positions[symbol] = position
        return self.environment.create_symintnode(symbol, hint=number, source=source)

    def _formula(self, expression: Any) -> _Formula:
        """A SymPy expression, or a plain number, as a function of a call's integers."""
        if isinstance(expression, int | float):
            return lambda _: expression
        if expression in self._positions:
            return operator.itemgetter(self._positions[expression])
        if not expression.args:
            return self._formula(_constant(expression))
        kind = type(expression).__name__
        if kind == "Piecewise":
            cases = [(self._formula(x), self._formula(when)) for x, when in expression.args]
            return lambda integers: next(x(integers) for x, when in cases if when(integers))
        operands = [self._formula(argument) for argument in expression.args]
        if kind in _SHORT_CIRCUITS:
            combine = _SHORT_CIRCUITS[kind]
            return lambda integers: combine(operand(integers) for operand in operands)
        function = _function(kind)
        return lambda integers: function(*[operand(integers) for operand in operands])


def _constant(expression: Any) -> float:
    if expression.is_Symbol:
        raise Unsupported("a size that depends on data")
    if expression.is_Boolean:
        return bool(expression)
    return int(expression) if expression.is_Integer else float(expression)


def _function(kind: str) -> Callable[..., object]:
    name = kind.removeprefix("OpaqueUnaryFn_")
    function = _FUNCTIONS.get(kind) if name == kind else getattr(math, name, None)
    if function is None:
        raise Unsupported(f"a size that is computed with {kind}")
    return function


def _dense_indicator(*integers: int) -> int:
    rank = len(integers) // 2
    return int(is_dense(integers[:rank], integers[rank:]))


# By the names of SymPy's and PyTorch's classes. What stops early asks for fewer guards.
_SHORT_CIRCUITS = {"And": all, "Or": any}
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["floor", "FloorToInt"], math.floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], math.ceil),
    **dict.fromkeys(["RoundToInt", "RoundDecimal"], round),
    "TruncToInt": math.trunc,
    "ToFloat": float,
    "Abs": abs,
    "Max": max,
    "Min": min,
    "Not": operator.not_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "IsNonOverlappingAndDenseIndicator": _dense_indicator,
}


def expression_of(size: Integer) -> object:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def example_size(size: Any) -> Any:
    """A size as it was when the graph was traced. One that depended on data has 64 for a symbol."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.hint is not None:
        return size.node.hint
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 64)))
