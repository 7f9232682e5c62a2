"""A cross-entropy of deferred logits goes through `linear_loss`, and leaves them deferred."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..compat.dispatcher import no_torch_function
from ..compat.tensors import version_of
from ..dispatch.stages import Edge
from ..fused.linear import total_linear_loss
from ..fused.losses import fused_count, token_losses, widened
from ..passes.tape import name_of
from ..passes.tracing import gradients
from ..runtime.native.observers import is_observed
from ..runtime.torch_state import autocast_dtype
from .deferred import Call, Deferred, release
from .groups import Group
from .outcomes import Outcome
from .surroundings import unprofiled

_RESHAPES = {"view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze"}


def loss_of(
    input: Deferred,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`functional.cross_entropy`, or None unless the logits are made row by row from a matmul."""
    group, chain = input.group, _chain(input.source[0])
    is_usual = input.ndim == 2 and size_average is None and reduce is None
    if not chain or not is_usual or target.is_floating_point() or reduction == "none":
        return None
    matmul, steps = chain[0], []
    hidden, linear_weight, *bias = matmul.tensors
    for call in chain[1:]:
        outcome = call.outcome
        if _name(call) in _RESHAPES:
            hidden = hidden.reshape(*outcome.results[0].shape[:-1], -1)
        elif outcome.is_view:
            (hidden,) = outcome.play([hidden])
        else:
            steps.append((outcome, [None if type(x) is tuple else x for x in call.inputs]))
    count = fused_count(target, weight, ignore_index) if reduction == "mean" else None
    args = target, steps, (weight,), ignore_index, label_smoothing
    loss = total_linear_loss(
        cross_entropy, count, hidden, linear_weight, *args, linear_bias=bias[0] if bias else None
    )
    if input.requires_grad:
        plain = functools.partial(
            functional.cross_entropy,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        with unprofiled():
            loss = _through_logits(loss, input, chain, plain, target, weight)
    _outlive(group, loss)
    tally = group.batch.tally
    tally.fused[matmul.module, "linear, with no logits stored"] += 1
    tally.bytes_saved += sum(
        spec.distinct_bytes for outcome, _ in steps for spec in (*outcome.inputs, *outcome.results)
    )
    return loss


class _ThroughLogits(torch.autograd.Function):
    """The loss's gradient goes by the chunks, or by the logits if anyone looks at theirs."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: Tensor, chain: list[Call], plain: Any, *labels: Any
    ) -> Tensor:
        ctx.call, ctx.plain = chain[-1], plain
        with torch.enable_grad():
            ctx.logits = Edge(logits)
        ctx.save_for_backward(*labels)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        labels, is_differentiated = ctx.saved_tensors, torch.is_grad_enabled()
        last = release(ctx)
        assert last, "or reading the saved tensors would have failed"
        chain = _chain_behind(last)
        edges = [[type(x) for x in call.inputs].index(tuple) for call in chain[:0:-1]]
        # Logits that nobody has read cannot have been hooked or asked for.
        is_read = any(call.is_made for call in chain)
        if not is_differentiated and not (is_read and is_observed(1, *edges)):
            return grad, *[None] * 5
        with torch.enable_grad():
            (values,) = last.outcome.play(last.values({}))
            logits = ctx.logits.holding(values).view_as(values)
            loss = ctx.plain(widened(logits), *labels)
        return None, *gradients([loss], [grad.to(loss)], [logits], is_differentiated), *[None] * 4


_through_logits = _ThroughLogits.apply


def _chain_behind(call: Call) -> list[Call]:
    sources = [x[0] for x in call.inputs if type(x) is tuple]
    return [*_chain_behind(sources[0]), call] if sources else [call]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    steps: Sequence[tuple[Outcome, Any]],
    weight: Any,
    ignored: int,
    smoothing: float,
) -> Tensor:
    for outcome, inputs in steps:
        (logits,) = outcome.play([logits if x is None else x for x in inputs])
    return token_losses(widened(logits), target, weight[0], ignored, smoothing)


def _name(call: Call) -> str:
    return name_of(call.outcome.entry.function)


def _chain(call: Call) -> list[Call]:
    """From a matmul to this call, if each call between takes a row of logits to a row."""
    chain = [call]
    while not call.outcome.is_matmul:
        sources = {x for x in call.inputs if type(x) is tuple}
        if len(sources) != 1 or not _keeps_rows(call):
            return []
        chain.append(call := sources.pop()[0])
    is_plain = all(bias.shape == call.tensors[1].shape[:1] for bias in call.tensors[2:])
    return chain[::-1] if is_plain and call.outcome.entry.autocast == autocast_dtype() else []


def _keeps_rows(call: Call) -> bool:
    outcome = call.outcome
    before = next(
        spec.shape for spec, x in zip(outcome.inputs, call.inputs, strict=True) if type(x) is tuple
    )
    after = outcome.results[0].shape
    if len(outcome.results) > 1 or not after or after[-1] != before[-1]:
        return False
    if _name(call) in _RESHAPES:
        return True
    if outcome.is_view:
        return _name(call) == "__getitem__" and _spares_last(
            outcome.entry.arguments[1], len(before)
        )
    return outcome.is_pointwise and after == before and all(x.ndim < 2 for x in call.tensors)


def _spares_last(index: Any, rank: int) -> bool:
    """Whether an index, as on a tape, takes all of the last dimension."""
    items = index[1:] if type(index) is tuple and index[0] is tuple else (index,)
    everything = slice, (None, None), (None, None), (None, None)
    is_short = len(items) < rank and (None, ...) not in items
    return is_short or items[-1] in (everything, (None, ...))


def _outlive(group: Group, loss: Tensor) -> None:
    """Whoever reads the logits after the weights have changed must get what they were."""
    group.outlives_batch, reference = True, weakref.ref(group)

    def snapshot(*_: Any) -> None:
        with no_torch_function(), torch.enable_grad():
            for call in group.calls if (group := reference()) else ():
                first = int(call.outcome.is_matmul)  # the hidden states stay as they are
                if any(map(may_change, call.inputs[first:])):
                    call.require_unchanged()
                    own: Any = call.inputs[first:]
                    call.inputs[first:] = [x.clone() if may_change(x) else x for x in own]
                    call.versions = [version_of(x) for x in call.tensors]

    def may_change(x: Any) -> bool:
        return type(x) is not tuple and (x.requires_grad or is_sharded)

    # Sharding frees gathered weights as forward ends. Otherwise an update comes after backward.
    if is_sharded := torch.distributed.is_available() and torch.distributed.is_initialized():
        snapshot()
    elif loss.grad_fn:
        loss.grad_fn.register_hook(snapshot)
