"""What a model or a block defers, and where its graphs are cut: only what gains by it."""

import dataclasses
import functools
from collections.abc import Sequence

from torch import Tensor

from ...capture.call_info import Action, CallInfo, Needs, TracedCall
from ...capture.metadata import Call, OutputMetadata, graph_of, metadata_of
from ...capture.recorded import Calls
from ...compat.autograd import function_nodes, route_backward
from ...compat.dispatcher import pytree, schema_of
from ...compiler.ir.graph import Gathered, Graph, Load, Opaque, Scanned, ScatterAdded
from ...compiler.passes.tracing import NoKernel
from ...refusals import NO_KERNEL, REFUSED, Unsupported
from ...report import label_of
from ...runtime.device import device_type
from ...sizes import SizeProgram
from ..chunks import planning as logits
from ..partition import make_in_regions
from ..program import Program, ProgramBuilder
from ..regions.cache import Tapes
from ..sites import NativePolicy, Site, can_record, new_policy
from .base import Policy, is_near

ALONE = "it is alone, and one pass in PyTorch too"
ALIASED = "it writes to a view, or to memory that has another alias"
APART = "a checkpoint, a backward pass, a mode or another stream began inside its module"
SAME_MASK = "a checkpoint may recompute it plain, and must then draw the same mask"
CHECKPOINTED_HEAD = "its logits were stored, since it is under a checkpoint"
NARROW_SUMS = "its gradient would cost more in float32 than fusing saves"
MOST_GATHERS = 4  # of a window. Each repeats all the work before it, an element at a time
MOST_PARTS = 4  # of a join or a split. A count that can grow would compile a kernel each time
LONGEST_SCAN = 2**16
LEAST_READS = 4  # of each row of a 16-bit table that needs a gradient
_MATMULS = "linear", "matmul", "mm", "addmm"
_CONVOLUTIONS = {f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)}
_BATCHED_PRODUCTS = "bmm", "baddbmm", "scaled_dot_product_attention"
_NEVER = "einsum", "convolution", "_grouped_mm", "_scaled_mm", "embedding"
# Their gradients cost nothing either, so a graph gains nothing from them.
_FREE_VIEWS = (
    "view view_as reshape reshape_as transpose permute t squeeze unsqueeze flatten unflatten"
)
_FOLLOWERS = {*_FREE_VIEWS.split(), "detach", "alias"}
_LOSSES = "cross_entropy_loss", "nll_loss_nd", "nll_loss"
# Alone, anything else gains nothing, and `relu` or `softmax` would save one more tensor.
_WORTH_ALONE = "norm", "gelu", "silu", "mish", "dropout", "cross_entropy"


