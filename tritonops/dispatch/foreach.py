"""`.foreach`: an op's own planner applied to each member of lists, and the launches merged."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..compiler.schedule.builder import MemberBuilder, PlanBuilder
from ..compiler.schedule.lists import ListMember, list_plan
from ..refusals import REFUSED, Refusal, Unsupported, require
from ..runtime.native import fast_path
from ..runtime.native.plans import NativePlan, NativeRefusal, native_plan_of
from ..runtime.plan import Extra, Plan, Result, Values, flattened, renumbered
from ..runtime.replay import Replay
from ..runtime.torch_state import eager_state, requires_grad
from .cache import Bounded
from .guards import guard_of
from .op import Op, Verdict

LISTS_PLANNED = 3  # of one op, after which its lists are taken to keep changing


def _is_list(column: object) -> bool:
    return isinstance(column, (list, tuple))


def members_of(name: str, columns: Values) -> list[Values]:
    if any(isinstance(column, torch.Tensor) and column.ndim for column in columns):
        raise TypeError(
            f"{name}.foreach: takes lists of tensors. Only a 0-dim tensor may stand for all"
        )
    lengths = [len(column) for column in columns if _is_list(column)]
    if not lengths:
        raise TypeError(f"{name}.foreach: at least one argument must be a list")
    if min(lengths) != max(lengths):
        raise RuntimeError(f"{name}.foreach: the lists must be equally long, got {lengths}")
    return list(zip(*(c if _is_list(c) else [c] * lengths[0] for c in columns), strict=True))


def by_output(results: list[Any], outputs: int) -> Any:
    """A list for each output, from a result for each member."""
    if outputs == 1:
        return results
    return tuple([member[n] for member in results] for n in range(outputs))


class _ListReplay(Replay):
    def __call__(self, columns: Values) -> Any:
        return super().__call__(flattened(columns))


@dataclass(frozen=True)
class _Partial(Refusal):
    """A plan for all members but those that are `left`."""

    replay: Replay
    left: dict[int, Refusal]


class ListOp(Op):
    """Its values are *columns*: each a list, or one value. Its planner sees them end to end.

    It gives a list, or one vector in which each member has a part.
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

    def _cache_members(self, values: Values, options: Values) -> None:
        """As lists of one, which the fast path joins for a list whose members keep changing."""
        if not (native := fast_path.native_module()) or not fast_path.has_native_launch():
            return
        self.fast_path = self.fast_path or native.new_fast_path()
        for member in members_of(self.name, values):
            alone = tuple([x] if _is_list(c) else x for x, c in zip(member, values, strict=True))
            make_plan = functools.partial(self._member_plan, alone, options)
            native.cache_plan(self.fast_path, alone, options, make_plan)
        native.allow_joined_lists(self.fast_path)

    def _member_plan(self, values: Values, options: Values) -> NativePlan | None:
        verdict = self.find(values, options)
        return native_plan_of(verdict.plan) if isinstance(verdict, Replay) else None

    def guards(self, values: Values) -> Iterable[object]:
        # In-place calls give a list twice.
        known = {id(column): column for column in values if _is_list(column)}
        guards = {identity: tuple(map(guard_of, column)) for identity, column in known.items()}
        lengths = tuple(len(column) if id(column) in known else None for column in values)
        every = (guards[id(c)] if id(c) in guards else [guard_of(c)] for c in values)
        return lengths, *itertools.chain.from_iterable(every)

    def plan(self, values: Values, options: Values, is_direct: bool) -> tuple[Verdict, bool]:
        self.plan_count += 1
        builder = PlanBuilder(self.name, flattened(values), is_direct)
        return _ListReplay(self.build(builder, options)), builder.is_repeatable


class Foreach(ListOp):
    """A column that is no list stands for all members. It returns a list."""

    __call__: Callable[..., list[Any]]

    def __init__(self, op: Op) -> None:
        super().__init__(op.name, op.planner, self._one_by_one)
        self.op = op
        self.members: Bounded[tuple[MemberBuilder, Plan] | Refusal] = Bounded()

    def native_plan(self, values: Values, options: Values) -> NativePlan | NativeRefusal | None:
        return (
            super().native_plan(values, options)
            if isinstance(self.find(values, options), Replay)
            else None
        )

    def _one_by_one(self, columns: Values, options: Values) -> list[Any]:
        return [self.op(member, options) for member in members_of(self.name, columns)]

    def refused(self, refusal: Refusal, values: Values, options: Values) -> Any:
        if not isinstance(refusal, _Partial):
            return self._one_by_one(values, options)
        members = members_of(self.name, values)
        # What is about to raise goes first, so that nothing is written.
        early = {
            n: self.op(members[n], options)
            for n, own in refusal.left.items()
            if own.reason == REFUSED or self._writes_a_leaf(members[n], options)
        }
        results = refusal.replay(values)
        for n in refusal.left:
            results[n] = early[n] if n in early else self.op(members[n], options)
        return results

    def _writes_a_leaf(self, member: Values, options: Values) -> bool:
        with torch.no_grad():
            planned = self._member(eager_state(), member, options)
        written = () if isinstance(planned, Refusal) else planned[1].written
        return requires_grad(member[n] for n in written if member[n].is_leaf)

    def plan(self, values: Values, options: Values, is_direct: bool) -> tuple[Verdict, bool]:
        self.plan_count += 1
        state, lengths = eager_state(), [len(c) if _is_list(c) else 1 for c in values]
        starts, count = list(itertools.accumulate(lengths, initial=0)), sum(lengths)
        members, extras, written = list[ListMember](), list[Extra](), set[int]()
        results, left, is_repeatable = list[Result](), {}, True
        for n, member in enumerate(members_of(self.name, values)):
            if isinstance(planned := self._member(state, member, options), Refusal):
                left[n] = planned
                results.append(None)
                continue
            builder, plan = planned
            where = [start + n * _is_list(c) for start, c in zip(starts, values, strict=False)]
            where += range(count + len(extras), count + len(extras) + len(plan.extras))
            extras += renumbered(list(plan.extras), where)
            for call in builder.calls:
                members.append(
                    ListMember(call, builder.device, [where[n] for n, _ in call.operands])
                )
            written.update(where[n] for n in plan.written)
            results.append(renumbered(plan.result, where))
            is_repeatable &= builder.is_repeatable
        parts = tuple(extras), tuple(sorted(written)), members, results
        replay = _ListReplay(list_plan(self.name, count, *parts, is_loop=True))
        if not left:
            return replay, is_repeatable
        first = next(iter(left.values()))
        return _Partial(first.kind, first.reason, replay, left), is_repeatable

    def _member(
        self, state: Hashable, values: Values, options: Values
    ) -> tuple[MemberBuilder, Plan] | Refusal:
        if known := self.members.get(key := (state, options, *map(guard_of, values))):
            return known
        try:
            builder = MemberBuilder(self.name, tuple(values), True)
            plan = self.op.build(builder, options)
            types = (parameter.type for call in builder.calls for _, parameter in call.operands)
            require(all(isinstance(type_, str) for type_ in types), "complex number")
        except Unsupported as refusal:
            return self.members.keep(key, Refusal(type(refusal), str(refusal)), len(values))
        builder.values = ()  # a cache must keep no tensor alive
        planned = builder, plan
        return self.members.keep(key, planned, len(values)) if builder.is_repeatable else planned
