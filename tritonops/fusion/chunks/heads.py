"""What becomes of a graph's logits: they stay lazy, are reduced by chunks, or are stored."""

from collections.abc import Sequence
from typing import NamedTuple

from ...capture.recorded import Liveness, RecordedCall
from ...report import label_of
from ..builder import ProgramBuilder
from ..partition import compute_first
from ..program import CallLabel, ProgramStep, StepKind
from .chunked_pass import ChunkedPass
from .found_heads import find_heads
from .rows import Role, RowAnalysis

NOT_STORED = "linear, with no logits stored"


class _NeededWhole(NamedTuple):
    operand: int
    reason: str


def plan_heads(builder: ProgramBuilder, requested: Sequence[int], reader: str) -> None:
    """Add steps until nothing that the builder wants needs a head. Unread logits are postponed.

    Each turn of the loop stores some logits or computes some reductions, so fewer calls are left.
    """
    if found := find_heads(builder.graph, builder.pending(builder.wanted)):
        compute_first(builder, [x for head in found for x in head.inputs])
    live = builder.wanted
    while _pending_heads(builder, live):
        rows = RowAnalysis(builder.graph, builder.pending(live))
        builder.postponed = [x for x in live if x in rows.wide and x not in requested]
        builder.wanted = [x for x in live if x not in builder.postponed]
        needed = _needed_reductions(builder, rows, reader)
        if isinstance(needed, _NeededWhole):
            reason = f"its logits were stored, since {needed.reason}"
            builder.add_eager(_pending_heads(builder, [needed.operand]), reason)
        elif needed:
            _add_chunked_pass(builder, rows, needed)
        else:
            heads = _pending_heads(builder, builder.postponed)
            _label_as_not_stored(builder, heads)
            builder.bytes_unstored = builder.graph.bytes_of(head.results[0] for head in heads)
            return
        live = builder.wanted + builder.postponed
    builder.wanted, builder.postponed = live, []


def _pending_heads(builder: ProgramBuilder, operands: Sequence[int]) -> list[RecordedCall]:
    return [call for call in builder.pending(operands) if call.metadata.is_head]


def _label_as_not_stored(builder: ProgramBuilder, heads: Sequence[RecordedCall]) -> None:
    for head in heads:
        builder.labels[head.number] = CallLabel(head.number, label_of(NOT_STORED), 0)


def _needed_reductions(
    builder: ProgramBuilder, rows: RowAnalysis, reader: str
) -> list[RecordedCall] | _NeededWhole:
    """The row reductions that the wanted operands need, unless they need a wide operand whole."""
    graph, reductions = builder.graph, list[RecordedCall]()
    reasons = dict.fromkeys(builder.wanted, f"{reader} read them" if reader else "they were read")
    for call in reversed(builder.pending(builder.wanted)):
        needed = next((x for x in call.results if x in reasons), None)
        if needed is None:
            continue
        if needed in rows.wide:
            return _NeededWhole(needed, reasons[needed])
        inputs, reason = list(call.inputs), f"{call.operation.name} does not take them row by row"
        if rows.is_row_reduction(call):
            reductions.insert(0, call)
            inputs, reason = ChunkedPass(rows, [call]).inputs, "they are not used row by row"
        elif any(graph.held[x] == Liveness.BY_NODE for x in inputs):
            reason = "something watches their gradient"
        reasons |= dict.fromkeys(inputs, reason)
    return reductions


def _add_chunked_pass(
    builder: ProgramBuilder, rows: RowAnalysis, reductions: Sequence[RecordedCall]
) -> None:
    """For the first reduction that is ready, and all others that read the same rows of a head."""
    graph = builder.graph
    alone = {call: ChunkedPass(rows, [call]) for call in reductions}
    first, *ready = (call for call in reductions if not _pending_heads(builder, alone[call].inputs))
    sharing = [call for call in ready if alone[call].heads.keys() & alone[first].heads.keys()]
    chunked = ChunkedPass(rows, [first, *sharing])

    compute_first(builder, chunked.inputs)
    step = ProgramStep(
        StepKind.PYTHON,
        calls=[call.number for call in (first, *sharing)],
        inputs=chunked.inputs + chunked.held,
        scalars=chunked.scalars,
        stored=chunked.made,
        function=chunked,
    )
    builder.steps.append(step)
    builder.done.update(chunked.results)
    fused = [call for call in chunked.calls if rows.roles[call] is not Role.HEAD]
    builder.label(fused)
    _label_as_not_stored(builder, [head.call for head in chunked.heads])
    by_eager = (x for call in fused if not call.metadata.is_view for x in call.operands)
    builder.bytes_saved += graph.bytes_of(x for x in by_eager if x in rows.wide)
    builder.bytes_saved -= graph.bytes_of(head.call.results[0] for head in chunked.heads)
