"""Which of a region's inputs and results its backward pass reads."""

from collections.abc import Mapping

from ..ir.graph import Graph, Load, Opaque
from ..schedule.ties import compared_extremes


def read_by_backward(graph: Graph, inputs: int, costs: Mapping[int, int]) -> set[int]:
    """It recomputes from its inputs, but starts from a result where that means fewer bytes.

    So a norm after a sum reads the sum, and not its terms. `costs` has the bytes of each input and,
    numbered on from those, of each result that is stored.
    """
    # Forward keeps its matmuls' results. Ties must be found among values that are computed alike.
    kept = {
        n for n in graph.costly if isinstance(graph.nodes[n], Opaque) and n <= max(graph.recomputed)
    }
    compared = compared_extremes(graph)

    def read(results: set[int]) -> set[int]:
        starts = {graph.recomputed[n - inputs]: n for n in results}
        needed = graph.needed(graph.result_nodes, {*starts, *kept})
        loads = (node.argument for n in needed if isinstance(node := graph.nodes[n], Load))
        return {n for n in loads if n < inputs} | {starts[n] for n in needed if n in starts}

    best = read(chosen := set[int]())
    for n in (n for n in costs if n >= inputs and graph.recomputed[n - inputs] not in compared):
        other = read(chosen | {n})
        if sum(map(costs.__getitem__, other)) < sum(map(costs.__getitem__, best)):
            chosen, best = chosen | {n}, other
    return best
