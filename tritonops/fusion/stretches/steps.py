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
from .row_calls import CallRole
from .search import Stretch, stretch_through
from .stages import CallFacts, ResultInfo, stages_of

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
    """Backward recomputes the wide tensors, which is free if a checkpoint stops before the stretch.

    So no later call may save a tensor. The `reader` has not been recorded, and might save one.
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
    graph, calls = builder.graph, list(stretch.roles)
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
        if stretch.roles[call] is CallRole.MATMUL:
            builder.labels[call.number] = CallLabel(call.number, label_of(BY_CHUNKS), 0)


def _side_branches(builder: ProgramBuilder, stretch: Stretch) -> list[int]:
    """The results of matmuls beside the stretch, such as attention's in a parallel layer.

    A recomputation stops at the last save. If that is the stretch's, the stretch is not computed.
    """
    after_widening = {x for call in stretch.roles for x in call.results}
    results = list[int]()
    for call in builder.pending(builder.wanted):
        if call.metadata.widens or not after_widening.isdisjoint(call.operands):
            after_widening.update(call.results)
        elif call.metadata.is_matmul and call.metadata.saves:
            results += call.results
    return results


def _chunked_region(builder: ProgramBuilder, stretch: Stretch, use: RegionUse) -> ChunkedRegion:
    graph, region = builder.graph, use.op.region
    facts = tuple(
        CallFacts(role, call.metadata.saves, call.metadata.is_random)
        for call, role in stretch.roles.items()
    )
    results: Sequence[int] = [x for call in stretch.roles for x in call.results]
    # `int` ties the program to these widths. It still serves any number of rows.
    made = {
        number: ResultInfo(TensorKind.of(graph.specs[x]), int(graph.guarded[x].shape[-1]))
        for number, x in enumerate(results, len(use.inputs))
    }
    cut_inputs = tuple(number for number, x in enumerate(use.inputs) if x in stretch.cut_inputs)
    key = use.op, facts, tuple(made.values()), cut_inputs
    if known := _chunked_regions.get(key):
        return known
    stages = stages_of(region, facts, made)
    return _chunked_regions.keep(key, ChunkedRegion(use.op, stages, made, cut_inputs))
