"""Lets a tensor that a region stores for backward take the memory of an input that is dead."""

from ..capture.recorded import RecordedGraph
from .output_nodes import RegionBackward
from .regions.cache import RegionUse


def dead_donors(graph: RecordedGraph, use: RegionUse, backward: RegionBackward) -> dict[int, int]:
    """For some of the region's `internal` results, the input to overwrite.

    For example, the sum of a layer and its adapter takes the memory of the adapter's product.
    """
    # Then each element is read and written by one thread.
    if not all(call.metadata.is_pointwise or call.metadata.is_matmul for call in use.calls):
        return {}
    if any(call.metadata.is_view for call in use.calls):
        return {}
    saved = backward.read
    dead = [x for n, x in enumerate(use.inputs) if n not in saved and _is_private(graph, use, x)]
    donors = dict[int, int]()
    for result in use.internal:
        sources = {x for call in graph.ancestors([result], use.inputs) for x in call.inputs}
        for x in dead:
            is_free = x in sources and x not in donors.values()
            if is_free and graph.guarded[x].detached() == graph.guarded[result].detached():
                donors[result] = x
                break
    return donors


def _is_private(graph: RecordedGraph, use: RegionUse, operand: int) -> bool:
    """It is a matmul's result, which only this region's pointwise calls have ever read."""
    producer = graph.producers.get(operand)
    if producer is None or not producer.metadata.is_matmul or graph.held[operand]:
        return False
    readers = (call for call in graph.calls if operand in call.inputs)
    return all(call in use.calls and call.metadata.is_pointwise for call in readers)
