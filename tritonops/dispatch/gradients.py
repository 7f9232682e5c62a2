"""The autograd node of every op that has a derivative of its own."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..compiler.ir.tensors import TensorSpec
from ..runtime.plan import Values
from .planned import PlannedOp


class Context(Protocol):
    """The `ctx` of an `autograd.Function`, which is also its node. It takes any attribute."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...


def save(ctx: Context, op: PlannedOp, options: Values, values: Values, results: object) -> None:
    """`ctx.kept` gets the values, with `...` in place of each tensor that autograd saves."""
    derivative = op.derivative
    assert derivative
    ctx.op = op
    ctx.options = options
    ctx.is_inexact = (
        not isinstance(results, Tensor) or results.is_floating_point() or results.is_complex()
    )
    ctx.set_materialize_grads(derivative.fills_grads)
    if derivative.saves_inputs:
        ctx.kept = [... if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*[value for value in values if isinstance(value, Tensor)])
    else:
        ctx.kept = [TensorSpec.of(x) if isinstance(x, Tensor) else x for x in values]


def gradients_of(ctx: Context, grads: Values, needs: Sequence[bool]) -> list[Tensor | None]:
    op: PlannedOp = ctx.op
    saved = iter(ctx.saved_tensors)
    values = tuple(next(saved) if kept is ... else kept for kept in ctx.kept)
    return op.backward(values, ctx.options, grads, needs)


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, op: PlannedOp, options: Values, *values: object) -> Any:
        results = op.untracked(values, options)
        save(ctx, op, options, values, results)
        return results

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *gradients_of(ctx, grads, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Context, _op: None, _options: None, *tangents: Tensor | None) -> Tensor | None:
        op: PlannedOp = ctx.op
        assert op.derivative
        tangent = op.derivative.jvp(ctx.kept, ctx.options, tangents)
        if tangent is None:
            raise NotImplementedError(f"{op.name}: this op has no forward-mode derivative")
        return tangent if ctx.is_inexact else None
