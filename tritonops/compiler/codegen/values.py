"""Typed Triton expressions. Python's operators on them build text, as Triton's build IR."""

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

import triton.language as tl

from ..ir.formats import Format
from .source import Source

LONGEST = 60  # characters of an expression that is used once, before it gets a name all the same
_ATOM = 9  # the precedence of what never needs parentheses


class CannotInline(Exception):
    """Only Triton can tell: a branch on data, a loop, or a type that was not inferred."""


_Operator = Callable[["Value", "Operand"], "Value"]


def _operator(symbol: str, precedence: int) -> _Operator:
    return lambda a, b: _binary(symbol, precedence, a, b)


def _both_ways(symbol: str, precedence: int) -> tuple[_Operator, _Operator]:
    return _operator(symbol, precedence), lambda b, a: _binary(symbol, precedence, a, b)


class Value:
    """`template` has `{}` for each operand. The dtype is None wherever it is not certain."""

    __eq__, __ne__ = _operator("==", 1), _operator("!=", 1)  # type: ignore[assignment]
    __lt__, __le__ = _operator("<", 1), _operator("<=", 1)
    __gt__, __ge__ = _operator(">", 1), _operator(">=", 1)
    __and__, __rand__ = _both_ways("&", 2)
    __or__, __ror__ = _both_ways("|", 2)
    __xor__, __rxor__ = _both_ways("^", 2)
    __lshift__, __rlshift__ = _both_ways("<<", 4)
    __rshift__, __rrshift__ = _both_ways(">>", 4)
    __add__, __radd__ = _both_ways("+", 5)
    __sub__, __rsub__ = _both_ways("-", 5)
    __mul__, __rmul__ = _both_ways("*", 6)
    __truediv__, __rtruediv__ = _both_ways("/", 6)
    __floordiv__, __rfloordiv__ = _both_ways("//", 6)
    __mod__, __rmod__ = _both_ways("%", 6)

    def __init__(
        self,
        template: str,
        dtype: tl.dtype | None = None,
        operands: Sequence["Value"] = (),
        precedence: int = _ATOM,
        least: Sequence[int] = (),
    ) -> None:
        self.template, self.known_dtype, self.operands = template, dtype, operands
        self.precedence = precedence
        self.least = least or [0] * len(operands)  # precedence of an operand with no parentheses
        self.literal: float | None = None
        self.decoded_from: tuple[Format, Value] | None = None  # which spares encoding it again

    @classmethod
    def full(cls, number: float, dtype: tl.dtype) -> "Value":
        value = cls(f"tl.full((), {spelled(number)}, {spelled(dtype)})", dtype)
        value.literal = number
        return value

    @property
    def dtype(self) -> tl.dtype:
        if self.known_dtype is None:
            raise CannotInline
        return self.known_dtype

    def to(self, dtype: tl.dtype, bitcast: bool = False) -> "Value":
        if self.known_dtype == dtype:
            return self
        if self.literal is not None and not bitcast and _survives(self.literal, self.dtype, dtype):
            return Value.full(self.literal, dtype)
        options = ", bitcast=True" if bitcast else ""
        return Value(f"{{}}.to({spelled(dtype)}{options})", dtype, [self], least=[_ATOM])

    @property
    def shape(self) -> NoReturn:
        raise CannotInline

    def __bool__(self) -> bool:
        if self.literal is None:
            raise CannotInline
        return bool(self.literal)

    def __neg__(self) -> "Value":
        return Value("-{}", self.known_dtype, [self], 7, [_ATOM])

    def __invert__(self) -> "Value":
        return Value("~{}", self.known_dtype, [self], 7, [_ATOM])

    def text(self, source: Source) -> str:
        """The expression. Its long parts, and those that it uses twice, get lines of their own."""
        uses, pending = Counter[int](), [self]
        while pending:
            for operand in pending.pop().operands:
                uses[id(operand)] += 1
                if uses[id(operand)] == 1:
                    pending.append(operand)
        written: dict[int, tuple[str, int]] = {}

        def write(value: Value) -> tuple[str, int]:
            if id(value) not in written:
                parts = zip(map(write, value.operands), value.least, strict=True)
                texts = [text if own >= least else f"({text})" for (text, own), least in parts]
                text = value.template.format(*texts)
                is_named = (
                    value is not self and texts and (uses[id(value)] > 1 or len(text) > LONGEST)
                )
                written[id(value)] = (
                    (source.let("t", text), _ATOM) if is_named else (text, value.precedence)
                )
            return written[id(value)]

        return write(self)[0]

    def named(self, source: Source, name: str) -> "Value":
        if self.literal is not None:
            return self
        value = Value(source.let(name, self.text(source)), self.known_dtype)
        value.decoded_from = self.decoded_from
        return value


