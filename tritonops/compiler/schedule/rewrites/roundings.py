"""A rounding to bfloat16 in one instruction, where a cast there and back takes two.

It gives the same bits. But it hides the bfloat16 value from the compiler, which could store that or
multiply two at a time. So it is only for values that go on into a reduction.
"""

from collections.abc import Sequence

import torch

from ...codegen.conversions import bfloat16_rounding
from ...ir.kernel import Compute, Instruction, Kernel, Read, name_of, operands_of
from ...ir.operations import operation
from ...ir.scalar_function import ScalarFunction

_ROUNDING = ScalarFunction(bfloat16_rounding)


def with_roundings_in_one_instruction(kernel: Kernel) -> Kernel:
    reduced = kernel.reduced_instructions() - {store.value for store in kernel.stores}
    steps = list(kernel.instructions)
    chosen = {steps[n] for n in reduced if _rounds(steps[n]) and not _is_done_in_pairs(steps, n)}
    if not chosen:
        return kernel

    def instead(step: Instruction, new: Kernel, operands: tuple[int, ...]) -> int | None:
        if not isinstance(step, Compute) or step not in chosen:
            return None
        return new.add(
            Compute(operation(_ROUNDING, step.operation.casts, torch.bfloat16), operands)
        )

    return kernel.rewritten(instead)


def _rounds(step: Instruction) -> bool:
    if not isinstance(step, Compute) or name_of(step) != "identity":
        return False
    own = step.operation
    is_from_float = own.casts[0].dtype in (torch.float32, torch.bfloat16)
    return own.is_rounded and own.dtype == torch.bfloat16 and is_from_float


def _is_done_in_pairs(steps: Sequence[Instruction], rounding: int) -> bool:
    """One instruction adds two pairs of bfloat16 and rounds them, as for a residual sum."""
    source = steps[operands_of(steps[rounding])[0]]
    is_on_reads = all(isinstance(steps[n], Read) for n in operands_of(source))
    return name_of(source) in ("add", "sub", "mul") and is_on_reads
