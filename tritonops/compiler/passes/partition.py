"""Group a graph's fusable nodes, in time linear in its size.

Two fusable nodes may share a kernel unless a path between them leaves it. Number the nodes so that
every step to or from an unfusable one counts, and no such path joins two nodes of one stage.

torch.fx's CapabilityBasedPartitioner takes cubic time, and joins unrelated nodes of all layers,
whose operands must then all be alive at once.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from graphlib import TopologicalSorter

from torch import fx

# Of one kernel. More cost registers and keep tensors alive, and save few further bytes.
OPERAND_LIMIT = 24


class _Groups:
    """Disjoint sets of nodes, each known by one of them."""

    def __init__(self, nodes: Iterable[fx.Node]) -> None:
        self.leader = {node: node for node in nodes}
        self.members = {node: [node] for node in self.leader}

    def join(self, a: fx.Node, b: fx.Node) -> None:
        small, large = sorted((self.leader[a], self.leader[b]), key=lambda n: len(self.members[n]))
        if small is not large:
            self.leader.update(dict.fromkeys(self.members[small], large))
            self.members[large] += self.members.pop(small)

    def stages(
        self, fusable: set[fx.Node], before: Callable[[fx.Node], Iterable[fx.Node]]
    ) -> dict[fx.Node, int]:
        """For each node, the first stage that its group can have."""
        needs = {
            leader: {self.leader[other] for node in members for other in before(node)} - {leader}
            for leader, members in self.members.items()
        }
        stages: dict[fx.Node, int] = {}
        for group in TopologicalSorter(needs).static_order():
            steps = (stages[n] + (group not in fusable or n not in fusable) for n in needs[group])
            stages[group] = max(steps, default=0)
        return {node: stages[leader] for node, leader in self.leader.items()}


def partition(
    graph: fx.Graph, fusable: set[fx.Node], shape_of: Callable[[fx.Node], Hashable]
) -> list[list[fx.Node]]:
    """Nodes that feed one another, or read the same tensor in full, in the graph's order."""
    groups, nodes = _Groups(graph.nodes), [node for node in graph.nodes if node in fusable]
    edges = [(source, node) for node in nodes for source in node.all_input_nodes]
    for source, node in edges:
        if node.target is operator.getitem:
            groups.join(source, node)
    # Counted from the end, a node meets its first user. Counted from the start, its last source.
    for direction in ("users", "all_input_nodes"):
        stage = groups.stages(fusable, operator.attrgetter(direction))
        readers: dict[tuple[fx.Node, int], fx.Node] = {}
        for source, node in edges:
            if source in fusable and stage[source] == stage[node]:
                groups.join(source, node)
            elif direction != "users" and shape_of(source) == shape_of(node):
                groups.join(readers.setdefault((source, stage[node]), node), node)
    ordered: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        ordered.setdefault(groups.leader[node], []).append(node)
    return [piece for group in ordered.values() for piece in _pieces(group)]


def _pieces(group: list[fx.Node]) -> Iterator[list[fx.Node]]:
    """Consecutive runs of a group, each with few enough operands."""
    members, piece, operands = set(group), dict[fx.Node, None](), set[fx.Node]()
    for node in group:
        if node.target is operator.getitem:
            continue
        own = [node, *(user for user in node.users if user.target is operator.getitem)]
        results = {n for n in own if not members.issuperset(n.users)}
        added = {n for n in node.all_input_nodes if n not in piece and n not in operands} | results
        if piece and len(operands) + len(added) > OPERAND_LIMIT:
            yield list(piece)
            piece, operands, added = {}, set(), {*node.all_input_nodes, *results}
        piece.update(dict.fromkeys(own))
        operands |= added
    yield list(piece)
