"""Every op is a planner and a reference, and this does the rest for all alike.

A call is its *values*, which a plan knows by their guards, and its *options*, which count whole.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..compat.jit import INTERPRETED
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.resizing import dense_layout, resized
from ..refusals import NeedsDispatcher, NeedsTracing, Refusal, Unsupported, require
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, NativeRefusal, native_plan_of
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..runtime.torch_state import eager_state, in_forward_mode, is_paused
from .aten import substituted
from .cache import Bounded
from .gradients import Derivative, Differentiated
from .guards import guard_of
from .outs import copy_out, require_no_gradient

TRACED = Refusal(NeedsTracing, "tracing or transform")
PAUSED_REFUSAL = Refusal(NeedsTracing, "paused")
Verdict = Replay | Refusal
# C++'s cache of one op's native plans. It gives the results, or `NotImplemented` for a miss.
FastPath = Callable[[object, Values, Values], Any]


class Op:
    """`planner(builder, *options)` gives a plan, and `reference(values, options)` what it would.

    With no `derivative`, gradients are those of the reference, which then runs on our kernels.
    Values past the first `inputs` are `out=` tensors, of which the reference knows nothing.
    """

    is_elementwise = False  # then sizes matter to its planner only through the tiling
    has_definition = True  # in PyTorch, which a user's Triton function lacks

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
        self.known: Bounded[Verdict] = Bounded()
        self.dense: Bounded[Plan] = Bounded()
        self.fast_path: FastPath | None = None

    def __call__(self, values: Values, options: Values = ()) -> Any:
        if is_dynamo_compiling():
            return self.fall_back(values, options)
        if (
            self.fast_path
            and (results := self.fast_path(self, values, options)) is not NotImplemented
        ):
            return results
        verdict = self.find(values, options)
        if isinstance(verdict, Replay):
            is_worth_caching = verdict.has_run and verdict.may_be_native
            results = verdict(values)
        elif verdict.kind is NeedsDispatcher and self.has_own_gradient(values, options):
            assert self.derivative
            self.derivative.require(values)
            is_worth_caching, results = True, Differentiated.apply(self, options, *values)
        else:
            is_worth_caching = verdict.kind is NeedsDispatcher
            results = self.refused(verdict, values, options)
        if is_worth_caching and (native := fast_path.native_module()):
            cache = self.fast_path or native.new_fast_path()
            make_plan = functools.partial(self.native_plan, values, options)
            native.cache_plan(cache, values, options, make_plan)
            if isinstance(verdict, Refusal) or verdict.may_be_native:  # or it would only miss
                self.fast_path = cache
        return results

    def find(self, values: Values, options: Values = (), is_direct: bool = True) -> Verdict:
        """`is_direct` is false below autograd, which has seen to gradients and versions."""
        if (state := eager_state(self.has_definition)) is None:
            return PAUSED_REFUSAL if self.has_definition and is_paused() else TRACED
        key = (state, options, is_direct, *self.guards(values))
        if (verdict := self.known.get(key)) is None:
            try:
                verdict, is_repeatable = self._plan_or_resize(values, key)
            except Unsupported as error:
                verdict, is_repeatable = Refusal(type(error), str(error)), True
            if is_repeatable:
                self.known.keep(key, verdict, len(key))
        return verdict

    def _plan_or_resize(self, values: Values, key: Values) -> tuple[Verdict, bool]:
        state, options, is_direct, *guards = key
        dense = dense_layout(values, tuple(guards)) if self.is_elementwise else None
        if dense is None:
            return self.plan(values, options, is_direct)
        layout, other_guards = dense
        if alike := self.dense.get(kind := (state, options, is_direct, other_guards)):
            return Replay(resized(alike, *layout)), True
        verdict, is_repeatable = self.plan(values, options, is_direct)
        if is_repeatable and isinstance(verdict, Replay):
            self.dense.keep(kind, verdict.plan)
        return verdict, is_repeatable

    def guards(self, values: Values) -> Iterable[object]:
        return map(guard_of, values)

    def plan(self, values: Values, options: Values, is_direct: bool) -> tuple[Verdict, bool]:
        """And whether it holds for later calls with the same guards."""
        builder = PlanBuilder(self.name, values, is_direct)
        return Replay(self.build(builder, options)), builder.is_repeatable

    def build(self, builder: PlanBuilder, options: Values) -> Plan:
        # The interpreter rounds wrongly, so it is only for stepping through users' functions.
        require(not self.has_definition or not INTERPRETED, "TRITON_INTERPRET")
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

    def untracked(self, values: Values, options: Values) -> Any:
        """The results, with no regard for gradients."""
        verdict = self.find(values, options, False)
        return verdict(values) if isinstance(verdict, Replay) else self.reference(values, options)

    def backward(
        self, values: Values, options: Values, grads: Values, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """For each value. The fast path's autograd node calls this too."""
        assert self.derivative
        wanted = tuple(n for n, is_needed in enumerate(needs) if is_needed)
        gradients = iter(self.derivative.backward(values, options, grads, wanted))
        return [next(gradients) if is_needed else None for is_needed in needs]

    def has_own_gradient(self, values: Values, options: Values) -> bool:
        return self.derivative is not None and self.inputs in (None, len(values))

    def native_plan(self, values: Values, options: Values) -> NativePlan | NativeRefusal | None:
        """What the fast path is to do with such a call, if it can do anything."""
        verdict, derivative = self.find(values, options), self.derivative
        if isinstance(verdict, Replay):
            return _native_plan_of(verdict) if verdict.has_run else None
        if verdict.kind is not NeedsDispatcher or in_forward_mode():
            return None
        if derivative is None:
            return NativeRefusal(substitutes=True) if self.inputs is None else None
        if not derivative.saves_inputs or not self.has_own_gradient(values, options):
            return None
        below = self.find(values, options, False)
        plan = _native_plan_of(below) if isinstance(below, Replay) else None
        if plan is None:
            return None
        return plan._replace(has_gradient=True, fills_grads=derivative.fills_grads)


def _native_plan_of(replay: Replay) -> NativePlan | None:
    plan = native_plan_of(replay.plan) if replay.may_be_native else None
    replay.may_be_native = plan is not None
    return plan
