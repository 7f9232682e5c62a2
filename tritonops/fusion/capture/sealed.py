"""Tell the functions that need not run on each call: their tape follows from their arguments.

Such a function writes nothing, and reads only numbers and the like, PyTorch's ops, `math` and other
such functions. Anything in doubt counts against it, which costs time and changes no result.
"""

import builtins
import dis
import functools
import math
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import get_overridable_functions

from ...user_ops.decorator import ElementwiseOp
from .recording import CONSTANTS

_PURE = "abs all any bool dict enumerate float int isinstance len list max min range reversed round"
_PURE += " sum tuple type zip"
_WRITES = "STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF", "DELETE_", "IMPORT_", "LOAD_BUILD_CLASS"
_CLASSES = torch.Tensor, torch.finfo, torch.iinfo
_ATTRIBUTES = {name for kind in (*_CLASSES, list, dict, float) for name in dir(kind)}
_ATTRIBUTES -= {*dir(object), "__dict__"}


class Binding(NamedTuple):
    """A name that must go on meaning what it did: `holder[name]`, or for a cell its contents."""

    holder: Any
    name: str | None
    value: Any  # or `MISSING`


MISSING = object()


def hold(bindings: tuple[Binding, ...]) -> bool:
    for holder, name, value in bindings:
        if (holder.cell_contents if name is None else holder.get(name, MISSING)) is not value:
            return False
    return True


class _Open(Exception):
    pass


def bindings_of(function: Any) -> tuple[Binding, ...] | None:
    """All that the function reads besides its arguments, or None if it is not sealed."""
    reader = _Reader()
    try:
        reader.value(function)
    except (_Open, ValueError):  # the latter for an empty cell
        return None
    return (*reader.bindings.values(),)


@functools.cache
def _harmless() -> set[int]:
    """Calls that are pure, or that a tape takes note of."""
    noted = (function for group in get_overridable_functions().values() for function in group)
    pure = (getattr(builtins, name) for name in _PURE.split())
    return {*map(id, (*noted, *pure, *vars(math).values(), *_CLASSES, torch.tensor))}


class _Reader:
    def __init__(self) -> None:
        self.bindings: dict[tuple[int, str | None], Binding] = {}
        self.seen: set[int] = set()

    def value(self, value: Any) -> None:
        if type(value) in (*CONSTANTS, int, float, ElementwiseOp) or id(value) in _harmless():
            return
        if type(value) is tuple:
            for item in value:
                self.value(item)
        elif hasattr(type(value), "_fuses"):
            self.value(value._fuses)
        elif type(value) is not FunctionType:
            raise _Open
        elif id(value) not in self.seen:
            self.seen.add(id(value))
            self.value((*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()))
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            self.code(value.__code__, value, cells)

    def code(self, code: CodeType, function: FunctionType, cells: dict[str, Any]) -> None:
        cells = {name: cell for name, cell in cells.items() if name in code.co_freevars}
        module = None  # which may only be asked for an attribute
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            found = None
            if operation == "EXTENDED_ARG":
                continue
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                if module is not None:
                    found = self.read(vars(module), name)
                elif name not in _ATTRIBUTES:
                    raise _Open
            elif module is not None:
                raise _Open
            elif operation == "LOAD_GLOBAL":
                found = self.read(function.__globals__, name)
                found = self.read(vars(builtins), name) if found is MISSING else found
            elif operation == "LOAD_DEREF" and name in cells:
                found = self.read(cells[name], None)
            elif operation.startswith(_WRITES) and (operation != "STORE_DEREF" or name in cells):
                raise _Open
            elif isinstance(name, CodeType):
                self.code(name, function, cells)
            module = found if isinstance(found, ModuleType) else None
            if module is None:
                self.value(found)

    def read(self, holder: Any, name: str | None) -> Any:
        value = holder.cell_contents if name is None else holder.get(name, MISSING)
        self.bindings[id(holder), name] = Binding(holder, name, value)
        return value
