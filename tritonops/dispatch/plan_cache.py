"""The plans of one op. A call gets the first of these that it can:

1. the *exact* plan of an earlier call with the same guards;
2. a *general* plan, which was traced for other sizes, fitted to its own by the size program;
3. a new plan.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ..refusals import Refusal, Unsupported
from ..runtime.loading import LoadedKernel
from ..runtime.plan import Plan, Values
from ..runtime.replay import Replay
from ..sizes import SizeProgram
from ..sizes.template import Template
from .cache import Bounded

Entry = TypeVar("Entry")
GeneralPlan = Callable[[Sequence[int]], Entry | None]  # from sizes, or None if a guard fails

FAMILY_LIMIT = 256
GENERAL_PLAN_LIMIT = 16  # in one family
# A trace takes as long as a few plans, so sizes that keep failing the guards must not trace often.
FREE_TRACES = 4
CALLS_PER_TRACE = 16  # after the free ones


class SizedCall(NamedTuple, Generic[Entry]):
    """A call that a general plan may serve."""

    family: Hashable  # all that its plan depends on, but for its sizes
    sizes: Sequence[int]  # the inputs of a size program
    trace: Callable[[], GeneralPlan[Entry]]  # makes a general plan that holds for these sizes


def general_plan(plan: Plan, sizes: SizeProgram) -> GeneralPlan[Replay]:
    """From a plan that was made on the `Size`s of this program."""
    template = Template(plan, sizes, opaque=(LoadedKernel,))

    def fit(inputs: Sequence[int]) -> Replay | None:
        fitted = template.fit(inputs)
        return None if fitted is None else Replay(fitted)

    return fit


@dataclass
class _Family(Generic[Entry]):
    """The general plans for calls that differ only in their sizes."""

    # The last one used is first. Threads share this, so it is replaced and never changed.
    plans: tuple[GeneralPlan[Entry], ...] = ()
    calls: int = 0
    traces: int = 0

    def fit(self, call: SizedCall[Entry]) -> Entry | None:
        """None if no general plan holds for the call, and it is too soon to trace another."""
        self.calls += 1
        for general in self.plans:
            entry = general(call.sizes)
            if entry is not None:
                if general is not self.plans[0]:
                    self._put_first(general)
                return entry
        if self.traces >= FREE_TRACES + self.calls // CALLS_PER_TRACE:
            return None
        self.traces += 1
        general = call.trace()
        self._put_first(general)
        return general(call.sizes)

    def _put_first(self, general: GeneralPlan[Entry]) -> None:
        others = [other for other in self.plans if other is not general]
        self.plans = (general, *others)[:GENERAL_PLAN_LIMIT]


class PlanCache(Generic[Entry]):
    """Look in `exact` first, and call `add` for a key that is not there. It keeps no tensor."""

    def __init__(self) -> None:
        self.exact: Bounded[Entry | Refusal] = Bounded()
        self._families: Bounded[_Family[Entry]] = Bounded(FAMILY_LIMIT)

    def add(
        self,
        key: Values,
        plan: Callable[[], tuple[Entry | Refusal, bool]],
        sized: SizedCall[Entry] | None = None,
    ) -> Entry | Refusal:
        """Fit a general plan to a call, or else plan it.

        `plan` also says whether its answer holds for later calls with this key. The first call of
        a family is planned and not traced, since most sizes never change.
        """
        family = self._families.get(sized.family) if sized else None
        try:
            fitted = family.fit(sized) if family and sized else None
            entry, is_repeatable = plan() if fitted is None else (fitted, True)
        except Unsupported as error:
            return self.exact.keep(key, Refusal(type(error), str(error)), len(key))
        if is_repeatable:
            self.exact.keep(key, entry, len(key))
            if sized and not family:
                self._families.keep(sized.family, _Family())
        return entry
