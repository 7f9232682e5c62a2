"""A value's way from memory to a function, and from its result back. It has one part or two."""

import triton.language as tl

from ..ir.formats import Format
from ..ir.scalar_function import ScalarFunction
from ..ir.tensors import Argument
from . import conversions
from .inlining import Parts, applied, expanded
from .source import Source
from .values import Value, call

_TO_COMPUTE = ScalarFunction(conversions.to_compute)
_ENCODE = ScalarFunction(conversions.encode_part)


def _converted(function: object, *args: object) -> Value:
    result = expanded(function, *args)
    assert isinstance(result, Value)
    return result


def _to_compute(source: Source, part: Value, dtype: tl.dtype) -> Value:
    ((result,),) = applied(source, _TO_COMPUTE, [part, dtype])
    return result if result.known_dtype else Value(result.template, dtype)


def convert(source: Source, value: Parts, format: Format) -> Parts:
    """To a format's compute type, not rounded to its precision."""
    first = _to_compute(source, value[0], format.compute)
    if format.parts == 2:
        second = value[1] if len(value) == 2 else call("tl.zeros_like", first.dtype, first)
        return first, _to_compute(source, second, first.dtype)
    if format.compute == tl.int1 and len(value) == 2:
        return (first | (value[1] != 0),)
    return (first,)


def decode(source: Source, stored: Parts, format: Format) -> Parts:
    if format.parts == 2:
        return stored
    if not format.float8:
        return (_converted(conversions.decode_part, *stored, format),)
    codes = stored[0].named(source, "codes")
    value = _converted(conversions.decode_part, codes, format)
    value.decoded_from = format, codes
    return (value,)


def encode(source: Source, value: Parts, format: Format) -> Parts:
    value = convert(source, value, format)
    if format.parts == 2:
        return value
    if (origin := value[0].decoded_from) and origin[0] == format:
        return (origin[1],)
    ((stored,),) = applied(source, _ENCODE, [*value, format])
    return (stored if stored.known_dtype else Value(stored.template, format.storage),)


def round_to(source: Source, value: Parts, format: Format | None) -> Parts:
    """With no more precision than a format, if there is one."""
    return value if format is None else decode(source, encode(source, value, format), format)


def cast(source: Source, value: Parts, rounded_to: Format | None, format: Format) -> Parts:
    return convert(source, round_to(source, value, rounded_to), format)


def with_lazy_bits(source: Source, stored: Parts, argument: Argument) -> Parts:
    """Apply a view's conjugate and negative bits. Applied again, they undo themselves."""
    format = argument.format
    assert format
    if format.parts == 2:
        flips = argument.negated, argument.negated != argument.conjugated
        pairs = zip(stored, flips, strict=True)
        return tuple(_converted(conversions.negate, x) if flip else x for x, flip in pairs)
    if argument.negated:
        return encode(
            source, (_converted(conversions.negate, *decode(source, stored, format)),), format
        )
    return stored


def from_memory(source: Source, stored: Parts, argument: Argument) -> Parts:
    assert argument.format
    return decode(source, with_lazy_bits(source, stored, argument), argument.format)


def to_memory(source: Source, value: Parts, argument: Argument) -> Parts:
    assert argument.format
    stored = encode(source, round_to(source, value, argument.rounded_to), argument.format)
    return with_lazy_bits(source, stored, argument)


def scalar_parameter(name: str, type_: str | tuple[str, ...]) -> Parts:
    if isinstance(type_, tuple):
        return tuple(Value(f"{name}[{n}]", tl.str_to_ty(x, None)) for n, x in enumerate(type_))
    return (Value(name, tl.str_to_ty(type_, None)),)
