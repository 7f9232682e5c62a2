"""A *size formula*: sizes as functions of a call's integers, with the guards under which they hold.

It is plain data, so it can be kept on disk. Given `Size`s, it adds its arithmetic and its guards to
their program.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeGuard, cast

from . import polynomials
from .polynomials import Polynomial
from .program import Size

CallArguments = tuple[Any, ...]
Expression = Polynomial | float  # a float that depends on sizes is a polynomial of one variable
Relation = Literal["eq", "ne", "gt"]
SIZE_LIMIT = 2**62  # an integer from here on means "to the end", as in a slice, and is no size

# By the names that `Derived` has for them.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv")},
    **{
        name: getattr(operator, name) for name in ("mod", "pow", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log2")},
    "float": float,
    "round": round,
}


class Derived(NamedTuple):
    """A variable that no polynomial gives, such as a quotient that is rounded down."""

    function: str
    operands: tuple[Expression, ...]


class Guard(NamedTuple):
    """`difference` stands in this relation to zero."""

    difference: Polynomial
    relation: Relation


class SizeFormula(NamedTuple):
    """Its variables are a call's integers, as `integers_of` lists them, and then the `derived`."""

    free: tuple[int, ...] = ()  # the integers that may be any size above 1
    derived: tuple[Derived, ...] = ()
    guards: tuple[Guard, ...] = ()
    results: tuple[Expression, ...] = ()

    @classmethod
    def only_for(cls, values: CallArguments, results: Sequence[int] = ()) -> Self:
        """It holds for these values' integers alone."""
        guards = (
            Guard(polynomials.subtract(polynomials.variable(n), polynomials.constant(x)), "eq")
            for n, x in enumerate(integers_of(values))
        )
        return cls(guards=tuple(guards), results=tuple(map(polynomials.constant, results)))

    def __call__(self, values: CallArguments) -> CallArguments | None:
        """The results for a call with the same ranks, or None if a guard fails."""
        integers = list(integers_of(values))

        @functools.cache  # and on demand, since to compute a float pins the `Size`s that it reads
        def value_of(n: int) -> int:
            if n < len(integers):
                return integers[n]
            function, operands = self.derived[n - len(integers)]
            return cast(int, FUNCTIONS[function](*map(evaluate, operands)))

        def evaluate(x: Expression) -> float:
            return x if isinstance(x, float) else polynomials.evaluate(x, value_of)

        def holds(guard: Guard) -> bool:
            # Each side is evaluated alone, since a float's difference may round or be inf - inf.
            left = tuple(term for term in guard.difference if term[1] > 0)
            right = polynomials.subtract(left, guard.difference)
            return bool(FUNCTIONS[guard.relation](evaluate(left), evaluate(right)))

        try:
            if all(1 < integers[n] < SIZE_LIMIT for n in self.free) and all(
                map(holds, self.guards)
            ):
                return tuple(map(evaluate, self.results))
        except (ArithmeticError, ValueError):  # such as a division by zero
            pass
        return None


class Layout(Protocol):
    """The part of a `TensorSpec` that matters here."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def _replace(self, shape: tuple[object, ...], strides: tuple[object, ...]) -> Self: ...


def is_layout(value: object) -> TypeGuard[Layout]:
    return isinstance(value, tuple) and hasattr(value, "strides")


def integers_of(values: Sequence[object]) -> Iterator[int]:
    """Each size, stride and integer."""
    for value in values:
        if is_layout(value):
            yield from value.shape
            yield from value.strides
        elif type(value) is int or isinstance(value, Size):
            yield cast(int, value)
