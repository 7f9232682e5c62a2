"""An op as it is seen from below autograd: something that has a plan for a call, or refuses it.

A call is its *values*, which a plan knows by their guards, and its *options*, which it knows whole.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ..compat.jit import INTERPRETED
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.sized_builder import SizedBuilder, TracedLayouts
from ..refusals import NeedsTracing, Refusal, require
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..runtime.torch_state import eager_state, is_paused
from .gradient_rule import GradientRule
from .guards import guard_of, split_off_sizes
from .plan_cache import GeneralPlan, PlanCache, SizedCall, general_plan

_TRACED = Refusal(NeedsTracing, "tracing or transform")
_PAUSED = Refusal(NeedsTracing, "paused")


class PlannedOp:
    """`planner(builder, *options)` gives a call's plan.

    `reference(values, options)` computes the same results in PyTorch. With no `derivative`, the
    op's gradients are those of its reference, which then runs on our kernels.
    """

    # Whether one plan may serve many sizes. The planner must then read sizes and strides from the
    # builder's views alone, and never from the tensors among its values.
    has_general_plans = False
    has_definition = True  # in PyTorch, which a user's Triton function lacks

    def __init__(
        self,
        name: str,
        planner: Callable[..., Plan],
        reference: Callable[[Values, Values], Any],
        derivative: GradientRule | None = None,
    ) -> None:
        self.name = name
        self.planner = planner
        self.reference = reference
        self.derivative = derivative
        self.plan_cache: PlanCache[Replay] = PlanCache()

    def find(
        self, values: Values, options: Values = (), is_direct: bool = True
    ) -> Replay | Refusal:
        """`is_direct` is false below autograd, which has seen to gradients and versions."""
        state = eager_state(self.has_definition)
        if state is None:
            return _PAUSED if self.has_definition and is_paused() else _TRACED
        key = (state, options, is_direct, *self.guards(values))
        found = self.plan_cache.exact.get(key)
        if found is not None:
            return found
        plan = functools.partial(self.plan, values, options, is_direct)
        sized = self._sized_call(key, values) if self.has_general_plans else None
        return self.plan_cache.add(key, plan, sized)

    def guards(self, values: Values) -> Iterable[Hashable]:
        return map(guard_of, values)

    def plan(
        self, values: Values, options: Values, is_direct: bool
    ) -> tuple[Replay | Refusal, bool]:
        """A new plan, and whether it holds for later calls with the same guards."""
        builder = PlanBuilder(self.name, values, is_direct)
        return Replay(self.build(builder, options)), builder.is_repeatable

    def build(self, builder: PlanBuilder, options: Values) -> Plan:
        # The interpreter rounds wrongly, so it is only for stepping through users' functions.
        require(not self.has_definition or not INTERPRETED, "TRITON_INTERPRET")
        return self.planner(builder, *options)

    def untracked(self, values: Values, options: Values) -> Any:
        """The results, with no regard for gradients."""
        found = self.find(values, options, False)
        return found(values) if isinstance(found, Replay) else self.reference(values, options)

    def backward(
        self, values: Values, options: Values, grads: Values, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """A gradient or None for each value. The fast path's autograd node calls this too."""
        assert self.derivative
        wanted = tuple(n for n, is_needed in enumerate(needs) if is_needed)
        gradients = iter(self.derivative.backward(values, options, grads, wanted))
        return [next(gradients) if is_needed else None for is_needed in needs]

    def _sized_call(self, key: Values, values: Values) -> SizedCall[Replay] | None:
        state, options, is_direct = key[:3]
        split = split_off_sizes(key[3:])
        if split is None:
            return None
        other_guards, sizes = split
        trace = functools.partial(self._trace, values, options, is_direct)
        return SizedCall((state, options, is_direct, *other_guards), sizes, trace)

    def _trace(self, values: Values, options: Values, is_direct: bool) -> GeneralPlan[Replay]:
        builder = SizedBuilder(self.name, values, is_direct, TracedLayouts)
        plan = self.build(builder, options)
        assert builder.is_repeatable
        return general_plan(plan, builder.traced.sizes)
