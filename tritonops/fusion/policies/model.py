"""A model, a block or a compiled graph defers only the calls that gain by it."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from torch import Tensor

from ...capture.analysis import lowered_alone
from ...capture.call import ConcreteCall
from ...capture.call_info import Action, CallInfo, Needs, TracedCall, at_any_size
from ...capture.metadata import OutputMetadata
from ...capture.recorded import RecordedCall, RecordedGraph
from ...compat.autograd import function_nodes, wrap_backward
from ...compat.dispatcher import pytree, schema_of
from ...compiler.ir.graph import Gathered, Graph, Load, Opaque, Scanned, Scattered
from ...compiler.passes.tracing import NoKernel
from ...refusals import NO_KERNEL, REFUSED, Unsupported
from ...report import Tally, label_of
from ...runtime.device import device_type
from ...sizes.formula import SizeFormula
from ..builder import ProgramBuilder
from ..chunks.heads import plan_heads
from ..chunks.rows import CLASS_LOSSES
from ..native import NativePolicy, Site
from ..partition import partition
from ..program import Program
from ..regions.cache import RegionCache, unless_a_size
from ..sites import can_record, new_policy, new_site, why_plain
from ..stretches.steps import plan_stretches
from .base import ALIASED, Policy, with_kind_of_write
from .matmuls import CONVOLUTIONS, MATMULS, decide_matmul

ALONE = "it is alone, and one pass in PyTorch too"
STATE_CHANGED = "a checkpoint, a backward pass, a mode or another stream began inside its module"
SAME_MASK = "a checkpoint may recompute it plain, and must then get the same mask"
UNREPORTED = ""
NARROW_SUMS = "its gradient would cost more in float32 than fusing saves"

MOST_GATHERS = 4  # of a window. Each repeats all the work before it, an element at a time
MOST_PARTS = 4  # of a join or a split. A count that can grow would compile a kernel each time
LONGEST_SCAN = 2**16
LEAST_READS = 4  # of each row of a 16-bit table that needs a gradient

_BATCHED_PRODUCTS = "bmm", "baddbmm", "scaled_dot_product_attention"
_NEVER = "einsum", "convolution", "_grouped_mm", "_scaled_mm", "embedding"
# These move no bytes forward or backward, so they join a graph but never begin one.
_FREE_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze"}
_FREE_VIEWS |= {"unsqueeze", "transpose", "permute", "t", "detach", "alias"}
# Alone, anything else gains nothing, and `relu` or `softmax` would save one more tensor.
_WORTH_ALONE = "norm", "gelu", "silu", "mish", "dropout", "cross_entropy"


class ModelPolicy(Policy):
    def __init__(self) -> None:
        self.regions = RegionCache("fuse_model", unless_a_size)

    def decide_early(self, traced: TracedCall) -> CallInfo | None:
        call = traced.call
        if call.name in _NEVER:
            return at_any_size(Action.NEVER)
        if not call.specs:
            return at_any_size(Action.RUN)
        if _reads_only_a_layout(call):
            return at_any_size(Action.QUERY)
        if call.name in MATMULS or call.name in CONVOLUTIONS:
            info = decide_matmul(traced)
            is_head = info.metadata and info.metadata.is_head  # whose weight is never copied
            return info._replace(is_autocast=_is_autocast(call) and not is_head)
        if call.name in _BATCHED_PRODUCTS:
            return at_any_size(Action.RUN)._replace(is_autocast=_is_autocast(call))
        if call.name in ("cat", "stack") and len(call.specs) > MOST_PARTS:
            return at_any_size(Action.RUN, label_of(call.name, "it has many parts"))
        if call.name == "unbind" and _unbinds_many_parts(traced):
            return traced.guarded(Action.RUN)
        return None

    def decide(
        self, traced: TracedCall, metadata: OutputMetadata, layouts: SizeFormula
    ) -> CallInfo:
        call = traced.call
        if len(metadata.results) > MOST_PARTS or metadata.results[0].device.type != device_type():
            return traced.exactly(Action.RUN)
        try:
            lowered = lowered_alone(metadata, call)
            reason = _reason_to_leave(traced, lowered)
        except Unsupported as refusal:
            reason = NO_KERNEL if isinstance(refusal, NoKernel) else str(refusal)
        if reason is not None:
            is_reported = reason not in (UNREPORTED, REFUSED)
            return traced.guarded(Action.RUN, label_of(call.name, reason) if is_reported else 0)
        metadata = replace(
            with_kind_of_write(metadata, lowered),
            reduces=bool(lowered.costly),
            is_pointwise=lowered.is_pointwise,
            sums_by_index=lowered.has(Scattered),
        )
        has_indices = not all(spec.dtype.is_floating_point for spec in call.specs)
        if lowered.has(Gathered) and has_indices and call.name not in CLASS_LOSSES:
            if not _gains_as_lookup(traced, metadata):
                info = traced.deferred(metadata, layouts, Needs.LAZY_LOGITS)
                return info._replace(label=label_of(call.name, NARROW_SUMS))
            metadata = replace(metadata, is_lookup=True)
        return _deferred(traced, metadata, layouts)

    def program_of(self, graph: RecordedGraph, requested: Sequence[int], reader: str) -> Program:
        builder = ProgramBuilder(graph, self.regions, _reason_not_to_fuse)
        plan_heads(builder, requested, reader)
        plan_stretches(builder, reader)
        partition(builder, builder.wanted)
        return builder.finish()

    def record_function_backwards(self, result: object, first_node: int, site: Site) -> None:
        """C++ calls this for a module whose `autograd.Function`s have deferred calls in forward."""
        tensors = (x for x in pytree.tree_leaves(result) if isinstance(x, Tensor))
        for node in function_nodes(tensors, first_node):
            wrap_backward(node, site.backward_caller())


def _deferred(traced: TracedCall, metadata: OutputMetadata, layouts: SizeFormula) -> CallInfo:
    name = traced.call.name
    has_floats = any(spec.dtype.is_floating_point and spec.shape for spec in traced.call.specs)
    is_free = name in _FREE_VIEWS or (metadata.is_view and not metadata.results[0].requires_grad)
    if is_free or not has_floats or metadata.writes_by_index:
        info = traced.deferred(metadata, layouts, Needs.LAZY_INPUT)
        return info._replace(always_needs_lazy_input=name in _FREE_VIEWS)
    info = traced.deferred(metadata, layouts)
    if metadata.is_view:
        return info
    return info._replace(
        label=label_of(name, ALIASED) if metadata.writes or metadata.updates else 0,
        label_if_state_changed=label_of(name, STATE_CHANGED),
        label_if_recomputed=label_of(name, SAME_MASK) if metadata.is_random else 0,
    )


def _is_autocast(call: ConcreteCall) -> bool:
    """Autocast leaves the overloads alone that take `out=`, or a dtype for their result."""
    is_usual = schema_of(call.operation.op).overload_name in ("", "input", "padding")
    return is_usual and call.operation.state.autocast is not None


def _reads_only_a_layout(call: ConcreteCall) -> bool:
    return len(call.specs) == 1 and (call.name.startswith("new_") or call.name.endswith("_like"))


def _unbinds_many_parts(traced: TracedCall) -> bool:
    shape, dim = traced.specs[0].shape, cast(int, traced.call.operation.constants("dim")[0])
    return not -len(shape) <= dim < len(shape) or shape[dim] > MOST_PARTS


def _gains_as_lookup(traced: TracedCall, metadata: OutputMetadata) -> bool:
    """A 16-bit table's gradient is summed in float32, which pays only if each row is read often."""
    table, *others = traced.specs
    if not metadata.gets_gradient[0] or table.dtype.itemsize > 2:
        return True
    return traced.call.name != "gather" and others[0].numel >= LEAST_READS * table.shape[0]


