"""A program's steps as one scalar function, with a call for each step.

Its source holds only numbers and names that are made here, never a user's text.
"""

import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import triton.language as tl

from ...kernels.casts import cast
from ...planning.formats import format_of
from ...planning.operands import Constant, Number, View
from ...planning.refusals import Unsupported
from ...planning.scalar_function import ScalarFunction, jit_source
from ...runtime.compiler import with_constexprs
from ...runtime.numbers import NUMBER_DTYPES
from .program import Apply, Literal, Program


def _is_inlined(program: Program, literal: Literal) -> bool:
    return program.inlines and math.isfinite(literal.value) and literal.text != "-0.0"


def scalar_function(
    program: Program, results: Sequence[int], stored: Container[int]
) -> tuple[ScalarFunction, list[int]]:
    """The function that gives these steps' values, and the steps that are its parameters."""
    constants: dict[Any, str] = {}
    callees: dict[Any, str] = {}
    parameters, lines = [], []

    def constant(value: Any) -> str:
        return constants.setdefault((type(value), value), f"C{len(constants)}")

    def converted(text: str, rounded_to: Any, format: Any) -> str:
        return f"cast({text}, {constant(rounded_to)}, {constant(format)})"

    def operand(x: View | Number, step: Apply) -> str:
        own = step.arithmetic.of_operand(x)
        return converted(names[x.value_index], own.rounding(x), own.format)

    def call(step: Apply) -> str:
        arguments = [
            constant(x.value) if isinstance(x, Constant) else operand(x, step) for x in step.inputs
        ]
        callee = callees.setdefault(step.function, f"op{len(callees)}")
        chosen = f"[{step.result}]" if step.function.results > 1 else ""
        format = format_of(step.dtype)
        text = f"{callee}({', '.join(arguments)}){chosen}"
        return converted(text, format if step.is_rounded else None, format)

    names = {step: f"v{n}" for n, step in enumerate(program.needed(results, stored))}
    for n, name in names.items():
        step = program.steps[n]
        if isinstance(step, Apply) and n not in stored:
            lines.append(f"{name} = {call(step)}")
        elif not isinstance(step, Literal) or not _is_inlined(program, step):
            parameters.append(n)
        else:
            compute = format_of(NUMBER_DTYPES[type(step.value)]).compute
            lines.append(f"{name} = tl.full((), {step.text}, {constant(compute)})")
    lines.append(f"return {', '.join(names[n] for n in results)}")
    source = "\n    ".join([f"def fused({', '.join(names[n] for n in parameters)}):", *lines])
    return _jitted(source + "\n", (*constants,), (*callees.items(),), len(results)), parameters


@functools.cache  # as the kernels that are compiled from it are kept
def _jitted(
    source: str, constants: tuple[Any, ...], callees: tuple[Any, ...], results: int
) -> ScalarFunction:
    called = {jitted.fn for callee, _ in callees for jitted in callee.with_callees()}
    if len({(python.__module__, python.__qualname__) for python in called}) < len(called):
        raise Unsupported("two functions of one name, which Triton would take for one")
    scope = {
        f"C{n}": tl.constexpr(with_constexprs(value)) for n, (_, value) in enumerate(constants)
    }
    scope |= {"cast": cast, **{name: callee.jitted for callee, name in callees}}
    function = ScalarFunction(jit_source(source, scope), results)
    # PyTorch rounds between its ops, and `x * s - x * s` is 0 only if both products are rounded.
    function.contracts = False
    function.fingerprint = repr((constants, [callee.fingerprint for callee, _ in callees]))
    return function
