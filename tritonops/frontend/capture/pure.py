"""Tell the functions that need not run on each call: their tape follows from their arguments.

Such a function writes nothing, and reads only numbers and the like, PyTorch's ops, `math` and other
such functions, by name or as an object's field. Anything in doubt counts against it, which costs
time and changes no result.
"""

import builtins
import dis
import functools
import inspect
import math
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.overrides import get_overridable_functions

from ...ops.elementwise.decorator import ElementwiseOp
from .recording import CONSTANTS

_PURE = "abs all any bool dict enumerate float int isinstance len list max min range reversed round"
_PURE += " sum tuple type zip"
_WRITES = "STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF", "DELETE_", "IMPORT_", "LOAD_BUILD_CLASS"
_PLAIN_LOOKUPS: list[object] = [
    kind.__getattribute__ for kind in (object, ModuleType, SimpleNamespace)
]
_FUNCTION_PARTS = "__code__", "__defaults__", "__kwdefaults__"
_CLASSES = torch.Tensor, torch.finfo, torch.iinfo
_ATTRIBUTES = {name for kind in (*_CLASSES, list, dict, float) for name in dir(kind)}
_ATTRIBUTES -= {*dir(object), "__dict__"}


class Binding(NamedTuple):
    """A name that must go on meaning what it did: a dict's item, or another holder's attribute."""

    holder: Any
    name: str
    value: Any  # or `MISSING`


MISSING = object()


def hold(bindings: tuple[Binding, ...]) -> bool:
    return all(_look_up(holder, name) is value for holder, name, value in bindings)


def _look_up(holder: Any, name: str) -> Any:
    try:
        return holder.get(name, MISSING) if isinstance(holder, dict) else getattr(holder, name)
    except ValueError:  # an empty cell
        return MISSING


class _Open(Exception):
    pass


def bindings_of(function: Any) -> tuple[Binding, ...] | None:
    """All that the function reads besides its arguments, or None if it is not pure."""
    reader = _Reader()
    try:
        return tuple(reader.bindings.values()) if reader.take(function) else None
    except _Open:
        return None


@functools.cache
def _harmless() -> set[int]:
    """Calls that are pure, or that a tape takes note of."""
    noted = (function for group in get_overridable_functions().values() for function in group)
    pure = (getattr(builtins, name) for name in _PURE.split())
    return {*map(id, (*noted, *pure, *vars(math).values(), *_CLASSES, torch.tensor))}


class _Reader:
    def __init__(self) -> None:
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.seen: set[int] = set()

    def take(self, value: Any) -> bool:
        """Whether a value can be used in any way without reading or writing state."""
        if type(value) in (*CONSTANTS, int, float, ElementwiseOp) or id(value) in _harmless():
            return True
        if type(value) is tuple:
            return all(map(self.take, value))
        if type(value).__name__ == "FusedOp":
            return self.take(value._fuses)
        if type(value) is not FunctionType:
            return False
        if id(value) not in self.seen:
            self.seen.add(id(value))
            # A reloader replaces these in the function that others already hold.
            code, defaults, named = (self.read(value, name) for name in _FUNCTION_PARTS)
            if not self.take((defaults, *(self.read(named, name) for name in named or ()))):
                raise _Open
            cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
            self.code(code, value, cells)
        return True

    def code(self, code: CodeType, function: FunctionType, cells: dict[str, Any]) -> None:
        cells = {name: cell for name, cell in cells.items() if name in code.co_freevars}
        holder = None  # such as a module or a config object, which may only be asked for a field
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            found = None
            if operation == "EXTENDED_ARG":
                continue
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                if holder is not None:
                    found = self.field(holder, name)
                elif name not in _ATTRIBUTES:
                    raise _Open
            elif holder is not None:
                raise _Open
            elif operation == "LOAD_GLOBAL":
                found = self.read(function.__globals__, name)
                found = self.read(vars(builtins), name) if found is MISSING else found
            elif operation == "LOAD_DEREF" and name in cells:
                found = self.read(cells[name], "cell_contents")
            elif operation.startswith(_WRITES) and (operation != "STORE_DEREF" or name in cells):
                raise _Open
            elif isinstance(name, CodeType):
                self.code(name, function, cells)
            holder = None if self.take(found) else found

    def field(self, holder: Any, name: str) -> Any:
        """One that is simply kept in the object, with no code of its class on the way."""
        kind, fields = type(holder), getattr(holder, "__dict__", None)
        is_plain = kind.__getattribute__ in _PLAIN_LOOKUPS and type(fields) is dict
        if not is_plain or inspect.isdatadescriptor(inspect.getattr_static(kind, name, None)):
            raise _Open
        return self.read(fields, name)

    def read(self, holder: Any, name: str) -> Any:
        value = _look_up(holder, name)
        self.bindings[id(holder), name] = Binding(holder, name, value)
        return value
