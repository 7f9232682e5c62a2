"""The autograd nodes of a region's results, as csrc/backward.h builds them.

A region's *values* are its inputs and then its results. The results of one call are a *stage*.
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from ..capture.recorded import Calls
from ..dispatch.sized import Kernels, Results
from ..runtime.plan import Values
from .regions.cache import Piece
from .regions.op import Connect


class VersionCheck(NamedTuple):
    """A value that eager would have saved, and that must not change if one of `ends` is wanted."""

    value: int
    needed_by: Sequence[int]


class OutputNode(NamedTuple):
    outputs: list[int]
    inputs: list[int]  # that its gradient gets_gradient to without passing another stage
    earlier: list[int]  # the same, of other nodes' results
    reachable: list[int]  # all that it gets_gradient to
    checks: Sequence[VersionCheck] = ()
    saves: bool = True  # anything, in eager, so that a second backward pass is an error


class RegionBackward(NamedTuple):
    nodes: Sequence[OutputNode]
    saved: Sequence[int]  # the values that backward reads, and that eager saves too
    copy_on_write: Sequence[int]  # those that it does not, so that the user is free to change them
    weights: Sequence[int]  # those that eager saves, and that only their nodes check
    kernels: Kernels | None
    by_pytorch: Callable[[Values, Sequence[int], Connect], Results]


def output_nodes_of(graph: Calls, piece: Piece, spares: Container[int] = ()) -> list[OutputNode]:
    """`spares` are results that are stored only for backward, and that nothing points at."""
    numbered = reversed(list(enumerate([*piece.inputs, *piece.results])))
    values = {x: n for n, x in numbered if x not in spares}
    nodes, below = list[OutputNode](), dict[int, set[int]]()
    for n in piece.calls:
        own = [values[x] for x in graph[n].results if x in values and graph.specs[x].requires_grad]
        if not own:
            continue
        calls, ends = _until(graph, n, values)
        direct = sorted(values[x] for x in ends)
        reach = {*direct}.union(*(below.get(value, ()) for value in direct))
        below |= dict.fromkeys(own, reach)
        checks = [check for call in sorted(calls) for check in _checks(graph, call, values)]
        nodes.append(
            OutputNode(
                own,
                [value for value in direct if value < len(piece.inputs)],
                [value for value in direct if value >= len(piece.inputs)],
                sorted(reach),
                checks,
                any(graph[call].metadata.saves for call in calls),
            )
        )
    return nodes


def saved_by(graph: Calls, call: int, values: dict[int, int]) -> set[int]:
    """Those of the operands in `values` whose memory eager would save for a call."""
    metadata, inputs, results, _ = graph[call]
    pairs = zip((*inputs, *results), (*metadata.saves_input, *metadata.saves_result), strict=True)
    saved = {graph.behind_views(x, values) for x, is_saved in pairs if is_saved}
    return saved & values.keys()


def _checks(graph: Calls, call: int, values: dict[int, int]) -> list[VersionCheck]:
    if not (saved := saved_by(graph, call, values)):
        return []
    ends = [values[x] for x in _until(graph, call, values)[1]]
    return [VersionCheck(values[x], ends) for x in saved]


def _until(graph: Calls, last: int, values: dict[int, int]) -> tuple[set[int], set[int]]:
    """The calls that a call's gradient passes through, and the values where it ends."""
    calls, ends, pending = set[int](), set[int](), [last]
    while pending:
        calls.add(n := pending.pop())
        gets_gradient = zip(graph[n].inputs, graph[n].metadata.gets_gradient, strict=True)
        for x in (x for x, does_flow in gets_gradient if does_flow):
            if x in values:
                ends.add(x)
            elif graph.makers[x] not in calls:
                pending.append(graph.makers[x])
    return calls, ends
