"""Ops on lists. `.foreach` plans each member with the op's own planner, and merges the launches.

The values of such a call are *columns*. A column is a list with an item for each member, or a
single value that all members share.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from ..compiler.schedule.builder import MemberBuilder, PlanBuilder
from ..compiler.schedule.lists import ListMember, list_plan
from ..refusals import REFUSED, Refusal, require
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, NativeRefusal, native_plan_of
from ..runtime.plan import Extra, Plan, Result, Values, flattened, renumbered
from ..runtime.replay import Replay
from ..runtime.torch_state import eager_state, requires_grad
from .guards import guard_of
from .op import Op
from .plan_cache import PlanCache

LISTS_PLANNED = 3  # for one op, after which its lists are taken to keep changing


def _is_list(column: object) -> bool:
    return isinstance(column, (list, tuple))


def members_of(name: str, columns: Values) -> list[Values]:
    """The values of each member's call."""
    if any(isinstance(column, torch.Tensor) and column.ndim for column in columns):
        raise TypeError(
            f"{name}.foreach: takes lists of tensors. Only a 0-dim tensor may stand for all"
        )
    lengths = [len(column) for column in columns if _is_list(column)]
    if not lengths:
        raise TypeError(f"{name}.foreach: at least one argument must be a list")
    if min(lengths) != max(lengths):
        raise RuntimeError(f"{name}.foreach: the lists must be equally long, got {lengths}")
    lists = [column if _is_list(column) else [column] * lengths[0] for column in columns]
    return list(zip(*lists, strict=True))


def by_output(results: list[Any], outputs: int) -> list[Any] | tuple[list[Any], ...]:
    """A list for each output, from a result for each member."""
    if outputs == 1:
        return results
    return tuple([member[n] for member in results] for n in range(outputs))


class _ListReplay(Replay):
    def __call__(self, columns: Values) -> Any:
        return super().__call__(flattened(columns))


@dataclass(frozen=True)
class _Partial(Refusal):
    """Some members were refused. `replay` runs the others."""

    replay: Replay
    refused: dict[int, Refusal]


class _MemberPlan(NamedTuple):
    builder: MemberBuilder  # which holds the member's kernel calls
    plan: Plan  # all but its launches


class ListOp(Op):
    """An op on columns, which its planner sees end to end.

    It returns a list, or one vector in which each member has a part.
    """

    plan_count = 0

    def __call__(self, values: Values, options: Values = ()) -> Any:
        if is_dynamo_compiling():
            return self.reference(values, options)
        before = self.plan_count
        results = super().__call__(values, options)
        if self.plan_count > max(before, LISTS_PLANNED):
            self._cache_members(values, options)
        return results

    def guards(self, values: Values) -> Iterable[Hashable]:
        lengths = tuple(len(column) if _is_list(column) else None for column in values)
        guards: list[Hashable] = [lengths]
        seen: dict[int, tuple[Hashable, ...]] = {}  # an in-place call gives one list twice
        for column in values:
            if not _is_list(column):
                guards.append(guard_of(column))
                continue
            if id(column) not in seen:
                seen[id(column)] = tuple(map(guard_of, column))
            guards += seen[id(column)]
        return guards

    def plan(
        self, values: Values, options: Values, is_direct: bool
    ) -> tuple[Replay | Refusal, bool]:
        self.plan_count += 1
        builder = PlanBuilder(self.name, flattened(values), is_direct)
        return _ListReplay(self.build(builder, options)), builder.is_repeatable

    def _cache_members(self, values: Values, options: Values) -> None:
        """Give the fast path each member as a list of one, so that it can join them in any mix."""
        native = fast_path.native_module()
        if not native or not fast_path.has_native_launch():
            return
        self.fast_path = self.fast_path or native.new_fast_path()
        for member in members_of(self.name, values):
            pairs = zip(member, values, strict=True)
            alone = tuple([item] if _is_list(column) else item for item, column in pairs)
            make_plan = functools.partial(self._native_member_plan, alone, options)
            native.cache_plan(self.fast_path, alone, options, make_plan)
        native.allow_joined_lists(self.fast_path)

    def _native_member_plan(self, values: Values, options: Values) -> NativePlan | None:
        found = self.find(values, options)
        return native_plan_of(found.plan) if isinstance(found, Replay) else None


