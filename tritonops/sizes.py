"""Integers that remember how they were worked out, so that one plan can serve many sizes.

A planner is run once, on `Size`s. Their arithmetic becomes a program, and each question that is
asked of them becomes one of its guards. C++ runs that for other sizes: see csrc/sizes.h.
"""

import dataclasses
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

_Pinned = TypeVar("_Pinned")
_Register = tuple[str, int]  # "input", "constant" or "step", and which
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "g": math.gcd,
    "^": lambda exponent, _: 1 << exponent,
    "b": lambda number, _: number.bit_length(),
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1}


class SizeProgram:
    def __init__(self) -> None:
        self._inputs: list[Size] = []
        self._constants: dict[int, int] = {}
        self._steps: dict[tuple[str, _Register, _Register], int] = {}
        self._outputs: list[_Register] = []

    def take(self, number: float) -> "Size":
        """The next input. A float stands for its bits."""
        is_float = isinstance(number, float)
        bits: int = struct.unpack("q", struct.pack("d", number))[0] if is_float else int(number)
        self._inputs.append(Size(self, bits, ("input", len(self._inputs))))
        return self._inputs[-1]

    def size(self, number: int) -> int:
        """The same, to compute with. PyTorch treats 0, 1 and -1 apart, so those are constants."""
        size = self.take(number)
        return cast(int, size) if size > 1 else int(size)

    def pin_inputs(self) -> None:
        for size in self._inputs:
            int(size)

    def give(self, number: int) -> int:
        """Make it an output, and say which."""
        self._outputs.append(self._register(number))
        return len(self._outputs) - 1

    def step(self, op: str, a: object, b: object) -> _Register:
        step = op, self._register(a), self._register(b)
        return "step", self._steps.setdefault(step, len(self._steps))

    def _register(self, number: object) -> _Register:
        if isinstance(number, Size) and number.program is self:
            return number.register
        value = operator.index(cast(int, number))
        return "constant", self._constants.setdefault(value, len(self._constants))

    # As C++ reads it, with the arithmetic that nothing depends on left out.

    @functools.cached_property
    def _kept_steps(self) -> dict[_Register, int]:
        needed = set(self._outputs)
        for (op, a, b), n in reversed(self._steps.items()):
            if op not in _ARITHMETIC or ("step", n) in needed:
                needed.update([("step", n), a, b])
        kept = sorted(register for register in needed if register[0] == "step")
        first = len(self._inputs) + len(self._constants)
        return {register: n for n, register in enumerate(kept, first)}

    def _number(self, register: _Register) -> int:
        kind, n = register
        if kind == "step":
            return self._kept_steps[register]
        return n if kind == "input" else len(self._inputs) + n

    @property
    def constants(self) -> list[tuple[int, int]]:
        return [divmod(constant, 2**64) for constant in self._constants]

    @property
    def steps(self) -> list[tuple[str, int, int]]:
        kept = (step for step, n in self._steps.items() if ("step", n) in self._kept_steps)
        return [(op, self._number(a), self._number(b)) for op, a, b in kept]

    @property
    def outputs(self) -> list[int]:
        return list(map(self._number, self._outputs))


def _value(number: object) -> int:
    return number.value if isinstance(number, Size) else cast(int, number)


class Size:
    """It is no `int`, so that whatever needs a real one must ask, which pins it to its value."""

    __slots__ = "program", "register", "value"

    def __init__(self, program: SizeProgram, value: int, register: _Register) -> None:
        self.program, self.value, self.register = program, value, register

    def apply(self, op: str, a: object, b: object) -> object:
        """Of this and another number, in either order."""
        if isinstance(a, float) or isinstance(b, float):
            return _ARITHMETIC[op](pinned(a), pinned(b))  # type: ignore[arg-type]
        if not isinstance(a, int | Size) or not isinstance(b, int | Size):
            return NotImplemented
        if isinstance(b, int) and b == _NEUTRAL.get(op):
            return a
        if isinstance(a, int) and a == _NEUTRAL.get(op) and op in "+*":
            return b
        if op == "*" and any(isinstance(x, int) and not x for x in (a, b)):
            return 0
        return Size(
            self.program, _ARITHMETIC[op](_value(a), _value(b)), self.program.step(op, a, b)
        )

    def _is_less(self, a: object, b: object) -> bool:
        if isinstance(a, float) or isinstance(b, float):
            if not math.isinf(_value(a) + _value(b)):
                int(self)
        elif _value(a) < _value(b):
            self.program.step("<", a, b)
        else:
            self.program.step("[", b, a)
        return _value(a) < _value(b)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | Size):
            return isinstance(other, float) and math.isfinite(other) and int(self) == other
        is_equal = self.value == _value(other)
        if other is not self:
            self.program.step("=" if is_equal else "!", self, other)
        return is_equal

    def __hash__(self) -> int:
        """Two that differ here are kept apart even where they are equal, which only shares less."""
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


def _define(name: str, function: Callable[[Size, int, int], object]) -> None:
    setattr(Size, f"__{name}__", lambda size, other: function(size, size, other))
    setattr(Size, f"__r{name}__", lambda size, other: function(size, other, size))


def _power_of_two(exponent: object) -> int:
    if isinstance(exponent, Size):
        return cast(int, exponent.apply("^", exponent, 0))
    return 1 << cast(int, exponent)


for _name, _op in {"add": "+", "sub": "-", "mul": "*", "floordiv": "/"}.items():
    _define(_name, functools.partial(lambda size, a, b, op: size.apply(op, a, b), op=_op))
_define("mod", lambda _, a, b: a - a // b * b)
_define("divmod", lambda _, a, b: (a // b, a % b))
_define("lshift", lambda _, a, b: a * _power_of_two(b))
_define("rshift", lambda _, a, b: a // _power_of_two(b))
_define("pow", lambda _, a, b: math.prod([a] * int(b)) if b >= 0 else pinned(a) ** pinned(b))
_define("truediv", lambda _, a, b: pinned(a) / pinned(b))


def gcd(*numbers: int) -> int:
    """As `math.gcd`, which would pin them."""
    constant = math.gcd(*(number for number in numbers if not isinstance(number, Size)))
    result: object = constant
    for number in cast(Sequence[object], numbers if constant != 1 else ()):
        result = number.apply("g", result, number) if isinstance(number, Size) else result
    return cast(int, result)


def pinned(value: _Pinned) -> _Pinned:
    """With an `int` for each `Size` in its tuples and dataclasses."""
    if isinstance(value, Size):
        return cast(_Pinned, int(value))
    if isinstance(value, tuple):
        items = list(map(pinned, value))
        is_same = all(map(operator.is_, items, value))
        return value if is_same else getattr(value, "_make", tuple)(items)  # type: ignore[return-value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        changes = {name: new for name, old in fields if (new := pinned(old)) is not old}
        return dataclasses.replace(value, **changes) if changes else value
    return value
