"""A cross-entropy of deferred logits goes through `linear_loss`, and leaves them deferred."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat.autograd import gradient_hooks, retains_graph
from ..dispatch.gradients import Context
from ..fused.linear import total_linear_loss
from ..fused.losses import fused_count, token_losses, widened
from ..passes.tracing import gradients
from ..recorder.graphs import Calls, Held, Recorded
from ..recorder.programs import ProgramBuilder, Step, StepKind
from ..report import label_of
from ..runtime.native.module import extension
from ..runtime.plan import Values

SPARED = "linear, with no logits stored"
STORED = "its logits were read, or no plain cross-entropy took them"
_RESHAPES = {"view", "reshape"}
_SAME_ON_ROWS = {"flatten", "contiguous", "squeeze", "unsqueeze", "alias"}
_MEAN, _SUM = 1, 2


def make_heads(builder: ProgramBuilder) -> None:
    """Each by its loss if it can be, and otherwise by PyTorch."""
    graph = builder.graph
    for n in builder.pending(builder.wanted):
        if chain := _chain_to_loss(builder, n):
            _make_loss(builder, chain, n)
    heads = [n for n in builder.pending(builder.wanted) if graph[n].outcome.is_head]
    builder.replay(heads, STORED)


def _chain_to_loss(builder: ProgramBuilder, loss: int) -> list[int]:
    """From a head to a loss's input, if each takes a row to a row and nothing else needs it."""
    graph = builder.graph
    outcome, inputs, results, _ = graph[loss]
    if outcome.entry.name != "cross_entropy_loss" or outcome.ranks[0] != 2:
        return []
    operand, *labels = inputs
    is_total = outcome.entry.arguments[3] in ((None, _MEAN), (None, _SUM))
    has_indices = not graph.specs[labels[0]].dtype.is_floating_point
    if not is_total or not has_indices or not _reads_a_head(builder, [operand]):
        return []
    chain = [graph.makers[operand]]
    while not (call := graph[chain[0]]).outcome.is_head:
        sources = {x for x in call.inputs if _reads_a_head(builder, [x])}
        if len(sources) != 1 or not _keeps_rows(graph, call, source := sources.pop()):
            return []
        chain.insert(0, graph.makers[source])
    _, weight, *bias = (graph.guarded[x] for x in call.inputs)
    is_plain = all(x.shape == weight.shape[:1] for x in bias) and 1 not in weight.shape
    is_plain &= call.outcome.entry.state == outcome.entry.state
    after = [x for x in builder.wanted if loss in graph.ancestors([x])]
    is_needed = chain[0] in graph.ancestors(after, {*builder.done, *results})
    is_hooked = any(graph.held[graph[n].results[0]] == Held.BY_NODE for n in chain)
    return [] if not is_plain or is_needed or is_hooked or _reads_a_head(builder, labels) else chain


def _reads_a_head(builder: ProgramBuilder, operands: Sequence[int]) -> bool:
    return any(builder.graph[n].outcome.is_head for n in builder.pending(operands))


def _keeps_rows(graph: Calls, call: Recorded, source: int) -> bool:
    outcome, name = call.outcome, call.outcome.entry.name
    before, after = graph.guarded[source].shape, graph.guarded[call.results[0]].shape
    if len(call.results) > 1 or not after or after[-1] != before[-1] or outcome.draws:
        return False
    if name in _RESHAPES or name in _SAME_ON_ROWS:
        return outcome.results[0].dtype == outcome.kinds[0].dtype
    if outcome.is_view:
        is_cut = name in ("slice", "select", "narrow")
        return is_cut and outcome.entry.arguments[1] not in ((None, -1), (None, len(before) - 1))
    are_rows = all(x == source or len(graph.specs[x].shape) < 2 for x in call.inputs)
    return outcome.is_pointwise and after == before and are_rows


def _make_loss(builder: ProgramBuilder, chain: list[int], loss: int) -> None:
    graph = builder.graph
    calls = [graph[n] for n in (*chain, loss)]
    logits = [call.results[0] for call in calls[:-1]]
    inputs = [x for x in dict.fromkeys(x for call in calls for x in call.inputs) if x not in logits]
    builder.wanted = [*builder.wanted, *inputs]
    builder.make(inputs)
    builder.replay(builder.pending(inputs))  # the views among them
    held = [x for x in logits if graph.held[x] and graph.specs[x].requires_grad]
    scalars = [n for call in calls for n in call.scalars]
    function = _Loss(calls, inputs, held, scalars)
    step = Step(
        StepKind.PYTHON, [loss], inputs + held, scalars, calls[-1].results, function=function
    )
    builder.steps.append(step)
    builder.done.update(step.results)
    builder.wanted = [x for x in builder.wanted if chain[0] not in builder.pending([x])]
    builder.label([loss])
    builder.labels[chain[0]] = label_of(SPARED), 0
    working = [call for call in calls[1:-1] if not call.outcome.is_view]
    builder.bytes_saved += builder.bytes_of(
        x for call in working for x in (*call.inputs, *call.results)
    )


