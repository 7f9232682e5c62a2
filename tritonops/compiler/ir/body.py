"""A kernel's instructions as they are compiled in: free of sizes, strides and addresses."""

from dataclasses import dataclass
from typing import NamedTuple

from .kernel import Check, Compute, Fold, Immediate, Scan
from .tensors import Argument

_CASTS = "identity", "bfloat16_rounding"


@dataclass(frozen=True)
class Fetch:
    """An input: a tensor's elements, their positions, or a scalar that comes with the launch."""

    argument: Argument
    indices: tuple[int, ...] = ()  # steps whose values, each times a factor, add to its offset
    mask: int | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        return self.indices if self.mask is None else (*self.indices, self.mask)


BodyInstruction = Fetch | Immediate | Compute | Check | Fold | Scan


class Put(NamedTuple):
    """An output. See `kernel.Store`."""

    argument: Argument
    value: int
    indices: tuple[int, ...] = ()
    adds: bool = False
    partial: Fold | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        return self.partial.operands if self.partial else (self.value, *self.indices)


@dataclass(frozen=True)
class Body:
    steps: tuple[BodyInstruction, ...]  # each after its operands
    puts: tuple[Put, ...]
    needs_barrier: bool = False  # an output may be an input, which other threads have yet to load

    @property
    def ops(self) -> list[str]:
        """The names of what it computes, casts aside."""
        names = [_name(step) for step in self.steps if isinstance(step, Compute | Fold | Scan)]
        partials = [f"partial {put.partial.op}" for put in self.puts if put.partial]
        return [name for name in names if name not in _CASTS] + partials

    def needed_for(self, step: int) -> set[int]:
        """That step, and those that its value depends on."""
        needed = {step}
        for n in range(step, -1, -1):
            if n in needed:
                needed.update(self.steps[n].operands)
        return needed


def _name(step: Compute | Fold | Scan) -> str:
    if isinstance(step, Compute):
        return step.operation.name
    return step.op if isinstance(step, Fold) else "cumsum"
