"""Plan a program's launches: one, unless its results differ in shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..launcher.call import Call, Work, require
from ..launcher.operands import Number, View
from ..launcher.pointwise import Output, pointwise_work, result_layout
from ..strides import channels_last_strides, contiguous_strides, dense_strides
from .program import Apply, Literal, Load, Program, Result
from .source import scalar_function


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
    def __init__(self, call: Call, program: Program, arguments: Sequence[View | Number]) -> None:
        self.call, self.program = call, program
        self.values: list[View | Number] = []  # each step's layout
        for step in program.steps:
            if isinstance(step, Load):
                self.values.append(arguments[step.argument])
            elif isinstance(step, Literal):
                self.values.append(Number(-1, torch.int64))
            else:
                self.values.append(self._layout(step))

    def _layout(self, step: Apply) -> View:
        operands = [self.values[x.position] for x in (*step.like, *step.operands)]
        shape, strides = result_layout(self.call.name, [x for x in operands if x.shape] or operands)
        if step.memory_format == torch.contiguous_format:
            strides = contiguous_strides(shape)
        elif step.memory_format != torch.preserve_format:
            strides = channels_last_strides(shape)
        return View(-1, step.dtype, shape, strides)

    def target(self, results: Sequence[Result]) -> Target:
        value, device, order = results[0]
        require(device == self.call.device, "a result on another device")
        layouts = [self.values[result.value.position] for result in results]
        shape, strides = result_layout(self.call.name, layouts)
        if len(results) > 1:
            shape = (*shape[:-1], shape[-1] * len(results))
            order = tuple(sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)))
        steps = tuple(result.value.position for result in results)
        return Target(steps, value.dtype, shape, dense_strides(shape, order) if order else strides)

    def works(self, targets: Sequence[Target], views: Sequence[View]) -> list[Work]:
        by_shape: dict[tuple[int, ...], list[tuple[int, View, torch.dtype]]] = {}
        for (steps, dtype, *_), view in zip(targets, views, strict=True):
            for step, piece in zip(steps, pieces_of(view, len(steps)), strict=True):
                by_shape.setdefault(piece.shape, []).append((step, piece, dtype))
        works = []
        for group in by_shape.values():
            function, parameters = scalar_function(self.program, [step for step, *_ in group])
            outputs = [Output(piece, dtype, n) for n, (_, piece, dtype) in enumerate(group)]
            works += pointwise_work(
                self.call, function, [*map(self._input, parameters)], outputs, None
            )
        return works

    def _input(self, n: int) -> View | Number:
        step = self.program.steps[n]
        return self.call.constant(step.value) if isinstance(step, Literal) else self.values[n]
