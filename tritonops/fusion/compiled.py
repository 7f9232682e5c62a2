"""A tape's traces, and its plans forward and backward."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..launcher.cache import Bounded, Plans, Refusal
from ..launcher.call import Call, Unsupported, pick, require
from ..launcher.facts import describe, exactly
from ..launcher.foreach import Foreach
from ..launcher.operands import Number, View
from ..launcher.outs import as_outs
from ..launcher.plan import Plan, Values
from ..launcher.pointwise import require_castable
from .fakes import Example
from .planner import Planner, Target, pieces_of
from .program import Load, Program
from .sums import stages, summed, unsummed
from .tape import Tape
from .tracing import Request, Trace, trace


class CompiledTape:
    """The tape may take its first values in `pieces`, and give results that are `joined` in one."""

    def __init__(
        self,
        tape: Tape,
        name: str,
        on_trace: Callable[[], None],
        pieces: Sequence[int],
        joined: int,
    ) -> None:
        self.tape, self.name, self.on_trace = tape, name, on_trace
        self.pieces, self.joined = pieces, joined
        self.is_differentiable = any(tape.differentiable)
        self.forward = Plans(name, self._plan)
        self.lists = Foreach(self.forward)
        self.pinned: list[int] = []  # the numbers that have counted by value in any trace
        self.traces: Bounded[Trace | str] = Bounded()
        self.accepted: Bounded[Trace] = Bounded()
        self.backwards: Bounded[_Backward | None] = Bounded()

    def options(self, values: Values) -> tuple[Any, ...]:
        """What a trace depends on, and `describe` does not tell."""
        shift = sum(self.pieces) - len(self.pieces)
        return len(values), *[exactly(values[n - shift]) for n in self.pinned]

    def play(self, values: Values) -> list[Tensor]:
        results = self.tape.play(cut(values, self.pieces))
        return [torch.cat(results, -1)] if self.joined > 1 else results

    def _plan(self, call: Call, count: int, *pinned: Any) -> Plan:
        values = call.values[:count]
        found = self._trace(values, (), ())
        call.is_repeatable = pinned == self.options(values)[1:]
        facts = id(found), *(describe(value) for value in values if not isinstance(value, Tensor))
        if facts not in self.accepted:
            found.require_accepted(cut(values, self.pieces))
            self.accepted.keep(facts, found, 1)
        planner = _planner(call, found.program, [*self.pieces, *[1] * count][:count])
        results = iter(found.program.results)
        targets = [planner.target(group) for group in zip(*[results] * self.joined, strict=True)]
        if outs := call.values[count:]:
            as_outs(self.name, outs, len(targets))
            require(len({target.shape for target in targets}) == 1, "results of several shapes")
            for target, out in zip(targets, outs, strict=True):
                require_castable(self.name, target.dtype, out.dtype)
        views = [
            call.out(count + n, shape, strides) if outs else call.allocate(dtype, shape, strides)
            for n, (_, dtype, shape, strides) in enumerate(targets)
        ]
        return call.plan(planner.works(targets, views), *views)

    def gradients(self, values: Values, grads: Values, wanted: tuple[int, ...]) -> Values | None:
        """For the `wanted` values, or None if no kernel covers this."""
        layouts = [(v.shape, v.stride()) if isinstance(v, Tensor) else None for v in values]
        key = wanted, self.options(values), *layouts, *(grad is None for grad in grads)
        if (backward := self.backwards.get(key, key)) is key:
            backward = self._backward(values, grads, wanted)
            self.backwards.keep((wanted, self.options(values), *key[2:]), backward, len(values))
        return backward and backward(values + grads)  # type: ignore[operator,return-value]

    def _backward(self, values: Values, grads: Values, wanted: Values) -> "_Backward | None":
        counts = [
            *self.pieces,
            *[1] * (len(values) - len(self.pieces)),
            *[self.joined] * len(grads),
        ]
        starts = [*itertools.accumulate(counts, initial=0)]
        pieces = tuple(n for value in wanted for n in range(starts[value], starts[value + 1]))
        try:
            found = self._trace(values, grads, pieces)
            return _Backward.of(self.name, found.program, (*counts,), wanted)
        except Unsupported:
            return None

    def _trace(self, values: Values, grads: Values, wanted: tuple[int, ...]) -> Trace:
        examples, of_grads = (
            tuple(Example.of(x) if isinstance(x, Tensor) else x for x in cut(each, pieces))
            for each, pieces in [(values, self.pieces), (grads, [self.joined] * len(grads))]
        )
        inputs = examples[: len(self.tape.kinds)]

        def key(by_layout: bool) -> Hashable:
            layouts = inputs if by_layout else _pattern(*(example.shape for example in inputs))
            return wanted, self.options(values), layouts, *(grad is None for grad in grads)

        found = self.traces.get(key(False)) or self.traces.get(key(True))
        if found is None:
            self.on_trace()
            try:
                found = trace(
                    self.name, Request(self.tape, examples, of_grads, wanted), self.pinned
                )
                self.pinned = sorted({*self.pinned, *found.pinned})
            except Unsupported as refusal:
                found = str(refusal)
                # It may be the numbers' fault, and other numbers must be tried afresh.
                self.pinned = [*range(len(inputs), len(examples))]
            self.traces.keep(key(isinstance(found, str) or found.reads_layout), found, 1)
        if isinstance(found, str):
            raise Unsupported(found)
        return found


def cut(values: Values, pieces: Sequence[int]) -> Values:
    """With each of the first values in that many pieces."""
    pairs = zip(values, pieces, strict=False)
    first = (piece for value, n in pairs for piece in (value.chunk(n, -1) if n > 1 else [value]))
    return *first, *values[len(pieces) :]


def _pattern(*shapes: tuple[int, ...]) -> Hashable:
    """Which dimensions of which shapes are broadcast."""
    rank = max(map(len, shapes))
    columns = [{shape[-n] for shape in shapes if len(shape) >= n} for n in range(rank, 0, -1)]
    if any(len(sizes - {1}) > 1 or 0 in sizes for sizes in columns):
        return shapes
    return tuple(
        tuple(size < max(sizes) for size, sizes in zip(shape[::-1], columns[::-1], strict=False))
        for shape in shapes
    )


def _planner(call: Call, program: Program, pieces: Sequence[int]) -> Planner:
    arguments: list[Any] = []
    for n, count in enumerate(pieces):
        operand: View | Number | None = None
        if call.values[n] is not None:
            operand = call.operand(n, "argument")
        arguments += pieces_of(operand, count) if isinstance(operand, View) else [operand] * count
    return Planner(call, program, arguments)


class _Backward:
    """Launches, with PyTorch's sums between them."""

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(name: str, program: Program, pieces: Values, wanted: Values) -> "_Backward":
        return _Backward(name, program, pieces, wanted)

    def __init__(self, name: str, program: Program, pieces: Values, wanted: Values) -> None:
        self.pieces = pieces
        if max(pieces) == 1:
            self.stages, self.places = stages(program, len(pieces))
            self.groups = [[1] * len(stage.sums) for stage in self.stages]
        else:
            # Whole gradients come from one launch, and autograd sums them.
            self.stages, self.groups = [unsummed(program)], [[pieces[n] for n in wanted]]
            self.places = [*range(len(pieces), len(pieces) + len(wanted))]
        self.plans = Plans(name, self._plan)

    def __call__(self, values: Values) -> Values | None:
        for n, stage in enumerate(self.stages):
            plan = self.plans.find(values, (n,))
            if isinstance(plan, Refusal):  # as in a double backward
                return None
            pairs = zip(plan(values), stage.sums, strict=False)
            values += (*[x if how is None else summed(x, how.dims, how.rank) for x, how in pairs],)
        return (*[None if place is None else values[place] for place in self.places],)

    def _plan(self, call: Call, stage: int) -> Plan:
        program = self.stages[stage].program
        planner = _planner(
            call, program, [*self.pieces, *[1] * len(call.values)][: len(call.values)]
        )
        results: Any = iter(program.results)
        made, positions = dict[Target, View](), []
        for count in self.groups[stage]:
            target = planner.target([next(results) for _ in range(count)])
            given = planner.values[target.steps[0]]
            if count == 1 and isinstance(program.steps[target.steps[0]], Load):
                positions.append(given.position)
                continue
            if target not in made:
                made[target] = call.allocate(*target[1:])
            positions.append(made[target].position)
        plan = call.plan(planner.works([*made], [*made.values()]))
        plan.result = pick(positions)
        return plan
