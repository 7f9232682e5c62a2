"""The way from a public function to its kernel, its derivative or its definition."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import registry
from . import twins
from .cache import Plans, Refusal
from .call import NeedsDispatcher, Unsupported
from .foreach import Foreach
from .plan import Plan, Values

# Takes the result's gradient, which values need one, each value's (shape, strides) and the options.
Adjoint = Callable[..., Values]
Op = TypeVar("Op", bound=Callable[..., Any])


def builtin(op: Op) -> Op:
    """Make a function one of the package's ops."""
    op.__module__ = "tritonops"
    return registry.register(op.__name__, op)


class Route:
    """`definition` and `adjoint` take the op's values and then its options, as `planner` does.

    Without an `adjoint`, gradients are those of the definition, which then runs on our kernels.
    """

    def __init__(
        self,
        name: str,
        planner: Callable[..., Any],
        definition: Callable[..., torch.Tensor],
        adjoint: Adjoint | None = None,
    ) -> None:
        self.plans, self.definition, self.adjoint = Plans(name, planner), definition, adjoint
        self._lists = Foreach(self.plans)

    def __call__(self, values: Values, *options: Any) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return self.definition(*values, *options)
        plan = self.plans.find(values, options)
        if not isinstance(plan, Refusal):
            return plan(values)  # type: ignore[no-any-return]
        if self.adjoint and plan.kind is NeedsDispatcher:
            return _Linear.apply(self, options, *values)  # type: ignore[no-any-return]
        return twins.run_definition(plan, self.definition, *values, *options)  # type: ignore[no-any-return]

    def each(self, columns: Values, *options: Any) -> list[torch.Tensor]:
        """The call for each member of lists."""
        written = columns[:1] if self.plans.name.endswith("_") else ()
        return self._lists(columns, options, lambda values: self(values, *options), written)

    def covers(
        self,
        name: str,
        split: Callable[..., tuple[Values, Values]],
        overloads: Sequence[str] = ("default",),
    ) -> None:
        """Stand in for an ATen op. `split` sorts its arguments into values and options."""

        def find(*args: Any, **kwargs: Any) -> tuple[Plan | Refusal, Values]:
            try:
                values, options = split(*args, **kwargs)
            except Unsupported as refusal:
                return Refusal(Unsupported, str(refusal)), ()
            return self.plans.find(values, options, False), values

        op = self.plans.name.rstrip("_")
        twins.cover(
            name, op, lambda overload: find if overload._overloadname in overloads else None
        )


class _Linear(torch.autograd.Function):
    """An op that is linear in its values. Its derivatives are ops too, so they have their own."""

    @staticmethod
    def forward(ctx: Any, route: Route, options: Values, *values: Any) -> torch.Tensor:
        ctx.route, ctx.options = route, options
        ctx.layouts = [
            (tuple(v.shape), v.stride()) if isinstance(v, torch.Tensor) else ((), ())
            for v in values
        ]
        ctx.is_real = [isinstance(v, torch.Tensor) and not v.is_complex() for v in values]
        plan = route.plans.find(values, options, False)
        result = route.definition(*values, *options) if isinstance(plan, Refusal) else plan(values)
        ctx.is_inexact = result.is_floating_point() or result.is_complex()
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Values:
        gradients = ctx.route.adjoint(grad, ctx.needs_input_grad[2:], ctx.layouts, *ctx.options)
        pairs = zip(gradients, ctx.is_real, strict=True)
        # Autograd itself sums over broadcast dimensions and casts.
        return None, None, *(g.real if g is not None and is_real else g for g, is_real in pairs)

    @staticmethod
    def jvp(ctx: Any, _route: None, _options: None, *tangents: Any) -> Any:
        if not ctx.is_inexact:
            return None
        given = next(tangent for tangent in tangents if tangent is not None)
        filled = (
            given.new_zeros(ctx.layouts[n][0]) if t is None else t for n, t in enumerate(tangents)
        )
        return ctx.route(tuple(filled), *ctx.options)