class ModelPolicy(Policy):
    def __init__(self) -> None:
        self.tapes = Tapes("fuse_model", lambda scalar, _: not scalar.is_size)

    def at_a_glance(self, call: Call, traced: TracedCall) -> CallInfo | None:
        if call.name in _NEVER or not call.specs:
            return CallInfo(Action.NEVER if call.name in _NEVER else Action.RUN, SizeProgram())
        if _reads_only_a_layout(call):
            return CallInfo(Action.QUERY, SizeProgram())
        if call.name in _MATMULS or call.name in _CONVOLUTIONS:
            info = self._matmul(call, traced)
            is_head = info.metadata and info.metadata.is_head  # whose weight is never copied
            return info._replace(is_autocast=_is_autocast(call) and not is_head)
        if call.name in _BATCHED_PRODUCTS:
            return CallInfo(Action.RUN, SizeProgram(), is_autocast=_is_autocast(call))
        if call.name in ("cat", "stack") and len(call.specs) > MOST_PARTS:
            return CallInfo(Action.RUN, SizeProgram(), label_of(call.name, "it has many parts"))
        if call.name == "unbind" and _has_many_parts(call, traced):
            return CallInfo(Action.RUN, traced.sizes)
        return None

    def _matmul(self, call: Call, traced: TracedCall) -> CallInfo:
        """One by a weight is deferred if it makes logits, or if backward can gain by it."""
        x, weight = traced.specs[-2:] if call.name == "addmm" else traced.specs[:2]
        is_plain = call.name in _CONVOLUTIONS or len(weight.shape) == 2 <= len(x.shape)
        if not (is_plain and x.dtype.is_floating_point and all(map(is_near, call.specs))):
            return CallInfo(Action.RUN, SizeProgram())
        is_head = call.name == "linear" and _is_head(traced)
        is_tracked = call.state.is_grad_enabled and any(x.requires_grad for x in call.specs)
        if not (is_head or is_tracked) or any(0 in spec.shape for spec in call.specs):
            return CallInfo(Action.RUN, traced.sizes)
        try:
            metadata, layouts = metadata_of(call)
        except Exception:
            return traced.exactly(Action.RUN)
        metadata = dataclasses.replace(metadata, is_head=is_head, is_matmul=not is_head)
        if is_head:
            label = label_of(call.name, CHECKPOINTED_HEAD)
            return traced.taking(metadata, layouts)._replace(label_if_recomputed=label)
        if len({spec.dtype for spec in call.specs}) > 1 and not call.state.autocast:
            return CallInfo(Action.RUN, SizeProgram())  # which PyTorch refuses, but not for fakes
        return traced.taking(metadata, layouts, Needs.LAZY_INPUT)

    def consider(
        self, call: Call, traced: TracedCall, metadata: OutputMetadata, layouts: list[int]
    ) -> CallInfo:
        if len(metadata.results) > MOST_PARTS or metadata.results[0].device.type != device_type():
            return traced.exactly(Action.RUN)
        try:
            graph = graph_of(metadata, call)
            reason = _reason_to_leave(call, traced, graph)
        except Unsupported as refusal:
            reason = NO_KERNEL if isinstance(refusal, NoKernel) else str(refusal)
        if reason is not None:
            label = label_of(call.name, reason) if reason and reason != REFUSED else 0
            return CallInfo(Action.RUN, traced.sizes, label)
        metadata = dataclasses.replace(
            metadata,
            reduces=bool(graph.costly),
            is_pointwise=graph.is_pointwise,
            sums_by_index=graph.has(ScatterAdded),
        )
        is_lookup = graph.has(Gathered) and not all(x.dtype.is_floating_point for x in call.specs)
        if is_lookup and call.name not in _LOSSES and not _gains_as_lookup(traced, metadata):
            info = traced.taking(metadata, layouts, Needs.LAZY_LOGITS)
            return info._replace(label=label_of(call.name, NARROW_SUMS))
        metadata = dataclasses.replace(metadata, is_lookup=is_lookup and call.name not in _LOSSES)
        has_floats = any(spec.dtype.is_floating_point and spec.shape for spec in call.specs)
        is_free = call.name in _FOLLOWERS or (
            metadata.is_view and not metadata.results[0].requires_grad
        )
        needs = Needs.LAZY_INPUT if is_free or not has_floats else Needs.ANYTHING
        info = traced.taking(metadata, layouts, needs)
        if needs == Needs.LAZY_INPUT or metadata.is_view:
            return info._replace(always_needs_lazy_input=call.name in _FOLLOWERS)
        return info._replace(
            label=label_of(call.name, ALIASED) if metadata.writes or metadata.updates else 0,
            label_if_state_changed=label_of(call.name, APART),
            label_if_recomputed=label_of(call.name, SAME_MASK) if call.is_random else 0,
        )

    def record_function_backwards(self, result: object, first_node: int, place: Site) -> None:
        """A module's `autograd.Function`s have fused in forward, and so may in backward."""
        tensors = (x for x in pytree.tree_leaves(result) if isinstance(x, Tensor))
        for node in function_nodes(tensors, first_node):
            route_backward(node, place.backward_caller())

    def program_of(self, graph: Calls) -> Program:
        builder = ProgramBuilder(graph, self.tapes, _refusal)
        logits.make_heads(builder)
        make_in_regions(builder, builder.wanted)
        return builder.finish()


