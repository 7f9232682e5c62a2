"""Finds the heads that their sizes do not give away, such as a contrastive loss's `a @ b.T`.

An MLP's or attention's matmul may have the same sizes. So it is recorded as any matmul that
`widens` is, and becomes a head only when the graph shows that it ends in a class loss.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...capture.recorded import RecordedCall, RecordedGraph
from .rows import CLASS_LOSSES


def find_heads(graph: RecordedGraph, calls: Sequence[RecordedCall]) -> list[RecordedCall]:
    """Make heads of some of these calls, in the graph, and return those."""
    widening = [call for call in calls if call.metadata.widens]
    if not widening or graph.is_checkpointed:  # whose two runs must save the same
        return []
    matmuls = [call for call in calls if call.metadata.is_matmul]
    before_matmuls = graph.ancestors(x for call in matmuls for x in call.inputs)
    found = [call for call in widening if call not in before_matmuls]
    # A graph outlives its scope only if an earlier run found its head. That run took the loss out.
    if not graph.outlives_scope:
        logits = (call.inputs[0] for call in calls if call.operation.name in CLASS_LOSSES)
        before_losses = graph.ancestors(logits)
        found = [call for call in found if call in before_losses]
    return [_make_head(graph, call) for call in found if _gains_by_chunks(graph, call)]


def _gains_by_chunks(graph: RecordedGraph, matmul: RecordedCall) -> bool:
    """It is a `Projection`, whose result is larger than its weight."""
    if matmul.operation.name != "linear" and len(matmul.operation.arguments) != 2:
        return False  # it has an addend, or a dtype for its result
    x, _, *bias = (graph.guarded[operand] for operand in matmul.inputs)
    classes, width = graph.guarded[matmul.results[0]].shape[-1], x.shape[-1]
    return all(each.shape == (classes,) for each in bias) and width * width < x.numel


def _make_head(graph: RecordedGraph, matmul: RecordedCall) -> RecordedCall:
    metadata = replace(matmul.metadata, is_head=True, is_matmul=False, widens=False)
    head = replace(matmul, metadata=metadata)
    graph.calls[head.number] = head
    graph.producers[head.results[0]] = head
    return head
