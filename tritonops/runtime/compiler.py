"""Compile a kernel from stated facts, for any target.

Triton's JIT would derive the facts from each call's arguments. That costs host time on every call
and recompiles when an integer happens to be 1 or a multiple of 16.
"""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


class SourceError(TypeError):
    """A fault in a user's function, raised from inside Triton's front end."""


class Parameter(NamedTuple):
    """What the compiler may assume of one operand."""

    type: str | tuple[str, ...]  # in Triton's notation, such as "*fp32"
    alignment: int = 0  # of a pointer, in bytes
    is_small: bool = False  # all accesses lie within 2 GiB, so AMD may use buffer instructions


@dataclass(frozen=True)
class Variant:
    """All that decides the code of `kernel(operands, geometry, *constants)`."""

    kernel: Any
    operands: tuple[Parameter, ...]
    geometry: tuple[str, ...]
    constants: tuple[Any, ...]
    warps: int
    contracts: bool = True  # `a * b + c` to one multiply-add, which rounds once
    asserts: bool = False  # Triton drops `device_assert` unless it is told


def with_constexprs(value: Any) -> Any:
    """Triton 3.6 passes a record or a string from function to function only as a constexpr."""

    def wrap(field: Any) -> Any:
        if isinstance(field, tuple):
            return tuple(map(wrap, field))
        is_opaque = is_dataclass(field) or isinstance(field, str)
        return tl.constexpr(with_constexprs(field)) if is_opaque else field

    if not is_dataclass(value) or isinstance(value, type):
        return value
    return replace(value, **{name: wrap(field) for name, field in vars(value).items()})


def compile_variant(variant: Variant, target: GPUTarget) -> Any:
    names = variant.kernel.arg_names
    constants = dict(zip(names[2:], map(with_constexprs, variant.constants), strict=True))
    signature = {
        names[0]: tuple(operand.type for operand in variant.operands),
        names[1]: variant.geometry,
        **dict.fromkeys(constants, "constexpr"),
    }
    facts = {
        (0, n): [["tt.divisibility", operand.alignment]]
        + [["tt.pointer_range", 32]] * (operand.is_small and target.backend == "hip")
        for n, operand in enumerate(variant.operands)
        if operand.alignment
    }
    options = {
        "num_warps": variant.warps,
        "enable_fp_fusion": variant.contracts,
        "debug": variant.asserts or triton.knobs.runtime.debug,
        "sanitize_overflow": False,  # offsets may wrap in lanes that are masked off
    }
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False  # or libdevice flushes subnormals
    source = triton.compiler.ASTSource(variant.kernel, signature, constants, facts)
    try:
        return triton.compile(source, target=target, options=options)
    except triton.CompilationError as error:
        raise _innermost(error) from None


def _innermost(error: BaseException) -> BaseException:
    """The error where it arose, as in a user's function. Each caller of that has wrapped it."""
    cause = error.__cause__ or error.__context__
    return _innermost(cause) if isinstance(cause, triton.CompilationError | SourceError) else error
