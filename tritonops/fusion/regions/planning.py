"""From a tape and one call's layouts to plans, for its results and for their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...compiler.ir.graph import Graph, Kept, Load, Result
from ...compiler.ir.kernel import Matmul
from ...compiler.ir.tensors import View
from ...compiler.passes.tape import Cut, Tape
from ...compiler.passes.tracing import RESULT, Trace
from ...compiler.schedule.builder import KernelCall, PlanBuilder
from ...compiler.schedule.planner import Planner, arguments_of
from ...compiler.schedule.sizing import GraphArgument
from ...dispatch.outs import as_outs
from ...refusals import Unsupported, require
from ...runtime.plan import Plan, Values
from ...strides import dimension_order
from .traces import Traces

OVERWRITE = -2  # among the wanted gradients, it lets the first value's take that value's place


class Scheduled(NamedTuple):
    planner: Planner
    calls: list[KernelCall | Matmul]
    results: Sequence[View | None]


class TapePlanner:
    def __init__(self, tape: Tape, name: str) -> None:
        self.tape, self.name, self.traces = tape, name, Traces(tape, name)

    def options(self, values: Values) -> tuple[str, ...]:
        """What a plan depends on, and `guard_of` does not tell."""
        return tuple([repr(values[n]) for n in self.traces.exact])

    def plan(self, builder: PlanBuilder, *options: str) -> Plan:
        """For a direct call, whose values past the tape's are `out=` tensors."""
        planner, results = self._planner(builder)
        if outs := builder.values[self.tape.count :]:
            as_outs(self.name, outs, len(results))
        views = builder.results(self.tape.count, [planner.layout(result) for result in results])
        builder.is_repeatable &= options == self.options(builder.values)
        return builder.plan(planner.calls(results, views), *views)

    def plan_forward(self, builder: PlanBuilder, *targets: int) -> Plan:
        planner, calls, views = self.scheduled(builder, targets)
        return _returning(builder.plan(calls), [*views, *planner.kept])

    def plan_backward(self, builder: PlanBuilder, *wanted: int) -> Plan:
        given = arguments_of(builder, len(builder.values))
        _, calls, views = self.scheduled_backward(builder, given, wanted)
        require(RESULT not in wanted or len(calls) == 1, "several launches")
        return _returning(builder.plan(calls), views)

    def scheduled(self, builder: PlanBuilder, targets: Sequence[int] = ()) -> Scheduled:
        """Values past the tape's give the first results' layouts, or else all are stored.

        `targets` has for each of those the input that it overwrites, or -1.
        """
        planner, results = self._planner(builder)
        layouts = builder.guarded_specs[self.tape.count :] or list(map(planner.layout, results))
        results = results[: len(layouts)]
        require(all(x.device == builder.device for x in results), "a result on another device")
        views = [
            builder.destination(target, "input")
            if target >= 0
            else builder.allocate(layout.dtype, layout.shape, layout.strides)
            for layout, target in zip(layouts, targets or [-1] * len(layouts), strict=True)
        ]
        has_backward = any(self.tape.differentiable)
        keeps = self._worth_keeping(builder.specs, planner.graph) if has_backward else []
        return Scheduled(planner, planner.calls(results, views, keeps), views)

    def scheduled_backward(
        self, builder: PlanBuilder, given: Sequence[GraphArgument], options: Sequence[int]
    ) -> Scheduled:
        wanted = tuple(n for n in options if n != OVERWRITE)
        count = self.tape.count + len(self.tape.results)
        graph, sizes = self._graph(builder, tuple(given[self.tape.count : count]), wanted)
        planner = Planner(builder, graph, [*given[:count], *sizes], given[count:])
        made, views = dict[Result, View](), list[View | None]()
        for n, result in zip(wanted, graph.results, strict=True):
            if result is None:
                views.append(None)
                continue
            if isinstance(node := graph.nodes[result.value.value_index], Load):
                views.append(replace(result.value, value_index=node.argument))  # it passes through
                continue
            input = given[n] if 0 <= n < len(self.tape.kinds) else None
            if result.order is not None and isinstance(input, View):  # which spares autograd a copy
                result = result._replace(order=dimension_order(input.shape, input.strides))
            if OVERWRITE in options and n == 0 and graph.results.count(graph.results[0]) == 1:
                made[result] = builder.destination(0, "input")
            if result not in made:
                layout = planner.layout(result)
                made[result] = builder.allocate(layout.dtype, layout.shape, layout.strides)
            views.append(made[result])
        return Scheduled(planner, planner.calls(list(made), list(made.values())), views)

    def trace(self, specs: Values, grads: Values = (), wanted: tuple[int, ...] = ()) -> Trace:
        count = len(self.tape.kinds)
        cuts = [Cut(self.tape.results[n - count]) for n in wanted if n >= count]
        return self.traces.find(specs[: self.tape.count], grads, wanted, cuts)

    def whole_backward(self, specs: Values) -> Trace:
        """From all results to all inputs that have gradients."""
        wanted = tuple(n for n, kind in enumerate(self.tape.kinds) if kind.requires_grad)
        grads = tuple(has_gradient or None for has_gradient in self.tape.differentiable)
        return self.trace(specs, grads, wanted)

    def _graph(
        self, builder: PlanBuilder, grads: Values = (), wanted: tuple[int, ...] = ()
    ) -> tuple[Graph, Values]:
        """And its sizes."""
        try:
            trace = self.trace(builder.specs, grads, wanted)
        except Unsupported:
            for n in range(len(self.tape.kinds), self.tape.count):  # it may be their fault
                builder.pin(n)
            raise
        for n in trace.pinned:
            builder.pin(n)
        sizes = trace.sizes_for(builder.guarded_specs[: self.tape.count])
        assert sizes is not None
        return trace.graph, sizes

    def _planner(self, builder: PlanBuilder) -> tuple[Planner, list[Result]]:
        graph, sizes = self._graph(builder)
        planner = Planner(builder, graph, [*arguments_of(builder, self.tape.count), *sizes])
        return planner, [result for result in graph.results if result]

    def _worth_keeping(self, specs: Values, forward: Graph) -> Sequence[int]:
        """Of the costly nodes. A reduction is small, and not worth a trace to find that out."""
        if not forward.has(Kept):
            return forward.costly
        try:
            backward = self.whole_backward(specs).graph
        except Unsupported:
            return []
        needed = backward.needed(backward.result_nodes, backward.costly[: len(forward.costly)])
        return [
            n for n, twin in zip(forward.costly, backward.costly, strict=False) if twin in needed
        ]


def _returning(plan: Plan, views: Sequence[View | None]) -> Plan:
    return replace(plan, result=tuple(view.value_index if view else None for view in views))
