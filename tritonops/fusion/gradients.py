"""Backward for fused functions. It recomputes, so only the inputs are saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..launcher.cache import Refusal
from ..launcher.plan import Plan, Values
from .function import FusedFunction
from .tracing import gradients


def differentiably(fused: FusedFunction, plan: Plan, options: Values, args: Values) -> Any:
    structures: list[pytree.TreeSpec] = []
    results = _Recomputed.apply((fused, plan, options, structures), *args)
    return structures[0].unflatten(results) if structures else results


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Any, *args: Any) -> Any:
        ctx.fused, plan, options, structures = job
        ctx.autocast, ctx.captured = options[1], ctx.fused.captured()
        ctx.others = [... if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*[arg for arg in args if isinstance(arg, Tensor)])
        ctx.set_materialize_grads(bool(ctx.fused.pieces))
        results = plan(args)
        if isinstance(results, Tensor):
            return results
        leaves, structure = pytree.tree_flatten(results)
        structures.append(structure)
        return (*leaves,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Values:
        fused, saved = ctx.fused, iter(ctx.saved_tensors)
        if fused.captured() != ctx.captured:
            raise RuntimeError(
                f"{fused.name}: a number that it reads from outside has changed since the forward "
                "pass, which backward must repeat. Pass the number as an argument"
            )
        args = (*[next(saved) if other is ... else other for other in ctx.others],)
        wanted = (*[n for n, is_wanted in enumerate(ctx.needs_input_grad[1:]) if is_wanted],)
        options = wanted, len(args), ctx.autocast, *fused.options(args)[2:]
        plan = fused.backward.find(args + grads, options)
        if isinstance(plan, Refusal):  # as in a double backward
            found = _by_autograd(fused, args, grads, wanted, ctx.autocast)
        else:
            found = plan(args + grads)
        by_position = dict(zip(wanted, found, strict=True))
        return None, *map(by_position.get, range(len(args)))  # autograd sums what was broadcast


def _by_autograd(
    fused: FusedFunction, args: Values, grads: Values, wanted: Sequence[int], autocast: Any
) -> Sequence[Tensor | None]:
    is_differentiated = torch.is_grad_enabled()
    device, dtype = autocast or (args[wanted[0]].device.type, None)
    with torch.enable_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
        # Views, so that a tensor that is given twice has two gradients.
        args = tuple(arg.view_as(arg) if n in wanted else arg for n, arg in enumerate(args))
        results = pytree.tree_leaves(fused.eagerly(*args))
    return gradients(results, grads, [args[n] for n in wanted], is_differentiated)
