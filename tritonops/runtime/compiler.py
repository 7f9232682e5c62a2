"""Compile a kernel for stated types and alignments, for any target.

Triton's JIT would derive them from each call's arguments. That costs host time on every call
and recompiles when an integer happens to be 1 or a multiple of 16.
"""

from collections.abc import Callable

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from .. import progress
from ..compiler.codegen.variant import Variant


class SourceError(TypeError):
    """A fault in a user's function, raised from inside Triton's front end."""


class _ReportingSource(triton.compiler.ASTSource):  # type: ignore[misc]
    after_front_end: Callable[[], None]

    def make_ir(self, *args: object, **kwargs: object) -> object:
        """Triton calls this only for a kernel that is not in its cache."""
        progress.count("kernels_compiled")
        module = super().make_ir(*args, **kwargs)
        self.after_front_end()
        return module


def compile_variant(
    variant: Variant, target: GPUTarget, after_front_end: Callable[[], None] = lambda: None
) -> CompiledKernel:
    kernel = variant.function().jitted()
    signature = dict(zip(kernel.arg_names, variant.argument_types, strict=True))
    attributes = {
        (n,): [["tt.divisibility", operand.alignment]]
        + [["tt.pointer_range", 32]] * (operand.is_small and target.backend == "hip")
        for n, operand in enumerate(variant.operands)
        if operand.alignment
    }
    options = {
        "num_warps": variant.warps,
        "enable_fp_fusion": variant.code.contracts,
        "debug": variant.code.asserts or triton.knobs.runtime.debug,  # or assertions are dropped
        "sanitize_overflow": False,  # offsets may wrap in lanes that are masked off
    }
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False  # or libdevice flushes subnormals
        options["maxnreg"] = variant.registers
    source = _ReportingSource(kernel, signature, {}, attributes)
    source.after_front_end = after_front_end
    try:
        return triton.compile(source, target=target, options=options)
    except triton.CompilationError as error:
        raise _innermost(error) from None


def _innermost(error: BaseException) -> BaseException:
    """The error where it arose, as in a user's function. Each caller of that has wrapped it."""
    cause = error.__cause__ or error.__context__
    return _innermost(cause) if isinstance(cause, triton.CompilationError | SourceError) else error
