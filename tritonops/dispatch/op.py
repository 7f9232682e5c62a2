"""An op as a user calls it: by its plan, through autograd, or else by PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..refusals import NeedsDispatcher, Refusal
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, NativeRefusal, native_plan_of
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..runtime.torch_state import in_forward_mode
from .aten import substituted
from .gradient_rule import GradientRule
from .gradients import Differentiated
from .outs import copy_out, require_no_gradient
from .planned import PlannedOp

# C++'s cache of one op's native plans. It gives the results, or `NotImplemented` for a miss.
FastPath = Callable[[object, Values, Values], Any]


class Op(PlannedOp):
    """Values past the first `inputs` are `out=` tensors, of which the reference knows nothing."""

    def __init__(
        self,
        name: str,
        planner: Callable[..., Plan],
        reference: Callable[[Values, Values], Any],
        derivative: GradientRule | None = None,
        inputs: int | None = None,
    ) -> None:
        super().__init__(name, planner, reference, derivative)
        self.inputs = inputs
        self.fast_path: FastPath | None = None

    def __call__(self, values: Values, options: Values = ()) -> Any:
        if is_dynamo_compiling():
            return self.fall_back(values, options)
        if self.fast_path:
            results = self.fast_path(self, values, options)
            if results is not NotImplemented:
                return results
        found = self.find(values, options)
        if isinstance(found, Replay):
            is_worth_caching = found.has_run and found.may_be_native  # from its second call on
            results = found(values)
        else:
            is_worth_caching = found.kind is NeedsDispatcher
            results = self._without_a_plan(found, values, options)
        if is_worth_caching:
            self._cache_natively(found, values, options)
        return results

    def refused(self, refusal: Refusal, values: Values, options: Values) -> Any:
        """The results of a call that has neither a plan nor an autograd node of ours."""
        if refusal.kind is not NeedsDispatcher or self.inputs is not None:
            return self.fall_back(values, options)
        with substituted():
            return self.fall_back(values, options)

    def fall_back(self, values: Values, options: Values) -> Any:
        """The reference's results, copied to any `out=` tensors."""
        if self.inputs is None or len(values) <= self.inputs:
            return self.reference(values, options)
        args = values[: self.inputs]
        outs = values[self.inputs :]
        require_no_gradient(self.name, args, outs)
        return copy_out(self.name, self.reference(args, options), outs)

    def native_plan(self, values: Values, options: Values) -> NativePlan | NativeRefusal | None:
        """What the fast path is to do with such a call, if it can do anything."""
        found = self.find(values, options)
        if isinstance(found, Replay):
            return _native_plan_of(found) if found.has_run else None
        if found.kind is not NeedsDispatcher or in_forward_mode():
            return None
        if self.derivative is None:
            return NativeRefusal(substitutes=True) if self.inputs is None else None
        if not self.derivative.saves_inputs or self._has_outs(values):
            return None
        below_autograd = self.find(values, options, False)
        plan = _native_plan_of(below_autograd) if isinstance(below_autograd, Replay) else None
        if plan is None:
            return None
        return plan._replace(has_gradient=True, fills_grads=self.derivative.fills_grads)

    def _without_a_plan(self, refusal: Refusal, values: Values, options: Values) -> Any:
        if refusal.kind is NeedsDispatcher and self.derivative and not self._has_outs(values):
            self.derivative.require(values)
            return Differentiated.apply(self, options, *values)
        return self.refused(refusal, values, options)

    def _has_outs(self, values: Values) -> bool:
        return self.inputs not in (None, len(values))

    def _cache_natively(self, found: Replay | Refusal, values: Values, options: Values) -> None:
        native = fast_path.native_module()
        if not native:
            return
        cache = self.fast_path or native.new_fast_path()
        make_plan = functools.partial(self.native_plan, values, options)
        native.cache_plan(cache, values, options, make_plan)
        if isinstance(found, Refusal) or found.may_be_native:  # or every lookup would miss
            self.fast_path = cache


def _native_plan_of(replay: Replay) -> NativePlan | None:
    plan = native_plan_of(replay.plan) if replay.may_be_native else None
    replay.may_be_native = plan is not None
    return plan
