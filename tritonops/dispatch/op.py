"""The front door. Every op is a planner and a reference, and this does the rest for all alike.

A call is its *values*, which a plan knows by their facts, and its *options*, which count whole.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..planning.builder import PlanBuilder
from ..planning.refusals import NeedsDispatcher, NeedsTracing, Refusal, Unsupported, require
from ..planning.resizing import dense_layout, resized
from ..runtime import router
from ..runtime.device import INTERPRETED
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..runtime.torch_state import eager_state, in_forward_mode
from .aten import substituted
from .cache import Bounded
from .facts import describe
from .gradients import Derivative, Differentiated
from .outs import copy_out, require_no_gradient

TRACED = Refusal(NeedsTracing, "tracing or transform")
Found = Replay | Refusal


def no_door(op: object, values: Values, options: Values) -> Any:
    return NotImplemented


class Op:
    """`planner(builder, *options)` gives a plan, and `reference(values, options)` what it would.

    With no `derivative`, gradients are those of the reference, which then runs on our kernels.
    Values past the first `inputs` are `out=` tensors, of which the reference knows nothing.
    """

    is_elementwise = False  # then sizes matter to its planner only through the tiling
    is_interpretable = False

    def __init__(
        self,
        name: str,
        planner: Callable[..., Plan],
        reference: Callable[[Values, Values], Any],
        derivative: Derivative | None = None,
        inputs: int | None = None,
    ) -> None:
        self.name, self.planner, self.reference = name, planner, reference
        self.derivative, self.inputs = derivative, inputs
        self.known: Bounded[Found] = Bounded()
        self.dense: Bounded[Plan] = Bounded()
        self.door: Callable[[Op, Values, Values], Any] = no_door  # until the native router has one

    def __call__(self, values: Values, options: Values = ()) -> Any:
        if is_dynamo_compiling():
            return self.fall_back(values, options)
        if (results := self.door(self, values, options)) is not NotImplemented:
            return results
        found = self.find(values, options)
        if isinstance(found, Replay):
            is_repeated, results = found.has_run, found(values)
        elif found.kind is NeedsDispatcher and self.has_own_gradient(values, options):
            self.derivative.require(values)  # type: ignore[union-attr]
            is_repeated, results = True, self.differentiated(values, options)
        else:
            is_repeated = found.kind is NeedsDispatcher  # any other gains little from the router
            results = self.refused(found, values, options)
        if is_repeated and found is not TRACED and (native := router.native()):
            self.door = native.door(False) if self.door is no_door else self.door
            native.teach(self.door, values, options, functools.partial(self.route, values, options))
        return results

    def find(self, values: Values, options: Values = (), is_direct: bool = True) -> Found:
        """`is_direct` is false below autograd, which has seen to gradients and versions."""
        if (state := eager_state()) is None:
            return TRACED
        key = (state, options, is_direct, *self.facts(values))
        if (found := self.known.get(key)) is None:
            try:
                found, is_repeatable = self._plan_or_resize(values, key)
            except Unsupported as error:
                found, is_repeatable = Refusal(type(error), str(error)), True
            if is_repeatable:
                self.known.keep(key, found, len(key))
        return found

    def _plan_or_resize(self, values: Values, key: Values) -> tuple[Found, bool]:
        dense = self.is_elementwise and dense_layout(values, key[3:])
        if dense and (alike := self.dense.get(kind := (*key[:3], dense[1]))):
            return Replay(resized(alike, *dense[0])), True
        found, is_repeatable = self.plan(values, *key[1:3])
        if dense and is_repeatable and isinstance(found, Replay):
            self.dense.keep(kind, found.plan)
        return found, is_repeatable

    def facts(self, values: Values) -> Any:
        return map(describe, values)

    def plan(self, values: Values, options: Values, is_direct: bool) -> tuple[Found, bool]:
        """And whether it holds for later calls with the same facts."""
        builder = PlanBuilder(self.name, values, is_direct)
        return Replay(self.build(builder, options)), builder.is_repeatable

    def build(self, builder: PlanBuilder, options: Values) -> Plan:
        # The interpreter rounds wrongly, so it is only for stepping through users' functions.
        require(self.is_interpretable or not INTERPRETED, "TRITON_INTERPRET")
        return self.planner(builder, *options)

    def refused(self, refusal: Refusal, values: Values, options: Values) -> Any:
        if refusal.kind is not NeedsDispatcher or self.inputs is not None:
            return self.fall_back(values, options)
        with substituted():
            return self.fall_back(values, options)

    def fall_back(self, values: Values, options: Values) -> Any:
        if self.inputs is None or len(values) <= self.inputs:
            return self.reference(values, options)
        args, outs = values[: self.inputs], values[self.inputs :]
        require_no_gradient(self.name, args, outs)
        return copy_out(self.name, self.reference(args, options), outs)

    def differentiated(self, values: Values, options: Values) -> Any:
        return Differentiated.apply(self, options, *values)

    def untracked(self, values: Values, options: Values) -> Any:
        """The results, with no regard for gradients."""
        found = self.find(values, options, False)
        return found(values) if isinstance(found, Replay) else self.reference(values, options)

    def backward(self, values: Values, options: Values, grads: Values, needs: Any) -> list[Any]:
        """A gradient or None for each value. The native router's autograd node calls this too."""
        assert self.derivative
        wanted = tuple(n for n, is_needed in enumerate(needs) if is_needed)
        found = dict(
            zip(wanted, self.derivative.backward(values, options, grads, wanted), strict=True)
        )
        return [*map(found.get, range(len(needs)))]

    def has_own_gradient(self, values: Values, options: Values) -> bool:
        return self.derivative is not None and self.inputs in (None, len(values))

    def route(self, values: Values, options: Values) -> router.Route | None:
        """What the native router is to do with such a call, if it can do anything."""
        found, derivative = self.find(values, options), self.derivative
        if isinstance(found, Replay):
            return router.route_of(found.plan) if found.has_run else None
        if found.kind is not NeedsDispatcher or in_forward_mode():
            return None
        if derivative is None:
            return {"substitutes": True} if self.inputs is None else None
        if not derivative.saves_inputs or not self.has_own_gradient(values, options):
            return None
        below = self.find(values, options, False)
        route = router.route_of(below.plan) if isinstance(below, Replay) else None
        gradient = {
            "fills_grads": derivative.fills_grads,
            "differentiable": derivative.differentiable,
        }
        return route and route | gradient
