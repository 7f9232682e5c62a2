"""An op that C++ launches at any sizes, from plans that are made once for many. See `sizes`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..compiler.ir.kernel import Matmul
from ..compiler.ir.tensors import TensorSpec, View
from ..compiler.schedule.builder import KernelCall, PlanBuilder
from ..refusals import Unsupported, require
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, native_plan_of
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..sizes import Size, SizeProgram, pinned
from .cache import Bounded
from .guards import exactly, guard_of

Results = tuple[Tensor | None, ...]
# `Kernels` in csrc/kernels.h. It takes values and options, and gives None if there is no plan.
Kernels = Callable[[Values, Sequence[int]], Results | None]


class SizedPlan(NamedTuple):
    sizes: SizeProgram
    is_refused: bool = False
    native_plan: NativePlan | None = None  # None if only Python can launch it


def traced(sizes: SizeProgram, spec: TensorSpec) -> TensorSpec:
    """With its sizes and strides as the program's next inputs."""
    shape = tuple(map(sizes.size, spec.shape))
    return spec._replace(shape=shape, strides=tuple(map(sizes.size, spec.strides)))


class Traced:
    """Some values, of which a size program takes the integers, and each float by its bits."""

    def __init__(self, values: Values) -> None:
        self.sizes, self._scalars = SizeProgram(), dict[int, Size]()
        self.values: Values = tuple(map(self._traced, range(len(values)), values))

    def _traced(self, n: int, value: object) -> object:
        if isinstance(value, TensorSpec):
            return traced(self.sizes, value)
        if type(value) is float:
            self._scalars[n] = self.sizes.take(value)
        return self.sizes.size(value) if type(value) is int else value

    def pin(self, n: int) -> None:
        """What is being worked out holds only for this scalar's present value."""
        pinned(self._scalars.get(n, self.values[n]))

    def pin_integers(self) -> None:
        pinned(self.values)


class _TracingBuilder(PlanBuilder):
    def __init__(self, name: str, values: Values) -> None:
        super().__init__(name, values, is_direct=False)
        self.traced = Traced(self.specs)
        self.guarded_specs = self.traced.values

    def tensor(self, index: int, label: str) -> View:
        spec = self.guarded_specs[index]
        return replace(super().tensor(index, label), shape=spec.shape, strides=spec.strides)

    def pin(self, index: int) -> None:
        self.traced.pin(index)

    def plan(self, calls: Sequence[KernelCall | Matmul], *results: View) -> Plan:
        """What is compiled into a kernel is pinned."""
        own = [
            call._replace(code=pinned(call.code), operands=pinned(tuple(call.operands)))
            if isinstance(call, KernelCall)
            else call
            for call in calls
        ]
        return super().plan(own, *results)


class SizedOp:
    """Its plans return a tuple. They write only memory that no other value shares."""

    def __init__(self, name: str, planner: Callable[..., Plan]) -> None:
        self.name, self.planner = name, planner
        self._replays: Bounded[Replay] = Bounded()

    def plan_for_many_sizes(self, values: Values, options: tuple[int, ...]) -> SizedPlan:
        sizes = SizeProgram()
        try:
            builder = _TracingBuilder(self.name, values)
            sizes = builder.traced.sizes
            plan = self._plan(builder, options)
        except Unsupported:
            return SizedPlan(sizes, is_refused=True)
        native_plan = native_plan_of(plan, sizes.give) if fast_path.has_native_launch() else None
        if native_plan is not None:
            native_plan = native_plan._replace(is_repeatable=not builder.overwrites)
        return SizedPlan(sizes, native_plan=native_plan)

    def run(self, values: Values, options: tuple[int, ...]) -> Results:
        """For a driver or a launch hook that needs Python."""
        key = options, *(guard_of(x) if isinstance(x, Tensor) else exactly(x) for x in values)
        if (replay := self._replays.get(key)) is None:
            plan = self._plan(PlanBuilder(self.name, values, is_direct=False), options)
            replay = self._replays.keep(key, Replay(plan), len(key))
        return replay(values)  # type: ignore[no-any-return]

    def _plan(self, builder: PlanBuilder, options: tuple[int, ...]) -> Plan:
        plan = self.planner(builder, *options)
        require(all(a.value != b.value for a, b, _ in plan.hazards), "it cannot work in place")
        unread = {n for n, value in enumerate(builder.values) if isinstance(value, TensorSpec)}
        assert not unread & plan.operands, f"{self.name} reads a tensor that was not saved"
        return replace(plan, hazards=())