Operand = Value | float


def spelled(constant: object) -> str:
    """A constant as Triton source."""
    if isinstance(constant, tl.dtype):
        return f"tl.{constant.codegen_name()}"
    if isinstance(constant, tl.PropagateNan):
        return f"tl.PropagateNan.{constant.name}"
    if isinstance(constant, float) and constant - constant != 0:
        return f'float("{constant}")'
    if constant is None or constant == () or isinstance(constant, int | float):
        return repr(constant)
    raise CannotInline


def as_value(operand: object) -> Value:
    """A Python constant stays bare, and so takes the type of what it meets."""
    if isinstance(operand, Value):
        return operand
    text = spelled(operand)
    return Value(text, precedence=7 if text.startswith("-") else _ATOM)


def _holds(dtype: tl.dtype, number: float) -> bool:
    """Whether a literal means the same in this float type as a cast of it would."""
    is_usual = 1e-30 < abs(number) < 2**53 or repr(number) in ("0", "0.0")
    return dtype in (tl.float32, tl.float64) and is_usual


def _survives(number: float, old: tl.dtype, new: tl.dtype) -> bool:
    """Whether a literal of the new type is what a cast gives, which may round a second time."""
    if 0 < abs(number) <= 64 and number * 2 % 1 == 0:  # which every float holds
        return bool(new.is_standard_floating())
    return _holds(new, number) and (old.is_int() or old == tl.float64)


def _promoted(a: Operand, b: Operand) -> tl.dtype | None:
    """By Triton's rules, in the cases that are plain."""
    if not isinstance(a, Value):
        a, b = b, a
    if not isinstance(a, Value) or (first := a.known_dtype) is None:
        return None
    is_wide_float = first in (tl.float32, tl.float64)
    if not isinstance(b, Value):
        is_weak = is_wide_float or (type(b) is int and first.is_int() and first != tl.int1)
        return first if is_weak else None
    if first == b.known_dtype:
        return first
    return first if is_wide_float and b.known_dtype and b.known_dtype.is_int() else None


def _are_equal(a: Operand, b: Operand) -> bool | None:
    """If that is known now. Then `x ** 2` is written as a product."""
    if not isinstance(a, Value) or a.literal is None or isinstance(b, Value):
        return None
    kind = {tl.float32: ctypes.c_float, tl.float64: ctypes.c_double}.get(a.dtype)
    return None if kind is None else kind(a.literal).value == kind(b).value


def _binary(symbol: str, precedence: int, a: Operand, b: Operand) -> Value:
    if symbol in ("==", "!=") and (are_equal := _are_equal(a, b)) is not None:
        return Value.full(are_equal == (symbol == "=="), tl.int1)
    dtype = tl.int1 if precedence == 1 else _promoted(a, b)
    if symbol == "/" and dtype is not None and not dtype.is_floating():
        dtype = None
    operands = [as_value(x) for x in _bare([a, b])]
    # Few know the precedence of bitwise operators by heart.
    least = [precedence, precedence + 1] if precedence > 4 else [7 if precedence > 1 else 5] * 2
    return Value(f"{{}} {symbol} {{}}", dtype, operands, precedence, least)


def call(function: str, dtype: tl.dtype | None, *operands: object, **options: object) -> Value:
    listed = ["{}"] * len(operands) + [f"{name}={spelled(x)}" for name, x in options.items()]
    return Value(f"{function}({', '.join(listed)})", dtype, [as_value(x) for x in operands])


def _bare(operands: Sequence[Operand]) -> list[Operand]:
    """With plain numbers for the literals that take their type from a neighbour."""
    dtypes = {x.known_dtype for x in operands if isinstance(x, Value) and x.literal is None}
    return [
        x.literal
        if isinstance(x, Value)
        and x.literal is not None
        and dtypes == {x.dtype}
        and _holds(x.dtype, x.literal)
        else x
        for x in operands
    ]


def alike(function: str, skipped: int = 0) -> Callable[..., Value]:
    """A function whose result has the type of its operands, after the `skipped` first."""

    def build(*operands: Operand, **options: object) -> Value:
        typed = operands[skipped:]
        dtypes = {x.known_dtype for x in typed if isinstance(x, Value)}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        has_literal = not all(isinstance(x, Value) for x in typed)
        is_certain = not has_literal or dtype in (tl.float32, tl.float64)
        return call(function, dtype if is_certain else None, *operands, **options)

    return build


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return alike("tl.where", skipped=1)(condition, *_bare([a, b]))
