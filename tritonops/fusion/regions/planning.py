"""From a region and one call's layouts to plans, for its results and for their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...capture.graph import Region
from ...compiler.ir.graph import Graph, Kept, Load, Result
from ...compiler.ir.kernel import Matmul
from ...compiler.ir.tensors import View
from ...compiler.passes.tracing import RESULT, Trace
from ...compiler.schedule.builder import KernelCall, PlanBuilder
from ...compiler.schedule.planner import Planner, arguments_of
from ...compiler.schedule.sizing import GraphArgument
from ...dispatch.outs import as_outs
from ...refusals import Unsupported, require
from ...runtime.plan import Plan, Values
from ...strides import dimension_order
from .traces import Traces

NEW_MEMORY = -1  # as a result's target: it overwrites no input


def overwriting(position: int) -> int:
    """Among the wanted gradients: that value is dead, and a gradient may take its memory.

    An input's memory goes to its own gradient. C++ has this formula too.
    """
    return RESULT - 1 - position


class Scheduled(NamedTuple):
    planner: Planner
    calls: list[KernelCall | Matmul]
    results: Sequence[View | None]


class RegionPlanner:
    def __init__(self, region: Region, name: str) -> None:
        self.region, self.name = region, name
        self.traces = Traces(region, name)

    def options(self, values: Values) -> tuple[str, ...]:
        """The scalars on whose exact values a plan depends."""
        return tuple([repr(values[n]) for n in self.traces.exact])

    def plan(self, builder: PlanBuilder, *options: str) -> Plan:
        """For a direct call, whose values past the region's are `out=` tensors."""
        planner, results = self._forward_planner(builder)
        count = self.region.value_count
        if outs := builder.values[count:]:
            as_outs(self.name, outs, len(results))
        views = builder.results(count, [planner.layout(result) for result in results])
        builder.is_repeatable &= options == self.options(builder.values)
        return builder.plan(planner.calls(results, views), *views)

    def plan_forward(self, builder: PlanBuilder, *targets: int) -> Plan:
        planner, calls, views = self.schedule_forward(builder, targets)
        return _returning(builder.plan(calls), [*views, *planner.kept])

    def plan_backward(self, builder: PlanBuilder, *wanted: int) -> Plan:
        given = arguments_of(builder, len(builder.values))
        _, calls, views = self.schedule_backward(builder, given, wanted)
        require(RESULT not in wanted or len(calls) == 1, "several launches")
        return _returning(builder.plan(calls), views)

    def schedule_forward(self, builder: PlanBuilder, targets: Sequence[int] = ()) -> Scheduled:
        """Values past the region's are the layouts of the results to store. With none, all are.

        `targets` has for each of those the position of the input that it overwrites.
        """
        planner, results = self._forward_planner(builder)
        given_layouts = builder.guarded_specs[self.region.value_count :]
        layouts = given_layouts or list(map(planner.layout, results))
        results = results[: len(layouts)]
        require(all(x.device == builder.device for x in results), "a result on another device")
        views = list[View]()
        for layout, target in zip(layouts, targets or [NEW_MEMORY] * len(layouts), strict=True):
            if target == NEW_MEMORY:
                views.append(builder.allocate(layout.dtype, layout.shape, layout.strides))
            else:
                views.append(builder.destination(target, "input"))
        has_backward = any(self.region.differentiable)
        keeps = self._worth_keeping(builder.specs, planner.graph) if has_backward else []
        return Scheduled(planner, planner.calls(results, views, keeps), views)

    def schedule_backward(
        self, builder: PlanBuilder, given: Sequence[GraphArgument], options: Sequence[int]
    ) -> Scheduled:
        """`given` is as `backward_kernels` takes it, and `options` has the wanted gradients."""
        wanted = tuple(n for n in options if n >= RESULT)
        first_grad = self.region.value_count
        end = first_grad + len(self.region.results)
        graph, sizes = self._lowered(builder, tuple(given[first_grad:end]), wanted)
        planner = Planner(builder, graph, [*given[:end], *sizes], given[end:])
        stored, views = dict[Result, View](), list[View | None]()
        spare = _spare_memory(graph, given, options, first_grad)
        for n, result in zip(wanted, graph.results, strict=True):
            is_alone = graph.results.count(result) == 1
            if result is None:
                views.append(None)
                continue
            node = graph.nodes[result.value.value_index]
            if isinstance(node, Load):  # a gradient that passes through unchanged, as a sum's does
                views.append(replace(result.value, value_index=node.argument))
                continue
            input = given[n] if 0 <= n < len(self.region.kinds) else None
            if result.order is not None and isinstance(input, View):  # which spares autograd a copy
                result = result._replace(order=dimension_order(input.shape, input.strides))
            if n >= 0 and overwriting(n) in options and is_alone:
                stored[result] = builder.destination(n, "input")
            if result not in stored:
                layout = planner.layout(result)
                stored[result] = _memory_for(builder, layout, spare)
            views.append(stored[result])
        return Scheduled(planner, planner.calls(list(stored), list(stored.values())), views)

    def trace(self, specs: Values, grads: Values = (), wanted: tuple[int, ...] = ()) -> Trace:
        return self.traces.find(specs[: self.region.value_count], grads, wanted)

    def trace_backward(self, specs: Values) -> Trace:
        """From all results to all inputs that have gradients."""
        wanted = tuple(n for n, kind in enumerate(self.region.kinds) if kind.requires_grad)
        grads = tuple(has_gradient or None for has_gradient in self.region.differentiable)
        return self.trace(specs, grads, wanted)

    def _lowered(
        self, builder: PlanBuilder, grads: Values = (), wanted: tuple[int, ...] = ()
    ) -> tuple[Graph, Values]:
        """The region in the IR, and the sizes that are its last arguments."""
        count = self.region.value_count
        try:
            trace = self.trace(builder.specs, grads, wanted)
        except Unsupported:
            for n in range(len(self.region.kinds), count):  # other scalars may yet succeed
                builder.pin(n)
            raise
        for n in trace.pinned:
            builder.pin(n)
        sizes = trace.sizes_for(builder.guarded_specs[:count])
        assert sizes is not None
        return trace.graph, sizes

    def _forward_planner(self, builder: PlanBuilder) -> tuple[Planner, list[Result]]:
        graph, sizes = self._lowered(builder)
        planner = Planner(builder, graph, [*arguments_of(builder, self.region.value_count), *sizes])
        return planner, [result for result in graph.results if result]

    def _worth_keeping(self, specs: Values, forward: Graph) -> Sequence[int]:
        """The costly nodes that backward needs. Reductions are small, so all of those are kept."""
        if not forward.has(Kept):
            return forward.costly
        try:
            backward = self.trace_backward(specs).graph
        except Unsupported:
            return []
        # Backward's graph begins by recomputing forward's costly nodes, in the same order.
        recomputed = backward.costly[: len(forward.costly)]
        needed = backward.needed(backward.result_nodes, recomputed)
        return [n for n, again in zip(forward.costly, recomputed, strict=False) if again in needed]


def _spare_memory(
    graph: Graph, given: Sequence[GraphArgument], options: Sequence[int], first_grad: int
) -> list[View]:
    """The dead ones among the incoming gradients and the saved results."""
    nodes = (graph.nodes[n] for n in graph.result_nodes)
    passed_on = {node.argument for node in nodes if isinstance(node, Load)}
    dead = (n for n in range(first_grad, len(given)) if overwriting(n) in options)
    return [view for n in dead if n not in passed_on and isinstance(view := given[n], View)]


def _memory_for(builder: PlanBuilder, layout: View, spare: list[View]) -> View:
    """It takes one out of `spare` if that is laid out alike."""
    for n, view in enumerate(spare):
        if (view.dtype, view.shape, view.strides) == (layout.dtype, layout.shape, layout.strides):
            return builder.destination(spare.pop(n).value_index, "input")
    return builder.allocate(layout.dtype, layout.shape, layout.strides)


def _returning(plan: Plan, views: Sequence[View | None]) -> Plan:
    return replace(plan, result=tuple(view.value_index if view else None for view in views))
