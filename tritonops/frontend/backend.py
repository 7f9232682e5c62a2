"""`torch.compile(model, backend="tritonops")`, which the package's entry point leads to."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import fx
from torch.fx.passes.split_module import split_module
from torch.utils.checkpoint import CheckpointPolicy

from ..compat.dispatcher import pytree
from ..compat.tracers import aot_autograd, boxed_forward, mark_boxed
from ..compiler.passes.decompositions import decompositions
from ..runtime.device import device_type
from .backend_report import run_reported
from .regions import fuse_regions


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, and are taken so that the backend alone may change."""
    if mode or options:
        ignored = f"mode={mode!r}" if mode else f"the options {', '.join(options or ())}"
        warnings.warn(f"the tritonops backend has no settings, and ignores {ignored}", stacklevel=1)
    # Decomposed, an op that PyTorch then has to run would be slower.
    is_ours = any(isinstance(x, torch.Tensor) and x.device.type == device_type() for x in inputs)
    table = decompositions() if is_ours else {}
    compiler = aot_autograd(fw_compiler=_fuse, decompositions=table, partition_fn=_partition)
    if not (ends := _feeding_outputs(module.graph)):
        return compiler(module, inputs)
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
        setattr(split, name, _Compiled(compiler(piece, examples), is_single))
    return split.forward


class _Compiled(torch.nn.Module):
    def __init__(self, function: Callable[..., Sequence[object]], is_single: bool) -> None:
        super().__init__()
        self.function, self.is_single = function, is_single

    def forward(self, *args: object) -> object:
        results = self.function(*args)
        return results[0] if self.is_single else results


def _example(node: fx.Node) -> object:
    return node.meta.get("example_value")


def _feeding_outputs(graph: fx.Graph) -> set[fx.Node]:
    """The outputs through which another output's gradient flows."""

    def is_tracked(node: fx.Node) -> bool:
        return any(getattr(x, "requires_grad", False) for x in pytree.tree_leaves(_example(node)))

    outputs = {node for node in graph.output_node().all_input_nodes if is_tracked(node)}
    feeding = set[fx.Node]()
    for node in reversed(graph.nodes):
        if is_tracked(node) and any(user in outputs or user in feeding for user in node.users):
            feeding.add(node)
    return {node for node in outputs & feeding if node.op != "placeholder"}


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Saves a chain's inputs for backward rather than its every step, and a key for a mask."""
    drawn: set[fx.Node] = set()
    for node in joint.graph.nodes:
        follows = node.all_input_nodes and drawn.issuperset(node.all_input_nodes)
        is_drawn = follows and torch.Tag.pointwise in getattr(node.target, "tags", ())
        if (
            is_drawn
            or node.target is torch.ops.tritonops.random_bits.default
            or (follows and node.target is torch.ops.aten._to_copy.default)
        ):
            drawn.add(node)
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    # Under a small memory budget it repeats random ops too, and only rewinds those so marked.
    repeated = {node.name for node in backward.graph.nodes if _draws(node)}
    if again := [node for node in joint.graph.nodes if node.name in repeated and _draws(node)]:
        for node in again:
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)
    return forward, backward


def _draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _fuse(module: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
    tally = fuse_regions(module)
    # Given a list that it may empty, a backward graph frees each saved tensor after its last use.
    return mark_boxed(functools.partial(run_reported, tally, boxed_forward(module)))
