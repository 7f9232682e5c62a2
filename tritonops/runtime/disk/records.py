"""Keys and answers as JSON. Equal values have equal text.

Unlike a pickle, the text can name only PyTorch's ops and this package's types and functions.
Anything but a number, a string or None is an object with one member, whose name is the value's type
and whose items are its parts. Ops and functions are stored by name.
"""

import dataclasses
import enum
import functools
import json
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
import triton.language as tl

from ...compat.dispatcher import OpOverload, op_named, schema_of
from ...compiler.ir.scalar_function import ScalarFunction, function_with_identity
from ...sizes.program import FinishedProgram, SizeInstruction

_Kind = TypeVar("_Kind")
Parts = Sequence[Any]


class Unstorable(Exception):
    """Such as a closure, which another process could not find by name."""


class _Codec(NamedTuple):
    parts_of: Callable[[Any], Parts]
    from_parts: Callable[[Parts], object]


def to_text(value: object) -> str:
    return json.dumps(_plain(value), separators=(",", ":"))


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_rebuilt)


def _plain(value: object) -> object:
    kind: type = type(value)
    if value is None or kind in (int, bool, str, float):
        return value
    name = _name_of(kind)
    return {name: [_plain(part) for part in _codec_named(name).parts_of(value)]}


def _rebuilt(member: dict[str, Parts]) -> object:
    ((name, parts),) = member.items()
    return _codec_named(name).from_parts(parts)


@functools.cache
def _name_of(kind: type) -> str:
    return _NAMES.get(kind) or _path_of(kind)


@functools.cache
def _codec_named(name: str) -> _Codec:
    """Besides those of `_CODECS`, our own enums, named tuples and dataclasses have one."""
    if name in _CODECS:
        return _CODECS[name]
    kind = _at_path(name, type)
    if issubclass(kind, enum.Enum):
        return _Codec(lambda member: [member.value], lambda parts: kind(*parts))
    if issubclass(kind, tuple):
        return _Codec(tuple, lambda parts: kind(*parts))
    if not dataclasses.is_dataclass(kind):
        raise Unstorable(name)
    names = [field.name for field in dataclasses.fields(kind)]
    return _Codec(lambda record: [getattr(record, x) for x in names], lambda parts: kind(*parts))


def _path_of(value: type | FunctionType) -> str:
    """From the package down."""
    path = f"{value.__module__.removeprefix('tritonops.')}:{value.__qualname__}"
    if _at_path(path, type(value)) is not value:
        raise Unstorable(path)
    return path


def _at_path(path: str, kind: type[_Kind]) -> _Kind:
    """It imports nothing, and finds only what that module of ours defines."""
    module, _, name = path.partition(":")
    value = getattr(sys.modules.get(f"tritonops.{module}"), name, None)
    if not isinstance(value, kind) or value.__module__ != f"tritonops.{module}":
        raise Unstorable(path)
    return value


def _constants(values: Sequence[object]) -> _Codec:
    """For a type with a few values, each of which has a text of its own."""
    by_text = {str(value): value for value in values}

    def parts_of(value: object) -> Parts:
        if str(value) not in by_text:
            raise Unstorable(str(value))
        return [str(value)]

    return _Codec(parts_of, lambda parts: by_text[parts[0]])


def _program_parts(program: FinishedProgram) -> Parts:
    """Flat, since these are most of what is stored."""
    opcodes = "".join(step.opcode for step in program.steps)
    registers = [register for _, *operands in program.steps for register in operands]
    return opcodes, tuple(program.constants), tuple(program.outputs), *registers


def _program_of(parts: Parts) -> FinishedProgram:
    opcodes, constants, outputs, *registers = parts
    steps = map(SizeInstruction, opcodes, registers[::2], registers[1::2])
    return FinishedProgram(constants, list(steps), outputs)


def _constants_in(module: ModuleType, kind: type) -> _Codec:
    return _constants([value for value in vars(module).values() if type(value) is kind])


def _op_parts(op: OpOverload) -> Parts:
    return schema_of(op).name, schema_of(op).overload_name


_CODECS: dict[str, _Codec] = {
    "tuple": _Codec(tuple, tuple),
    "list": _Codec(tuple, list),
    "frozenset": _Codec(sorted, frozenset),
    "range": _Codec(lambda x: [x.start, x.stop, x.step], lambda parts: range(*parts)),
    "bytes": _Codec(lambda x: [x.hex()], lambda parts: bytes.fromhex(*parts)),
    "type": _constants([bool, int, float]),
    "function": _Codec(lambda x: [_path_of(x)], lambda parts: _at_path(parts[0], FunctionType)),
    "partial": _Codec(
        lambda x: [x.func, x.args, *sorted(x.keywords.items())],
        lambda parts: functools.partial(parts[0], *parts[1], **dict(parts[2:])),
    ),
    "device": _Codec(lambda x: [str(x)], lambda parts: torch.device(*parts)),
    "dtype": _constants_in(torch, torch.dtype),
    "memory_format": _constants_in(torch, torch.memory_format),
    "triton dtype": _constants_in(tl, tl.dtype),
    "op": _Codec(_op_parts, lambda parts: op_named(*parts)),
    "scalar function": _Codec(lambda x: [x.identity], lambda parts: function_with_identity(*parts)),
    "size program": _Codec(_program_parts, _program_of),
}
_NAMES: dict[type, str] = {
    **{kind: kind.__name__ for kind in (tuple, list, frozenset, range, bytes, type, FunctionType)},
    **{kind: kind.__name__ for kind in (torch.device, torch.dtype, torch.memory_format)},
    functools.partial: "partial",
    torch.Size: "tuple",
    tl.dtype: "triton dtype",
    OpOverload: "op",
    ScalarFunction: "scalar function",
    FinishedProgram: "size program",
}