def _reason_to_leave(traced: TracedCall, lowered: Graph) -> str | None:
    """Why PyTorch should make a call that a kernel could hold. None if it should not."""
    if lowered.has(Opaque):
        return NO_KERNEL
    if lowered.has(Scanned) and any(size > LONGEST_SCAN for size in traced.specs[0].shape):
        return "one program would scan each long row"
    if traced.call.is_random and "dropout" not in traced.call.name:
        return "it must give PyTorch's own random numbers"
    nodes = [lowered.nodes[n] for n in lowered.needed(lowered.result_nodes)]
    if sum(isinstance(node, Gathered) for node in nodes) > MOST_GATHERS:
        return "its windows are large"
    is_fill = not any(isinstance(node, Load) for node in nodes)
    # A fill is mostly made to be written to, or handed to PyTorch, as `backward()` does with one.
    return UNREPORTED if is_fill else None


def _reason_not_to_fuse(calls: Sequence[RecordedCall]) -> str | None:
    """For the calls of a region, less its views."""
    fused = [call for call in calls if not call.metadata.is_matmul]
    if len(fused) != 1:
        return None if fused else ALONE
    lone, matmul_count = fused[0].metadata, len(calls) - 1
    if any(word in lone.operation.name for word in _WORTH_ALONE):
        return None
    # Before matmuls, it gains if it sums their gradients, or leaves backward less than its result.
    if matmul_count == 1:
        is_widened = lone.results[0].dtype.itemsize > lone.kinds[0].dtype.itemsize
        return None if is_widened or any(lone.saves_input) else ALONE
    return None if matmul_count else ALONE


@functools.cache
def _policy(device: str | None) -> NativePolicy | None:
    return new_policy(ModelPolicy(), is_function=False)


def model_policy() -> NativePolicy | None:
    """All models and blocks share one, and so they share their traces and kernels."""
    return _policy(device_type()) if can_record() else None


def model_site(
    tally: Tally, name: str, is_excluded: bool = False, vocabularies: Collection[int] = ()
) -> Site | None:
    """A site whose calls the tally counts under `name`. None if nothing can be recorded now."""
    policy = model_policy()
    if policy is None:
        tally.left["", "forward", why_plain()] += 1
        return None
    site = new_site(policy, is_excluded, vocabularies)
    tally.counters.append((name, site.counts))
    return site