class _Bound(NamedTuple):
    """A call with all its values but the logits, which are None."""

    call: Recorded
    values: Values

    def __call__(self, logits: Tensor) -> Tensor:
        return self.call.outcome.play(tuple(logits if x is None else x for x in self.values))[0]


@dataclass(frozen=True)
class _Loss:
    calls: Sequence[Recorded]  # from the head to the loss
    inputs: Sequence[int]
    held: Sequence[int]  # the logits that the user can look at
    scalars: Sequence[int]

    def __call__(self, *values: Tensor) -> Tensor:
        count = len(self.inputs) + len(self.held)
        tensors = dict(zip(self.inputs, values, strict=False))
        scalars = dict(zip(self.scalars, values[count:], strict=True))
        head, *chain, loss = (_bound(call, tensors, scalars) for call in self.calls)
        total = _chunked(head, chain, loss).to(loss.call.outcome.results[0].dtype)
        if not self.held:
            return total
        rest = [*chain, loss][[call.results[0] for call in self.calls].index(self.held[-1]) :]
        return _through_logits(total, rest, *values[len(self.inputs) : count])  # type: ignore[no-any-return]


def _bound(call: Recorded, tensors: Mapping[int, Tensor], scalars: Mapping[int, object]) -> _Bound:
    return _Bound(call, (*map(tensors.get, call.inputs), *map(scalars.get, call.scalars)))


def _chunked(head: _Bound, chain: Sequence[_Bound], loss: _Bound) -> Tensor:
    hidden, linear_weight, *bias = head.values
    steps = []
    for step in chain:
        outcome = step.call.outcome
        if outcome.entry.name in _RESHAPES:
            hidden = hidden.reshape(*step.values[1:-1], hidden.shape[-1])
        elif outcome.is_view or outcome.entry.name in _SAME_ON_ROWS:
            hidden = step(hidden)
        else:
            steps.append(step)
    _, target, *weights, ignored, smoothing = loss.values
    weight, is_mean = (
        weights[0] if weights else None,
        loss.call.outcome.entry.arguments[3] == (None, _MEAN),
    )
    count = fused_count(target, weight, ignored) if is_mean else None
    args = target, steps, (weight,), ignored, smoothing
    return total_linear_loss(
        cross_entropy, count, hidden, linear_weight, *args, linear_bias=bias[0] if bias else None
    )


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    steps: Sequence[_Bound],
    weight: tuple[Tensor | None],
    ignored: int,
    smoothing: float,
) -> Tensor:
    for step in steps:
        logits = step(logits)
    return token_losses(widened(logits), target, weight[0], ignored, smoothing)


class _ThroughLogits(torch.autograd.Function):
    """The loss's gradient goes by the chunks, or by the logits if anyone looks at theirs."""

    @staticmethod
    def forward(ctx: Context, loss: Tensor, rest: Sequence[_Bound], *held: Tensor) -> Tensor:
        ctx.rest, ctx.held = rest, held  # saving them would let a hook ask for their memory
        ctx.save_for_backward(*(x for step in rest for x in step.values if isinstance(x, Tensor)))
        return loss.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # which raises if they have changed, or on a second pass
        rest, held, is_differentiated = ctx.rest, ctx.held, torch.is_grad_enabled()
        if not retains_graph():
            ctx.rest = ctx.held = ()
        if not is_differentiated and not any(map(_is_observed, held)):
            return grad, None, *[None] * len(held)
        with torch.enable_grad():
            loss = logits = held[-1].view_as(held[-1])
            for step in rest:
                loss = step(loss)
        return (
            None,
            None,
            *[None] * len(held[1:]),
            *gradients([loss], [grad], [logits], is_differentiated),
        )


_through_logits = _ThroughLogits.apply


def _is_observed(logits: Tensor) -> bool:
    assert extension.module
    hooks = gradient_hooks(logits)
    is_hooked = not all(map(_only_tells_the_time, hooks or ()))
    return is_hooked or extension.module.is_observed(logits, hooks is not None)


def _only_tells_the_time(hook: Callable[..., object]) -> bool:
    """FSDP hooks every output, to learn when backward begins. It reads no gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(module).startswith("torch.distributed.fsdp")
