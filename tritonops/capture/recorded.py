"""A graph as the recorder hands it over: with this run's sizes, and with which results are held."""

import enum
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from ..compiler.ir.tensors import TensorSpec
from ..compiler.schedule.sized_builder import Traced
from .graph import AtenCall, AtenGraph
from .metadata import OutputMetadata

CallFromCpp = tuple[OutputMetadata, tuple[int, ...], tuple[int, ...]]  # and its inputs and results


class Liveness(enum.IntEnum):
    """How the user's code refers to a result."""

    DROPPED = 0
    BY_TENSOR = 1
    BY_NODE = 2  # its tensor is gone, but something may look at its gradient


@dataclass(frozen=True, eq=False)
class RecordedCall(AtenCall):
    number: int  # in its graph
    metadata: OutputMetadata = field(repr=False)
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def operands(self) -> tuple[int, ...]:
        return self.inputs + self.results

    @property
    def saved_by_eager(self) -> list[int]:
        flags = self.metadata.saves_input + self.metadata.saves_result
        return [operand for operand, is_saved in zip(self.operands, flags, strict=True) if is_saved]


class RecordedGraph(AtenGraph[RecordedCall]):
    """`specs` has each operand's dtype and layout, and `guarded` has the same with traced sizes.

    C++ reuses what is decided about this graph for other sizes, as long as each comparison that was
    made of `guarded` comes out the same. So a decision that must be right reads `guarded`.
    """

    def __init__(
        self,
        calls: Sequence[CallFromCpp],
        specs: Sequence[TensorSpec],
        scalars: Sequence[float],
        held: Sequence[int] = (),
        is_checkpointed: bool = False,
        outlives_scope: bool = False,
    ) -> None:
        recorded, first = list[RecordedCall](), 0
        for number, (metadata, inputs, results) in enumerate(calls):
            operation = metadata.operation
            own = range(first, first + metadata.scalar_count)
            recorded.append(RecordedCall(operation, inputs, results, own, number, metadata))
            first = own.stop
        super().__init__(recorded)
        self.specs, self.scalars, self.held = specs, scalars, held
        self.is_checkpointed = is_checkpointed  # so backward recomputes it in any case
        self.outlives_scope = outlives_scope  # an earlier run has left these calls lazy
        self.inputs = {operand for operand in range(len(specs)) if operand not in self.producers}
        self.held_operands = [operand for operand, how in enumerate(held) if how]
        self.traced = Traced((*specs, *scalars))
        self.guarded: Sequence[TensorSpec] = self.traced.values[: len(specs)]
        self.guarded_scalars: Sequence[float] = self.traced.values[len(specs) :]

    def pin_scalar(self, n: int) -> None:
        """What is being decided holds only for this scalar's present value."""
        self.traced.pin(len(self.specs) + n)

    def bytes_of(self, operands: Iterable[int]) -> int:
        return sum(self.guarded[operand].distinct_bytes for operand in operands)

    def base_of(self, operand: int, known: Container[int] = ()) -> int:
        """What it is a view of, going back no further than a `known` operand."""
        while operand not in known and operand in self.producers:
            if not self.producers[operand].metadata.is_view:
                break
            operand = self.producers[operand].inputs[0]
        return operand

    def before_writes(self, operand: int) -> int:
        """The first operand that had its memory, if in-place ops led to it. Or else itself."""
        while call := self.producers.get(operand):
            position = call.metadata.input_overwritten_by(call.results.index(operand))
            if position is None:
                break
            operand = call.inputs[position]
        return operand

    def overwritten_input(self, operand: int) -> int | None:
        """The graph's input in whose memory the user expects this result, if there is one."""
        first = self.before_writes(operand)
        is_in_place = first in self.inputs and self.held[operand] == Liveness.BY_TENSOR
        return first if is_in_place else None
