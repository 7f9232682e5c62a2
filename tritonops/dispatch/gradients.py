"""The autograd node of every op that has a derivative of its own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ..compiler.ir.tensors import TensorSpec
from ..runtime.plan import Values

if TYPE_CHECKING:
    from .op import Op


class Context(Protocol):
    """An `autograd.Function`'s, which is also its node. It takes any attribute."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...


class Derivative:
    saves_inputs = True  # or else `backward` is given a `TensorSpec` for each tensor
    fills_grads = True  # with zeros, for results that have none

    def require(self, values: Values) -> None:
        """Raise if there is none for this call."""

    def backward(
        self, values: Values, options: Values, grads: Values, wanted: tuple[int, ...]
    ) -> Sequence[Tensor | None]:
        """For the `wanted` values. Autograd sums what was broadcast, and casts."""
        raise NotImplementedError

    def jvp(self, op: "Op", values: Values, options: Values, tangents: Values) -> Any:
        raise NotImplementedError(f"{op.name}: this op has no forward-mode derivative")


def save(ctx: Context, op: "Op", options: Values, values: Values, results: object) -> None:
    ctx.op, ctx.options, derivative = op, options, op.derivative
    assert derivative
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
    saved = iter(ctx.saved_tensors)
    values = tuple(next(saved) if kept is ... else kept for kept in ctx.kept)
    return ctx.op.backward(values, ctx.options, grads, needs)  # type: ignore[no-any-return]


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, op: "Op", options: Values, *values: Any) -> Any:
        results = op.untracked(values, options)
        save(ctx, op, options, values, results)
        return results

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Values:
        return None, None, *gradients_of(ctx, grads, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Context, _op: None, _options: None, *tangents: Any) -> Any:
        tangent = ctx.op.derivative.jvp(ctx.op, ctx.kept, ctx.options, tangents)
        return tangent if ctx.is_inexact else None
