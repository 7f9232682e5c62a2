"""Which tensors a region's backward pass reads. It recomputes all the others."""

from collections.abc import Mapping, Sequence

from ..capture.recorded import RecordedCall, RecordedGraph
from ..compiler.ir.graph import Graph, Load, Opaque
from ..compiler.ir.ties import compared_extremes


def kept_sums(graph: RecordedGraph, calls: Sequence[RecordedCall]) -> list[int]:
    """The results of sums by index that forward builds up in their own dtype.

    The kernels keep such a sum for backward in any case, so to store and save it costs nothing.
    """
    sums = (call.results[0] for call in calls if call.metadata.sums_by_index)
    return [x for x in sums if graph.specs[x].dtype.itemsize >= 4]


def stored_for_backward(
    graph: RecordedGraph, calls: Sequence[RecordedCall], stored: Sequence[int]
) -> list[int]:
    """The intermediates that are worth storing, since they are smaller than what they come from.

    For example, an activation of a LoRA layer's sum saves the sum, and not its two terms. Any
    choice gives right results, so this reads `specs`, and adds no guard.
    """
    made = {x for call in calls for x in call.results}
    outside = set(range(len(graph.specs))) - made
    saved = [graph.base_of(x, outside) for call in calls for x in call.saved_by_eager]

    def bytes_to_recompute_from(starts: Sequence[int]) -> int:
        available = {*outside, *starts}
        read = {*saved, *(x for call in graph.ancestors(saved, available) for x in call.inputs)}
        return sum(graph.specs[x].distinct_bytes for x in read & available)

    starts, added = list[int](), list[int]()
    for x in [*stored, *sorted(made.intersection(saved).difference(stored))]:
        # A new tensor costs a write, and must save at least half of that.
        margin = 0 if x in stored else graph.specs[x].distinct_bytes // 2
        if bytes_to_recompute_from([*starts, x]) + margin < bytes_to_recompute_from(starts):
            starts.append(x)
            if margin:
                added.append(x)
    return added + [x for x in kept_sums(graph, calls) if x not in (*stored, *added)]


def read_by_backward(backward: Graph, input_count: int, costs: Mapping[int, int]) -> set[int]:
    """Backward recomputes from the inputs, or from a stored result where that reads fewer bytes.

    So a norm after a residual sum reads the sum. `costs` has the bytes of each input and, numbered
    on from those, of each stored result.

    The kernels start from a matmul's result if forward kept that. Its inputs count all the same,
    since under `create_graph` PyTorch takes the gradient, and makes the matmul again.
    """

    def read_when_starting_from(results: set[int]) -> set[int]:
        starts = {backward.recomputed[n - input_count]: n for n in results}
        needed = backward.needed(backward.result_nodes, starts)
        loads = [node for node in map(backward.nodes.__getitem__, needed) if isinstance(node, Load)]
        inputs = {load.argument for load in loads if load.argument < input_count}
        return inputs | {starts[n] for n in needed if n in starts}

    # A maximum's gradient looks for ties, which needs both sides computed in the same way.
    compared = compared_extremes(backward)
    chosen = set[int]()
    best = read_when_starting_from(chosen)
    for n in costs:
        if n < input_count or backward.recomputed[n - input_count] in compared:
            continue
        other = read_when_starting_from(chosen | {n})
        gain = sum(costs[x] for x in best) - sum(costs[x] for x in other)
        spares_a_write = n in other and backward.has(Opaque)  # of a matmul's input
        if gain > 0 or (gain == 0 and spares_a_write):
            chosen, best = chosen | {n}, other
    return best
