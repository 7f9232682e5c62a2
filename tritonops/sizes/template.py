"""Run a size program in Python, and rebuild what was recorded with it for other sizes."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar, cast

from .program import ARITHMETIC, GUARDS, FinishedProgram, Size, SizeProgram

Value = TypeVar("Value")
_OPS: dict[str, Callable[[int, int], int]] = {**ARITHMETIC, **GUARDS}
_Getter = Callable[[list[object]], Iterable[object]]
_Constructor = Callable[[Iterable[object]], object]


class Evaluator:
    """A finished size program, as a function of its inputs."""

    def __init__(self, program: SizeProgram | FinishedProgram) -> None:
        self._constants = [(high << 64) + low for high, low in program.constants]
        self._steps = [(_OPS[op], a, b) for op, a, b in program.steps]
        self._outputs = _getter(program.outputs)

    def __call__(self, inputs: Sequence[int]) -> Sequence[int] | None:
        """The outputs, or None if a guard fails."""
        registers = [*inputs, *self._constants]
        try:
            for function, a, b in self._steps:
                result = function(registers[a], registers[b])
                if result is False:  # only a guard gives a bool
                    return None
                registers.append(result)
        except (ZeroDivisionError, ValueError):  # the second for a shift by a negative count
            return None
        return self._outputs(registers)  # type: ignore[arg-type, return-value]


class Template(Generic[Value]):
    """A value that has `Size`s of a program in its tuples, lists and dataclasses.

    It keeps no `Size`. Instances of the `opaque` types must hold none, and are not looked into.
    """

    def __init__(self, value: Value, program: SizeProgram, opaque: tuple[type, ...] = ()) -> None:
        # Each part of the value has a slot. What depends on no size is in its slot already.
        self._slots: list[object] = []
        self._size_slots: list[int] = []  # one for each output of the program
        self._containers: list[tuple[int, _Constructor, _Getter]] = []  # the innermost first
        root = self._add(value, program, opaque)
        self._root = self._new_slot(value) if root is None else root
        self._evaluate = Evaluator(program)

    def fit(self, inputs: Sequence[int]) -> Value | None:
        """The value for these inputs of the program, or None if they fail a guard."""
        sizes = self._evaluate(inputs)
        if sizes is None:
            return None
        slots = self._slots.copy()
        for slot, size in zip(self._size_slots, sizes):  # noqa: B905 - a keyword costs 0.2 us
            slots[slot] = size
        for slot, construct, parts_of in self._containers:
            slots[slot] = construct(parts_of(slots))
        return slots[self._root]  # type: ignore[return-value]

    def _add(self, value: object, program: SizeProgram, opaque: tuple[type, ...]) -> int | None:
        """Give slots to a value and its parts. Returns its own, or None if it has no `Size`."""
        if isinstance(value, Size):
            program.give(cast(int, value))
            self._size_slots.append(self._new_slot(None))
            return self._size_slots[-1]
        parts = () if isinstance(value, opaque) else _parts(value)
        slots = [self._add(part, program, opaque) for part in parts]
        if all(slot is None for slot in slots):
            return None
        filled = [
            self._new_slot(part) if slot is None else slot
            for part, slot in zip(parts, slots, strict=True)
        ]
        own = self._new_slot(None)
        self._containers.append((own, _constructor(type(value)), _getter(filled)))
        return own

    def _new_slot(self, content: object) -> int:
        self._slots.append(content)
        return len(self._slots) - 1


def _parts(value: object) -> Sequence[object]:
    if isinstance(value, tuple | list):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return ()


def _constructor(kind: type) -> _Constructor:
    """The function that makes a container of this type from its parts."""
    if kind is tuple or kind is list:
        return kind
    if issubclass(kind, tuple):
        return functools.partial(tuple.__new__, kind)  # as a named tuple's `_make`, and quicker
    return lambda parts: kind(*parts)


def _getter(indices: Sequence[int]) -> _Getter:
    """The function that picks these items from a list."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    # Of one index `itemgetter` would give the bare item, and of none it raises.
    start = indices[0] if indices else 0
    return operator.itemgetter(slice(start, start + len(indices)))
