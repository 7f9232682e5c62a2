"""A chunked pass's gradients bypass the logits, unless someone looks at the logits' gradient."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...capture.graph import AtenGraph
from ...capture.recorded import RecordedCall
from ...compat.autograd import gradient_hooks, retains_graph
from ...compiler.passes.tracing import gradients
from ...runtime.plan import Values
from ..native import native
from ..output_nodes import OutputNode, RegionBackward
from ..regions.op import Connect

ByOperand = Mapping[int, Tensor]


class LogitsHistory:
    """Gives a pass's results nodes that point at the held logits too, as eager's would.

    The nodes' inputs are the pass's inputs, the logits, and the results that the chunks gave.
    """

    def __init__(
        self, graph: AtenGraph[RecordedCall], inputs: list[int], wide: list[int], results: list[int]
    ) -> None:
        self.graph, self.inputs, self.wide, self.results = graph, inputs, wide, results
        self._nodes: dict[tuple[bool, ...], list[OutputNode]] = {}  # by what requires grad

    def attach(
        self,
        inputs: ByOperand,
        held: ByOperand,
        scalars: Mapping[int, float],
        results: Sequence[Tensor],
    ) -> list[Tensor]:
        given = [*inputs.values(), *held.values(), *results]
        tracked = tuple([x.requires_grad for x in given])
        if tracked not in self._nodes:
            self._nodes[tracked] = self._output_nodes(tracked)
        choice = _GradientChoice(self.graph, scalars, self.inputs, self.wide, self.results, held)
        nodes = self._nodes[tracked]
        backward = RegionBackward(nodes, (), range(len(inputs)), (), None, choice.gradients)
        return native().attach_backward(backward, given, [x.detach() for x in results])

    def _output_nodes(self, tracked: Sequence[bool]) -> list[OutputNode]:
        shared, nodes = self.inputs + self.wide, list[OutputNode]()
        for n, operand in enumerate(self.results, len(shared)):
            if tracked[n]:
                reached = _reached_by_gradient(self.graph, operand)
                edges = [m for m, x in enumerate(shared) if x in reached and tracked[m]]
                edges.append(n)
                nodes.append(OutputNode([n + len(self.results)], edges, [], edges))
        return nodes


def _reached_by_gradient(graph: AtenGraph[RecordedCall], result: int) -> set[int]:
    reached = {result}
    for call in reversed(graph.calls):
        if not reached.isdisjoint(call.results):
            reached.update(itertools.compress(call.inputs, call.metadata.gets_gradient))
    return reached


@dataclass
class _GradientChoice:
    graph: AtenGraph[RecordedCall]
    scalars: Mapping[int, float]
    inputs: list[int]
    wide: list[int]
    results: list[int]
    held: ByOperand  # if autograd saved these, a saved-tensor hook could ask for their memory

    def gradients(self, given: Values, wanted: Sequence[int], connect: Connect) -> Values:
        operands, held = self.inputs + self.wide, self.held
        first_output = len(operands) + len(self.results)
        grads = given[first_output:][: len(self.results)]
        is_differentiated = torch.is_grad_enabled()
        if not retains_graph():
            self.held = {}
        if not held or not (is_differentiated or any(map(_is_observed, held.values()))):
            # The chunks' own nodes take the gradients.
            return tuple(grads[n - len(operands)] if n >= len(operands) else None for n in wanted)

        recomputed = native().RecomputedValues()
        with torch.enable_grad():
            whole = {x: connect(n, given[n]) for n, x in enumerate(self.inputs)} | dict(held)
            starts = {operand: x.view_as(x) for operand, x in whole.items()}  # gradients stop there
            made = AtenGraph(self.graph.ancestors(self.results, starts)).run(starts, self.scalars)
        results = [made[x] for x in self.results]
        for n, result in enumerate(results, first_output):
            recomputed.add(result, connect(n, result.detach()))
        ends = {n: starts[operands[n]] for n in wanted if n < len(operands)}
        found = gradients(results, grads, list(ends.values()), is_differentiated)
        recomputed.redirect(found)
        return tuple(map(dict(zip(ends, found, strict=True)).get, wanted))


def _is_observed(logits: Tensor) -> bool:
    hooks = gradient_hooks(logits)
    is_hooked = not all(map(_is_fsdp_hook, hooks or ()))
    return is_hooked or native().is_observed(logits, hooks is not None)


def _is_fsdp_hook(hook: Callable[..., object]) -> bool:
    """FSDP hooks every output, to learn when backward begins. It reads no gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(module).startswith("torch.distributed.fsdp")
