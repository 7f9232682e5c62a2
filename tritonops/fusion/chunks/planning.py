"""What becomes of a graph's heads: their logits linger, are reduced by chunks, or are stored."""

from collections.abc import Sequence

from ...capture.recorded import Held
from ...report import label_of
from ..partition import make_in_regions
from ..program import ProgramBuilder, ProgramStep, StepKind
from .chunked_pass import Sweep
from .rows import Role, Rows

SPARED = "linear, with no logits stored"


def make_heads(builder: ProgramBuilder) -> None:
    """Afterwards nothing that the builder wants needs a head."""
    graph = builder.graph
    while _heads(builder, held := builder.wanted + builder.lingering):
        rows = Rows(graph, builder.pending(held))
        builder.lingering = [x for x in held if x in rows.wide and x not in graph.demand.operands]
        builder.wanted = [x for x in held if x not in builder.lingering]
        sinks, obstacle = _needed_sinks(builder, rows)
        if obstacle:
            _store(builder, *obstacle)
        elif sinks:
            _make_sweep(builder, rows, sinks)
        else:
            break
    else:
        builder.wanted, builder.lingering = held, []
    for n in _heads(builder, builder.lingering):
        _spare(builder, n)
    builder.bytes_spared = builder.bytes_of(
        graph[n].results[0] for n in _heads(builder, builder.lingering)
    )


def _heads(builder: ProgramBuilder, operands: Sequence[int]) -> list[int]:
    return [n for n in builder.pending(operands) if builder.graph[n].metadata.is_head]


def _spare(builder: ProgramBuilder, head: int) -> None:
    builder.labels[head] = label_of(SPARED), 0


def _needed_sinks(builder: ProgramBuilder, rows: Rows) -> tuple[list[int], tuple[int, str] | None]:
    """Or else a wide operand that is needed whole, and why."""
    graph, sinks = builder.graph, list[int]()
    reader = f"{graph.demand.reader} read them" if graph.demand.reader else "they were read"
    needed = dict.fromkeys(builder.wanted, reader)
    for n in reversed(builder.pending(builder.wanted)):
        _, inputs, results, _ = graph[n]
        if not (own := [x for x in results if x in needed]):
            continue
        if own[0] in rows.wide:
            return [], (own[0], needed[own[0]])
        if rows.is_sink(n):
            sinks.insert(0, n)
            needed |= dict.fromkeys(Sweep(graph, rows, [n]).inputs, "they are not used row by row")
        else:
            needed |= dict.fromkeys(inputs, _obstacle(builder, n))
    return sinks, None


def _obstacle(builder: ProgramBuilder, call: int) -> str:
    metadata, inputs, _, _ = builder.graph[call]
    if any(builder.graph.held[x] == Held.BY_NODE for x in inputs):
        return "something watches their gradient"
    return f"{metadata.entry.name} does not take them row by row"


def _store(builder: ProgramBuilder, operand: int, reason: str) -> None:
    builder.replay(_heads(builder, [operand]), f"its logits were stored, since {reason}")


def _make_sweep(builder: ProgramBuilder, rows: Rows, sinks: Sequence[int]) -> None:
    """For the first sink, and all others that read the same rows of one of its heads."""
    graph = builder.graph
    alone = {n: Sweep(graph, rows, [n]) for n in sinks}
    first, *ready = (n for n in sinks if not _heads(builder, alone[n].inputs))
    sharing = [n for n in ready if not set(alone[n].heads).isdisjoint(alone[first].heads)]
    sweep = Sweep(graph, rows, [first, *sharing])
    builder.lingering += sweep.inputs  # so that they are stored
    make_in_regions(builder, sweep.inputs)
    builder.replay(builder.pending(sweep.inputs))  # the views among them
    del builder.lingering[-len(sweep.inputs) :]
    operands = sweep.inputs + sweep.held
    parts = sweep.sinks, operands, sweep.scalars, (), sweep.made
    builder.steps.append(ProgramStep(StepKind.PYTHON, *parts, function=sweep))
    builder.done.update(x for n in sweep.sinks for x in graph[n].results)
    working = [n for n in sweep.calls if rows.roles[n] is not Role.HEAD]
    builder.label(working)
    for head, _ in sweep.heads:
        _spare(builder, head)
    apart = (graph[n] for n in working if not graph[n].metadata.is_view)
    logits = [graph[head].results[0] for head, _ in sweep.heads]
    moved = [x for call in apart for x in (*call.inputs, *call.results) if x in rows.wide]
    builder.bytes_saved += builder.bytes_of(moved) - builder.bytes_of(logits)
