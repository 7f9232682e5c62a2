"""A graph of deferred calls, as C++ describes it. Its tensors are numbered, and called operands."""

import enum
import itertools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ..compiler.ir.tensors import TensorSpec
from ..compiler.schedule.sized_builder import Traced
from .metadata import OutputMetadata

Described = tuple[OutputMetadata, tuple[int, ...], tuple[int, ...]]  # with its inputs and results


class Held(enum.IntEnum):
    DROPPED = 0
    BY_TENSOR = 1
    BY_NODE = 2  # its tensor is gone, but something may look at its gradient


class Demand(NamedTuple):
    """Why a graph with a head runs."""

    operands: Sequence[int] = ()  # whose memory is wanted
    reader: str = ""  # the op that wants it, if it is one


class Recorded(NamedTuple):
    metadata: OutputMetadata
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    scalars: range  # among the graph's


class Calls:
    """`guarded` has its specs and scalars once more: what is asked of those becomes a guard."""

    def __init__(
        self,
        calls: Sequence[Described],
        specs: Sequence[TensorSpec],
        scalars: Sequence[float],
        held: Sequence[int] = (),
        demand: Demand = Demand(),  # noqa: B008
    ) -> None:
        counts = (len(metadata.entry.literals) for metadata, _, _ in calls)
        ranges = itertools.starmap(
            range, itertools.pairwise(itertools.accumulate(counts, initial=0))
        )
        self.calls = [Recorded(*call, own) for call, own in zip(calls, ranges, strict=True)]
        self.specs, self.scalars, self.held, self.demand = specs, scalars, held, demand
        self.makers = {x: n for n, call in enumerate(self.calls) for x in call.results}
        self.traced = Traced((*specs, *scalars))
        self.guarded: Sequence[TensorSpec] = self.traced.values[: len(specs)]

    def __getitem__(self, n: int) -> Recorded:
        return self.calls[n]

    @property
    def inputs(self) -> set[int]:
        return set(range(len(self.specs))).difference(self.makers)

    @property
    def held_operands(self) -> list[int]:
        return [x for x, how in enumerate(self.held) if how]

    def guarded_scalar(self, n: int) -> float:
        return self.traced.values[len(self.specs) + n]  # type: ignore[no-any-return]

    def pin_scalar(self, n: int) -> None:
        self.traced.pin(len(self.specs) + n)

    def ancestors(self, operands: Iterable[int], done: Container[int] = ()) -> list[int]:
        """The calls that are still to be made for these operands, in order."""
        wanted, calls = {x for x in operands if x not in done}, list[int]()
        for n in reversed(range(len(self.calls))):
            if not wanted.isdisjoint(self[n].results):
                calls.append(n)
                wanted.update(x for x in self[n].inputs if x not in done)
        return calls[::-1]

    def is_view(self, operand: int) -> bool:
        return operand in self.makers and self[self.makers[operand]].metadata.is_view

    def behind_views(self, operand: int, done: Container[int] = ()) -> int:
        while operand not in done and self.is_view(operand):
            operand = self[self.makers[operand]].inputs[0]
        return operand

    def overwritten(self, operand: int) -> int | None:
        """The input whose memory the caller's tensor for this operand has, if any."""
        first = self.first_in_its_memory(operand)
        is_in_place = first not in self.makers and self.held[operand] == Held.BY_TENSOR
        return first if is_in_place else None

    def first_in_its_memory(self, operand: int) -> int:
        while operand in self.makers:
            metadata, inputs, results, _ = self[self.makers[operand]]
            if (place := metadata.overwritten_by(results.index(operand))) is None:
                break
            operand = inputs[place]
        return operand