class Foreach(ListOp):
    """`op` on each member. It returns a list."""

    __call__: Callable[..., list[Any]]

    def __init__(self, op: Op) -> None:
        super().__init__(op.name, op.planner, self._one_by_one)
        self.op = op
        self._member_plans: PlanCache[_MemberPlan] = PlanCache()

    def native_plan(self, values: Values, options: Values) -> NativePlan | NativeRefusal | None:
        if isinstance(self.find(values, options), Refusal):
            return None
        return super().native_plan(values, options)

    def refused(self, refusal: Refusal, values: Values, options: Values) -> list[Any]:
        if not isinstance(refusal, _Partial):
            return self._one_by_one(values, options)
        members = members_of(self.name, values)
        # A member that is about to raise goes first, so that nothing has been written by then.
        early = {
            n: self.op(members[n], options)
            for n, own in refusal.refused.items()
            if own.reason == REFUSED or self._writes_a_leaf(members[n], options)
        }
        results: list[Any] = refusal.replay(values)
        for n in refusal.refused:
            results[n] = early[n] if n in early else self.op(members[n], options)
        return results

    def plan(
        self, values: Values, options: Values, is_direct: bool
    ) -> tuple[Replay | Refusal, bool]:
        self.plan_count += 1
        state = eager_state()
        merged = _MergedPlan(values)
        refused: dict[int, Refusal] = {}
        for n, member in enumerate(members_of(self.name, values)):
            found = self._find_member(state, member, options)
            if isinstance(found, Refusal):
                refused[n] = found
                merged.skip()
            else:
                merged.append(found)
        replay = _ListReplay(merged.plan(self.name))
        if not refused:
            return replay, merged.is_repeatable
        first = next(iter(refused.values()))
        return _Partial(first.kind, first.reason, replay, refused), merged.is_repeatable

    def _one_by_one(self, columns: Values, options: Values) -> list[Any]:
        return [self.op(member, options) for member in members_of(self.name, columns)]

    def _writes_a_leaf(self, member: Values, options: Values) -> bool:
        with torch.no_grad():
            found = self._find_member(eager_state(), member, options)
        written = () if isinstance(found, Refusal) else found.plan.written
        return requires_grad(member[n] for n in written if member[n].is_leaf)

    def _find_member(
        self, state: Hashable, values: Values, options: Values
    ) -> _MemberPlan | Refusal:
        key = (state, options, *map(guard_of, values))
        found = self._member_plans.exact.get(key)
        if found is not None:
            return found
        return self._member_plans.add(key, functools.partial(self._plan_member, values, options))

    def _plan_member(self, values: Values, options: Values) -> tuple[_MemberPlan, bool]:
        builder = MemberBuilder(self.name, tuple(values), True)
        plan = self.op.build(builder, options)
        types = (parameter.type for call in builder.calls for _, parameter in call.operands)
        require(all(isinstance(type_, str) for type_ in types), "complex number")
        builder.values = ()  # a cache must keep no tensor alive
        return _MemberPlan(builder, plan), builder.is_repeatable


class _MergedPlan:
    """Collects the plans of a list's members, in order, into one for the flattened columns."""

    def __init__(self, columns: Values) -> None:
        lengths = [len(column) if _is_list(column) else 1 for column in columns]
        *starts, self._count = itertools.accumulate(lengths, initial=0)
        # Where each column starts among the values, and whether it has an item for each member.
        self._columns = list(zip(starts, map(_is_list, columns), strict=True))
        self._members: list[ListMember] = []
        self._extras: list[Extra] = []
        self._written: set[int] = set()
        self._results: list[Result] = []
        self.is_repeatable = True

    def skip(self) -> None:
        self._results.append(None)

    def append(self, member: _MemberPlan) -> None:
        builder, plan = member
        position = len(self._results)
        first_extra = self._count + len(self._extras)
        # For each of the member's values, its index among the list's.
        indices = [start + position if is_list else start for start, is_list in self._columns]
        indices += range(first_extra, first_extra + len(plan.extras))
        self._extras += renumbered(list(plan.extras), indices)
        for call in builder.calls:
            operands = [indices[n] for n, _ in call.operands]
            self._members.append(ListMember(call, builder.device, operands))
        self._written.update(indices[n] for n in plan.written)
        self._results.append(renumbered(plan.result, indices))
        self.is_repeatable &= builder.is_repeatable

    def plan(self, name: str) -> Plan:
        extras = tuple(self._extras)
        written = tuple(sorted(self._written))
        return list_plan(
            name, self._count, extras, written, self._members, self._results, is_loop=True
        )
