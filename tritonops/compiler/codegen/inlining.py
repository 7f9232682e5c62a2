"""Write our scalar functions out in the kernel that uses them.

Triton's front end is slow to expand a call, and a reader has to look each one up. So the function
runs here as Python, on expressions: its branches on types and constants are decided, and its
arithmetic is left as text. One that loops or branches on data is called after all.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import NoReturn

import triton.language as tl
from triton.language.extra import libdevice

from ...compat.jit import INTERPRETED
from ..ir.scalar_function import ScalarFunction, is_jitted
from .conversions import as_tensor
from .source import Source
from .values import CannotInline, Operand, Value, alike, call, spelled, where

Parts = tuple[Value, ...]  # a real number, or the two parts of a complex one


def _opaque(*_: object, **__: object) -> NoReturn:
    raise CannotInline


def _cast(x: Operand, dtype: tl.dtype) -> Value:
    return x.to(dtype) if isinstance(x, Value) else Value.full(x, dtype)


def _full(shape: tuple[()], number: float, dtype: tl.dtype) -> Value:
    return Value.full(number, dtype)


def _assembly(text: str, kinds: str, args: list[Value], dtype: tl.dtype, *options: int) -> Value:
    """Of our own, on one operand."""
    listed = ", ".join(map(spelled, (dtype, *options)))
    return Value(f'tl.inline_asm_elementwise("{text}", "{kinds}", [{{}}], {listed})', dtype, args)


class _Language:
    """Stands for `triton.language`. What is not listed is a type or a constant, or is opaque."""

    tuple, tensor, static_range = tuple, Value, range
    cast, full, where = staticmethod(_cast), staticmethod(_full), staticmethod(where)

    def __getattr__(self, name: str) -> object:
        if name == "inline_asm_elementwise":
            return _assembly
        if name in (
            "abs",
            "exp2",
            "div_rn",
            "fma",
            "maximum",
            "minimum",
            "sqrt",
            "sqrt_rn",
            "zeros_like",
        ):
            return alike(f"tl.{name}")
        real = getattr(tl, name)
        return _opaque if callable(real) and not isinstance(real, type) else real


class _MathLibrary:
    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name == "ilogb":
            return functools.partial(call, "libdevice.ilogb", tl.int32)
        return lambda x, *rest: (
            call(f"libdevice.{name}", x.known_dtype, x, *rest)
            if name == "ldexp"
            else alike(f"libdevice.{name}")(x, *rest)
        )


@functools.cache
def on_values(python: types.FunctionType) -> Callable[..., object]:
    """The Python function of a jitted one, with what it names replaced by what builds text."""
    scope: dict[str, object] = {"range": _opaque}  # a loop at run time
    for name in python.__code__.co_names:
        value = python.__globals__.get(name)
        if is_jitted(value):
            scope[name] = functools.partial(expanded, value)
        elif value is tl or value is libdevice:
            scope[name] = _Language() if value is tl else _MathLibrary()
        elif tl.core.is_builtin(value):  # which asks Triton's compiler
            scope[name] = _opaque
        elif name in python.__globals__:
            scope[name] = value.value if isinstance(value, tl.constexpr) else value
    return types.FunctionType(python.__code__, scope, argdefs=python.__defaults__)


def expanded(jitted: object, *args: object) -> object:
    return on_values(jitted.fn)(*args)  # type: ignore[attr-defined]


def applied(source: Source, function: ScalarFunction, args: Sequence[object]) -> list[Parts]:
    """A function's results. An argument is a `Value`, a pair of them, or a constant."""
    if function.is_ours:
        try:
            results = expanded(function.jitted, *args)
        except CannotInline:
            pass
        else:
            each = results if function.results > 1 and isinstance(results, tuple) else [results]
            return [x if isinstance(x, tuple) else (x,) for x in each]
    return [(result,) for result in _called(source, function, args)]


def _called(source: Source, function: ScalarFunction, args: Sequence[object]) -> list[Value]:
    callee = function.python if INTERPRETED else function.jitted  # so that pdb stops in the source
    texts = [_argument(source, arg) for arg in args]
    name = source.refer(function.python.__name__, callee)
    returned = source.let("returned", f"{name}({', '.join(texts)})")
    if function.is_ours:
        count = function.results
        return [Value(f"{returned}[{n}]" if count > 1 else returned) for n in range(count)]
    tensor = source.refer("as_tensor", as_tensor)
    if function.results == 1:
        message = "the function returns several values: say how many with outputs="
        source.line(f'tl.static_assert(not isinstance({returned}, tl.tuple), "{message}")')
        return [Value(f"{tensor}({returned})")]
    is_right = f"not isinstance({returned}, tl.tensor) and len({returned}) == {function.results}"
    message = "the function must return as many values as outputs= says"
    source.line(f'tl.static_assert({is_right}, "{message}")')
    return [Value(f"{tensor}({returned}[{n}])") for n in range(function.results)]


def _argument(source: Source, arg: object) -> str:
    if isinstance(arg, Value):
        return arg.text(source)
    try:
        return spelled(arg)
    except CannotInline:  # such as a user's string, which must stay out of the text
        source.fingerprints[repr(arg)] = None
        return source.refer("CONSTANT", tl.constexpr(arg))
