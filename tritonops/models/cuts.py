"""Where a model's graph is better made in several regions."""

from collections.abc import Iterator, Sequence

from ..recorder.graphs import Calls
from ..recorder.programs import ProgramBuilder

# Of one region. An iteration such as Sinkhorn's then repeats a few kernels, and compiles no more.
MOST_REDUCTIONS = 4


def cuts_of(builder: ProgramBuilder) -> Iterator[list[int]]:
    """The operands to make first, in turn. Each is to be made before the next is asked for."""
    graph = builder.graph
    if any(call.outcome.writes for call in graph.calls):  # whose reads must not be put after it
        return
    for n in builder.pending(builder.wanted):
        outcome, inputs, results, _ = graph[n]
        if outcome.is_view and _cuts_up_reduced_rows(builder, n):
            yield [inputs[0]]
        for x in inputs if outcome.is_pointwise and not outcome.is_view else ():
            if x not in builder.done and (small := _about_to_be_broadcast(builder, x, n)):
                yield small
        if outcome.reduces and _count_reductions(builder, inputs) >= MOST_REDUCTIONS:
            yield list(inputs)
        if _ends_a_step(graph, n):
            yield list(results)


def _count_reductions(builder: ProgramBuilder, operands: Sequence[int]) -> int:
    return sum(builder.graph[n].outcome.reduces for n in builder.pending(operands))


def _cuts_up_reduced_rows(builder: ProgramBuilder, view: int) -> bool:
    """A kernel that did both would need float32 buffers, which cost more than one stored result."""
    graph = builder.graph
    _, inputs, results, _ = graph[view]
    reduces = _count_reductions(builder, inputs[:1]) > 0
    return reduces and graph.guarded[results[0]].numel < graph.guarded[inputs[0]].numel


def _about_to_be_broadcast(builder: ProgramBuilder, operand: int, reader: int) -> list[int]:
    """It is stored, with all that is beside it, or it would be computed many times over."""
    graph, done = builder.graph, builder.done
    related = {operand}
    for n in [*reversed(range(reader)), *range(reader)]:
        own = {*graph[n].inputs, *graph[n].results} - done
        related |= own if not own.isdisjoint(related) else set()
    touched = related.union(graph[graph.makers[x]].inputs[0] for x in related)
    size, result = (
        max(graph.guarded[x].numel for x in touched),
        graph.guarded[graph[reader].results[0]],
    )
    if not result.shape or not result.shape[-1] < size <= result.numel // 2:
        return []
    needed = builder.pending(builder.wanted)
    return [x for x in sorted(related) if graph.makers[x] in needed]


def _ends_a_step(graph: Calls, call: int) -> bool:
    """Of a recurrence whose every state is held. Its steps then share a kernel, however many."""
    outcome, _, results, _ = graph[call]
    if outcome.is_view or not graph.held[results[0]]:
        return False
    alike = [
        n
        for n, each in enumerate(graph.calls)
        if each.outcome is outcome and graph.held[each.results[0]]
    ]
    return any(n > call and call in graph.ancestors(graph[n].inputs) for n in alike)
