"""Plan a program's launches: one, unless its results differ in shape or it is very long."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...planning.builder import PlanBuilder, Work
from ...planning.operands import Number, View
from ...planning.pointwise import Output, pointwise_work, result_layout
from ...planning.promotion import is_narrow
from ...planning.refusals import require
from ...strides import channels_last_strides, contiguous_strides, dense_strides
from .program import Apply, Extent, Literal, Load, Program, Result, Sum
from .source import scalar_function

# Of one kernel, in additions. Compilers take more than linear time, so a longer program is cut up.
WEIGHT_LIMIT = 200


class Target(NamedTuple):
    """A tensor that takes some results, side by side along its last dimension."""

    steps: tuple[int, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def pieces_of(view: View, count: int) -> list[View]:
    """As `chunk(count, -1)`."""
    if count == 1:
        return [view]
    *outer, length = view.shape
    shape, step = (*outer, length // count), length // count * view.strides[-1]
    return [replace(view, shape=shape, start=n * step) for n in range(count)]


class Planner:
    def __init__(
        self, builder: PlanBuilder, program: Program, arguments: Sequence[View | Number]
    ) -> None:
        self.builder, self.program = builder, program
        self.values: list[View | Number] = []  # each step's layout
        self.stored: set[int] = set()  # the steps whose values an earlier launch has written
        self.users: dict[int, list[int]] = {}
        for n, step in enumerate(program.steps):
            if isinstance(step, Load):
                self.values.append(arguments[step.argument])
            elif isinstance(step, Literal | Sum):  # a sum is left only where nothing needs it
                self.values.append(Number(-1, torch.int64))
            elif isinstance(step, Extent):
                self.values.append(View(-1, torch.bool, step.shape, (0,) * len(step.shape)))
            else:
                self.values.append(self._layout(step))
                for operand in step.operands:
                    self.users.setdefault(operand.value_index, []).append(n)

    def _layout(self, step: Apply) -> View:
        operands = [self.values[x.value_index] for x in (*step.like, *step.operands)]
        shape, strides = result_layout(
            self.builder.name, [x for x in operands if x.shape] or operands
        )
        if step.memory_format == torch.contiguous_format:
            strides = contiguous_strides(shape)
        elif step.memory_format != torch.preserve_format:
            strides = channels_last_strides(shape)
        return View(-1, step.dtype, shape, strides)

    def target(self, results: Sequence[Result]) -> Target:
        value, device, order = results[0]
        require(device == self.builder.device, "a result on another device")
        layouts = [self.values[result.value.value_index] for result in results]
        shape, strides = result_layout(self.builder.name, layouts)
        if len(results) > 1:
            shape = (*shape[:-1], shape[-1] * len(results))
            order = tuple(sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)))
        steps = tuple(result.value.value_index for result in results)
        return Target(steps, value.dtype, shape, dense_strides(shape, order) if order else strides)

    def works(self, targets: Sequence[Target], views: Sequence[View]) -> list[Work]:
        outputs = [
            Output(piece, dtype, step)
            for (steps, dtype, *_), view in zip(targets, views, strict=True)
            for step, piece in zip(steps, pieces_of(view, len(steps)), strict=True)
        ]
        return [*self._ahead({output.result for output in outputs}), *self._launches(outputs)]

    def _ahead(self, results: set[int]) -> Iterator[Work]:
        """Store what the rest needs of a long program's beginning, until the rest is short."""
        needed, run, weight = self.program.needed(results), list[int](), 0
        pending = set(needed)
        for n in needed:
            if isinstance(step := self.program.steps[n], Apply):
                weight += step.function.weight
                if run and weight > WEIGHT_LIMIT:
                    require(not self.builder.is_list, "launches that must take turns")
                    live = [m for m in run if m in results or not pending.isdisjoint(self.users[m])]
                    yield from self._store(live)
                    run, weight = [], step.function.weight
                run.append(n)
            pending.remove(n)

    def _store(self, steps: Sequence[int]) -> list[Work]:
        outputs = []
        for n in steps:
            value = self.values[n]
            dtype = torch.float32 if is_narrow(value.dtype) else value.dtype
            outputs.append(
                Output(self.builder.allocate(dtype, value.shape, value.strides), dtype, n)
            )
        works = self._launches(outputs)
        for view, _, n in outputs:
            self.values[n] = view
        self.stored.update(steps)
        return works

    def _launches(self, outputs: Sequence[Output]) -> list[Work]:
        """Each output's `result` is a step."""
        by_shape: dict[tuple[int, ...], list[Output]] = {}
        for output in outputs:
            by_shape.setdefault(output.view.shape, []).append(output)
        works = []
        for group in by_shape.values():
            steps = [output.result for output in group]
            function, parameters = scalar_function(self.program, steps, self.stored)
            numbered = [output._replace(result=n) for n, output in enumerate(group)]
            inputs = [*map(self._input, parameters)]
            works += pointwise_work(self.builder, function, inputs, numbered, None)
        return works

    def _input(self, n: int) -> View | Number:
        step = self.program.steps[n]
        value = self.builder.constant(step.value) if isinstance(step, Literal) else self.values[n]
        if isinstance(value, View) or value.is_tensor:
            return value
        # In the float type that takes it, so that 2 and 2.5 share a kernel.
        users: Any = (self.program.steps[user] for user in self.users[n])
        dtypes = {user.arithmetic.of_operand(value).dtype for user in users}
        if value.dtype == torch.bool or not all(dtype.is_floating_point for dtype in dtypes):
            return value
        return replace(value, dtype=torch.float64 if torch.float64 in dtypes else torch.float32)


def planner_for(builder: PlanBuilder, program: Program, pieces: Sequence[int]) -> Planner:
    """Where the program takes each of the call's first values in that many pieces."""
    arguments: list[Any] = []
    for n, count in enumerate(pieces):
        operand: View | Number | None = None
        if builder.values[n] is not None:
            operand = builder.operand(n, "argument")
        arguments += pieces_of(operand, count) if isinstance(operand, View) else [operand] * count
    return Planner(builder, program, arguments)
