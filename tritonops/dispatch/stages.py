"""The autograd nodes of results that were computed together.

Take `h` and `y = f(h)` from one kernel. With one node for both, what flows from `y` to `h` would
stay inside it, unseen by `autograd.grad(y, h)` or a hook on `h`. So results fall into *stages*,
each a node that points at the earlier ones. In backward, a stage whose predecessor nobody observes
hands its gradients on, and the first stage then runs one kernel for all.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ..compat.autograd import at_end_of_backward, backward_pass_id
from ..runtime.native import observers

Stages = tuple[tuple[int, ...], ...]  # the results that need gradients, each after what it reads
Gradients = Sequence[Tensor | None]


class Context(Protocol):
    """An `autograd.Function`'s, which is also its node. It takes any attribute."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...


class Edge:
    """A tensor's place in the autograd graph, without its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._data = data = list[Tensor]()
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: data.pop()):
            self._keeper = _keep(tensor)

    def holding(self, data: Tensor) -> Tensor:
        """A tensor of this data, whose gradient is that of the original."""
        self._data.append(data.detach())
        tensor: Tensor = self._keeper.grad_fn.saved_tensors[0]
        return tensor


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return torch.empty(0, dtype=torch.float32, device="cpu")


_keep = _Keep.apply


class Backward(NamedTuple):
    """What a pullback is asked. It gives a gradient for each input, and then for each cut."""

    saved: Sequence[Tensor]
    grads: Gradients  # for each result
    needs: Sequence[bool]  # for each input
    cuts: Mapping[int, Edge]  # the results at which gradients are to stop


Pullback = Callable[[Backward], Gradients]


def attach(
    pullback: Pullback,
    stages: Stages,
    results: Sequence[Tensor],
    inputs: Sequence[Tensor | None],
    saved: Sequence[Tensor | None],
) -> list[Tensor]:
    """Give results that were computed with no history their autograd nodes."""
    results, edges = list(results), dict[int, Edge]()
    previous: _Stage | None = None
    if len(stages) > 1:
        observers.prepare()
    for own in stages:
        if previous:
            edges = {n: Edge(results[n]) for n in previous.own} | edges
        stage = _Stage(pullback, own, len(results), edges, previous)
        outputs = _node(
            stage,
            [results[n] for n in own],
            () if previous else saved,
            *(results[n] for n in edges),
            *inputs,
        )
        for n, output in zip(own, outputs, strict=True):
            results[n] = output
        if previous:
            stage.first_node = previous.first_node or cast(
                Context, results[previous.own[0]].grad_fn
            )
        previous = stage
    return results


class _Handed(NamedTuple):
    saved: Sequence[Tensor]
    grads: Gradients


@dataclass
class _Stage:
    pullback: Pullback
    own: tuple[int, ...]
    result_count: int
    earlier: Mapping[int, Edge]  # its node's first inputs, beginning with the previous stage's
    previous: "_Stage | None"
    first_node: Context | None = None  # which saves for all, unless this is that one
    # What the next stage has handed over, by backward pass, as threads may run several at once.
    handed: dict[int, _Handed] = field(default_factory=dict)

    def forget(self, backward_pass: int) -> None:
        self.handed.pop(backward_pass, None)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, stage: _Stage, results: list[Tensor], saved: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.stage = stage
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *own_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        stage: _Stage = ctx.stage
        nothing = (None,) * len(ctx.needs_input_grad)
        backward_pass = backward_pass_id()
        handed = stage.handed.pop(backward_pass, None)
        grads: list[Tensor | None] = list(handed.grads) if handed else [None] * stage.result_count
        for n, grad in zip(stage.own, own_grads, strict=True):
            grads[n] = grad
        if not handed and all(grad is None for grad in grads):
            return nothing
        # A checkpoint lets a saved tensor be read only once in a pass, so that is handed on too.
        saved = handed.saved if handed else (stage.first_node or ctx).saved_tensors
        if previous := stage.previous:
            # Under `create_graph`, a later pass may yet ask for an earlier result's gradient.
            if not torch.is_grad_enabled() and not observers.is_observed(0):
                previous.handed[backward_pass] = _Handed(saved, grads)
                return nothing
            previous.handed[backward_pass] = _Handed(saved, [None] * stage.result_count)
            at_end_of_backward(functools.partial(previous.forget, backward_pass))  # it may not run
        if all(grad is None for grad in grads):
            return nothing
        needs = ctx.needs_input_grad[3 + len(stage.earlier) :]
        gradients = stage.pullback(Backward(saved, grads, needs, stage.earlier))
        return None, None, None, *gradients[len(needs) :], *gradients[: len(needs)]


_node = _Node.apply