def _is_autocast(call: Call) -> bool:
    """Not a form with `out=`, or with a dtype for its result."""
    is_usual = schema_of(call.op).overload_name in ("", "input", "padding")
    return is_usual and call.state.autocast is not None


def _reads_only_a_layout(call: Call) -> bool:
    if call.name == "ones_like" and call.specs[0].requires_grad:
        return False  # `backward` begins with it, which is the last chance to fuse the loss
    return len(call.specs) == 1 and (call.name.startswith("new_") or call.name.endswith("_like"))


def _is_head(traced: TracedCall) -> bool:
    """Logits are worth leaving out if they are wider than their input, and more than a row."""
    x, weight, *bias = traced.specs
    classes, width = weight.shape
    is_plain = all(each.shape == (classes,) for each in bias)
    return classes in traced.more and is_plain and 1 < width < classes and x.numel > width


def _has_many_parts(call: Call, traced: TracedCall) -> bool:
    shape, dim = traced.specs[0].shape, call.arguments[1]
    dim = dim[1] if isinstance(dim, tuple) else traced.values[-1]
    return (
        not isinstance(dim, int) or not -len(shape) <= dim < len(shape) or shape[dim] > MOST_PARTS
    )


def _gains_as_lookup(traced: TracedCall, metadata: OutputMetadata) -> bool:
    """A 16-bit table's gradient is summed in float32, which only many reads of each row repay."""
    table, *others = traced.specs
    if not metadata.gets_gradient[0] or table.dtype.itemsize > 2:
        return True
    return metadata.entry.name != "gather" and others[0].numel >= LEAST_READS * table.shape[0]


def _reason_to_leave(call: Call, traced: TracedCall, graph: Graph) -> str | None:
    """It is empty if it is of no interest."""
    if graph.has(Opaque):
        return NO_KERNEL
    if graph.has(Scanned) and any(size > LONGEST_SCAN for size in traced.specs[0].shape):
        return "one program would scan each long row"
    if call.is_random and "dropout" not in call.name:
        return "it draws PyTorch's own random numbers"
    nodes = [graph.nodes[n] for n in graph.needed(graph.result_nodes)]
    if sum(isinstance(node, Gathered) for node in nodes) > MOST_GATHERS:
        return "its windows are large"
    reads = any(isinstance(node, Load) for node in nodes)
    return None if reads else ""  # a fill, which `backward` makes just before it walks the nodes


def _refusal(graph: Calls, calls: Sequence[int]) -> str | None:
    names = [graph[n].metadata.entry.name for n in calls if not graph[n].metadata.is_matmul]
    is_worth_it = len(names) > 1 or any(word in name for name in names for word in _WORTH_ALONE)
    return None if is_worth_it or (len(names) == 1 and _gains_by_matmuls(graph, calls)) else ALONE


def _gains_by_matmuls(graph: Calls, calls: Sequence[int]) -> bool:
    """A lone op does if it sums their gradients, or if it leaves backward less than its result."""
    metadata, *matmuls = sorted((graph[n].metadata for n in calls), key=lambda x: x.is_matmul)
    is_widened = metadata.results[0].dtype.itemsize > metadata.kinds[0].dtype.itemsize
    return len(matmuls) > 1 or (bool(matmuls) and (is_widened or any(metadata.saves_input)))


@functools.cache
def _policy(device: str | None) -> NativePolicy | None:
    return new_policy(ModelPolicy(), is_greedy=False)


def model_policy() -> NativePolicy | None:
    """All models and blocks share one, and so their traces and kernels."""
    return _policy(device_type()) if can_record() else None
