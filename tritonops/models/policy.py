"""What a model or a block defers, and where its graphs are cut: only what gains by it."""

import dataclasses
import functools
from collections.abc import Sequence

from ..ir.graph import Gathered, Graph, Load, Standalone
from ..passes.tracing import NoKernel
from ..recorder.graphs import Calls
from ..recorder.lessons import Action, Lesson, TracedCall
from ..recorder.outcomes import Call, Outcome, graph_of, outcome_of
from ..recorder.places import Policy, new_policy
from ..recorder.programs import Program, ProgramBuilder
from ..recorder.tapes import Tapes
from ..recorder.teacher import Teacher, is_near
from ..refusals import NO_KERNEL, REFUSED, Unsupported
from ..report import label_of
from ..runtime.device import device_type
from ..sizes import SizeProgram
from . import logits
from .cuts import cuts_of

ALONE = "it is alone, and one pass in PyTorch too"
MOST_PARTS = 4  # of a join or a split. A count that can grow would compile a kernel each time
_MATMULS = "matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d convolution _grouped_mm"
_NEVER = {*_MATMULS.split(), "scaled_dot_product_attention", "stack", "unbind", "embedding"}
# Their gradients cost nothing either, so a graph gains nothing from them.
_FREE_VIEWS = (
    "view view_as reshape reshape_as transpose permute t squeeze unsqueeze flatten unflatten"
)
_FOLLOWERS = {*_FREE_VIEWS.split(), "contiguous", "detach", "alias"}
_LOSSES = "cross_entropy_loss", "nll_loss_nd", "nll_loss"
# Alone, anything else gains nothing, and `relu` or `softmax` would save one more tensor.
_WORTH_ALONE = "norm", "gelu", "silu", "mish", "dropout", "cross_entropy"


class ModelPolicy(Teacher):
    def __init__(self) -> None:
        self.tapes = Tapes("fuse_model", lambda scalar, _: not scalar.is_size)

    def at_a_glance(self, call: Call, traced: TracedCall) -> Lesson | None:
        if call.name in _NEVER or not call.specs:
            return Lesson(Action.NEVER if call.name in _NEVER else Action.RUN, SizeProgram())
        if call.name == "linear":
            return self._head(call, traced)
        if call.name == "cat" and len(call.specs) > MOST_PARTS:
            return Lesson(Action.RUN, SizeProgram(), label_of("cat", "it has many parts"))
        return None

    def _head(self, call: Call, traced: TracedCall) -> Lesson:
        """A linear layer is deferred if it makes logits, in training."""
        weight = traced.specs[1]
        if (
            not call.state.is_grad_enabled
            or len(weight.shape) != 2
            or not all(map(is_near, call.specs))
        ):
            return Lesson(Action.RUN, SizeProgram())
        if weight.shape[0] not in traced.more or any(0 in spec.shape for spec in call.specs):
            return Lesson(Action.RUN, traced.sizes)
        try:
            outcome, layouts = outcome_of(call)
        except Exception:
            return traced.exactly(Action.RUN)
        return traced.taking(dataclasses.replace(outcome, is_head=True), layouts)

    def consider(
        self, call: Call, traced: TracedCall, outcome: Outcome, layouts: list[int]
    ) -> Lesson:
        if len(outcome.results) > MOST_PARTS or outcome.results[0].device.type != device_type():
            return traced.exactly(Action.RUN)
        try:
            graph = graph_of(outcome, call)
            reason = _reason_to_leave(call, graph)
        except Unsupported as refusal:
            reason = NO_KERNEL if isinstance(refusal, NoKernel) else str(refusal)
        if reason is not None:
            label = label_of(call.name, reason) if reason and reason != REFUSED else 0
            return Lesson(Action.RUN, traced.sizes, label)
        outcome = dataclasses.replace(
            outcome, reduces=bool(graph.costly), is_pointwise=graph.is_pointwise
        )
        has_floats = any(spec.dtype.is_floating_point and spec.shape for spec in call.specs)
        is_free = call.name in _FOLLOWERS or (
            outcome.is_view and not outcome.results[0].requires_grad
        )
        lesson = traced.taking(outcome, layouts, only_follows=is_free or not has_floats)
        return lesson._replace(always_follows=call.name in _FOLLOWERS)

    def program_of(self, graph: Calls) -> Program:
        builder = ProgramBuilder(graph, self.tapes, _refusal)
        logits.make_heads(builder)
        for operands in cuts_of(builder):
            builder.make(operands)
        return builder.finish()


def _reason_to_leave(call: Call, graph: Graph) -> str | None:
    """It is empty if it is of no interest."""
    # A lookup's gradient is a scatter, which only a loss's is simple enough to fuse.
    if graph.has(Standalone) or (graph.has(Gathered) and call.name not in _LOSSES):
        return NO_KERNEL
    if call.draws and "dropout" not in call.name:
        return "it draws PyTorch's own random numbers"
    reads = any(isinstance(graph.nodes[n], Load) for n in graph.needed(graph.result_nodes))
    return None if reads else ""  # a fill, which `backward` makes just before it walks the nodes


def _refusal(graph: Calls, calls: Sequence[int]) -> str | None:
    name = graph[calls[0]].outcome.entry.name
    return None if len(calls) > 1 or any(word in name for word in _WORTH_ALONE) else ALONE


@functools.cache
def _policy(device: str | None) -> Policy | None:
    return new_policy(ModelPolicy(), is_greedy=False)


def model_policy() -> Policy | None:
    """All models and blocks share one, and so their traces and kernels."""
    return _policy(device_type())
