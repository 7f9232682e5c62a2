"""What PyTorch asks of the node inside a `SymInt`, a `SymFloat` or a `SymBool`.

The methods are those of `torch.fx.experimental.sym_node.SymNode`, which Python's operators and
c10's `PythonSymNodeImpl` call by name. If one is missing, a trace fails, and is made again with
plain sizes.
"""

import abc
import builtins
import functools
from collections.abc import Sequence
from typing import Self


class SymbolicNode(abc.ABC):
    """A number whose value is always known, and whose comparisons give constants."""

    hint: float
    shape_env = None  # so PyTorch asks the node itself, and not SymPy

    @abc.abstractmethod
    def is_constant(self) -> bool: ...

    @abc.abstractmethod
    def pin(self) -> None:
        """What follows holds for its present value only."""

    @abc.abstractmethod
    def wrap(self, value: float) -> Self: ...

    @abc.abstractmethod
    def apply(self, function: builtins.str, *others: Self) -> Self:
        """`function` is named as in Python's `operator`, `math` or `builtins`."""

    # What it is

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        """PyTorch means by this that it has a SymPy expression."""
        return False

    def maybe_as_int(self) -> float | None:
        return self.hint if self.is_constant() else None

    def str(self) -> builtins.str:
        return f"size({self.hint})"

    _graph_repr = str

    @property
    def _hint(self) -> float:
        return self.hint

    @property
    def expr(self) -> float:
        """`statically_known_true` reads this, and then finds no `shape_env` to ask."""
        return self.guard()

    # Its value

    def guard(self, *location: object) -> float:
        self.pin()
        return self.hint

    int_ = bool_ = guard_int = guard_float = guard_bool = expect_true = guard
    guard_or_false = guard_or_true = guard_size_oblivious = statically_known_true = guard

    # Arithmetic

    def wrap_int(self, value: float) -> Self:
        return self.wrap(value)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> Self:
        return self

    def neg(self) -> Self:
        return self.apply("mul", self.wrap(-1))

    def abs(self) -> Self:
        return self.sym_max(self.neg())

    def sym_max(self, other: Self) -> Self:
        return other if self.apply("lt", other).hint else self

    def sym_min(self, other: Self) -> Self:
        return other if self.apply("gt", other).hint else self

    def sym_sum(self, terms: Sequence[Self]) -> Self:
        return functools.reduce(lambda total, term: total.apply("add", term), terms)

    def round(self, digits: int | None = None) -> Self:
        return self.apply("round") if digits is None else self.apply("round", self.wrap(digits))

    def sym_not(self) -> Self:
        return self.wrap(not self.hint)

    def sym_and(self, other: Self) -> Self:
        return other if self.hint else self

    def sym_or(self, other: Self) -> Self:
        return self if self.hint else other

    def sym_ite(self, chosen: Self, otherwise: Self) -> Self:
        return chosen if self.hint else otherwise

    pos = clone


def _define_method(name: str, function: str) -> None:
    setattr(SymbolicNode, name, lambda node, *others: node.apply(function, *others))


for _name in ("add", "sub", "mul", "mod", "pow", "truediv", "floordiv", "floor", "ceil", "trunc"):
    _define_method(_name, _name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define_method(_name, _name)
for _name, _function in {
    "int_floordiv": "floordiv",
    "int_truediv": "truediv",
    "float_truediv": "truediv",
    "pow_by_natural": "pow",
    "float_pow": "pow",
    "sym_float": "float",
    "sym_sqrt": "sqrt",
    "sym_log2": "log2",
}.items():
    _define_method(_name, _function)
