"""The autograd nodes of a region's results, which C++ builds from these fields.

One node for a whole region would hide from a hook on one result what flows to it from another. So
each call with a stored result gets an *output node*, with the edges that it would have in eager.
Here a region's tensors are numbered by position: first its inputs, and then its results.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from ..capture.recorded import RecordedCall, RecordedGraph
from ..dispatch.sized import Kernels, Results
from ..refusals import Unsupported
from ..runtime.plan import Values
from .regions.cache import RegionUse
from .regions.op import Connect
from .regions.planning import NEW_MEMORY
from .saving import kept_sums, read_by_backward

Positions = Mapping[int, int]  # by operand
Gradients = Callable[[Values, Sequence[int], Connect], Results]


class VersionCheck(NamedTuple):
    """Eager saves this tensor, and raises if it has changed and one of `needed_by` is wanted."""

    position: int
    needed_by: Sequence[int]


class OutputNode(NamedTuple):
    outputs: list[int]
    inputs: list[int]  # the region's inputs that its gradient reaches without passing another node
    earlier: list[int]  # the same, of other nodes' outputs
    reachable: list[int]  # all that its gradient reaches
    checks: Sequence[VersionCheck] = ()
    saves: bool = True  # eager saves something for it, so a second backward pass is an error


class RegionBackward(NamedTuple):
    nodes: Sequence[OutputNode]
    saved: Sequence[int]  # the tensors that backward reads, and that eager saves too
    copy_on_write: Sequence[int]  # those that eager does not save, so the user may change them
    checked_per_node: Sequence[int]  # those that eager saves, and that only some nodes check
    kernels: Kernels | None
    by_pytorch: Gradients
    is_pointwise: bool = False  # so a gradient can overwrite any dead tensor that it is made from

    @property
    def read(self) -> set[int]:
        return {*self.saved, *self.copy_on_write, *self.checked_per_node}

    @property
    def key(self) -> Hashable:
        """Equal for two that save the same tensors of the same region."""
        return self.by_pytorch, *map(tuple, (self.saved, self.copy_on_write, self.checked_per_node))


def backward_of(
    graph: RecordedGraph, use: RegionUse, targets: Sequence[int], needs_kernels: bool
) -> RegionBackward | None:
    """`targets` is as in `ProgramStep`. None if no result needs a gradient."""
    nodes = output_nodes_of(graph, use)
    if not nodes:
        return None
    operands = [*use.inputs, *use.results]
    try:
        lowered = use.trace(graph, is_backward=True).graph
    except Unsupported:
        if needs_kernels:
            raise
        read, kernels, is_pointwise = set(range(len(use.inputs))), None, False
    else:
        in_memory = operands[: len(use.inputs) + len(targets)]
        costs = {n: graph.bytes_of([x]) for n, x in enumerate(in_memory)}
        costs |= {n: 3 * costs[n] for n in targets if n != NEW_MEMORY}  # it must be copied first
        costs |= {operands.index(x): 0 for x in kept_sums(graph, use.calls)}
        read, kernels = read_by_backward(lowered, len(use.inputs), costs), use.op.backward_kernels
        is_pointwise = lowered.is_pointwise
    positions = {x: n for n, x in enumerate(operands)}
    by_both = read & {n for call in use.calls for n in _saved_by_eager(graph, call, positions)}
    if len(nodes) == 1:
        saved, weights = by_both, set[int]()
    else:  # what eager saves for one node may change while only another goes backward
        saved, weights = set(), by_both & {positions[x] for x in _weights_of(use)}
    copy_on_write = sorted(read - saved - weights)
    return RegionBackward(
        nodes,
        sorted(saved),
        copy_on_write,
        sorted(weights),
        kernels,
        use.op.gradients_by_pytorch,
        is_pointwise,
    )


def backward_from_inputs(
    graph: RecordedGraph, use: RegionUse, gradients: Gradients
) -> RegionBackward | None:
    """For a region with one result, whose gradients Python computes from all its inputs."""
    nodes = output_nodes_of(graph, use)
    if not nodes:
        return None
    positions = {x: n for n, x in enumerate(use.inputs)}
    saved = {n for call in use.calls for n in _saved_by_eager(graph, call, positions)}
    copy_on_write = sorted(set(positions.values()) - saved)
    return RegionBackward(nodes, sorted(saved), copy_on_write, (), None, gradients)


def _weights_of(use: RegionUse) -> list[int]:
    """The region's inputs that one matmul reads, and no other call."""
    readers = Counter(x for call in use.calls for x in call.inputs)
    read = (x for call in use.calls if call.metadata.is_matmul for x in call.inputs)
    return [x for x in read if x in use.inputs and readers[x] == 1]


def output_nodes_of(graph: RecordedGraph, use: RegionUse) -> list[OutputNode]:
    operands = [*use.inputs, *use.results]
    positions = {x: operands.index(x) for x in operands if x not in use.internal}
    nodes, reachable_from = list[OutputNode](), dict[int, set[int]]()
    for last in use.calls:
        results = (x for x in last.results if x in positions)
        outputs = [positions[x] for x in results if graph.specs[x].requires_grad]
        if not outputs:
            continue
        calls, ends = _follow_gradient(graph, last, positions)
        reachable = set(ends).union(*(reachable_from.get(n, ()) for n in ends))
        reachable_from |= dict.fromkeys(outputs, reachable)
        checks = [
            VersionCheck(saved, _follow_gradient(graph, call, positions)[1])
            for call in calls
            for saved in _saved_by_eager(graph, call, positions)
        ]
        node = OutputNode(
            outputs=outputs,
            inputs=[n for n in ends if n < len(use.inputs)],
            earlier=[n for n in ends if n >= len(use.inputs)],
            reachable=sorted(reachable),
            checks=checks,
            saves=any(call.metadata.saves for call in calls),
        )
        nodes.append(node)
    return nodes


def _saved_by_eager(graph: RecordedGraph, call: RecordedCall, positions: Positions) -> set[int]:
    """The positions of the tensors whose memory eager would save for a call."""
    bases = (graph.base_of(x, positions) for x in call.saved_by_eager)
    return {positions[x] for x in bases if x in positions}


def _follow_gradient(
    graph: RecordedGraph, last: RecordedCall, positions: Positions
) -> tuple[list[RecordedCall], list[int]]:
    """The calls that a gradient passes from `last`, and the positions at which it ends."""
    calls, ends, pending = {last}, set[int](), [last]
    while pending:
        call = pending.pop()
        for x, gets_gradient in zip(call.inputs, call.metadata.gets_gradient, strict=True):
            if gets_gradient and x in positions:
                ends.add(positions[x])
            elif gets_gradient and graph.producers[x] not in calls:
                calls.add(graph.producers[x])
                pending.append(graph.producers[x])
    return sorted(calls, key=lambda call: call.number), sorted(ends)
