"""Integers that record their arithmetic and their comparisons, and the program that they make."""

import dataclasses
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar, cast

_Value = TypeVar("_Value")
_Register = tuple[Literal["input", "constant", "step"], int]

# What each op of a program does. One that takes a single operand ignores the second.
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "g": math.gcd,
    "^": lambda exponent, _: 1 << exponent,
    "b": lambda number, _: number.bit_length(),
}
GUARDS: dict[str, Callable[[int, int], bool]] = {
    "<": operator.lt,
    "[": operator.le,
    "=": operator.eq,
    "!": operator.ne,
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1}


class SizeInstruction(NamedTuple):
    opcode: str  # a key of `ARITHMETIC` or of `GUARDS`
    first: int  # the registers of its operands
    second: int


class WideConstant(NamedTuple):
    """The multipliers that stand for 64-bit divisions need 128 bits."""

    high: int
    low: int


class FinishedProgram(NamedTuple):
    """A size program as plain data."""

    constants: Sequence[WideConstant]
    steps: Sequence[SizeInstruction]
    outputs: Sequence[int]


class SizeProgram:
    """Straight-line code. Its registers are its inputs, then its constants, then its steps.

    Read `constants`, `steps` and `outputs` only when all has been recorded.
    """

    def __init__(self) -> None:
        self._inputs: list[Size] = []
        self._constants: dict[int, int] = {}
        self._steps: dict[tuple[str, _Register, _Register], int] = {}
        self._outputs: list[_Register] = []

    def take(self, number: float) -> "Size":
        """Add an input that has this value now. A float is taken by its bits."""
        size = Size(self, bits_of(number), ("input", len(self._inputs)))
        self._inputs.append(size)
        return size

    def size(self, number: int) -> int:
        """Add an input to compute with. PyTorch treats 0, 1 and -1 apart, so those are pinned."""
        size = self.take(number)
        if size > 1:
            size.least = 2
            return cast(int, size)
        return int(size)

    def pin_inputs(self) -> None:
        """Make the program hold for the inputs' present values only."""
        for size in self._inputs:
            int(size)  # which adds a guard on its value

    def give(self, number: int) -> int:
        """Add an output, and return its position among the outputs."""
        self._outputs.append(self._register(number))
        return len(self._outputs) - 1

    def step(self, op: str, a: object, b: object) -> _Register:
        """Add a step, unless the program has an equal one."""
        step = op, self._register(a), self._register(b)
        return "step", self._steps.setdefault(step, len(self._steps))

    def _register(self, number: object) -> _Register:
        if isinstance(number, Size) and number.program is self:
            return number.register
        value = operator.index(cast(int, number))
        return "constant", self._constants.setdefault(value, len(self._constants))

    @property
    def constants(self) -> list[WideConstant]:
        return [WideConstant(*divmod(constant, 2**64)) for constant in self._constants]

    @property
    def steps(self) -> list[SizeInstruction]:
        live = (step for step, n in self._steps.items() if ("step", n) in self._live_steps)
        return [SizeInstruction(op, self._number(a), self._number(b)) for op, a, b in live]

    @property
    def outputs(self) -> list[int]:
        """The register of each."""
        return [self._number(register) for register in self._outputs]

    def finished(self) -> FinishedProgram:
        return FinishedProgram(self.constants, self.steps, self.outputs)

    @functools.cached_property
    def _live_steps(self) -> dict[_Register, int]:
        """The steps that a guard or an output depends on, with their registers' numbers."""
        needed = set(self._outputs)
        for (op, a, b), n in reversed(self._steps.items()):
            if op in GUARDS or ("step", n) in needed:
                needed.update([("step", n), a, b])
        live = sorted(register for register in needed if register[0] == "step")
        first = len(self._inputs) + len(self._constants)
        return {register: n for n, register in enumerate(live, first)}

    def _number(self, register: _Register) -> int:
        kind, n = register
        if kind == "step":
            return self._live_steps[register]
        return n if kind == "input" else len(self._inputs) + n


