"""A region's kernels as C++ calls them: at any sizes, from a plan that is made once for many."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from torch import Tensor

from ..compat.dispatcher import is_deterministic
from ..compat.jit import chosen_driver
from ..compiler.ir.tensors import TensorSpec
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.sized_builder import SizedBuilder, Traced
from ..refusals import Refusal, Unsupported, require
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, native_plan_of
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..sizes import SizeProgram
from .guards import exactly, guard_of, without_layout
from .plan_cache import GeneralPlan, PlanCache, SizedCall, general_plan

Results = tuple[Tensor | None, ...]
Options = tuple[int, ...]
# C++'s class of this name. It takes values and options, and gives None if there is no plan.
Kernels = Callable[[Values, Sequence[int]], Results | None]


class SizedPlan(NamedTuple):
    """A general plan as C++ reads it. A refusal too holds wherever the program's guards do."""

    sizes: SizeProgram
    is_refused: bool = False
    native_plan: NativePlan | None = None  # None if only Python can launch it


class SizedOp:
    """Its planner's plans return a tuple, and write only memory that no other value shares."""

    def __init__(self, name: str, planner: Callable[..., Plan]) -> None:
        self.name = name
        self.planner = planner
        self.plan_cache: PlanCache[Replay] = PlanCache()

    def plan_for_many_sizes(self, values: Values, options: Options) -> SizedPlan:
        """C++ calls this when none of its general plans holds for a call."""
        sizes = SizeProgram()
        try:
            builder = self._sized_builder(values)
            sizes = builder.traced.sizes
            plan = self._build(builder, options)
        except Unsupported:
            return SizedPlan(sizes, is_refused=True)
        native_plan = native_plan_of(plan, sizes.give) if fast_path.has_native_launch() else None
        # A plan that overwrites allocates all first, so that it never runs out of memory halfway.
        if native_plan is not None and not builder.overwrites:
            lifetimes = plan.lifetimes if len(plan.launches) > 1 else ()
            native_plan = native_plan._replace(is_repeatable=True, lifetimes=lifetimes)
        return SizedPlan(sizes, native_plan=native_plan)

    def run(self, values: Values, options: Options) -> Results:
        """C++ calls this when a launch hook or the driver needs the launch to come from Python."""
        found = self.find(values, options)
        if isinstance(found, Refusal):
            raise found.kind(found.reason)
        return cast(Results, found(values))

    def find(self, values: Values, options: Options) -> Replay | Refusal:
        state = is_deterministic(), chosen_driver()
        guards = [guard_of(x) if isinstance(x, Tensor) else exactly(x) for x in values]
        key = state, options, *guards
        found = self.plan_cache.exact.get(key)
        if found is not None:
            return found
        family = state, options, *map(_without_sizes, values)
        trace = functools.partial(self._trace, values, options)
        sized = SizedCall(family, Traced.inputs_for(values), trace)
        return self.plan_cache.add(key, functools.partial(self.plan, values, options), sized)

    def plan(self, values: Values, options: Options) -> tuple[Replay, bool]:
        builder = PlanBuilder(self.name, values, is_direct=False)
        return Replay(self._build(builder, options)), True

    def _trace(self, values: Values, options: Options) -> GeneralPlan[Replay]:
        builder = self._sized_builder(values)
        return general_plan(self._build(builder, options), builder.traced.sizes)

    def _sized_builder(self, values: Values) -> SizedBuilder:
        return SizedBuilder(self.name, values, is_direct=False, trace=Traced)

    def _build(self, builder: PlanBuilder, options: Options) -> Plan:
        plan = self.planner(builder, *options)
        require(all(a.value != b.value for a, b, _ in plan.hazards), "it cannot work in place")
        unread = {n for n, value in enumerate(builder.values) if isinstance(value, TensorSpec)}
        assert not unread & plan.operands, f"{self.name} reads a tensor that was not saved"
        return replace(plan, hazards=())


def _without_sizes(value: Hashable) -> Hashable:
    """What is left of a value's guards when `Traced` has taken its numbers."""
    if isinstance(value, Tensor):
        return value.ndim, without_layout(guard_of(value))
    if isinstance(value, TensorSpec):
        return len(value.shape), value._replace(shape=(), strides=())
    return type(value) if type(value) in (int, float) else exactly(value)
