"""Which of a tape's results feed which others, and so must have autograd nodes of their own."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..dispatch.stages import Stages
from ..ir.tensors import TensorSpec
from ..runtime.plan import Values
from .fakes import faking
from .tape import Player, Tape


class Feeding(NamedTuple):
    stages: Stages
    final_after: Mapping[int, int]  # for each result, the calls after which nothing writes it


def feeding_of(tape: Tape, values: Values) -> Feeding:
    tracked = [n for n, has_gradient in enumerate(tape.differentiable) if has_gradient]
    if len(tracked) < 2:
        return Feeding((tuple(tracked),) if tracked else (), {})
    edges: dict[int, GradientEdge] = {}
    final_after: dict[int, int] = {}
    inputs = [TensorSpec.of(x) if isinstance(x, Tensor) else x for x in values[: len(tape.kinds)]]
    with faking():
        fakes = [x.empty(kind.requires_grad) for x, kind in zip(inputs, tape.kinds, strict=True)]
        player = Player(iter(fakes), tape.given, iter(values[len(fakes) :]))
        for count, entry in enumerate([None, *tape.entries]):
            if entry:
                player.play(entry)
            for n in tracked:
                place = tape.results[n]
                if place < len(player.tensors) and player.tensors[place].requires_grad:
                    edge = _edge_of(player.tensors[place])
                    if edges.get(n) != edge:
                        edges[n], final_after[n] = edge, count
    levels: dict[int, int] = {}
    for n in sorted(tracked, key=final_after.__getitem__):
        behind = _edges_behind(edges[n])
        levels[n] = max((levels[m] + 1 for m in levels if edges[m] in behind), default=0)
    stages = (
        tuple(n for n in tracked if levels[n] == level) for level in sorted({*levels.values()})
    )
    return Feeding(tuple(stages), final_after)


def _edge_of(tensor: Tensor) -> GradientEdge:
    return GradientEdge(*get_gradient_edge(tensor)[:2])


def _edges_behind(edge: GradientEdge) -> set[GradientEdge]:
    """Itself, and all that its gradient flows to."""
    reached, pending = set[GradientEdge](), [edge]
    while pending:
        if (edge := pending.pop()) not in reached:
            reached.add(edge)
            pending += [GradientEdge(node, n) for node, n in edge.node.next_functions if node]
    return reached
