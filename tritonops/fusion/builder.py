"""Builds a graph's program, one region at a time. partition.py chooses the regions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..capture.recorded import RecordedCall, RecordedGraph
from ..refusals import Unsupported
from ..report import label_of
from .donation import dead_donors
from .output_nodes import backward_of
from .program import CallLabel, Program, ProgramStep, StepKind, sizes_with_totals
from .regions.cache import RegionCache
from .regions.lookahead import compile_ahead
from .regions.planning import NEW_MEMORY
from .saving import stored_for_backward

NO_PLAN = "no kernel of ours takes these layouts"
Calls = Sequence[RecordedCall]


class ProgramBuilder:
    """A model gives `reason_not_to_fuse`, since it fuses only what gains. A function does not."""

    def __init__(
        self,
        graph: RecordedGraph,
        regions: RegionCache,
        reason_not_to_fuse: Callable[[Calls], str | None] | None = None,
    ) -> None:
        self.graph, self.regions = graph, regions
        self.reason_not_to_fuse, self.is_model = reason_not_to_fuse, reason_not_to_fuse is not None
        self.done = set(graph.inputs)  # the operands that the steps so far have stored
        self.wanted = graph.held_operands  # those that this program must store
        self.postponed: list[int] = []  # those that stay lazy, for a later program
        self.steps: list[ProgramStep] = []
        self.labels: dict[int, CallLabel] = {}
        self.bytes_saved = self.bytes_unstored = 0

    def pending(self, operands: Iterable[int]) -> list[RecordedCall]:
        """The calls that no step has made yet, and that these operands need."""
        return self.graph.ancestors(operands, self.done)

    def add_region(self, operands: Iterable[int]) -> None:
        """Compute these in one region, which also stores whatever is held or read later."""
        graph, calls = self.graph, self.pending(operands)
        later = set(self.pending(self.wanted + self.postponed)).difference(calls)
        read_later = {x for call in later for x in call.inputs}
        made = (x for call in calls for x in call.results if x not in self.done)
        needed = [x for x in made if graph.held[x] or x in read_later]
        bases = dict.fromkeys(graph.base_of(x, self.done) for x in needed)
        stored = [x for x in bases if x not in self.done]
        views = graph.ancestors([x for x in needed if graph.held[x]], {*self.done, *stored})
        if computed := self.pending(stored):
            try:
                self._fuse(computed, stored, views)
            except Unsupported as refusal:
                self.add_eager(computed, str(refusal))
        self.add_eager([call for call in views if not self.done.issuperset(call.results)])

    def add_fused(self, step: ProgramStep, calls: Calls) -> None:
        """Add a region's step, and count its calls for the report."""
        working = [call for call in calls if not call.metadata.is_view]
        self.steps.append(step)
        self.done.update(step.results)
        self.label(working)
        self.bytes_saved += _bytes_saved(self.graph, working, step.stored)

    def add_eager(self, calls: Calls, reason: str = "") -> None:
        """Have PyTorch make these calls."""
        if calls:
            self.steps.append(ProgramStep(StepKind.EAGER, [call.number for call in calls]))
        self.done.update(x for call in calls for x in call.results)
        self.label(calls, reason)

    def label(self, calls: Iterable[RecordedCall], reason: str = "") -> None:
        """Have the report count them as fused, or as left to PyTorch for this reason."""
        for call in calls:
            if not call.metadata.is_view and not call.metadata.is_matmul:
                labels = (label_of(call.operation.name, text) for text in (reason, NO_PLAN))
                self.labels[call.number] = CallLabel(call.number, *labels)

    def finish(self) -> Program:
        self.add_region(self.wanted)
        sizes = sizes_with_totals(self.graph, self.bytes_saved, self.bytes_unstored)
        return Program(sizes, self._with_dead_operands(), list(self.labels.values()))

    def _fuse(self, computed: Calls, stored: list[int], views: Calls) -> None:
        graph = self.graph
        working = [call for call in computed if not call.metadata.is_view]
        if self.reason_not_to_fuse and (reason := self.reason_not_to_fuse(working)):
            raise Unsupported(reason)
        if not self._must_differentiate(views, computed):
            views = []
        for_backward = stored_for_backward(graph, computed, stored) if self.is_model else []
        stored = stored + for_backward
        calls = sorted({*computed, *views}, key=lambda call: call.number)
        results = stored + [x for call in views for x in call.results]
        use = self.regions.find(graph, calls, results, internal=for_backward)
        traces_before = use.op.plans.traces.made
        use.trace(graph)
        overwritten = map(graph.overwritten_input, stored)
        targets = [NEW_MEMORY if x is None else use.inputs.index(x) for x in overwritten]
        # In a model, PyTorch's own calls are cheaper than ours with PyTorch's backward.
        backward = backward_of(graph, use, targets, needs_kernels=self.is_model)
        if backward and for_backward:
            for result, donor in dead_donors(graph, use, backward).items():
                targets[stored.index(result)] = use.inputs.index(donor)
        if use.op.plans.traces.made > traces_before:  # or else its kernels are likely to be known
            saved = backward.read if backward and backward.kernels else None
            specs = [graph.specs[x] for x in results]
            compile_ahead(use.op.plans, use.values(graph), specs, targets, saved)
        step = ProgramStep(
            StepKind.REGION,
            calls=[call.number for call in calls],
            inputs=use.inputs,
            scalars=use.scalars,
            results=results,
            stored=stored,
            targets=targets,
            kernels=use.op.forward_kernels,
            backward=backward,
        )
        self.add_fused(step, computed)
        self.steps += [ProgramStep(StepKind.FILL_VIEW, [call.number]) for call in views]
        self.done.difference_update(for_backward)

    def _must_differentiate(self, views: Calls, computed: Calls) -> bool:
        """Whether the region gives the gradients of these held views, where PyTorch would."""
        graph = self.graph
        tracked = [[x for x in call.results if graph.specs[x].requires_grad] for call in views]
        # The gradient of a call that reads a held view must pass through that view's node.
        read = {x for call in computed for x in call.inputs}
        is_read = any(graph.held[x] and x in read for results in tracked for x in results)
        # The gradients of a split's parts are joined in the layout that the region wants.
        is_split = any(len(results) > 1 for results in tracked)
        return is_read or (is_split and self.is_model)

    def _with_dead_operands(self) -> list[ProgramStep]:
        """A graph may span a layer, whose intermediates would otherwise all be alive at once."""
        graph, steps = self.graph, list[ProgramStep]()
        alive = {*graph.held_operands, *graph.inputs}
        alive.update(x for call in self.pending(self.postponed) for x in call.inputs)
        for step in reversed(self.steps):
            if step.kind != StepKind.FILL_VIEW:  # which is skipped if its region has no plan
                read = {*step.inputs, *(x for n in step.calls for x in graph.calls[n].inputs)}
                step = step._replace(dead=sorted(read - alive))
                alive |= read
            steps.append(step)
        return steps[::-1]


def _bytes_saved(graph: RecordedGraph, calls: Calls, stored: Sequence[int]) -> int:
    """What eager moves for these calls, less what their region does. Matmuls move the same."""
    fused = [call for call in calls if not call.metadata.is_matmul]
    made = {x for call in fused for x in call.results}
    matmul_inputs = (x for call in calls if call.metadata.is_matmul for x in call.inputs)
    written = graph.bytes_of({*stored, *map(graph.base_of, matmul_inputs)} & made)
    views_of = defaultdict[int, set[int]](set)
    for x in (x for call in fused for x in call.inputs if graph.base_of(x) not in made):
        views_of[graph.base_of(x)].add(x)
    # Views count for their own elements, and together for no more than their base.
    read = sum(min(graph.bytes_of([x]), graph.bytes_of(views)) for x, views in views_of.items())
    return graph.bytes_of(x for call in fused for x in call.operands) - read - written
