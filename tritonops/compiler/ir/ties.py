"""A maximum must equal one of its elements, to the last bit.

The gradient of `amax` goes to the elements that equal it. Had two kernels each summed up part of
those elements in an order of their own, none might, and the gradient would be NaN.
"""

import torch

from . import graph as g
from .tensors import View


def compared_extremes(graph: g.Graph) -> dict[int, list[int]]:
    """Each maximum or minimum that is compared with a tensor, if it comes of sums, and those."""
    extremes = {}
    for node in graph.nodes:
        if not isinstance(node, g.Apply) or node.dtype != torch.bool:
            continue
        tensors = [x.value_index for x in node.operands if isinstance(x, View)]
        for n in (_behind_views(graph, n) for n in tensors if len(tensors) > 1):
            if isinstance(extreme := graph.nodes[n], g.Reduced) and extreme.op in g.EXTREMES:
                extremes[n] = [m for m in graph.needed([n]) if _sums_floats(graph.nodes[m])]
    return {n: sums for n, sums in extremes.items() if sums}


def _behind_views(graph: g.Graph, n: int) -> int:
    node = graph.nodes[n]
    is_cast = isinstance(node, g.Apply) and node.operation.name == "identity"
    is_same = is_cast or isinstance(node, g.Viewed | g.Reshaped)
    return _behind_views(graph, g.sources_of(node)[0]) if is_same else n


def _sums_floats(node: g.Node) -> bool:
    is_rounded = isinstance(node, g.Reduced) and node.op not in g.EXTREMES
    is_sum = isinstance(node, g.Standalone) or is_rounded
    return is_sum and g.operands_of(node)[0].dtype.is_floating_point
