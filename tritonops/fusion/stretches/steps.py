"""Adds a step to a graph's program for each wide stretch that can run by chunks at no cost."""

from collections.abc import Sequence

from ...compiler.ir.tensors import TensorKind
from ...dispatch.cache import Bounded
from ...report import label_of
from ..builder import ProgramBuilder
from ..output_nodes import backward_from_inputs
from ..partition import compute_first
from ..program import CallLabel, ProgramStep, StepKind
from ..regions.cache import RegionUse
from ..regions.planning import NEW_MEMORY
from .loop import ChunkedRegion
from .row_calls import Kind
from .search import Stretch, stretch_through
from .stages import CallFacts, Made, stages_of

BY_CHUNKS = "linear, by chunks of rows"
# A checkpoint knows a region by its backward function, so both its runs must find the same one.
_chunked_regions: Bounded[ChunkedRegion] = Bounded()


def plan_stretches(builder: ProgramBuilder, reader: str) -> None:
    """`reader` is the op for which the graph runs, if there is one."""
    graph = builder.graph
    if not any(call.metadata.widens for call in graph.calls):
        return
    for call in (call for call in graph.calls if call.metadata.is_matmul):
        pending = builder.pending(builder.wanted)
        stretch = stretch_through(graph, pending, call) if call in pending else None
        if stretch and _costs_no_matmul(builder, stretch, reader):
            _add_step(builder, stretch)


def _costs_no_matmul(builder: ProgramBuilder, stretch: Stretch, reader: str) -> bool:
    """Backward computes the wide tensors again. That is free if a recomputation then need not.

    It need not if nothing after the stretch saves, which an op that is yet to be made may do.
    """
    graph = builder.graph
    if not graph.specs[stretch.result].requires_grad:
        return True
    later = {stretch.result}
    for call in builder.pending(builder.wanted):
        if not later.isdisjoint(call.inputs):
            if call.metadata.saves:
                return False
            later.update(call.results)
    return graph.is_checkpointed and not reader


def _add_step(builder: ProgramBuilder, stretch: Stretch) -> None:
    graph, calls = builder.graph, list(stretch.kinds)
    use = builder.regions.find(graph, calls, [stretch.result])
    compute_first(builder, use.inputs + _side_branches(builder, stretch))
    chunked = _chunked_region(builder, stretch, use)
    step = ProgramStep(
        StepKind.REGION,
        calls=[call.number for call in calls],
        inputs=use.inputs,
        scalars=use.scalars,
        results=use.results,
        stored=use.results,
        targets=[NEW_MEMORY],
        backward=backward_from_inputs(graph, use, chunked.gradients),
        function=chunked.forward,
    )
    builder.add_fused(step, calls)
    for call in calls:
        if stretch.kinds[call] is Kind.MATMUL:
            builder.labels[call.number] = CallLabel(call.number, label_of(BY_CHUNKS), 0)


def _side_branches(builder: ProgramBuilder, stretch: Stretch) -> list[int]:
    """The results of matmuls beside the stretch, such as attention's in a parallel layer.

    A recomputation stops at the last save. If that is the stretch's, the stretch is not computed.
    """
    waiting = {x for call in stretch.kinds for x in call.results}
    results = list[int]()
    for call in builder.pending(builder.wanted):
        if call.metadata.widens or not waiting.isdisjoint(call.operands):
            waiting.update(call.results)
        elif call.metadata.is_matmul and call.metadata.saves:
            results += call.results
    return results


def _chunked_region(builder: ProgramBuilder, stretch: Stretch, use: RegionUse) -> ChunkedRegion:
    graph, region = builder.graph, use.op.region
    facts = tuple(
        CallFacts(kind, call.metadata.saves, call.metadata.is_random)
        for call, kind in stretch.kinds.items()
    )
    results: Sequence[int] = [x for call in stretch.kinds for x in call.results]
    # `int` ties the program to these widths. It still serves any number of rows.
    made = {
        number: Made(TensorKind.of(graph.specs[x]), int(graph.guarded[x].shape[-1]))
        for number, x in enumerate(results, len(use.inputs))
    }
    by_row = tuple(number for number, x in enumerate(use.inputs) if x in stretch.by_row)
    key = use.op, facts, tuple(made.values()), by_row
    if known := _chunked_regions.get(key):
        return known
    stages = stages_of(region, facts, made)
    return _chunked_regions.keep(key, ChunkedRegion(use.op, stages, made, by_row))
