"""A program of gradients, run: launches, with PyTorch's sums between them."""

import functools
import sys
from dataclasses import replace
from typing import Any

from ...dispatch.op import Op
from ...planning.builder import PlanBuilder
from ...planning.operands import View
from ...runtime.plan import Plan, Values
from .planner import Target, planner_for
from .program import Load, Program
from .sums import stages, summed, unsummed


class StagedBackward:
    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(name: str, program: Program, pieces: Values, wanted: Values) -> "StagedBackward":
        return StagedBackward(name, program, pieces, wanted)

    def __init__(self, name: str, program: Program, pieces: Values, wanted: Values) -> None:
        self.pieces = pieces
        if max(pieces) == 1:
            self.stages, self.places = stages(program, len(pieces))
            self.groups = [[1] * len(stage.sums) for stage in self.stages]
        else:
            # Whole gradients come from one launch, and autograd sums them.
            self.stages, self.groups = [unsummed(program)], [[pieces[n] for n in wanted]]
            self.places = [*range(len(pieces), len(pieces) + len(wanted))]
        self.op = Op(name, self._plan, lambda *_: None, inputs=sys.maxsize)

    def __call__(self, values: Values) -> Values | None:
        for n, stage in enumerate(self.stages):
            if (results := self.op(values, (n,))) is None:  # as in a double backward
                return None
            pairs = zip(results, stage.sums, strict=False)
            values += (*[x if how is None else summed(x, how.dims, how.rank) for x, how in pairs],)
        return (*[None if place is None else values[place] for place in self.places],)

    def _plan(self, builder: PlanBuilder, stage: int) -> Plan:
        program = self.stages[stage].program
        planner = planner_for(
            builder, program, [*self.pieces, *[1] * len(builder.values)][: len(builder.values)]
        )
        results: Any = iter(program.results)
        made, positions = dict[Target, View](), []
        for count in self.groups[stage]:
            target = planner.target([next(results) for _ in range(count)])
            given = planner.values[target.steps[0]]
            if count == 1 and isinstance(program.steps[target.steps[0]], Load):
                positions.append(given.value_index)
                continue
            if target not in made:
                made[target] = builder.allocate(*target[1:])
            positions.append(made[target].value_index)
        plan = builder.plan(planner.works([*made], [*made.values()]))
        return replace(plan, result=(*positions,))
