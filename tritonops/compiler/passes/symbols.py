"""Sizes as symbols, so that one trace holds for all calls on which PyTorch takes the same path."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch

from ...compat.tracers import python_text, symbol_source
from ...runtime.plan import Values
from ...sizes import Size as TracedSize
from ..ir.tensors import TensorSpec

Size = int | torch.SymInt
Sizes = Callable[[Values], Values | None]  # from a call's values, or None if a guard fails


def _integers(values: Values) -> Iterator[int]:
    for value in values:
        if isinstance(value, TensorSpec):
            yield from value.shape
            yield from (
                stride * (size > 1) for size, stride in zip(value.shape, value.strides, strict=True)
            )
        elif type(value) is int or isinstance(value, TracedSize):
            yield cast(int, value)


class Symbols:
    """`values` are the given ones, with a symbol for each size, stride and integer above 1."""

    def __init__(self, values: Values) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.environment = ShapeEnv(duck_shape=False)
        self.integers: list[object] = []  # what each of `_integers` must equal
        self.free: dict[object, int] = {}  # the place of each symbol among the integers
        self.values: Values = tuple(map(self._value, values))

    def _value(self, value: object) -> object:
        if not isinstance(value, TensorSpec):
            return self._integer(value) if type(value) is int else value
        shape = list(map(self._integer, value.shape))
        strides: list[Size] = [1] * len(shape)
        first, self.integers = len(self.integers), self.integers + [0] * len(shape)
        ends: dict[int, Size] = {}  # the stride that goes on where a faster dimension stops
        for dim in sorted(range(len(shape)), key=lambda dim: (value.strides[dim], -dim)):
            size, stride = value.shape[dim], value.strides[dim]
            if size <= 1:
                strides[dim] = ends.get(stride, 1)
                continue
            strides[dim] = ends[stride] if stride in ends else self._symbol(stride, first + dim)
            self.integers[first + dim] = expression_of(strides[dim])
            ends[size * stride] = shape[dim] * strides[dim]
        return value._replace(shape=tuple(shape), strides=tuple(strides))  # type: ignore[arg-type]

    def _integer(self, number: int) -> Size:
        self.integers.append(expression_of(symbol := self._symbol(number, len(self.integers))))
        return symbol

    def _symbol(self, number: int, place: int) -> Size:
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        if not 1 < number < 2**62:
            return number
        source = symbol_source(f"integer{place}")
        symbol = self.environment.create_symbol(number, source, DimDynamic.DYNAMIC)
        self.free[symbol] = place
        return self.environment.create_symintnode(symbol, hint=number, source=source)

    def sizes(self, wanted: Sequence[object]) -> Sizes:
        """The function that works out these expressions for another call."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        guards = [f"1 < {symbol} < {2**62}" for symbol in self.free]
        guards += [
            f"integers[{n}] == {python_text(integer)}" for n, integer in enumerate(self.integers)
        ]
        guards += [f"({python_text(guard.expr)})" for guard in self.environment.guards]
        results = "".join(f"{python_text(expression)}, " for expression in wanted)
        code = compile(
            f"({results}) if {' and '.join([*guards, 'True'])} else None", "<sizes>", "eval"
        )
        names = {str(symbol): place for symbol, place in self.free.items()}

        def evaluate(values: Values) -> Values | None:
            integers = list(_integers(values))
            known = {name: integers[place] for name, place in names.items()}
            try:
                return eval(code, {**SYMPY_INTERP, **known, "integers": integers})  # type: ignore[no-any-return]
            except ZeroDivisionError:
                return None

        return evaluate


def expression_of(size: Size) -> object:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def example_size(size: Any) -> Any:
    """A size as it was when the graph was traced, or a stand-in if that depended on data."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    expression, hint = size.node.expr, size.node.hint
    return (
        int(expression.subs(dict.fromkeys(expression.free_symbols, 64))) if hint is None else hint
    )
