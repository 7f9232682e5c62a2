"""Which of a region's inputs and results its backward pass reads."""

from collections.abc import Mapping, Sequence

from ..capture.recorded import Calls
from ..compiler.ir.graph import Graph, Load, Opaque
from ..compiler.ir.ties import compared_extremes


def kept_sums(graph: Calls, calls: Sequence[int]) -> list[int]:
    """The results of sums by index that forward builds up in their own dtype.

    The kernels keep such a sum for backward in any case, so to store and save it costs nothing.
    """
    sums = (graph[n].results[0] for n in calls if graph[n].metadata.sums_by_index)
    return [x for x in sums if graph.specs[x].dtype.itemsize >= 4]


def worth_storing(graph: Calls, calls: Sequence[int], stored: Sequence[int]) -> list[int]:
    """Those of a region's intermediates that eager saves, and that are less than their sources.

    So an activation after an adapter's sum saves the sum. This only chooses, and so guards nothing.
    """
    made = {x for n in calls for x in graph[n].results}
    outside = set(range(len(graph.specs))) - made
    saved = [
        graph.behind_views(x, outside)
        for metadata, inputs, results, _ in map(graph.__getitem__, calls)
        for x, is_saved in zip(
            (*inputs, *results), (*metadata.saves_input, *metadata.saves_result), strict=True
        )
        if is_saved
    ]

    def cost(starts: Sequence[int]) -> int:
        ends = {*outside, *starts}
        read = {*saved, *(x for n in graph.ancestors(saved, ends) for x in graph[n].inputs)}
        return sum(graph.specs[x].distinct_bytes for x in read & ends)

    chosen, spares = list[int](), list[int]()
    for x in [*stored, *sorted(made.intersection(saved).difference(stored))]:
        # A new one costs a write, and must repay half of that.
        extra = 0 if x in stored else graph.specs[x].distinct_bytes // 2
        if cost([*chosen, x]) + extra < cost(chosen):
            chosen.append(x)
            spares += [x] if extra else []
    return spares + [x for x in kept_sums(graph, calls) if x not in (*stored, *spares)]


def read_by_backward(graph: Graph, inputs: int, costs: Mapping[int, int]) -> set[int]:
    """It recomputes from its inputs, but starts from a result where that means fewer bytes.

    So a norm after a sum reads the sum, and not its terms. `costs` has the bytes of each input and,
    numbered on from those, of each result that is stored.

    The kernels start from a matmul's result, if forward kept that. Its inputs count all the same,
    since PyTorch takes the gradient under `create_graph`, and makes the matmul again.
    """
    # Ties must be found among values that are computed alike.
    compared = compared_extremes(graph)

    def read(results: set[int]) -> set[int]:
        starts = {graph.recomputed[n - inputs]: n for n in results}
        needed = graph.needed(graph.result_nodes, starts)
        loads = (node.argument for n in needed if isinstance(node := graph.nodes[n], Load))
        return {n for n in loads if n < inputs} | {starts[n] for n in needed if n in starts}

    best = read(chosen := set[int]())
    for n in (n for n in costs if n >= inputs and graph.recomputed[n - inputs] not in compared):
        other = read(chosen | {n})
        gain = sum(map(costs.__getitem__, best)) - sum(map(costs.__getitem__, other))
        spares_a_write = n in other and graph.has(Opaque)  # of a matmul's input
        if gain > 0 or (gain == 0 and spares_a_write):
            chosen, best = chosen | {n}, other
    return best
