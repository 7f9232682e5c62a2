"""Cut a graph into kernels: those for its results, then those for the buffers that they read."""

import itertools
import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import replace

from ...refusals import require
from ...runtime.device import sizes_of
from ...strides import dense_strides
from ..ir import graph as g
from ..ir.kernel import Kernel, Matmul, memories_read, memories_written
from ..ir.promotion import is_narrow
from ..ir.tensors import View
from ..ir.ties import compared_extremes
from .builder import KernelCall, PlanBuilder
from .hoisting import hoist
from .launches import Launches
from .nests import Filler
from .sizing import UNROLLED_LENGTH, GraphArgument, SizedGraph
from .tiles.rows import KEPT_LENGTH
from .turns import Filling, KernelOrMatmul, earliest_turns, ordered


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
        self.sized = SizedGraph(builder.name, graph, arguments, sizes_of(builder.device))
        self.compared = compared_extremes(graph)
        for n, view in zip((*graph.recomputed, *graph.costly), kept, strict=False):
            if isinstance(view, View) and n not in self.compared:
                require(view.shape == self.sized.values[n].shape)
                self.sized.stored[n] = view
        self.memories = {view.value_index: view for view in self.sized.stored.values()}
        self.homes: dict[int, View] = {}  # of the buffers that lie in a result's memory
        self.steps: list[KernelOrMatmul] = []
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
        self.steps = ordered(self._fillings(results, views, worth_keeping))
        readers = [step for step in self.steps if max(memories_read(step), default=0) >= 0]
        if self.compared and len(readers) > 1:
            self.sized.computed_once.update(*self.compared.values())
            self.steps = ordered(self._fillings(results, views, worth_keeping))
        kept_memories = {self.sized.buffer(n).value_index for n in worth_keeping}
        hoist(self.steps, self.sized, {*kept_memories, *self.homes})
        self._place_buffers(kept_memories)
        for n in self.graph.costly:
            memory = self.sized.buffer(n).value_index if n in worth_keeping else 0
            self.kept.append(self.memories.get(memory) if memory < 0 else None)
        return Launches(self.builder, self.sized.arguments, self.memories, self.graph).of(
            self.steps
        )

    def _place_buffers(self, kept: Container[int]) -> None:
        """Each lies in a result, or in a buffer that is dead by then, or else in new memory."""
        last_reads = {x: n for n, step in enumerate(self.steps) for x in memories_read(step)}
        tenants: dict[int, int] = {}  # the latest buffer in each allocation that may be used again
        for n, step in enumerate(self.steps):
            for memory in memories_written(step):
                if memory in self.memories:
                    continue
                require(not self.builder.is_list, "launches that must take turns")
                view, home = self.sized.buffers[memory].view, self.homes.get(memory)
                for other in tenants.values() if memory not in kept else ():
                    old, last = self.memories[other], last_reads[other]
                    is_dead = last < n or (last == n and _can_overwrite(step, other, memory))
                    if not home and is_dead and (old.dtype, old.end) == (view.dtype, view.end):
                        home = old
                home = home or self.builder.allocate(view.dtype, view.shape, view.strides)
                self.memories[memory] = replace(view, value_index=home.value_index)
                if memory in last_reads and memory not in kept and memory not in self.homes:
                    tenants[home.value_index] = memory
                else:
                    tenants.pop(home.value_index, None)

    def _is_worth_keeping(self, n: int) -> bool:
        if not isinstance(node := self.graph.nodes[n], g.Reduced):
            return True
        shape = self.sized.values[node.source.value_index].shape
        return 0 not in shape and self.sized.reduced_length(node) >= KEPT_LENGTH

    def _fillings(
        self, results: Sequence[g.Result], views: Sequence[View], kept: Collection[int]
    ) -> dict[int, Filling]:
        sized, filler = self.sized, Filler(self.sized, kept)
        roots = [self._scatter_or_itself(result.value.value_index) for result in results]
        sized.cut_into_runs(roots)
        fillings, matmuls = dict[int, Filling](), self._matmuls_memories(roots)
        self.homes.clear()
        for n, view, result in zip(roots, views, results, strict=True):
            if self._scatters_in_place(n, view, roots, kept):
                kernels = filler.scattered(n, view)
                fillings[view.value_index] = Filling(kernels, self._overwritten_by(view))
            elif (memory := self._buffer_in(view, n, matmuls)) is not None:
                self.homes[memory] = view
                fillings[memory] = self._filling(filler, memory)
            else:
                kernels = filler.values(n, view, result.value.dtype)
                fillings[view.value_index] = Filling(kernels, self._overwritten_by(view))
        waiting = list(fillings)
        for memory in waiting:  # which grows
            for needed in fillings[memory].reads:
                if needed in sized.buffers and needed not in fillings:
                    fillings[needed] = self._filling(filler, needed)
                    waiting.append(needed)
        by_view = dict(zip(views, results, strict=True))
        if self.graph.recomputed:
            self._read_back_gradients(fillings, filler, by_view)
        self._read_back_reductions(fillings, filler, by_view)
        filled = set(fillings)
        for kernel in itertools.chain(*((*own.base, *own.steps) for own in fillings.values())):
            if isinstance(kernel, Kernel):  # a kept reduction is stored only once
                spare = {s.memory: s for s in kernel.stores[1:] if s.memory not in filled}
                kernel.stores[1:] = spare.values()
                filled.update(spare)
        return fillings

    def _read_back_reductions(
        self, fillings: dict[int, Filling], filler: Filler, results: Mapping[View, g.Result]
    ) -> None:
        """A reduction that an earlier turn has had to store is not worked out again."""
        buffers = (self.sized.buffers[x] for x in fillings if x in self.sized.buffers)
        reductions = {
            n: view
            for n, view, share in buffers
            if isinstance(self.graph.nodes[n], g.Reduced) and not share
            if not is_narrow(view.dtype)  # or else it has been rounded for a matmul
        }
        self._read_back(fillings, filler, results, reductions, lambda x: x.fold_count, least_cost=1)

    def _read_back_gradients(
        self, fillings: dict[int, Filling], filler: Filler, results: Mapping[View, g.Result]
    ) -> None:
        """A gradient that an earlier turn has stored may be less to read than its sources are."""
        gradients = {
            result.value.value_index: view
            for view, result in results.items()
            if (own := fillings.get(view.value_index)) and not own.overwrites
            if len(own.unbroadcast_reads()) > 1
            and result.value.value_index not in self.sized.stored
        }

        def cost(filling: Filling) -> int:
            return len(filling.unbroadcast_reads(UNROLLED_LENGTH))

        self._read_back(fillings, filler, results, gradients, cost, least_cost=2)

    def _read_back(
        self,
        fillings: dict[int, Filling],
        filler: Filler,
        results: Mapping[View, g.Result],
        nodes: Mapping[int, View],
        cost: Callable[[Filling], int],
        least_cost: int,
    ) -> None:
        """A later filling that costs `least_cost` or more reads these nodes, if that costs less."""
        if not nodes:
            return
        turns, targets = earliest_turns(fillings), {view.value_index: view for view in results}
        for memory, old in fillings.items():
            earlier = {n: x for n, x in nodes.items() if turns[x.value_index] < turns[memory]}
            if not earlier or old.overwrites or cost(old) < least_cost:
                continue
            self.sized.stored |= earlier
            if memory in self.sized.buffers:
                new = self._filling(filler, memory)
            else:
                value = results[targets[memory]].value
                new = Filling(filler.values(value.value_index, targets[memory], value.dtype))
            for n in earlier:
                del self.sized.stored[n]
            is_ready = all(x in fillings for x in new.reads if x in self.sized.buffers)
            if is_ready and cost(new) < cost(old):
                fillings[memory] = new

    def _overwritten_by(self, result: View) -> frozenset[int]:
        """An `out=` tensor may be any of the inputs."""
        inputs = {view.value_index for view in self.sized.stored.values()}
        if result.value_index >= len(self.builder.values):
            return frozenset()
        is_an_input = result.value_index in inputs
        return frozenset({result.value_index} if is_an_input else inputs)

    def _matmuls_memories(self, roots: Sequence[int]) -> set[int]:
        """What they read and write."""
        nodes, sized = self.graph.nodes, self.sized
        needed = (n for n in self.graph.needed(roots, sized.stored) if n not in sized.stored)
        matmuls = (n for n in needed if isinstance(nodes[n], g.Opaque))
        return {
            sized.in_memory(x).value_index for n in matmuls for x in (n, *g.sources_of(nodes[n]))
        }

    def _scatter_or_itself(self, n: int) -> int:
        """A scatter has to be in memory, so a result that only copies one can be that memory."""
        source = self.sized.before_copies(n)
        is_scatter = isinstance(self.graph.nodes[source], g.Scattered)
        return source if is_scatter and source not in self.sized.stored else n

    def _scatters_in_place(
        self, n: int, result: View, roots: Sequence[int], kept: Container[int]
    ) -> bool:
        """Whether the result is the scatter's own base, and nothing else reads either of them."""
        node = self.graph.nodes[n]
        if not isinstance(node, g.Scattered) or n in kept or n in self.sized.stored:
            return False
        if self.sized.buffer(n).dtype != result.dtype:
            return False
        base = self.sized.before_copies(node.base.value_index)
        if self.sized.stored.get(base) != result:
            return False
        others = [x for x in roots if x != n] + [node.index.value_index, node.source.value_index]
        return roots.count(n) == 1 and base not in self.graph.needed(others)

    def _buffer_in(self, view: View, n: int, matmuls: Container[int]) -> int | None:
        """The buffer that a new result can be, of a node that needs one anyway."""
        is_scatter = isinstance(self.graph.nodes[n], g.Scattered)
        if view.value_index < len(self.builder.values) or not (is_scatter or matmuls):
            return None
        own = self.sized.buffer(n) if is_scatter else self.sized.in_memory(n)
        memory = own.value_index
        if memory >= 0 or memory in self.homes or not (is_scatter or memory in matmuls):
            return None
        is_whole = math.prod(own.shape) == math.prod(self.sized.buffers[memory].view.shape)
        return memory if is_whole and own.dtype == view.dtype and own.walks_like(view) else None

    def _filling(self, filler: Filler, memory: int) -> Filling:
        n, view, share = self.sized.buffers[memory]
        node = self.graph.nodes[n]
        if share:
            return Filling(filler.partial_results(n, view, share))
        if isinstance(node, g.Opaque):
            operands = tuple(map(self.sized.in_memory, g.sources_of(node)))
            return Filling([Matmul(node.op, operands, view, node.window)])
        if isinstance(node, g.Scattered) and view == self.sized.buffer(n):
            base = filler.values(node.base.value_index, view, view.dtype)
            return Filling(filler.scattered(n, view), base=base)
        return Filling(filler.values(n, view, view.dtype))


def _can_overwrite(step: KernelOrMatmul, old: int, new: int) -> bool:
    """Whether each element of the one is read only by the program that stores it of the other."""
    if isinstance(step, Matmul) or step.cols is not None:
        return False
    accesses = (
        [x for x in step.reads if x.memory == old],
        [x for x in step.stores if x.memory == new],
    )
    offset, *others = {x.offset for own in accesses for x in own}
    return not others and not offset.terms and all(offset.strides)


def arguments_of(builder: PlanBuilder, count: int) -> list[GraphArgument]:
    """The call's first values."""
    return [
        None if builder.values[n] is None else builder.operand(n, "argument") for n in range(count)
    ]
