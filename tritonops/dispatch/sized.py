"""A region's kernels as C++ calls them: at any sizes, from a plan that is made once for many."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from torch import Tensor

from .. import progress
from ..compat.dispatcher import is_deterministic
from ..compat.jit import chosen_driver
from ..compiler.ir.tensors import TensorSpec
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.sized_builder import SizedBuilder, Traced
from ..refusals import Refusal, Unsupported, require
from ..runtime.disk.cache import load_or_compute
from ..runtime.disk.versions import for_a_plan
from ..runtime.loading import may_load_by_name
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, native_plan_of, with_addresses, without_addresses
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..sizes import SizeProgram
from ..sizes.program import FinishedProgram
from ..sizes.template import Evaluator
from .call_layouts import CallLayouts
from .guards import exactly, guard_of, without_layout
from .plan_cache import GeneralPlan, PlanCache, SizedCall, general_plan

Results = tuple[Tensor | None, ...]
Options = tuple[int, ...]
# C++'s class of this name. It takes values and options, and gives None if there is no plan.
Kernels = Callable[[Values, Sequence[int]], Results | None]


class SizedPlan(NamedTuple):
    """A general plan as C++ reads it. A refusal too holds wherever the program's guards do."""

    sizes: FinishedProgram
    is_refused: bool = False
    native_plan: NativePlan | None = None  # None if only Python can launch it


class SizedOp:
    """Its planner's plans return a tuple, and write only memory that no other value shares."""

    def __init__(
        self,
        name: str,
        planner: Callable[..., Plan],
        summary: str,
        digest: Callable[[], str | None],
    ) -> None:
        """The `summary` names it in a report. `digest` tells its planner from others, on disk."""
        self.name, self.summary, self.digest = name, summary, digest
        self.planner = planner
        self.plan_cache: PlanCache[Replay] = PlanCache()
        self._last_call: CallLayouts | None = None  # that needed a plan

    @progress.waiting()
    def plan_for_many_sizes(self, values: Values, options: Options) -> SizedPlan:
        """C++ calls this when none of its general plans holds for a call."""
        call, inputs = CallLayouts.of(values, options), Traced.inputs_for(values)

        def holds(stored: SizedPlan) -> bool:
            if Evaluator(stored.sizes)(inputs) is None:
                return False
            if stored.native_plan and with_addresses(stored.native_plan) is None:
                return False
            progress.count("plans_from_disk")
            return True

        def work_out() -> SizedPlan:
            progress.count("plans")
            if self._last_call:
                progress.note_planned_again(f"{self.summary}: {call.change_from(self._last_call)}")
            return self._new_sized_plan(values, options)

        found = load_or_compute(functools.partial(self._key_on_disk, call), holds, work_out)
        self._last_call = call
        return found._replace(native_plan=found.native_plan and with_addresses(found.native_plan))

    def _key_on_disk(self, call: CallLayouts) -> object:
        device = call.launching_device()
        if device is None or not fast_path.has_native_launch() or not may_load_by_name():
            return None
        digest = self.digest()
        key = "plan", self.name, self.summary, digest, call.without_sizes(), for_a_plan(device)
        return digest and key

    def _new_sized_plan(self, values: Values, options: Options) -> SizedPlan:
        sizes = SizeProgram()
        try:
            builder = self._sized_builder(values)
            sizes = builder.traced.sizes
            plan = self._build(builder, options)
        except Unsupported:
            return SizedPlan(sizes.finished(), is_refused=True)
        native_plan = native_plan_of(plan, sizes.give) if fast_path.has_native_launch() else None
        # A plan that overwrites allocates all first, so that it never runs out of memory halfway.
        if native_plan is not None and not builder.overwrites:
            lifetimes = plan.lifetimes if len(plan.launches) > 1 else ()
            native_plan = native_plan._replace(is_repeatable=True, lifetimes=lifetimes)
        return SizedPlan(sizes.finished(), False, native_plan and without_addresses(native_plan))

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
