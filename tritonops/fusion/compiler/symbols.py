"""Sizes as symbols, so that one trace holds for all calls on which PyTorch takes the same path."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...runtime.plan import Values
from ..capture.fakes import Example

Sizes = Callable[[Values], Values | None]  # from a call's values, or None if a guard fails


def _facts(values: Values) -> Iterator[int]:
    for value in values:
        if isinstance(value, Example):
            yield from value.shape
            yield from (stride * (size > 1) for size, stride in zip(*value[2:], strict=True))
        elif type(value) is int:
            yield value


class Symbols:
    """`values` are the given ones, with a symbol for each size, stride and integer above 1."""

    def __init__(self, values: Values) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.environment = ShapeEnv(duck_shape=False)
        self.facts: list[Any] = []  # what each of `_facts` must equal
        self.free: dict[Any, int] = {}  # the fact that each symbol is
        self.values = [*map(self._value, values)]

    def _value(self, value: Any) -> Any:
        if not isinstance(value, Example):
            return self._fact(value) if type(value) is int else value
        shape = [*map(self._fact, value.shape)]
        strides: list[Any] = [1] * len(shape)
        first, self.facts = len(self.facts), self.facts + [0] * len(shape)
        ends: dict[int, Any] = {}  # the stride that goes on where a faster dimension stops
        for dim in sorted(range(len(shape)), key=lambda dim: (value.strides[dim], -dim)):
            size, stride = value.shape[dim], value.strides[dim]
            if size <= 1:
                strides[dim] = ends.get(stride, 1)
                continue
            strides[dim] = ends[stride] if stride in ends else self._symbol(stride, first + dim)
            self.facts[first + dim] = _expression(strides[dim])
            ends[size * stride] = shape[dim] * strides[dim]
        return value._replace(shape=(*shape,), strides=(*strides,))

    def _fact(self, number: int) -> Any:
        self.facts.append(_expression(symbol := self._symbol(number, len(self.facts))))
        return symbol

    def _symbol(self, number: int, fact: int) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        if not 1 < number < 2**62:
            return number
        source = ConstantSource(f"fact{fact}")
        symbol = self.environment.create_symbol(number, source, DimDynamic.DYNAMIC)
        self.free[symbol] = fact
        return self.environment.create_symintnode(symbol, hint=number, source=source)

    def sizes(self, wanted: Sequence[Any]) -> Sizes:
        """The function that works out these expressions for another call."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
        from torch.utils._sympy.printers import PythonPrinter

        text = PythonPrinter().doprint
        guards = [f"1 < {symbol} < {2**62}" for symbol in self.free]
        guards += [f"facts[{n}] == {text(fact)}" for n, fact in enumerate(self.facts)]
        guards += [f"({text(guard.expr)})" for guard in self.environment.guards]
        sizes = "".join(f"{text(expression)}, " for expression in wanted)
        code = compile(
            f"({sizes}) if {' and '.join([*guards, 'True'])} else None", "<sizes>", "eval"
        )
        names = {str(symbol): fact for symbol, fact in self.free.items()}

        def evaluate(values: Values) -> Any:
            facts = [*_facts(values)]
            known = {name: facts[fact] for name, fact in names.items()}
            try:
                return eval(code, {**SYMPY_INTERP, **known, "facts": facts})
            except ZeroDivisionError:
                return None

        return evaluate


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def example_size(size: Any) -> Any:
    """A size as it was when the graph was traced, or a stand-in if that depended on data."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    expression, hint = size.node.expr, size.node.hint
    return (
        int(expression.subs(dict.fromkeys(expression.free_symbols, 64))) if hint is None else hint
    )
