"""A tape's traces, and its plans forward and backward."""

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..dispatch.cache import Bounded
from ..dispatch.facts import describe
from ..dispatch.foreach import Foreach
from ..dispatch.gradients import Derivative
from ..dispatch.op import Op
from ..dispatch.outs import as_outs
from ..dispatch.stages import Backward, Edge, Gradients, attach
from ..planning.builder import PlanBuilder
from ..planning.operands import Number, View
from ..planning.refusals import Unsupported, require
from ..runtime.overlap import OverlapError
from ..runtime.plan import Draw, Keeping, Plan, Values
from ..runtime.replay import Replay
from ..runtime.router import Route
from .backward import backward_op
from .capture.fakes import Example
from .capture.tape import Cut, Tape
from .compiler import randomness
from .compiler.log import Decomposing
from .compiler.tracing import RESULT, Request, Trace, gradients, trace
from .feeding import Feeding, feeding_of
from .schedule.planner import Planner, arguments_of

PATH_LIMIT = 16  # traces that differ only in their guards
_SAVED = object()  # stands for a tensor that autograd keeps


class TapeOp(Op):
    def __init__(self, tape: Tape, name: str, on_trace: Callable[[], None]) -> None:
        self.count = len(tape.kinds) + sum(entry.literals.count(None) for entry in tape.entries)
        super().__init__(name, self._plan, self._play, _Recomputed(self, tape), self.count)
        self.tape, self.on_trace = tape, on_trace
        self.is_differentiable = any(tape.differentiable)
        self.foreach = Foreach(self)
        self._feeding: Feeding | None = None
        self.pinned: list[int] = []  # the numbers that have counted by value in any trace
        self.exact: list[int] = []  # those, and the integers that may be sizes
        self.traces: Bounded[list[Trace] | str] = Bounded()
        self.accepted: Bounded[Trace] = Bounded()
        self.backwards: Bounded[tuple[Op, Values] | None] = Bounded()

    def options(self, values: Values) -> tuple[Any, ...]:
        """What a plan depends on, and `describe` does not tell."""
        return (*[repr(values[n]) for n in self.exact],)

    def _play(self, values: Values, options: Values) -> Any:
        results, _ = self.tape.play(values)
        return (*results,) if len(results) > 1 else results[0]

    def has_own_gradient(self, values: Values, options: Values) -> bool:
        """Not if PyTorch would run forward, since backward could not repeat its random draws."""
        return len(values) == self.count and isinstance(self.find(values, options, False), Replay)

    def feeding(self, values: Values) -> Feeding:
        self._feeding = self._feeding or feeding_of(self.tape, values[: self.count])
        return self._feeding

    def differentiated(self, values: Values, options: Values) -> Any:
        with torch.no_grad():
            found = self.untracked(values, options)
        found, kept = found if type(found) is Keeping else (found, ())
        results = self.attach(values, found if type(found) is tuple else (found,), kept)
        return tuple(results) if len(results) > 1 else results[0]

    def attach(
        self,
        values: Values,
        results: Sequence[Tensor],
        kept: Values,
        unsaved: Container[int] = (),
    ) -> list[Tensor]:
        """Give a call's results their history. Backward must not read the `unsaved` inputs."""
        inputs, saved, template = values[: len(self.tape.kinds)], [], []
        for n, value in enumerate(values + kept):
            if isinstance(value, Tensor) and n not in unsaved:
                saved.append(value)
                value = _SAVED
            template.append(Example.of(value) if n in unsaved else value)
        pullback = functools.partial(self._pullback, tuple(template))
        return attach(pullback, self.feeding(values).stages, results, inputs, saved)

    def _pullback(self, template: Values, request: Backward) -> Gradients:
        saved, values = iter(request.saved), []
        for n, value in enumerate(template):
            if type(value) is Example:
                value = value.empty(request.needs[n])  # for its layout alone
            values.append(next(saved) if value is _SAVED else value)
        wanted = tuple(n for n, is_needed in enumerate(request.needs) if is_needed)
        found = iter(self.pull_back(tuple(values), tuple(request.grads), wanted, request.cuts))
        return [*(next(found) if is_needed else None for is_needed in request.needs), *found]

    def pull_back(
        self, values: Values, grads: Values, wanted: tuple[int, ...], cuts: Mapping[int, Edge] = {}
    ) -> Gradients:
        """For the wanted values and then the cuts, by PyTorch if no kernel covers this."""
        every = wanted + tuple(self.count + n for n in cuts)
        if (found := self.gradients(values, grads, every)) is not None:
            return found
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that this stops at the inputs even if one was computed from another.
            values = tuple(x.view_as(x) if n in wanted else x for n, x in enumerate(values))
            stand_ins = {n: functools.partial(_viewed_at, edge) for n, edge in cuts.items()}
            results, at_cuts = self.replay(values, stand_ins)
        return gradients(results, grads, [values[n] for n in wanted] + at_cuts, is_differentiated)

    def route(self, values: Values, options: Values) -> Route | None:
        """The native router's autograd node is one stage."""
        is_staged = self.is_differentiable and len(self.feeding(values).stages) > 1
        return None if is_staged else super().route(values, options)

    def _plan(self, builder: PlanBuilder, *options: str) -> Plan:
        planner, views, key = self.planned(builder)
        builder.is_repeatable &= options == self.options(builder.values)
        keeps = self.is_differentiable and not builder.is_direct
        results: Any = planner.program.results
        plan = builder.plan(planner.works(results, views, keeps), *views)
        kept: Any = (*[x and x.value_index for x in (*key, *planner.kept_views())],)
        return replace(plan, kept=kept) if keeps and any(kept) else plan

    def planned(self, builder: PlanBuilder) -> tuple[Planner, list[View], list[Any]]:
        """And the tensors for its results, and the two terms of its key."""
        values = builder.values[: self.count]
        found, sizes = self.trace(values, (), ())
        facts = id(found), *(describe(value) for value in values if not isinstance(value, Tensor))
        if facts not in self.accepted:
            found.require_accepted(values)
            self.accepted.keep(facts, found, 1)
        key: list[Any] = [None, None]
        if found.draws:
            terms = (builder.add(Draw(builder.device, on_device)) for on_device in (True, False))
            key = [
                View(next(terms), torch.int64, (), (), alignment=8),
                Number(next(terms), torch.int64),
            ]
        planner = Planner(
            builder, found.program, [*arguments_of(builder, self.count), *key, *sizes]
        )
        layouts = [planner.layout(result) for result in found.program.results if result]
        if outs := builder.values[self.count :]:
            as_outs(self.name, outs, len(layouts))
        return planner, builder.results(self.count, layouts), key

    def gradients(
        self, values: Values, grads: Values, wanted: tuple[int, ...], overwrites_first: bool = False
    ) -> Values | None:
        """For the `wanted` values, or None if no kernel covers this.

        Result n counts as value `count + n`, and gradients stop at those that are wanted.
        With `overwrites_first`, the first value's gradient takes its place where that is safe.
        `RESULT` among the wanted is given only if one launch can do all that.
        """
        values, kept = values[: self.count], values[self.count :]
        layouts = [(v.shape, v.stride()) if isinstance(v, Tensor) else None for v in values]
        key = wanted, self.options(values), *layouts, *(grad is None for grad in grads)
        found: Any = self.backwards.get(key, key)
        if found is key:
            found = None
            with contextlib.suppress(Unsupported):
                traced, sizes = self.trace(values, grads, wanted)
                require(RESULT not in wanted or not traced.draws)  # it has no key yet
                found = (
                    backward_op(self.name, traced.program, self.count + len(grads), wanted),
                    sizes,
                )
            self.backwards.keep((wanted, self.options(values), *key[2:]), found, len(values))
        if found and overwrites_first:
            with contextlib.suppress(OverlapError):  # which comes before any launch
                return found[0](values + grads + kept, (True, *found[1]))  # type: ignore[no-any-return]
        if RESULT in wanted:
            return None
        return found and found[0](values + grads + kept, (False, *found[1]))  # type: ignore[no-any-return]

    def replay(
        self, values: Values, stand_ins: Mapping[int, Callable[[Tensor], Tensor]] = {}
    ) -> tuple[list[Tensor], list[Tensor]]:
        """As `Tape.play`, with the random draws of the call that kept the last values."""
        values, key = values[: self.count], values[self.count :][:2]
        cuts = [self._cut(values, n)._replace(stand_in=each) for n, each in stand_ins.items()]
        if not key or key[0] is None:
            return self.tape.play(values, cuts)
        with randomness.drawing_from(key[0] + key[1]), Decomposing(randomness.DECOMPOSITIONS):
            return self.tape.play(values, cuts)

    def _cut(self, values: Values, result: int) -> Cut:
        return Cut(self.tape.results[result], self.feeding(values).final_after[result])

    def trace(self, values: Values, grads: Values, wanted: tuple[int, ...]) -> tuple[Trace, Values]:
        """And its sizes for this call."""
        examples = tuple(Example.of(x) if isinstance(x, Tensor) else x for x in values)
        inputs, has_grads = (
            examples[: len(self.tape.kinds)],
            tuple(g is not None or None for g in grads),
        )

        def keys() -> list[Hashable]:
            """Of a pointwise trace, of one with guards, and of a refusal."""
            shared = wanted, has_grads, *[repr(values[n]) for n in self.pinned]
            shapes = [example.shape for example in inputs]
            ranks = (*map(len, shapes),)
            return [
                (*shared, "p", _pattern(*shapes)),
                (*shared, "g", ranks),
                (*shared, "r", inputs),
            ]

        for known in filter(None, map(self.traces.get, keys())):
            if isinstance(known, str):
                raise Unsupported(known)
            for found in known:
                if (sizes := found.sizes(examples) if found.sizes else ()) is not None:
                    return found, sizes
        self.on_trace()
        numbers = range(len(inputs), len(values))
        cuts = [self._cut(values, n - self.count) for n in wanted if n >= self.count]
        request = Request(self.tape, examples, has_grads, wanted, cuts)
        try:
            found = trace(self.name, request, self.pinned)
        except Unsupported as refusal:
            # It may be the numbers' fault, and other numbers must be tried afresh.
            self.pinned = self.exact = [*numbers]
            self.traces.keep(keys()[2], str(refusal))
            raise
        self.pinned = sorted({*self.pinned, *found.pinned})
        integers = (n for n in numbers if found.sizes and type(values[n]) is int)
        self.exact = sorted({*self.exact, *self.pinned, *integers})
        key = keys()[bool(found.sizes)]
        self.traces.keep(key, [found, *self.traces.get(key, ())][:PATH_LIMIT])
        sizes = found.sizes(examples) if found.sizes else ()
        require(sizes is not None, "guards that fail for their own call")
        return found, sizes or ()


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
    """Backward recomputes from the tape, so only the inputs and a few numbers a row are saved."""

    fills_grads = False

    def __init__(self, op: TapeOp, tape: Tape) -> None:
        self.op = op
        self.differentiable = () if all(tape.differentiable) else tape.differentiable

    def backward(self, values: Values, options: Values, grads: Values, wanted: Values) -> Any:
        return self.op.pull_back(values, grads, wanted)


def _viewed_at(edge: Edge, recomputed: Tensor) -> Tensor:
    """A view, so that the hooks of the result itself do not run twice."""
    return edge.holding(recomputed).view_as(recomputed)
