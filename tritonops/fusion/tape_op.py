"""A tape's traces, and its plans forward and backward."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.cache import Bounded
from ..dispatch.facts import describe
from ..dispatch.foreach import Foreach
from ..dispatch.gradients import Derivative
from ..dispatch.op import Op
from ..dispatch.outs import as_outs
from ..planning.builder import PlanBuilder
from ..planning.operands import View
from ..planning.refusals import Unsupported, require
from ..runtime.plan import Plan, Values
from .capture.fakes import Example
from .capture.tape import Tape
from .compiler.backward import StagedBackward
from .compiler.planner import planner_for
from .compiler.tracing import Request, Trace, gradients, trace


class TapeOp(Op):
    """The tape may take its first values in `pieces`, and give results that are `joined` in one."""

    def __init__(
        self,
        tape: Tape,
        name: str,
        on_trace: Callable[[], None],
        pieces: Sequence[int],
        joined: int,
    ) -> None:
        self.shift = sum(pieces) - len(pieces)  # from its own values to the tape's
        inputs = (
            len(tape.kinds) - self.shift + sum(entry.literals.count(None) for entry in tape.entries)
        )
        super().__init__(
            name, self._plan, self._play, _Recomputed(self, tape, bool(pieces)), inputs
        )
        self.tape, self.on_trace = tape, on_trace
        self.pieces, self.joined = pieces, joined
        self.is_differentiable = any(tape.differentiable)
        self.foreach = Foreach(self)
        self.pinned: list[int] = []  # the numbers that have counted by value in any trace
        self.traces: Bounded[Trace | str] = Bounded()
        self.accepted: Bounded[Trace] = Bounded()
        self.backwards: Bounded[StagedBackward | None] = Bounded()

    def options(self, values: Values) -> tuple[Any, ...]:
        """What a trace depends on, and `describe` does not tell."""
        return (*[repr(values[n - self.shift]) for n in self.pinned],)

    def play(self, values: Values) -> list[Tensor]:
        results = self.tape.play(cut(values, self.pieces))
        return [torch.cat(results, -1)] if self.joined > 1 else results

    def _play(self, values: Values, options: Values) -> Any:
        results = self.play(values)
        return (*results,) if len(results) > 1 else results[0]

    def _plan(self, builder: PlanBuilder, *pinned: str) -> Plan:
        values = builder.values[: (count := self.inputs or 0)]
        found = self._trace(values, (), ())
        builder.is_repeatable = pinned == self.options(values)
        facts = id(found), *(describe(value) for value in values if not isinstance(value, Tensor))
        if facts not in self.accepted:
            found.require_accepted(cut(values, self.pieces))
            self.accepted.keep(facts, found, 1)
        planner = planner_for(builder, found.program, [*self.pieces, *[1] * count][:count])
        results = iter(found.program.results)
        targets = [planner.target(group) for group in zip(*[results] * self.joined, strict=True)]
        if outs := builder.values[count:]:
            as_outs(self.name, outs, len(targets))
            require(len({target.shape for target in targets}) == 1, "results of several shapes")
        views = builder.results(count, [View(-1, *target[1:]) for target in targets])
        return builder.plan(planner.works(targets, views), *views)

    def gradients(self, values: Values, grads: Values, wanted: tuple[int, ...]) -> Values | None:
        """For the `wanted` values, or None if no kernel covers this."""
        layouts = [(v.shape, v.stride()) if isinstance(v, Tensor) else None for v in values]
        key = wanted, self.options(values), *layouts, *(grad is None for grad in grads)
        if (backward := self.backwards.get(key, key)) is key:
            backward = self._backward(values, grads, wanted)
            self.backwards.keep((wanted, self.options(values), *key[2:]), backward, len(values))
        return backward and backward(values + grads)  # type: ignore[operator,return-value]

    def _backward(self, values: Values, grads: Values, wanted: Values) -> "StagedBackward | None":
        counts = [
            *self.pieces,
            *[1] * (len(values) - len(self.pieces)),
            *[self.joined] * len(grads),
        ]
        starts = [*itertools.accumulate(counts, initial=0)]
        pieces = tuple(n for value in wanted for n in range(starts[value], starts[value + 1]))
        try:
            found = self._trace(values, grads, pieces)
            return StagedBackward.of(self.name, found.program, (*counts,), wanted)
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


class _Recomputed(Derivative):
    """Backward recomputes from the tape, so only the inputs are saved."""

    def __init__(self, op: TapeOp, tape: Tape, fills_grads: bool) -> None:
        self.op, self.fills_grads = op, fills_grads
        self.differentiable = () if all(tape.differentiable) else tape.differentiable

    def backward(self, values: Values, options: Values, grads: Values, wanted: Values) -> Any:
        if (found := self.op.gradients(values, grads, wanted)) is not None:
            return found
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that this stops at the inputs even if one was computed from another.
            values = tuple(x.view_as(x) if n in wanted else x for n, x in enumerate(values))
            results = self.op.play(values)
        return gradients(results, grads, [values[n] for n in wanted], is_differentiated)
