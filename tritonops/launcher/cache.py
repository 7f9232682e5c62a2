"""Plan once, launch many times: plans by the facts of a call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..runtime.device import INTERPRETED
from .call import Call, NeedsTracing, Unsupported
from .context import eager_state
from .facts import Guard, describe
from .plan import Plan, Values

Kept = TypeVar("Kept")
PLAN_LIMIT = 1024  # for each op
VALUE_LIMIT = 200_000  # of all its plans together, which counts for long lists


@dataclass(frozen=True)
class Refusal:
    """Why there is no plan: `Unsupported` without the traceback, which holds tensors."""

    kind: type[Unsupported]
    reason: str


TRACED = Refusal(NeedsTracing, "tracing or transform")


class Entry(NamedTuple):
    context: Any  # all of its key but the values, or None if it has no guard
    holds: Callable[[Values], bool]
    found: Any

    @classmethod
    def guarded(cls, context: Hashable, values: Values, found: Any) -> "Entry":
        tensors = [id(value) for value in values if isinstance(value, Tensor)]
        if tensors and len({*tensors}) == len(tensors):
            return cls(context, Guard(values).holds, found)
        return NO_ENTRY._replace(found=found)


NO_ENTRY = Entry(None, bool, None)


class Bounded(dict[Hashable, Kept]):
    """Starts afresh when it is full. That is cheaper on every hit than keeping an order of use."""

    weight = 0
    latest = NO_ENTRY  # worth trying before a key is made

    def clear(self) -> None:
        super().clear()
        self.weight, self.latest = 0, NO_ENTRY

    def keep(self, key: Hashable, value: Kept, weight: int) -> Kept:
        if len(self) >= PLAN_LIMIT or self.weight >= VALUE_LIMIT:
            self.clear()
        self.weight += weight
        self[key] = value
        return value


def _refuse_interpreter(*_: object) -> Plan:
    raise Unsupported("TRITON_INTERPRET")


class Plans:
    """The plans that `planner(call, *options)` makes. Options count by value."""

    def __init__(self, name: str, planner: Callable[..., Plan], is_users: bool = False) -> None:
        # The interpreter rounds wrongly, so it is only for stepping through users' functions.
        planner = planner if is_users or not INTERPRETED else _refuse_interpreter
        self.name, self.planner = name, planner
        self.known: Bounded[Entry] = Bounded()

    def find(
        self, values: Values, options: tuple[Any, ...] = (), is_direct: bool = True
    ) -> Plan | Refusal:
        if (state := eager_state()) is None:
            return TRACED
        context, (known, holds, found) = (state, options, is_direct), self.known.latest
        if context == known and holds(values):
            return found  # type: ignore[no-any-return]
        key = (context, *map(describe, values))
        entry = self.known.get(key)
        if entry is None:
            try:
                call = Call(self.name, values, is_direct)
                plan = self.planner(call, *options)
                if not call.is_repeatable:
                    return plan
                entry = Entry.guarded(context, values, plan)
            except Unsupported as refusal:
                entry = NO_ENTRY._replace(found=Refusal(type(refusal), str(refusal)))
            self.known.keep(key, entry, len(values))
        if entry.context:
            self.known.latest = entry
        return entry.found  # type: ignore[no-any-return]