class Size:
    """An integer in a size program.

    It is no `int`, so code that needs a real one must call `int` or `__index__`. That *pins* it:
    the program gains a guard that it equals its present value.
    """

    __slots__ = "least", "program", "register", "value"

    def __init__(
        self, program: SizeProgram, value: int, register: _Register, least: float = -math.inf
    ) -> None:
        self.program = program
        self.value = value
        self.register = register
        self.least = least  # earlier guards prove this bound, so it need not be guarded again

    def apply(self, op: str, a: object, b: object) -> object:
        """`a op b`, where one of the two is this size."""
        if isinstance(a, float) or isinstance(b, float):
            return ARITHMETIC[op](pinned(a), pinned(b))  # type: ignore[arg-type]
        if not isinstance(a, int | Size) or not isinstance(b, int | Size):
            return NotImplemented
        if isinstance(b, int) and b == _NEUTRAL.get(op):
            return a
        if isinstance(a, int) and a == _NEUTRAL.get(op) and op in "+*":
            return b
        if op == "*" and any(isinstance(x, int) and not x for x in (a, b)):
            return 0
        value = ARITHMETIC[op](_value(a), _value(b))
        return Size(self.program, value, self.program.step(op, a, b), _least_result(op, a, b))

    def _is_less(self, a: object, b: object) -> bool:
        if isinstance(a, float) or isinstance(b, float):
            if not math.isinf(_value(a) + _value(b)):
                int(self)  # which adds a guard on its value
        elif isinstance(a, int) and a < self.least:
            return True
        elif isinstance(b, int) and b <= self.least:
            return False
        elif _value(a) < _value(b):
            self.program.step("<", a, b)
        else:
            self.program.step("[", b, a)
        return _value(a) < _value(b)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | Size):
            return isinstance(other, float) and math.isfinite(other) and int(self) == other
        if isinstance(other, int) and other < self.least:
            return False
        is_equal = self.value == _value(other)
        if other is not self:
            self.program.step("=" if is_equal else "!", self, other)
        return is_equal

    def __hash__(self) -> int:
        """A dict keeps two sizes apart, with no guard, if their present values differ.

        So use them as keys only to share work: for other sizes, less may be shared than could be.
        """
        return hash(self.value)

    def __index__(self) -> int:
        self.program.step("=", self, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(int(self))

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __lt__(self, other: object) -> bool:
        return self._is_less(self, other)

    def __gt__(self, other: object) -> bool:
        return self._is_less(other, self)

    def __le__(self, other: object) -> bool:
        return not self._is_less(other, self)

    def __ge__(self, other: object) -> bool:
        return not self._is_less(self, other)

    def __neg__(self) -> object:
        return self.apply("-", 0, self)

    def __abs__(self) -> object:
        return -self if self < 0 else self

    def bit_length(self) -> object:
        return self.apply("b", self, 0)


def bits_of(number: float) -> int:
    """A number as a program's input: an integer itself, or a float's 64 bits."""
    if isinstance(number, float):
        return int(struct.unpack("q", struct.pack("d", number))[0])
    return int(number)


def _value(number: object) -> int:
    return number.value if isinstance(number, Size) else cast(int, number)


def _least_result(op: str, a: int | Size, b: int | Size) -> float:
    """A lower bound of `a op b`, for all sizes that pass the guards so far."""
    least_a = a.least if isinstance(a, Size) else a
    least_b = b.least if isinstance(b, Size) else b
    if op == "+":
        return least_a + least_b
    if op == "-" and isinstance(b, int):
        return least_a - b
    if op == "*" and least_a >= 0 and least_b >= 0:
        return least_a * least_b
    return -math.inf


def _define_operator(name: str, function: Callable[[Size, int, int], object]) -> None:
    """With its reflected form. `function` is given the size, and then both operands in order."""
    setattr(Size, f"__{name}__", lambda size, other: function(size, size, other))
    setattr(Size, f"__r{name}__", lambda size, other: function(size, other, size))


def _power_of_two(exponent: object) -> int:
    if isinstance(exponent, Size):
        return cast(int, exponent.apply("^", exponent, 0))
    return 1 << cast(int, exponent)


def _power(base: int, exponent: int) -> object:
    if exponent >= 0:
        return math.prod([base] * int(exponent))
    return pinned(base) ** pinned(exponent)


_define_operator("add", lambda size, a, b: size.apply("+", a, b))
_define_operator("sub", lambda size, a, b: size.apply("-", a, b))
_define_operator("mul", lambda size, a, b: size.apply("*", a, b))
_define_operator("floordiv", lambda size, a, b: size.apply("/", a, b))
_define_operator("mod", lambda _, a, b: a - a // b * b)
_define_operator("divmod", lambda _, a, b: (a // b, a % b))
_define_operator("lshift", lambda _, a, b: a * _power_of_two(b))
_define_operator("rshift", lambda _, a, b: a // _power_of_two(b))
_define_operator("pow", lambda _, a, b: _power(a, b))
_define_operator("truediv", lambda _, a, b: pinned(a) / pinned(b))


def gcd(*numbers: int) -> int:
    """As `math.gcd`, which would pin each `Size`."""
    result: object = math.gcd(*(number for number in numbers if not isinstance(number, Size)))
    if result == 1:
        return 1
    for number in cast(Sequence[object], numbers):
        if isinstance(number, Size):
            result = number.apply("g", result, number)
    return cast(int, result)


def pinned(value: _Value) -> _Value:
    """The value with an `int` for each `Size` in its tuples and dataclasses."""
    if isinstance(value, Size):
        return cast(_Value, int(value))
    if isinstance(value, tuple):
        items = [pinned(item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        rebuild = getattr(value, "_make", tuple)
        return cast(_Value, rebuild(items))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changes = {}
        for field in dataclasses.fields(value):
            old = getattr(value, field.name)
            new = pinned(old)
            if new is not old:
                changes[field.name] = new
        return dataclasses.replace(value, **changes) if changes else value
    return value
