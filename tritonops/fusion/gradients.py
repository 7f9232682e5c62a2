"""Backward for fused functions. It recomputes from the tape, so only the inputs are saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..launcher.plan import Plan, Values
from .compiled import CompiledTape
from .tracing import gradients


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[CompiledTape, Plan, Values], *tensors: Tensor) -> Any:
        ctx.compiled, plan, ctx.numbers = job
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(bool(ctx.compiled.pieces))
        results = plan(tensors + ctx.numbers)
        if not isinstance(results, Tensor):
            pairs = zip(results, ctx.compiled.tape.differentiable, strict=True)
            ctx.mark_non_differentiable(*[result for result, is_kept in pairs if not is_kept])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Values:
        values, needs = ctx.saved_tensors + ctx.numbers, ctx.needs_input_grad[1:]
        wanted = (*[n for n, is_wanted in enumerate(needs) if is_wanted],)
        found = ctx.compiled.gradients(values, grads, wanted)
        if found is None:
            found = _by_autograd(ctx.compiled, values, grads, wanted)
        return None, *map(dict(zip(wanted, found, strict=True)).get, range(len(needs)))


def _by_autograd(
    compiled: CompiledTape, values: Values, grads: Values, wanted: Sequence[int]
) -> Sequence[Tensor | None]:
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that this stops at the inputs even if one was computed from another.
        values = tuple(x.view_as(x) if n in wanted else x for n, x in enumerate(values))
        results = compiled.play(values)
    return gradients(results, grads, [values[n] for n in wanted], is_differentiated)
