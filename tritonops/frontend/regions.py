"""Find the memory-bound regions of an ATen graph, and swap each for fused kernels."""

import math
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions

from ..compat.dispatcher import OpOverload
from ..compiler.ir.graph import Standalone
from ..compiler.passes.lowering import ALIASES, VIEWS, Lowering, NotFusable
from ..compiler.passes.partition import partition
from ..compiler.passes.tracing import order_of
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.planner import Planner, arguments_of
from ..dispatch.op import Op
from ..refusals import NO_KERNEL, Unsupported
from ..report import Tally
from ..runtime.device import device_type
from ..runtime.plan import Plan
from ..sizes.symbols import example_size


class Region(torch.nn.Module):
    """Runs as kernels where it can, and otherwise as the graph that it was made from."""

    def __init__(self, original: fx.GraphModule) -> None:
        super().__init__()
        graph, lowering = original.graph, Lowering()
        inputs = graph.find_nodes(op="placeholder")
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        for n, node in enumerate(inputs):
            lowering.argument(node, n)
        lowering.lower(nodes)
        returned = graph.output_node().args[0]
        self.is_single = isinstance(returned, fx.Node)
        outputs: Any = [returned] if self.is_single else returned
        # The views that follow were traced for these strides.
        results = [lowering.result(node)._replace(order=order_of(node)) for node in outputs]
        self.original, self.graph = original, lowering.graph(results)
        self.sizes = sorted(lowering.sizes)
        self.op = Op(
            "fused region", self._plan, lambda args, _: original(*args), inputs=len(inputs)
        )
        working = [node for node in nodes if _is_op(node) and node.target not in VIEWS]
        self.ops = [node.target.overloadpacket.__name__ for node in working]
        self.bytes_apart = sum(_bytes([node, *node.all_input_nodes]) for node in working)
        self.bytes_fused = _bytes([*inputs, *outputs])

    def forward(self, *args: Any) -> Any:
        return self.op(args, tuple(args[n] for n in self.sizes))

    def _plan(self, builder: PlanBuilder, *sizes: int) -> Plan:
        arguments = arguments_of(builder, len(builder.values))
        results = [result for result in self.graph.results if result]
        for n, size in zip(self.sizes, sizes, strict=True):
            arguments[n] = size
        planner = Planner(builder, self.graph, arguments)
        views = builder.results(len(arguments), list(map(planner.layout, results)))
        plan = builder.plan(planner.calls(results, views), *views)
        return plan if self.is_single else replace(plan, result=tuple(v.value_index for v in views))


def fuse_regions(module: fx.GraphModule) -> Tally:
    """Rewrite a functional graph in place. Bytes are counted at the traced sizes."""
    prune(graph := module.graph)
    refusals = {node: _refusal(node) for node in graph.nodes}
    fusable = _with_own_views(graph, {node for node, reason in refusals.items() if not reason})
    groups = [group for group in partition(graph, fusable, _shape) if _is_worth_it(group)]
    taken = {node for group in groups for node in group}
    left = Counter(
        ("", node.target.overloadpacket.__name__, reason or "it reads no tensor")
        for node, reason in refusals.items()
        if _is_op(node)
        and node not in taken
        and not node.target.is_view
        and node.target not in VIEWS
        if _bytes([node])
    )
    fuse_by_partitions(module, list(map(dict.fromkeys, groups)), "fused_")
    tally = Tally(left=left)
    calls = [
        node for node in graph.find_nodes(op="call_module") if node.target.startswith("fused_")
    ]
    for n, node in enumerate(calls):
        setattr(module, node.target, region := Region(getattr(module, node.target)))
        tally.fused.update((f"region {n}", op) for op in region.ops)
        tally.bytes_saved += region.bytes_apart - region.bytes_fused
    module.recompile()
    return tally


def _with_own_views(graph: fx.Graph, fusable: set[fx.Node]) -> set[fx.Node]:
    """A view costs nothing outside a kernel, so only one that a kernel alone reads goes into it."""
    for node in [
        node for node in reversed(graph.nodes) if node in fusable and node.target in VIEWS
    ]:
        inside = [user for user in node.users if user in fusable]
        if len(inside) < len(node.users):
            fusable.remove(node)
            if inside:
                with graph.inserting_after(node):
                    fusable.add(own := graph.node_copy(node))
                node.replace_all_uses_with(own, inside.__contains__)
    return fusable


def prune(graph: fx.Graph) -> None:
    """Aliases would cut regions apart, and dead nodes would make regions with no result."""
    for node in list(graph.nodes):
        if node.target in ALIASES:
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        elif node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _refusal(node: fx.Node) -> str | None:
    if node.target is operator.getitem:
        return _refusal(node.all_input_nodes[0])
    if not _is_op(node) or node.is_impure() or node.target in ALIASES:
        return "it has a side effect"
    lowering = Lowering()
    try:
        for n, source in enumerate(node.all_input_nodes):
            lowering.argument(source, n)
        lowering.lower([node])
        lowering.results(node)
    except NotFusable:
        return NO_KERNEL
    except Unsupported as refusal:
        return str(refusal)
    if lowering.graph([]).has(Standalone):
        return NO_KERNEL
    first = node.meta["val"] if isinstance(node.meta["val"], Tensor) else node.meta["val"][0]
    return None if device_type() in (None, first.device.type) else f"{first.device.type} tensor"


def _is_op(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload)


def _is_worth_it(nodes: list[fx.Node]) -> bool:
    """Not views alone, nor constants, which have no tensor to be launched for."""
    sources = {source for node in nodes for source in node.all_input_nodes}.difference(nodes)
    reads_tensor = any(isinstance(source.meta.get("val"), Tensor) for source in sources)
    return reads_tensor and any(node.target not in VIEWS for node in nodes)


def _shape(node: fx.Node) -> tuple[int, ...] | None:
    example = node.meta.get("val")
    return tuple(map(example_size, example.shape)) if isinstance(example, Tensor) else None


def _bytes(nodes: Iterable[fx.Node]) -> int:
    tensors = [node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), Tensor)]
    return sum(math.prod(map(example_size, t.shape)) * t.dtype.itemsize for t in tensors)
