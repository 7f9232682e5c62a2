"""The order of a plan's kernels and matmuls. Kernels of one turn may merge."""

import graphlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.kernel import Fold, Kernel, Matmul, memories_read
from .merging import merged

KernelOrMatmul = Kernel | Matmul
_Needs = Mapping[int, Sequence[int]]


class Filling(NamedTuple):
    """The steps that fill one memory."""

    steps: Sequence[KernelOrMatmul]
    overwrites: frozenset[int] = frozenset()  # the caller's tensors that it may share memory with
    base: Sequence[Kernel] = ()  # these go first, and store what the steps scatter into

    @property
    def reads(self) -> list[int]:
        return [x for step in itertools.chain(self.base, self.steps) for x in memories_read(step)]

    @property
    def is_matmul(self) -> bool:
        return any(isinstance(step, Matmul) for step in self.steps)

    @property
    def fold_count(self) -> int:
        kernels = (step for step in self.steps if isinstance(step, Kernel))
        return sum(isinstance(x, Fold) for kernel in kernels for x in kernel.instructions)

    def unbroadcast_reads(self, most_repeats: int = 1) -> set[int]:
        """The memories of which a kernel reads each element at no more than so many points."""
        found = set()
        for kernel in (step for step in self.steps if isinstance(step, Kernel)):
            for read in kernel.reads:
                axes = zip(kernel.sizes, read.offset.strides, strict=True)
                if math.prod(size for size, stride in axes if not stride) <= most_repeats:
                    found.add(read.memory)
        return found


def _needs(fillings: Mapping[int, Filling]) -> dict[int, list[int]]:
    made = {m for m, filling in fillings.items() if not filling.overwrites}
    return {m: [x for x in filling.reads if x in made] for m, filling in fillings.items()}


def earliest_turns(fillings: Mapping[int, Filling]) -> dict[int, int]:
    return _turns(_needs(fillings))


def ordered(fillings: Mapping[int, Filling]) -> list[KernelOrMatmul]:
    """Each step goes as early as it can, unless waiting lets it share a read."""
    needs = _needs(fillings)
    turns = _turns(needs)
    for memory in fillings:
        if (other := _worth_waiting_for(memory, fillings, needs, turns)) is not None:
            needs[memory] = needs[memory] + needs[other]
            turns = _turns(needs)
    in_order = _readers_first(fillings)
    for memory in in_order:  # a write waits for the last who reads what was there
        turns[memory] = max(turns[m] for m in (memory, *_readers_of_old(memory, fillings)))
    steps: list[KernelOrMatmul] = []
    for turn in sorted(set(turns.values())):
        due = [fillings[m] for m in in_order if turns[m] == turn]
        steps += merged([kernel for filling in due for kernel in filling.base])
        own_steps = [step for filling in due for step in filling.steps]
        steps += [step for step in own_steps if isinstance(step, Matmul)]
        steps += merged([step for step in own_steps if isinstance(step, Kernel)])
    return steps


def _readers_of_old(memory: int, fillings: Mapping[int, Filling]) -> list[int]:
    """The other fillings that read what this one overwrites."""
    overwritten = fillings[memory].overwrites
    others = (m for m in fillings if overwritten and m != memory)
    return [m for m in others if not overwritten.isdisjoint(fillings[m].reads)]


def _readers_first(fillings: Mapping[int, Filling]) -> list[int]:
    """Writes that read each other's targets have no such order, and must share a kernel."""
    writes = {m: _readers_of_old(m, fillings) for m, own in fillings.items() if own.overwrites}
    try:
        in_order = [m for m in graphlib.TopologicalSorter(writes).static_order() if m in writes]
    except graphlib.CycleError:
        in_order = list(writes)
    return [m for m in fillings if m not in writes] + in_order


def _turns(needs: _Needs) -> dict[int, int]:
    turns = dict[int, int]()
    for memory in graphlib.TopologicalSorter(needs).static_order():
        turns[memory] = max((turns[other] + 1 for other in needs[memory]), default=0)
    return turns


def _worth_waiting_for(
    memory: int, fillings: Mapping[int, Filling], needs: _Needs, turns: Mapping[int, int]
) -> int | None:
    """A weight's gradient wants its matmul's input again.

    The kernel that pulls the gradient back through that input reads the same tensors, and so can
    write it in passing.
    """
    readers = [fillings[other] for other in fillings if memory in needs[other]]
    if not readers or not all(reader.is_matmul for reader in readers):
        return None
    after, reads = {memory}, fillings[memory].unbroadcast_reads()
    for other in sorted(fillings, key=turns.__getitem__):
        if not after.isdisjoint(needs[other]):
            after.add(other)
        elif other != memory and not reads.isdisjoint(fillings[other].unbroadcast_reads()):
            return other if turns[other] > turns[memory] else None
    return None
