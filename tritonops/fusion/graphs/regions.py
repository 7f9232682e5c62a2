"""Find the pointwise regions of an ATen graph, and swap each for a fused kernel."""

import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions

from ...dispatch.op import Op
from ...planning.builder import PlanBuilder
from ...planning.refusals import Unsupported
from ...runtime.device import device_type
from ...runtime.plan import Plan
from ..compiler.lowering import ALIASES, Lowering, NotPointwise
from ..compiler.planner import Planner
from ..compiler.program import Program, Result
from .partition import partition


class Region(torch.nn.Module):
    """Runs as a kernel where it can, and otherwise as the graph that it was made from."""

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
        results = [Result(lowering.read(n), n.meta["val"].device, _order(n)) for n in outputs]
        self.original, self.program = original, Program((*lowering.steps,), (*results,))
        self.op = Op(
            "fused region", self._plan, lambda args, _: original(*args), inputs=len(inputs)
        )
        self.ops = [node.target.overloadpacket.__name__ for node in nodes if _is_op(node)]
        apart = (_bytes([node, *node.all_input_nodes]) for node in nodes if _is_op(node))
        self.bytes_apart, self.bytes_fused = sum(apart), _bytes([*inputs, *outputs])

    def forward(self, *args: Any) -> Any:
        return self.op(args)

    def _plan(self, builder: PlanBuilder) -> Plan:
        arguments = [builder.operand(n, "argument") for n in range(len(builder.values))]
        planner = Planner(builder, self.program, arguments)
        targets = [planner.target([result]) for result in self.program.results if result]
        views = [builder.allocate(*target[1:]) for target in targets]
        plan = builder.plan(planner.works(targets, views), *views)
        return plan if self.is_single else replace(plan, result=(*(v.value_index for v in views),))


def fuse_regions(module: fx.GraphModule) -> list[Region]:
    """Rewrite a functional graph in place."""
    prune(module.graph)
    groups = partition(module.graph, {*filter(_can_fuse, module.graph.nodes)}, _shape)
    # A region of nothing but constants has no tensor to be launched for.
    fuse_by_partitions(module, [dict.fromkeys(g) for g in groups if _reads_tensor(g)], "fused_")
    regions = []
    for node in module.graph.find_nodes(op="call_module"):
        if node.target.startswith("fused_"):
            regions.append(Region(getattr(module, node.target)))
            setattr(module, node.target, regions[-1])
    module.recompile()
    return regions


def prune(graph: fx.Graph) -> None:
    """Aliases would cut regions apart, and dead nodes would make regions with no result."""
    for node in [*graph.nodes]:
        if node.target in ALIASES:
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        elif node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _can_fuse(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _can_fuse(node.all_input_nodes[0])
    if not _is_op(node) or node.is_impure() or node.target in ALIASES:
        return False
    lowering = Lowering()
    try:
        for n, source in enumerate(node.all_input_nodes):
            lowering.argument(source, n)
        lowering.lower([node])
        lowering.read(node)
    except (NotPointwise, Unsupported):
        return False
    first = node.meta["val"] if isinstance(node.meta["val"], Tensor) else node.meta["val"][0]
    return device_type() in (None, first.device.type)


def _is_op(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _reads_tensor(nodes: Iterable[fx.Node]) -> bool:
    sources = {source for node in nodes for source in node.all_input_nodes}.difference(nodes)
    return any(isinstance(source.meta.get("val"), Tensor) for source in sources)


def _example(size: Any) -> int:
    """A size as it was when the graph was traced, or a stand-in if that depended on data."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    hint = size.node.hint
    return int(
        expression.subs(dict.fromkeys(expression.free_symbols, 64)) if hint is None else hint
    )


def _shape(node: fx.Node) -> tuple[int, ...] | None:
    example = node.meta.get("val")
    return (*map(_example, example.shape),) if isinstance(example, Tensor) else None


def _order(node: fx.Node) -> tuple[int, ...]:
    strides = [*map(_example, node.meta["val"].stride())]
    return tuple(sorted(range(len(strides)), key=lambda dim: (strides[dim], -dim)))


def _bytes(nodes: Iterable[fx.Node]) -> int:
    tensors = [node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), Tensor)]
    return sum(math.prod(map(_example, t.shape)) * t.dtype.itemsize for t in tensors)
