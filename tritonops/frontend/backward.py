"""A graph of gradients, as an op.

Its values are the forward call's, its results' gradients, and what it kept: a key and costly nodes.
Its options are whether the first value may be overwritten, and then the graph's sizes.
"""

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..dispatch.op import Op
from ..ir.graph import Graph, Load, Result
from ..ir.kernel import Matmul
from ..ir.tensors import View
from ..passes.tracing import RESULT
from ..refusals import require
from ..runtime.plan import Plan
from ..schedule.builder import KernelCall, PlanBuilder
from ..schedule.planner import Planner, arguments_of
from ..schedule.sizing import GraphArgument
from ..strides import dimension_order


class ScheduledBackward(NamedTuple):
    planner: Planner
    calls: list[KernelCall | Matmul]
    places: tuple[int | None, ...]  # of each wanted gradient, among the plan's values


@functools.lru_cache(maxsize=1024)
def backward_op(name: str, graph: Graph, count: int, wanted: tuple[int, ...]) -> Op:
    """`count` is of the values and gradients. It gives None where no kernel covers a call."""

    def plan(builder: PlanBuilder, overwrites_first: bool, *sizes: int) -> Plan:
        given = arguments_of(builder, len(builder.values))
        _, calls, places = scheduled_backward(
            builder, graph, given, count, wanted, sizes, overwrites_first
        )
        require(RESULT not in wanted or len(calls) == 1, "several launches")
        return replace(builder.plan(calls), result=places)

    return Op(name, plan, lambda *_: None, inputs=sys.maxsize)


def scheduled_backward(
    builder: PlanBuilder,
    graph: Graph,
    given: Sequence[GraphArgument],
    count: int,
    wanted: Sequence[int],
    sizes: Sequence[int],
    overwrites_first: bool = False,
) -> ScheduledBackward:
    key = given[count : count + 2] or [None, None]
    planner = Planner(builder, graph, [*given[:count], *key, *sizes], given[count + 2 :])
    made, places = dict[Result, View](), list[int | None]()
    for n, result in zip(wanted, graph.results, strict=True):
        if result is None:
            places.append(None)
            continue
        if isinstance(node := graph.nodes[result.value.value_index], Load):
            places.append(node.argument)  # a gradient that passes through
            continue
        input = given[n] if n != RESULT else None
        if result.order is not None and isinstance(input, View):  # which spares autograd a copy
            result = result._replace(order=dimension_order(input.shape, input.strides))
        if overwrites_first and n == 0 and graph.results.count(graph.results[0]) == 1:
            made[result] = builder.destination(0, "input")
        if result not in made:
            layout = planner.layout(result)
            made[result] = builder.allocate(layout.dtype, layout.shape, layout.strides)
        places.append(made[result].value_index)
    return ScheduledBackward(planner, planner.calls(list(made), list(made.values())), tuple(places))
