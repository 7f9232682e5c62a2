"""Arithmetic on the sizes of one call, recorded as a size formula.

Nothing is proved here. A comparison is answered from the present values and becomes a guard, unless
both sides are the same polynomial. PyTorch's `ShapeEnv` tries to prove each with SymPy first, which
takes ten times as long as the rest of a trace.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from . import polynomials
from .formula import FUNCTIONS, SIZE_LIMIT, Derived, Expression, Guard, Relation, SizeFormula
from .polynomials import Polynomial, constant, variable

_RING_OPS = {"add": polynomials.add, "sub": polynomials.subtract, "mul": polynomials.multiply}


class Number(NamedTuple):
    """An int, a float or a bool. A bool's expression is always a constant."""

    value: float  # at this call's sizes
    expression: Expression

    @classmethod
    def of(cls, value: float) -> "Number":
        return cls(value, value if isinstance(value, float) else constant(int(value)))


class Algebra:
    def __init__(self, integers: Sequence[int]) -> None:
        self._values: list[float] = list(integers)  # of each variable
        self.has_pinned_any = False  # set when a symbol is fixed to its present value
        self._free: list[int] = []
        self._derived: dict[Derived, int] = {}
        self._guards: dict[Guard, None] = {}
        self._replacements: dict[int, Polynomial] = {}  # for the variables that guards have solved
        # PyTorch's kernels ask the same few things thousands of times.
        self._results: dict[Hashable, Number] = {}
        self._simplified: dict[Polynomial, Polynomial] = {}

    def integer(self, position: int, known: Number | None = None) -> Number:
        """One of the call's integers, which must go on being equal to `known` if that is given."""
        number = Number(self._values[position], variable(position))
        if known is None and 1 < number.value < SIZE_LIMIT:
            self._free.append(position)
            return number
        known = known or Number.of(number.value)
        self._guards[Guard(self._difference(number, known), "eq")] = None
        return known

    def formula(self, results: Sequence[Number]) -> SizeFormula:
        expressions = tuple(map(self.simplified, results))
        return SizeFormula(tuple(self._free), (*self._derived,), (*self._guards,), expressions)

    def simplified(self, number: Number) -> Expression:
        """Equal for numbers that the guards so far have found equal."""
        expression = number.expression
        if isinstance(expression, float):
            return expression
        if (known := self._simplified.get(expression)) is None:
            known = polynomials.substituted(expression, self._replacements)
            self._simplified[expression] = known
        return known

    def is_constant(self, number: Number) -> bool:
        expression = self.simplified(number)
        return isinstance(expression, float) or polynomials.is_constant(expression)

    def apply(self, function: str, *operands: Number) -> Number:
        """`function` is a key of `FUNCTIONS`."""
        if any(type(operand.value) is not int for operand in operands):
            return self._apply(function, operands)  # not cached, since 1 == True and 0.0 == -0.0
        if (known := self._results.get((function, operands))) is None:
            known = self._results[function, operands] = self._apply(function, operands)
        return known

    def _apply(self, function: str, operands: Sequence[Number]) -> Number:
        value = FUNCTIONS[function](*(operand.value for operand in operands))
        if all(map(self.is_constant, operands)):
            return Number.of(value)
        expressions = tuple(map(self.simplified, operands))
        are_integers = not any(isinstance(operand.value, float) for operand in operands)
        if are_integers and isinstance(value, bool):
            self._guard_comparison(function, *operands)
            return Number.of(value)
        if are_integers and function in (*_RING_OPS, "floordiv", "mod"):
            a, b = cast(tuple[Polynomial, Polynomial], expressions)
            return Number(value, self._integer_op(function, a, b))
        result = Number(value, self._variable_for(Derived(function, expressions), value))
        if isinstance(value, bool):
            self._guard_comparison("eq", result, Number.of(value))
            return Number.of(value)
        return result

    def _integer_op(self, function: str, a: Polynomial, b: Polynomial) -> Polynomial:
        if function in _RING_OPS:
            return _RING_OPS[function](a, b)
        self._add_guard(b, "ne")
        quotient = polynomials.exact_quotient(a, b)
        if quotient is None:
            value = self._value_of(a) // self._value_of(b)
            quotient = self._variable_for(Derived("floordiv", (a, b)), value)
        if function == "floordiv":
            return quotient
        return polynomials.subtract(a, polynomials.multiply(quotient, b))

    def _variable_for(self, derived: Derived, value: float) -> Polynomial:
        if derived not in self._derived:
            self._derived[derived] = len(self._values)
            self._values.append(value)
        return variable(self._derived[derived])

    def _value_of(self, polynomial: Polynomial) -> int:
        return polynomials.evaluate(polynomial, lambda n: cast(int, self._values[n]))

    def _difference(self, a: Number, b: Number) -> Polynomial:
        return polynomials.subtract(*(cast(Polynomial, self.simplified(x)) for x in (a, b)))

    def _guard_comparison(self, function: str, a: Number, b: Number) -> None:
        """So that it comes out as it does now."""
        if function in ("eq", "ne"):
            self._add_guard(self._difference(a, b), "eq" if a.value == b.value else "ne")
            return
        if function in ("lt", "ge"):
            a, b = b, a
        if a.value > b.value:
            self._add_guard(self._difference(a, b), "gt")
        else:
            self._add_guard(polynomials.add(self._difference(b, a), constant(1)), "gt")

    def _add_guard(self, difference: Polynomial, relation: Relation) -> None:
        if polynomials.is_constant(difference):
            return
        # The free integers are positive, so `a * c == b * c` is `a == b`, and `a * c > 0` is true.
        monomial, coefficient = polynomials.common_factor(difference)
        positive = tuple(n for n in monomial if n in self._free)
        reduced = polynomials.exact_quotient(difference, ((positive, coefficient),))
        if not reduced or polynomials.is_constant(reduced):
            return
        self._guards[Guard(reduced, relation)] = None
        if relation == "eq" and (solutions := polynomials.solutions(reduced)):
            last = max(solutions)
            new = {last: solutions[last]}
            old = self._replacements.items()
            self._replacements = {n: polynomials.substituted(x, new) for n, x in old} | new
            self._simplified.clear()
