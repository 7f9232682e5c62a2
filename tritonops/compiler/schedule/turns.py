"""The order of a plan's kernels and matmuls. Kernels of one turn may merge."""

import graphlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.kernel import Fold, Kernel, Matmul, memories_read
from .merging import merged
from .sizing import UNROLLED_LENGTH

KernelOrMatmul = Kernel | Matmul
_Needs = Mapping[int, Sequence[int]]


class Filling(NamedTuple):
    """The steps that fill one memory."""

    first: Sequence[KernelOrMatmul]
    then: Sequence[Kernel] = ()  # which add to what the first have stored
    overwrites: frozenset[int] = frozenset()  # the caller's tensors that it may share memory with

    @property
    def reads(self) -> list[int]:
        return [x for step in itertools.chain(self.first, self.then) for x in memories_read(step)]

    @property
    def is_matmul(self) -> bool:
        return any(isinstance(step, Matmul) for step in self.first)

    @property
    def fold_count(self) -> int:
        kernels = (step for step in self.first if isinstance(step, Kernel))
        return sum(isinstance(x, Fold) for kernel in kernels for x in kernel.instructions)

    @property
    def whole_reads(self) -> set[int]:
        """The memories of which its kernels read another element at each point."""
        reads = (read for step in self.first if isinstance(step, Kernel) for read in step.reads)
        return {read.memory for read in reads if all(read.offset.strides)}

    @property
    def large_reads(self) -> set[int]:
        """Those, and the memories whose elements it reads at only a few points each."""
        found = set()
        for kernel in (step for step in self.first if isinstance(step, Kernel)):
            for read in kernel.reads:
                axes = zip(kernel.sizes, read.offset.strides, strict=True)
                if math.prod(size for size, stride in axes if not stride) <= UNROLLED_LENGTH:
                    found.add(read.memory)
        return found


def _needs(fillings: Mapping[int, Filling]) -> dict[int, list[int]]:
    made = {m for m, filling in fillings.items() if not filling.overwrites}
    return {m: [x for x in filling.reads if x in made] for m, filling in fillings.items()}


def earliest_turns(fillings: Mapping[int, Filling]) -> dict[int, int]:
    return _turns(fillings, _needs(fillings))[0]


def ordered(fillings: Mapping[int, Filling]) -> list[KernelOrMatmul]:
    """Each step goes as early as it can, unless waiting lets it share a read."""
    needs = _needs(fillings)
    begins, ends = _turns(fillings, needs)
    for memory in fillings:
        if (other := _worth_waiting_for(memory, fillings, needs, begins)) is not None:
            needs[memory] = needs[memory] + needs[other]
            begins, ends = _turns(fillings, needs)
    for memory, own in fillings.items():  # a write waits for the last who reads what was there
        readers = (ends[m] for m in fillings if not own.overwrites.isdisjoint(fillings[m].reads))
        begins[memory] = max([begins[memory], *readers])
    steps: list[KernelOrMatmul] = []
    in_order = sorted(fillings, key=lambda m: bool(fillings[m].overwrites))
    for turn in sorted({*begins.values(), *ends.values()}):
        first = [step for m in in_order if begins[m] == turn for step in fillings[m].first]
        steps += [step for step in first if isinstance(step, Matmul)]
        steps += merged([step for step in first if isinstance(step, Kernel)])
        steps += [step for m, own in fillings.items() if ends[m] == turn for step in own.then]
    return steps


def _turns(fillings: Mapping[int, Filling], needs: _Needs) -> tuple[dict[int, int], dict[int, int]]:
    """In which each filling begins, and in which it ends."""
    begins, ends = dict[int, int](), dict[int, int]()
    for memory in graphlib.TopologicalSorter(needs).static_order():
        begins[memory] = max((ends[other] + 1 for other in needs[memory]), default=0)
        ends[memory] = begins[memory] + bool(fillings[memory].then)
    return begins, ends


def _worth_waiting_for(
    memory: int, fillings: Mapping[int, Filling], needs: _Needs, begins: Mapping[int, int]
) -> int | None:
    """A weight's gradient wants its matmul's input again.

    The kernel that pulls the gradient back through that input reads the same tensors, and so can
    write it in passing.
    """
    readers = [fillings[other] for other in fillings if memory in needs[other]]
    if not readers or not all(reader.is_matmul for reader in readers):
        return None
    after, reads = {memory}, fillings[memory].whole_reads
    for other in sorted(fillings, key=begins.__getitem__):
        if not after.isdisjoint(needs[other]):
            after.add(other)
        elif other != memory and not reads.isdisjoint(fillings[other].whole_reads):
            return other if begins[other] > begins[memory] else None
    return None
