"""A program of gradients, as an op.

Its values are the forward call's, its results' gradients, and what it kept: a key and reductions.
Its options are whether the first value may be overwritten, and then the program's sizes.
"""

import functools
import sys
from dataclasses import replace
from typing import Any

from ..dispatch.op import Op
from ..planning.builder import PlanBuilder
from ..planning.operands import View
from ..planning.refusals import require
from ..runtime.plan import Plan, Values
from ..strides import dimension_order
from .compiler.program import Load, Program, Result
from .compiler.tracing import RESULT
from .schedule.planner import Planner, arguments_of


@functools.lru_cache(maxsize=1024)
def backward_op(name: str, program: Program, count: int, wanted: Values) -> Op:
    """`count` is of the values and gradients. It gives None where no kernel covers a call."""

    def plan(builder: PlanBuilder, overwrites_first: bool, *sizes: int) -> Plan:
        given = arguments_of(builder, len(builder.values))
        planner, made, places = planned(
            builder, program, given, count, wanted, sizes, overwrites_first
        )
        works = planner.works([*made], [*made.values()])
        require(RESULT not in wanted or len(works) == 1, "several launches")
        return replace(builder.plan(works), result=places)

    return Op(name, plan, lambda *_: None, inputs=sys.maxsize)


def planned(
    builder: PlanBuilder,
    program: Program,
    given: list[Any],
    count: int,
    wanted: Values,
    sizes: Values,
    overwrites_first: bool = False,
) -> tuple[Planner, dict[Result, View], Any]:
    """And the gradients that need a kernel, and where among the values each wanted one is."""
    key = given[count : count + 2] or [None, None]
    planner = Planner(builder, program, [*given[:count], *key, *sizes], given[count + 2 :])
    made, places = dict[Result, View](), list[int | None]()
    for n, result in zip(wanted, program.results, strict=True):
        if result is None:
            places.append(None)
            continue
        if isinstance(step := program.steps[result.value.value_index], Load):
            places.append(step.argument)
            continue
        if result.order is not None and n != RESULT and given[n]:  # which spares autograd a copy
            result = result._replace(order=dimension_order(given[n].shape, given[n].strides))
        if overwrites_first and not n and program.results.count(program.results[0]) == 1:
            made[result] = builder.destination(0, "input")
        if result not in made:
            layout = planner.layout(result)
            made[result] = builder.allocate(layout.dtype, layout.shape, layout.strides)
        places.append(made[result].value_index)
    return planner, made, (*places,)
