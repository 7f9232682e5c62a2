"""How to run a graph: which calls share kernels, which PyTorch makes, and which go unmade."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..capture.recorded import Calls
from ..compiler.passes.tracing import Trace
from ..dispatch.sized import Kernels
from ..refusals import Unsupported
from ..report import label_of
from ..sizes import SizeProgram
from .output_nodes import RegionBackward, output_nodes_of, saved_by
from .regions.cache import Piece, Tapes
from .saving import kept_sums, read_by_backward, worth_storing

NO_PLAN = "no kernel of ours takes these layouts"


class StepKind(enum.IntEnum):
    REPLAY = 0  # PyTorch makes the calls
    FILL_VIEW = 1  # for its memory alone, since the region before it gives its gradient
    REGION = 2
    PYTHON = 3  # a function gives their results


class ProgramStep(NamedTuple):
    """csrc/program.h reads these."""

    kind: StepKind
    calls: Sequence[int]
    inputs: Sequence[int] = ()
    scalars: Sequence[int] = ()
    results: Sequence[int] = ()
    stored: Sequence[int] = ()  # the results that are not views. A function gets their specs
    targets: Sequence[int] = ()  # for each of those, the place of the input that it overwrites
    kernels: Kernels | None = None
    backward: RegionBackward | None = None
    function: Callable[..., Sequence[Tensor]] | None = None
    dead: Sequence[int] = ()  # what nothing reads or holds after it


class CallLabel(NamedTuple):
    """How the report counts a call."""

    call: int
    label: int
    label_if_unplanned: int  # if its region turns out to have no plan


class Program(NamedTuple):
    sizes: SizeProgram  # gives the bytes that are saved, and those that lingering logits spare
    steps: Sequence[ProgramStep]
    labels: Sequence[CallLabel]


class ProgramBuilder:
    """`refusal` says why some calls that could be fused should not be, if there is a reason.

    With one, as in a model, a region may also store what eager saves, to save less itself.
    """

    def __init__(
        self,
        graph: Calls,
        tapes: Tapes,
        refusal: Callable[[Calls, Sequence[int]], str | None] | None = None,
    ) -> None:
        self.graph, self.tapes, self.refusal = graph, tapes, refusal
        self.done, self.wanted = graph.inputs, graph.held_operands
        self.lingering: list[int] = []  # held, and left for a later run
        self.steps: list[ProgramStep] = []
        self.labels: dict[int, tuple[int, int]] = {}
        self.bytes_saved = self.bytes_spared = 0

    def finish(self) -> Program:
        self.make(self.wanted)
        sizes = self.graph.traced.sizes
        sizes.give(self.bytes_saved), sizes.give(self.bytes_spared)
        labels = [CallLabel(n, *pair) for n, pair in self.labels.items()]
        return Program(sizes, self._freeing(self.steps), labels)

    def _freeing(self, steps: list[ProgramStep]) -> list[ProgramStep]:
        """A graph may span a layer, whose intermediates would otherwise all be alive at once."""
        graph, freeing = self.graph, list[ProgramStep]()
        alive = {*graph.held_operands, *graph.inputs}
        alive.update(x for n in self.pending(self.lingering) for x in graph[n].inputs)
        for step in reversed(steps):
            touched = {*step.inputs, *(x for n in step.calls for x in graph[n].inputs)}
            is_last = step.kind != StepKind.FILL_VIEW  # which its region may yet have to replay
            freeing.append(step._replace(dead=sorted(touched - alive)) if is_last else step)
            alive |= touched if is_last else set()
        return freeing[::-1]

    def pending(self, operands: Iterable[int]) -> list[int]:
        return self.graph.ancestors(operands, self.done)

    def make(self, operands: Iterable[int]) -> None:
        """In one region, which stores whatever else of its calls is held, or read later."""
        graph, calls = self.graph, self.pending(operands)
        others = (n for n in self.pending(self.wanted + self.lingering) if n not in calls)
        later = {x for n in others for x in graph[n].inputs}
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
        self.steps += [ProgramStep(StepKind.REPLAY, calls)] if calls else []
        self.done.update(x for n in calls for x in self.graph[n].results)
        self.label(calls, reason)

    def label(self, calls: Iterable[int], reason: str = "") -> None:
        for n in calls:
            if not (metadata := self.graph[n].metadata).is_view and not metadata.is_matmul:
                name = metadata.entry.name
                self.labels[n] = label_of(name, reason), label_of(name, NO_PLAN)

    def _fuse(self, computed: list[int], stored: list[int], views: list[int]) -> None:
        graph = self.graph
        working = [n for n in computed if not graph[n].metadata.is_view]
        if self.refusal and (reason := self.refusal(graph, working)):
            raise Unsupported(reason)
        # The gradient of what reads a held view must not pass it by.
        viewed = [x for n in views for x in graph[n].results]
        read = {x for n in computed for x in graph[n].inputs if graph.specs[x].requires_grad}
        is_read = any(graph.held[x] and x in read for x in viewed)
        # The gradients of parts are then joined in the layout that the region wants.
        is_split = any(
            sum(graph.specs[x].requires_grad for x in graph[n].results) > 1 for n in views
        )
        own_views = views if is_read or (is_split and self.refusal) else []
        spares = worth_storing(graph, computed, stored) if self.refusal else []
        stored = stored + spares
        calls, results = sorted({*computed, *own_views}), stored + viewed * bool(own_views)
        piece = self.tapes.piece(graph, calls, results, spares=spares)
        self._guard(piece, piece.op.plans.trace(piece.specs(graph)))
        inputs = [graph.overwritten(x) for x in stored]
        targets = [-1 if x is None else piece.inputs.index(x) for x in inputs]
        backward = self._derivative(piece, len(stored), spares, targets)
        parts = piece.inputs, piece.scalars, results, stored, targets
        self.steps += [
            ProgramStep(StepKind.REGION, calls, *parts, piece.op.forward_kernels, backward)
        ]
        self.steps += [ProgramStep(StepKind.FILL_VIEW, [n]) for n in own_views]
        self.done.update(x for x in results if x not in spares)
        self.label(working)
        self.bytes_saved += self._bytes_saved_by(working, stored)

    def _bytes_saved_by(self, calls: Sequence[int], stored: Sequence[int]) -> int:
        """Matmuls move the same either way, so what they read counts as stored."""
        graph = self.graph
        matmuls = [graph[n] for n in calls if graph[n].metadata.is_matmul]
        fused = [graph[n] for n in calls if not graph[n].metadata.is_matmul]
        made = {x for call in fused for x in call.results}
        read = {x for call in fused for x in call.inputs if graph.behind_views(x) not in made}
        written = {*stored, *(graph.behind_views(x) for call in matmuls for x in call.inputs)}
        apart = [x for call in fused for x in (*call.inputs, *call.results)]
        return self.bytes_of(apart) - self._bytes_read(read) - self.bytes_of(written & made)

    def _bytes_read(self, operands: Iterable[int]) -> int:
        """Views count for their own elements, and together for no more than their base."""
        views_of: dict[int, list[int]] = {}
        for x in operands:
            views_of.setdefault(self.graph.behind_views(x), []).append(x)
        return sum(
            min(self.bytes_of([base]), self.bytes_of(views)) for base, views in views_of.items()
        )

    def bytes_of(self, operands: Iterable[int]) -> int:
        return sum(self.graph.guarded[x].distinct_bytes for x in operands)

    def _guard(self, piece: Piece, trace: Trace) -> None:
        """The program holds only where the trace does."""
        trace.sizes_for(piece.guarded_specs(self.graph))
        for n in trace.pinned:
            self.graph.pin_scalar(piece.scalars[n - len(piece.inputs)])

    def _derivative(
        self, piece: Piece, stored: int, spares: Sequence[int], targets: Sequence[int]
    ) -> RegionBackward | None:
        graph, op, count = self.graph, piece.op, len(piece.inputs)
        if not (nodes := output_nodes_of(graph, piece, spares)):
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
            costs |= {operands.index(x): 0 for x in kept_sums(graph, piece.calls)}
            read, kernels = read_by_backward(trace.graph, count, costs), op.backward_kernels
        values = {x: n for n, x in enumerate(operands)}
        by_eager = {values[x] for n in piece.calls for x in saved_by(graph, n, values)}
        if len(nodes) == 1:
            saved, weights = read & by_eager, set[int]()
        else:  # what eager saves for one stage may change freely while only another goes backward
            readers = Counter(x for n in piece.calls for x in graph[n].inputs)
            matmuls = (graph[n] for n in piece.calls if graph[n].metadata.is_matmul)
            own = {x for call in matmuls for x in call.inputs if x in piece.inputs}
            saved, weights = set(), read & by_eager & {values[x] for x in own if readers[x] == 1}
        copy_on_write = sorted(read - saved - weights)
        return RegionBackward(
            nodes, sorted(saved), copy_on_write, sorted(weights), kernels, op.pull_back
        )
