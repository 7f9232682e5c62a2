"""Float arguments while a function is traced.

PyTorch is handed a marker value for each use, which is then found again in the graph. Arithmetic
among them is kept, to be redone on each call. Any other use pins the arguments to their values.
"""

import builtins
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..launcher.plan import Values

Formula = Callable[[Values], float]


class Variables:
    """Those of one trace. The ones that depend on the argument `moved` get other markers."""

    def __init__(self, args: Values, moved: int | None) -> None:
        self.args, self.moved = args, moved
        self.pinned: set[int] = set()
        self.used: list[Variable] = []
        self.markers: dict[float, int] = {}  # → the variable's place among those used

    def stand_ins(self, args: Sequence[Any], free: Collection[int]) -> list[Any]:
        return [
            Variable(self, {n}, operator.itemgetter(n)) if n in free else arg
            for n, arg in enumerate(args)
        ]

    def marker(self, variable: "Variable") -> float:
        place = next((n for n, known in enumerate(self.used) if known is variable), len(self.used))
        self.used[place : place + 1] = [variable]
        # Between 0 and 1, which suits every op, and like no constant that anyone would write.
        steps = len(self.markers) + 0.5 * (self.moved in variable._sources)
        self.markers[marker := 0.3711930542871649 + steps / 4099] = place
        return marker

    def pin_lost(self, constants: Collection[float]) -> None:
        """A use whose marker is not among the graph's constants was rounded or branched on."""
        for marker in self.markers.keys() - constants:
            self.used[self.markers[marker]]._pin()


class Variable:
    def __init__(self, trace: Variables, sources: set[int], formula: Formula) -> None:
        self._trace, self._sources, self.formula = trace, sources, formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return float

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Gets it past PyTorch's argument parser, to the tracer's mode."""
        return NotImplemented

    def _pin(self) -> float:
        self._trace.pinned |= self._sources
        return self.formula(self._trace.args)

    def __getattr__(self, name: str) -> Any:
        getattr(0.0, name)
        return getattr(self._pin(), name)


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Variable, *others: Any) -> Any:
        if not all(type(other) in (Variable, float, int, bool) for other in others):
            return _pinning(function, is_reflected)(self, *others)
        operands = (*others, self) if is_reflected else (self, *others)
        formulas = [x.formula if type(x) is Variable else (lambda _, x=x: x) for x in operands]
        sources = set().union(*(x._sources for x in operands if type(x) is Variable))
        return Variable(self._trace, sources, lambda args: function(*[f(args) for f in formulas]))

    return method


def _pinning(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Variable, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        return function(*others, self._pin()) if is_reflected else function(self._pin(), *others)

    return method


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]:
    _make = _pinning if _name == "pow" else _arithmetic  # a power may turn out complex
    setattr(Variable, f"__{_name}__", _make(getattr(operator, _name)))
    setattr(Variable, f"__r{_name}__", _make(getattr(operator, _name), True))
for _name in ["neg", "pos", "abs"]:
    setattr(Variable, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(Variable, f"__{_name}__", _pinning(getattr(operator, _name)))
for _name in ["float", "int", "bool", "hash", "round", "format", "str", "repr"]:
    setattr(Variable, f"__{_name}__", _pinning(getattr(builtins, _name)))
