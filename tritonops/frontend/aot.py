"""The backend's way for a graph that is right only after AOTAutograd has rewritten it.

AOTAutograd gives a forward and a backward graph of ATen calls. Both then run under the recorder.
"""

from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from ..compat.dispatcher import pytree
from ..compat.tracers import GraphCompiler, compile_ahead_of_time
from ..compiler.passes.decompositions import decompositions


def through_aot_autograd(
    module: fx.GraphModule, inputs: Sequence[object], compiler: GraphCompiler
) -> Callable[..., object]:
    # Batch norm is decomposed. Left as one op and recomputed in backward, it would save the
    # running statistics, which forward then overwrites.
    table = {op: function for op, function in decompositions().items() if "batch_norm" in op.name()}
    ends = _outputs_that_feed_others(module.graph)
    if not ends:
        return compile_ahead_of_time(module, inputs, compiler, table)
    # A compiled graph is one autograd node, which would hide part of such an output's gradient.
    pieces, count = {}, 0
    for node in module.graph.nodes:
        pieces[node] = count
        count += node in ends
    split = split_module(module, module, pieces.__getitem__, keep_original_order=True)
    for name, piece in list(split.named_children()):
        assert isinstance(piece, fx.GraphModule)
        examples = [_example(node) for node in piece.graph.find_nodes(op="placeholder")]
        output = piece.graph.output_node()
        if is_single := isinstance(output.args[0], fx.Node):
            output.args = (output.args,)
            piece.recompile()
        setattr(
            split,
            name,
            _CompiledPiece(compile_ahead_of_time(piece, examples, compiler, table), is_single),
        )
    return split.forward


class _CompiledPiece(torch.nn.Module):
    def __init__(self, function: Callable[..., Sequence[object]], is_single: bool) -> None:
        super().__init__()
        self.function, self.is_single = function, is_single

    def forward(self, *args: object) -> object:
        results = self.function(*args)
        return results[0] if self.is_single else results


def _example(node: fx.Node) -> object:
    return node.meta.get("example_value")


def _outputs_that_feed_others(graph: fx.Graph) -> set[fx.Node]:
    """The outputs through which another output's gradient flows."""

    def is_tracked(node: fx.Node) -> bool:
        return any(getattr(x, "requires_grad", False) for x in pytree.tree_leaves(_example(node)))

    outputs = {node for node in graph.output_node().all_input_nodes if is_tracked(node)}
    feeding = set[fx.Node]()
    for node in reversed(graph.nodes):
        if is_tracked(node) and any(user in outputs or user in feeding for user in node.users):
            feeding.add(node)
    return {node for node in outputs & feeding if node.op != "placeholder"}
