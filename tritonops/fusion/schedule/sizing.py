"""A program at one call's sizes: each step's layout, and the buffers between its kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...planning.operands import Number, View
from ...planning.pointwise import result_layout
from ...planning.promotion import is_narrow
from ...strides import channels_last_strides, contiguous_strides, dense_strides, dimension_order
from ..compiler import views
from ..compiler.program import (
    Apply,
    Checked,
    Gathered,
    Joined,
    Literal,
    Load,
    Position,
    Program,
    Reduced,
    Reshaped,
    Step,
    Viewed,
    sources_of,
)
from .tasks import Share

# Of one kernel, in additions. Compilers take more than linear time, so a longer program is cut up.
WEIGHT_LIMIT = 200


class Buffer(NamedTuple):
    """Memory for a step's value or, given a `share`, for a reduction's partial results."""

    step: int
    view: View
    share: Share | None = None


class Sized:
    def __init__(self, name: str, program: Program, arguments: Sequence[Any]) -> None:
        """An argument is a `View`, a `Number`, or an `int` for a size."""
        self.name, self.program, self.arguments = name, program, arguments
        self.steps: list[Step] = []
        self.values: list[View | Number] = []  # only those in `stored` have memory
        self.stored: dict[int, View] = {}
        self.mappings: dict[int, views.Mapping] = {}
        self.buffers: dict[int, Buffer] = {}  # by their negative indices
        self._buffered: dict[Any, View] = {}
        self._interned: dict[Apply, int] = {}
        self.runs: dict[int, int] = {}
        for step in program.steps:
            self.add(step)

    def add(self, step: Step) -> int:
        n = len(self.steps)
        self.steps.append(step)
        self.values.append(value := self._layout(n, step))
        if isinstance(step, Load) and isinstance(value, View):
            self.stored[n] = value
        return n

    def intern(self, step: Apply) -> int:
        """A step that only tasks use, and that has no layout."""
        if step not in self._interned:
            self._interned[step] = self.add(Literal(0, "", -1))
            self.steps[-1] = step
        return self._interned[step]

    def size(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return (*map(self.size, value),)
        return self.arguments[value.argument] if isinstance(value, Load) else value

    def _layout(self, n: int, step: Step) -> View | Number:
        if isinstance(step, Load):
            given = self.arguments[step.argument]
            return given if isinstance(given, View | Number) else Number(-1, torch.int64)
        if isinstance(step, Literal):
            return Number(-1, torch.int64)
        if isinstance(step, Apply):
            operands = [self.values[x.value_index] for x in (*step.like, *step.operands)]
            shape, strides = result_layout(self.name, [x for x in operands if x.shape] or operands)
            if step.memory_format == torch.contiguous_format:
                strides = contiguous_strides(shape)
            elif step.memory_format != torch.preserve_format:
                strides = channels_last_strides(shape)
            return View(-1, step.dtype, shape, strides)
        if isinstance(step, Position):
            return _contiguous(torch.int64, self.size(step.shape))
        first, *others = (self.values[source] for source in sources_of(step))
        dtype = (step.sources[0] if isinstance(step, Joined) else step.source).dtype
        sizes = [*first.shape]
        if isinstance(step, Viewed):
            self.mappings[n] = mapping = step.rule(first.shape, *self.size(step.arguments))
            steps = (dim.steps.items() for dim in mapping.dims)
            strides = (*[sum(first.strides[d] * abs(by) for d, by in each) for each in steps],)
            return View(-1, dtype, (*[dim.size for dim in mapping.dims],), strides)
        if isinstance(step, Reshaped):
            known = math.prod(size for size in self.size(step.shape) if size != -1)
            rest = math.prod(sizes) // max(known, 1)
            return _contiguous(dtype, [rest if s == -1 else s for s in self.size(step.shape)])
        if isinstance(step, Gathered):
            return _contiguous(dtype, others[0].shape)
        if isinstance(step, Checked):
            return View(-1, dtype, first.shape, first.strides)
        if isinstance(step, Joined):
            sizes[step.dim] += sum(other.shape[step.dim] for other in others)
        else:
            assert isinstance(step, Reduced)
            sizes = [1 if dim in step.dims else size for dim, size in enumerate(sizes)]
        order = dimension_order(first.shape, first.strides)
        return View(-1, dtype, (*sizes,), dense_strides(sizes, order))

    def buffer(self, n: int, is_contiguous: bool = False, share: Share | None = None) -> View:
        if (key := (n, is_contiguous, share)) not in self._buffered:
            value, index = self.values[n], -2 - len(self.buffers)
            shape, order = value.shape, dimension_order(value.shape, value.strides)
            strides = contiguous_strides(shape) if is_contiguous else dense_strides(shape, order)
            if share:
                step: Any = self.steps[n]
                length = math.prod(self.values[step.source.value_index].shape) // math.prod(shape)
                shape, strides = (-(-length // share.length), *shape), (math.prod(shape), *strides)
            dtype = torch.float32 if is_narrow(value.dtype) else value.dtype
            self._buffered[key] = View(index, dtype, shape, strides)
            self.buffers[index] = Buffer(n, self._buffered[key], share)
        return self._buffered[key]

    def cut_into_runs(self, results: Sequence[int]) -> None:
        """A kernel computes the steps of one run, and reads what it needs of earlier ones."""
        run, weight = 0, 0
        for n in self.program.needed(results, self.stored):
            step = self.steps[n]
            if n not in self.stored and not isinstance(step, Load | Literal | Position):
                own = step.function.weight if isinstance(step, Apply) else 1
                if weight and weight + own > WEIGHT_LIMIT:
                    run, weight = run + 1, 0
                weight += own
                self.runs[n] = run


def _contiguous(dtype: torch.dtype, shape: Sequence[int]) -> View:
    return View(-1, dtype, (*shape,), contiguous_strides(shape))
