"""The sums that give a broadcast value its gradient. PyTorch takes them, between our launches.

What follows a sum stays after it. A derivative need not be linear, and inf times a sum is not the
sum of the products.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ...planning.refusals import require
from .program import Apply, Literal, Load, Program, Result, Sum

aten = torch.ops.aten


def summed(tensor: Tensor, dims: tuple[int, ...], rank: int) -> Tensor:
    """Over `dims`, keeping the last `rank` dimensions."""
    total = tensor.sum(dims, keepdim=True)
    return total.view(total.shape[total.ndim - rank :])


def gather_sums(graph: fx.Graph, outputs: Sequence[fx.Node | None]) -> list[fx.Node | None]:
    """Write a backward graph's sums as `summed`, and as few of them as may be."""
    for node in [node for node in graph.nodes if node.meta["is_backward"]]:
        first, *others = node.all_input_nodes or [node]
        rank = getattr(node.meta["val"], "ndim", 0)
        if node.target is aten.sum.default:
            _become_sum(node, first, (*range(first.meta["val"].ndim),), 0)
        elif node.target is aten.sum.dim_IntList and node.args[2:] == (True,):
            _become_sum(node, first, (*node.args[1],), rank)
        elif node.target is aten.view.default and first.target is summed:
            _become_sum(node, *first.args[:2], rank)
        elif node.target is aten.add.Tensor and not node.kwargs and _are_alike(first, *others):
            with graph.inserting_before(node):
                total = graph.call_function(node.target, (first.args[0], others[0].args[0]))
            total.meta.update(first.all_input_nodes[0].meta)
            _become_sum(node, total, *first.args[1:])
    return [_without_cast(node) for node in outputs]


def _become_sum(node: fx.Node, *args: fx.node.Argument) -> None:
    node.target, node.args, node.kwargs = summed, args, {}


def _are_alike(*nodes: fx.Node) -> bool:
    if len(nodes) != 2 or any(node.target is not summed for node in nodes):
        return False
    a, b = (node.all_input_nodes[0].meta["val"] for node in nodes)
    return nodes[0].args[1:] == nodes[1].args[1:] and (a.shape, a.dtype) == (b.shape, b.dtype)


def _without_cast(node: fx.Node | None) -> fx.Node | None:
    """Autograd gives a gradient its input's dtype and device by itself."""
    source = node
    while source is not None and source.target is aten._to_copy.default:
        source = source.all_input_nodes[0]
    return source if source is not None and source.target is summed else node


class Stage(NamedTuple):
    """Its results follow its arguments, each summed as `sums` says, to make the next stage's."""

    program: Program
    sums: tuple[Sum | None, ...]


def stages(program: Program, arguments: int) -> tuple[list[Stage], list[int | None]]:
    """Programs free of sums, and where among all their arguments and results the program's are."""
    steps, depths = [*program.steps], list[int]()
    for step in steps:
        if isinstance(step, Apply):
            depths.append(max(depths[x.value_index] for x in (*step.like, *step.operands)))
        else:
            depths.append(depths[step.value.value_index] + 1 if isinstance(step, Sum) else 0)
    results = {result.value.value_index: result for result in program.results if result}
    needed, places, found = program.needed(results), dict[int, int](), []
    for depth in range(max((depths[n] for n in needed), default=0) + 1):
        kept = [step if depths[n] <= depth else _LATER for n, step in enumerate(steps)]
        made, sums = list[Result](), list[Sum | None]()
        for n in needed:
            step = program.steps[n]
            if isinstance(step, Sum) and depths[n] == depth + 1:
                made.append(Result(step.value, step.device))
                steps[n] = Load(arguments + len(places))
            elif n in results and depths[n] == depth and not isinstance(step, Sum):
                made.append(results[n])
            else:
                continue
            sums.append(step if isinstance(step, Sum) else None)
            places[n] = arguments + len(places)
        if made:
            found.append(Stage(replace(program, steps=(*kept,), results=(*made,)), (*sums,)))
    return found, [result and places[result.value.value_index] for result in program.results]


def unsummed(program: Program) -> Stage:
    """A program whose only sums are its last steps, less those."""
    results = []
    require(all(program.results), "a piece with no gradient")
    for result in filter(None, program.results):
        step = program.steps[result.value.value_index]
        results.append(Result(step.value, step.device) if isinstance(step, Sum) else result)
    needed = program.needed(result.value.value_index for result in results)
    require(not any(isinstance(program.steps[n], Sum) for n in needed), "a sum among pieces")
    return Stage(replace(program, results=(*results,)), (None,) * len(results))


_LATER = Literal(0, "0", -1)
