"""Cut a graph into kernels: those for its results, then those for the buffers that they read."""

import graphlib
import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ..ir import graph as g
from ..ir.kernel import Kernel, Matmul, memories_read, memories_written
from ..ir.tensors import View
from ..refusals import require
from ..strides import dense_strides
from .builder import KernelCall, PlanBuilder
from .launches import Launches
from .merging import merged
from .nests import Filler
from .sizing import GraphArgument, SizedGraph
from .ties import compared_extremes
from .tiles.rows import KEPT_LENGTH

Step = Kernel | Matmul


class _Filling(NamedTuple):
    """The steps that fill one memory."""

    first: Sequence[Step]
    then: Sequence[Kernel] = ()  # which add to what the first have stored


class Planner:
    """`kept` has what a forward pass stored of its results and then of its costly nodes."""

    def __init__(
        self,
        builder: PlanBuilder,
        graph: g.Graph,
        arguments: Sequence[GraphArgument],
        kept: Sequence[GraphArgument] = (),
    ) -> None:
        self.builder, self.graph = builder, graph
        self.sized = SizedGraph(builder.name, graph, arguments)
        self.compared = compared_extremes(graph)
        for n, view in zip((*graph.recomputed, *graph.costly), kept, strict=False):
            if isinstance(view, View) and n not in self.compared:
                require(view.shape == self.sized.values[n].shape)
                self.sized.stored[n] = view
        self.memories = {view.value_index: view for view in self.sized.stored.values()}
        self.steps: list[Step] = []
        self.kept: list[View | None] = []  # for each costly node, where these steps leave it

    def layout(self, result: g.Result) -> View:
        """Of a new tensor for a result."""
        require(result.device == self.builder.device, "a result on another device")
        value = self.sized.values[result.value.value_index]
        strides = value.strides
        if result.order is not None:
            strides = dense_strides([max(size, 1) for size in value.shape], result.order)
        return View(-1, result.value.dtype, value.shape, strides)

    def calls(
        self, results: Sequence[g.Result], views: Sequence[View], keeps: Collection[int] = ()
    ) -> list[KernelCall | Matmul]:
        """They store results in views, and those of the nodes in `keeps` that are worth keeping."""
        self.memories |= {view.value_index: view for view in views}
        worth_keeping = set(filter(self._is_worth_keeping, keeps))
        self.steps = self._ordered(self._fillings(results, views, worth_keeping))
        readers = [step for step in self.steps if max(memories_read(step), default=0) >= 0]
        if self.compared and len(readers) > 1:
            self.sized.computed_once.update(*self.compared.values())
            self.steps = self._ordered(self._fillings(results, views, worth_keeping))
        used = (m for step in self.steps for m in (*memories_written(step), *memories_read(step)))
        for memory in dict.fromkeys(memory for memory in used if memory < 0):
            require(not self.builder.is_list, "launches that must take turns")
            view = self.sized.buffers[memory].view
            self.memories[memory] = self.builder.allocate(view.dtype, view.shape, view.strides)
        for n in self.graph.costly:
            memory = self.sized.buffer(n).value_index if n in worth_keeping else 0
            self.kept.append(self.memories.get(memory) if memory < 0 else None)
        return Launches(self.builder, self.sized.arguments, self.memories, self.graph).of(
            self.steps
        )

    def _is_worth_keeping(self, n: int) -> bool:
        if not isinstance(node := self.graph.nodes[n], g.Reduced):
            return True
        shape = self.sized.values[node.source.value_index].shape
        return 0 not in shape and math.prod(shape[dim] for dim in node.dims) >= KEPT_LENGTH

    def _fillings(
        self, results: Sequence[g.Result], views: Sequence[View], kept: Collection[int]
    ) -> dict[int, _Filling]:
        sized, filler = self.sized, Filler(self.sized, kept)
        roots = [result.value.value_index for result in results]
        sized.cut_into_runs(roots)
        pairs = list(zip(roots, views, strict=True))
        in_place = {view.value_index for n, view in pairs if self._is_its_own_buffer(n, view)}
        fillings = {
            view.value_index: self._filling(filler, view.value_index)
            if view.value_index in in_place
            else _Filling(filler.values(n, view, result.value.dtype))
            for (n, view), result in zip(pairs, results, strict=True)
        }
        waiting = list(fillings)
        for memory in waiting:  # which grows
            for needed in self._needs(*fillings[memory]):
                if needed not in fillings:
                    fillings[needed] = self._filling(filler, needed)
                    waiting.append(needed)
        filled = set(fillings)
        for kernel in itertools.chain(*(filling.first for filling in fillings.values())):
            if isinstance(kernel, Kernel):  # a kept reduction is stored only once
                spare = {s.memory: s for s in kernel.stores[1:] if s.memory not in filled}
                kernel.stores[1:] = spare.values()
                filled.update(spare)
        return fillings

    def _is_its_own_buffer(self, n: int, view: View) -> bool:
        """That spares a copy, of a node that no kernel computes in passing."""
        needs_buffer = isinstance(self.graph.nodes[n], g.Opaque | g.ScatterAdded)
        is_new = view.value_index >= len(self.builder.values)
        return needs_buffer and is_new and self.sized.use_as_buffer(n, view)

    def _filling(self, filler: Filler, memory: int) -> _Filling:
        n, view, share = self.sized.buffers[memory]
        node = self.graph.nodes[n]
        if share:
            return _Filling(filler.partial_results(n, view, share))
        if isinstance(node, g.Opaque):
            operands = tuple(map(self.sized.in_memory, g.sources_of(node)))
            return _Filling([Matmul(node.op, operands, view)])
        if isinstance(node, g.ScatterAdded) and view == self.sized.buffer(n):
            is_exact = not view.dtype.is_floating_point
            is_allowed = is_exact or not torch.are_deterministic_algorithms_enabled()
            require(is_allowed, "sums in an order that changes, in deterministic mode")
            base = filler.values(node.base.value_index, view, view.dtype)
            return _Filling(base, filler.additions(n, view))
        return _Filling(filler.values(n, view, view.dtype))

    def _needs(self, *steps: Sequence[Step]) -> list[int]:
        """The buffers that they read."""
        read = (memory for step in itertools.chain(*steps) for memory in memories_read(step))
        return [memory for memory in read if memory in self.sized.buffers]

    def _ordered(self, fillings: dict[int, _Filling]) -> list[Step]:
        """In the fewest turns. Each step goes as early as it can."""
        needs = {memory: self._needs(*filling) for memory, filling in fillings.items()}
        begins, ends, steps = dict[int, int](), dict[int, int](), list[Step]()
        for memory in graphlib.TopologicalSorter(needs).static_order():
            begins[memory] = max((ends[other] + 1 for other in needs[memory]), default=0)
            ends[memory] = begins[memory] + bool(fillings[memory].then)
        for turn in sorted({*begins.values(), *ends.values()}):
            first = [step for m, own in fillings.items() if begins[m] == turn for step in own.first]
            steps += [step for step in first if isinstance(step, Matmul)]
            steps += merged([step for step in first if isinstance(step, Kernel)])
            steps += [step for m, own in fillings.items() if ends[m] == turn for step in own.then]
        return steps


def arguments_of(builder: PlanBuilder, count: int) -> list[GraphArgument]:
    """The call's first values."""
    return [
        None if builder.values[n] is None else builder.operand(n, "argument") for n in range(count)
    ]
