"""The autograd nodes of a region's results, as csrc/backward.h builds them.

A region's *values* are its inputs and then its results. The results of one call are a *stage*.
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from ..dispatch.sized import Kernels, Results
from ..runtime.plan import Values
from .graphs import Calls
from .tape_op import Connect
from .tapes import Piece


class Check(NamedTuple):
    """A value that eager would have saved, and that must not change if one of `ends` is wanted."""

    value: int
    ends: Sequence[int]


class Stage(NamedTuple):
    own: list[int]
    inputs: list[int]  # that its gradient flows to without passing another stage
    earlier: list[int]  # the same, of other stages' results
    below: list[int]  # all that it flows to
    checks: Sequence[Check] = ()
    saves: bool = True  # anything, in eager, so that a second backward pass is an error


class Derivative(NamedTuple):
    stages: Sequence[Stage]
    saved: Sequence[int]  # the values that backward reads, and that eager saves too
    borrowed: Sequence[int]  # those that it does not, so that the user is free to change them
    weights: Sequence[int]  # those that eager saves, and that only their stages check
    kernels: Kernels | None
    pull_back: Callable[[Values, Sequence[int], Connect], Results]


def stages_of(graph: Calls, piece: Piece, spares: Container[int] = ()) -> list[Stage]:
    """`spares` are results that are stored only for backward, and that nothing points at."""
    numbered = reversed(list(enumerate([*piece.inputs, *piece.results])))
    values = {x: n for n, x in numbered if x not in spares}
    stages, below = list[Stage](), dict[int, set[int]]()
    for n in piece.calls:
        own = [values[x] for x in graph[n].results if x in values and graph.specs[x].requires_grad]
        if not own:
            continue
        calls, ends = _until(graph, n, values)
        direct = sorted(values[x] for x in ends)
        reach = {*direct}.union(*(below.get(value, ()) for value in direct))
        below |= dict.fromkeys(own, reach)
        checks = [check for call in sorted(calls) for check in _checks(graph, call, values)]
        stages.append(
            Stage(
                own,
                [value for value in direct if value < len(piece.inputs)],
                [value for value in direct if value >= len(piece.inputs)],
                sorted(reach),
                checks,
                any(graph[call].outcome.saves for call in calls),
            )
        )
    return stages


def saved_by(graph: Calls, call: int, values: dict[int, int]) -> set[int]:
    """Those of the operands in `values` whose memory eager would save for a call."""
    outcome, inputs, results, _ = graph[call]
    pairs = zip((*inputs, *results), (*outcome.saves_input, *outcome.saves_result), strict=True)
    saved = {graph.behind_views(x, values) for x, is_saved in pairs if is_saved}
    return saved & values.keys()


def _checks(graph: Calls, call: int, values: dict[int, int]) -> list[Check]:
    if not (saved := saved_by(graph, call, values)):
        return []
    ends = [values[x] for x in _until(graph, call, values)[1]]
    return [Check(values[x], ends) for x in saved]


def _until(graph: Calls, last: int, values: dict[int, int]) -> tuple[set[int], set[int]]:
    """The calls that a call's gradient passes through, and the values where it ends."""
    calls, ends, pending = set[int](), set[int](), [last]
    while pending:
        calls.add(n := pending.pop())
        flows = zip(graph[n].inputs, graph[n].outcome.flows, strict=True)
        for x in (x for x, does_flow in flows if does_flow):
            if x in values:
                ends.add(x)
            elif graph.makers[x] not in calls:
                pending.append(graph.makers[x])
    return calls, ends
