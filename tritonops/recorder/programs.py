"""How to run a graph: which calls share kernels, which PyTorch makes, and which go unmade."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..dispatch.sized import Kernels
from ..passes.tracing import Trace
from ..refusals import Unsupported
from ..report import label_of
from ..sizes import SizeProgram
from .graphs import Calls
from .saving import read_by_backward
from .stages import Derivative, saved_by, stages_of
from .tapes import Piece, Tapes

NO_PLAN = "no kernel of ours takes these layouts"


class StepKind(enum.IntEnum):
    REPLAY = 0  # PyTorch makes the calls
    FILL_VIEW = 1  # for its memory alone, since the region before it gives its gradient
    REGION = 2
    PYTHON = 3  # a function gives its one result


class Step(NamedTuple):
    """csrc/program.h reads these."""

    kind: StepKind
    calls: Sequence[int]
    inputs: Sequence[int] = ()
    scalars: Sequence[int] = ()
    results: Sequence[int] = ()
    stored: Sequence[int] = ()  # the first results. The others are views
    targets: Sequence[int] = ()  # for each of those, the place of the input that it overwrites
    kernels: Kernels | None = None
    derivative: Derivative | None = None
    function: Callable[..., Tensor] | None = None


class Program(NamedTuple):
    sizes: SizeProgram  # which gives the bytes that are saved
    steps: Sequence[Step]
    labels: Sequence[tuple[int, int, int]]  # a call, its label, and that if it finds no plan


class ProgramBuilder:
    """`refusal` says why some calls that could be fused should not be, if there is a reason."""

    def __init__(
        self,
        graph: Calls,
        tapes: Tapes,
        refusal: Callable[[Calls, Sequence[int]], str | None] | None = None,
    ) -> None:
        self.graph, self.tapes, self.refusal = graph, tapes, refusal
        self.done, self.wanted = graph.inputs, graph.held_operands
        self.steps: list[Step] = []
        self.labels: dict[int, tuple[int, int]] = {}
        self.bytes_saved = 0

    def finish(self) -> Program:
        self.make(self.wanted)
        sizes = self.graph.traced.sizes
        sizes.give(self.bytes_saved)
        return Program(sizes, self.steps, [(n, *pair) for n, pair in self.labels.items()])

    def pending(self, operands: Iterable[int]) -> list[int]:
        return self.graph.ancestors(operands, self.done)

    def make(self, operands: Iterable[int]) -> None:
        """In one region, which stores whatever else of its calls is held, or read later."""
        graph, calls = self.graph, self.pending(operands)
        later = {x for n in self.pending(self.wanted) if n not in calls for x in graph[n].inputs}
        made = [x for n in calls for x in graph[n].results if x not in self.done]
        needed = [x for x in made if graph.held[x] or x in later]
        sources = dict.fromkeys(graph.behind_views(x, self.done) for x in needed)
        stored = [x for x in sources if x not in self.done]
        views = graph.ancestors([x for x in needed if graph.held[x]], {*self.done, *stored})
        if computed := self.pending(stored):
            try:
                self._fuse(computed, stored, views)
            except Unsupported as refusal:
                self.replay(computed, str(refusal))
        self.replay([n for n in views if not self.done.issuperset(graph[n].results)])

    def replay(self, calls: Sequence[int], reason: str = "") -> None:
        self.steps += [Step(StepKind.REPLAY, calls)] if calls else []
        self.done.update(x for n in calls for x in self.graph[n].results)
        self.label(calls, reason)

    def label(self, calls: Iterable[int], reason: str = "") -> None:
        for n in (n for n in calls if not self.graph[n].outcome.is_view):
            name = self.graph[n].outcome.entry.name
            self.labels[n] = label_of(name, reason), label_of(name, NO_PLAN)

    def _fuse(self, computed: list[int], stored: list[int], views: list[int]) -> None:
        graph = self.graph
        working = [n for n in computed if not graph[n].outcome.is_view]
        if self.refusal and (reason := self.refusal(graph, working)):
            raise Unsupported(reason)
        # The gradient of what reads a held view must not pass it by.
        viewed = [x for n in views for x in graph[n].results]
        read = {x for n in computed for x in graph[n].inputs if graph.specs[x].requires_grad}
        own_views = views if any(graph.held[x] and x in read for x in viewed) else []
        calls, results = sorted({*computed, *own_views}), stored + viewed * bool(own_views)
        piece = self.tapes.piece(graph, calls, results)
        self._guard(piece, piece.op.plans.trace(piece.specs(graph)))
        inputs = [graph.overwritten(x) for x in stored]
        targets = [-1 if x is None else piece.inputs.index(x) for x in inputs]
        derivative = self._derivative(piece, len(stored), targets)
        parts = (
            piece.inputs,
            piece.scalars,
            results,
            stored,
            targets,
            piece.op.forward_kernels,
            derivative,
        )
        self.steps += [Step(StepKind.REGION, calls, *parts)]
        self.steps += [Step(StepKind.FILL_VIEW, [n]) for n in own_views]
        self.done.update(results)
        self.label(working)
        apart = [x for n in working for x in (*graph[n].inputs, *graph[n].results)]
        self.bytes_saved += self.bytes_of(apart) - self.bytes_of([*piece.inputs, *stored])

    def bytes_of(self, operands: Iterable[int]) -> int:
        return sum(self.graph.guarded[x].distinct_bytes for x in operands)

    def _guard(self, piece: Piece, trace: Trace) -> None:
        """The program holds only where the trace does."""
        trace.sizes_for(piece.guarded_specs(self.graph))
        for n in trace.pinned:
            self.graph.pin_scalar(piece.scalars[n - len(piece.inputs)])

    def _derivative(self, piece: Piece, stored: int, targets: Sequence[int]) -> Derivative | None:
        graph, op, count = self.graph, piece.op, len(piece.inputs)
        if not (stages := stages_of(graph, piece)):
            return None
        operands = [*piece.inputs, *piece.results]
        try:
            self._guard(piece, trace := op.plans.whole_backward(piece.specs(graph)))
        except Unsupported:
            if self.refusal:  # PyTorch's own backward pass is then the cheaper
                raise
            read, kernels = set(range(count)), None
        else:
            costs = {n: self.bytes_of([x]) for n, x in enumerate(operands[: count + stored])}
            costs |= {n: 3 * costs[n] for n in targets if n >= 0}  # it would have to be copied
            read, kernels = read_by_backward(trace.graph, count, costs), op.backward_kernels
        values = {x: n for n, x in enumerate(operands)}
        # What eager saves for one stage may change freely while only another goes backward.
        calls = piece.calls if len(stages) == 1 else ()
        by_eager = {values[x] for n in calls for x in saved_by(graph, n, values)}
        return Derivative(
            stages, sorted(read & by_eager), sorted(read - by_eager), kernels, op.pull_back
        )
