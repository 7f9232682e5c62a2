"""`op.foreach`: an op's own planner applied to each member of lists, and the launches merged."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .cache import NO_ENTRY, TRACED, Bounded, Entry, Plans, Refusal
from .call import REFUSED, MemberCall, Unsupported, pick, require
from .context import eager_state, requires_grad
from .facts import describe
from .lists import ListPlan, Member
from .plan import Values

Single = Callable[[Values], Any]  # runs one member in the ordinary way


def _is_list(column: object) -> bool:
    return isinstance(column, (list, tuple))


def member_of(columns: Values, n: int) -> Values:
    return tuple(column[n] if _is_list(column) else column for column in columns)


def length_of(name: str, columns: Values) -> int:
    if any(isinstance(column, torch.Tensor) and column.ndim for column in columns):
        raise TypeError(
            f"{name}.foreach: takes lists of tensors. Only a 0-dim tensor may stand for all"
        )
    lengths = [len(column) for column in columns if _is_list(column)]
    if not lengths:
        raise TypeError(f"{name}.foreach: at least one argument must be a list")
    if min(lengths) != max(lengths):
        raise RuntimeError(f"{name}.foreach: the lists must be equally long, got {lengths}")
    return lengths[0]


def by_output(results: list[Any], outputs: int) -> Any:
    """A list for each output, from a result for each member."""
    if outputs == 1:
        return results
    return tuple([member[n] for member in results] for n in range(outputs))


def _leaves(values: Values) -> list[Any]:
    return [value for value in values if getattr(value, "is_leaf", False)]


class Foreach:
    """A call's *columns* are the op's arguments: each a list, or one value for all members."""

    def __init__(self, plans: Plans) -> None:
        self.plans = plans
        self.known: Bounded[Entry] = Bounded()
        self.members: Bounded[MemberCall | Refusal] = Bounded()

    def __call__(
        self, columns: Values, options: Values, single: Single, written: Values
    ) -> list[Any]:
        """Each member's result. `written` are the columns that take them."""
        count = self.length(columns)
        found = TRACED if torch.compiler.is_compiling() else self.find(columns, options)
        if isinstance(found, Refusal):
            results = [single(member_of(columns, n)) for n in range(count)]
        else:
            plan, values, left = found
            # What is about to raise goes first, so that nothing is written.
            early = {
                n: single(member_of(columns, n))
                for n, refusal in left.items()
                if refusal.reason == REFUSED or requires_grad(_leaves(member_of(written, n)))
            }
            results = plan(values)
            for n in left:
                results[n] = early[n] if n in early else single(member_of(columns, n))
        return results

    def length(self, columns: Values) -> int:
        return length_of(self.plans.name, columns)

    def find(
        self, columns: Values, options: Values
    ) -> tuple[ListPlan, Values, dict[int, Refusal]] | Refusal:
        """The plan, its values, and the members that it leaves out."""
        if (state := eager_state()) is None:
            return TRACED
        # In-place calls give a list twice.
        distinct = {id(column): column if _is_list(column) else [column] for column in columns}
        values = (*itertools.chain.from_iterable(distinct.values()),)
        offsets = itertools.accumulate(map(len, distinct.values()), initial=0)
        starts = dict(zip(distinct, offsets, strict=False))
        places = tuple((starts[id(column)], _is_list(column)) for column in columns)
        context, entry = (state, options, places), self.known.latest
        if context != entry.context or not entry.holds(values):
            facts = (*map(describe, values),)
            entry = self.known.get((context, facts)) or self._plan(context, values, facts, columns)
            self.known.latest = entry
        plan, left = entry.found
        return plan, values, left

    def _plan(self, context: Values, values: Values, facts: Values, columns: Values) -> Entry:
        state, options, places = context
        count = self.length(columns)
        rows = [[start + n * is_list for start, is_list in places] for n in range(count)]
        calls = [
            self._member((state, options, *own(facts)), own(values), options)
            for own in map(pick, rows)
        ]
        _, left = found = self._merge(len(values), rows, calls)
        is_repeatable = all(isinstance(call, Refusal) or call.is_repeatable for call in calls)
        can_guard = is_repeatable and not left
        entry = (
            Entry.guarded(context, values, found) if can_guard else NO_ENTRY._replace(found=found)
        )
        return self.known.keep((context, facts), entry, len(values)) if is_repeatable else entry

    def _member(self, key: Hashable, values: Values, options: Values) -> MemberCall | Refusal:
        if known := self.members.get(key):
            return known
        try:
            call = MemberCall(self.plans.name, values, True)
            self.plans.planner(call, *options)
            types = (parameter.type for work in call.works for _, parameter in work.operands)
            require(all(isinstance(type_, str) for type_ in types), "complex number")
        except Unsupported as refusal:
            return self.members.keep(key, Refusal(type(refusal), str(refusal)), len(values))
        call.values = (None,) * len(values)  # a cache must keep no tensor alive
        return self.members.keep(key, call, len(values)) if call.is_repeatable else call

    def _merge(
        self, count: int, rows: Sequence[list[int]], calls: Sequence[MemberCall | Refusal]
    ) -> tuple[ListPlan, dict[int, Refusal]]:
        members, makers, written, results, left = [], [], set[int](), [], {}
        fresh = itertools.count(count)
        for n, (row, call) in enumerate(zip(rows, calls, strict=True)):
            if isinstance(call, Refusal):
                left[n] = call
                results.append((pick([0]), lambda _: None))
                continue
            if call.makers:
                makers.append(_maker(pick(row), call.makers))
            where = [*row, *(next(fresh) for _ in call.makers)]
            members += [
                Member(w, call.device, [where[p] for p, _ in w.operands]) for w in call.works
            ]
            written.update(where[position] for position in call.written)
            results.append((pick(where), call.finished.result))

        def result(made: Any) -> list[Any]:
            return [finish(own(made)) for own, finish in results]

        name = self.plans.name
        return ListPlan(name, count, members, makers, sorted(written), result, is_loop=True), left


def _maker(
    own: Callable[[Values], Values], makers: Sequence[Callable[[Values], Any]]
) -> Callable[[Values], Values]:
    def make_all(values: Values) -> Values:
        values = own(values)
        for make in makers:
            values += (make(values),)
        return values[-len(makers) :]

    return make_all
