"""A tape as an op: its plans forward and backward, and its autograd nodes."""

import contextlib
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.cache import Bounded
from ..dispatch.foreach import Foreach
from ..dispatch.gradients import Derivative
from ..dispatch.guards import guard_of
from ..dispatch.op import Op
from ..dispatch.outs import as_outs
from ..dispatch.stages import Backward, Edge, Gradients, attach
from ..ir.graph import Graph, Opaque
from ..ir.kernel import Matmul
from ..ir.tensors import Scalar, TensorSpec, View
from ..passes import randomness
from ..passes.feeding import Feeding, feeding_of
from ..passes.log import Decomposing
from ..passes.tape import Cut, Tape
from ..passes.tracing import RESULT, Trace, gradients
from ..refusals import Unsupported, require
from ..runtime.overlap import OverlapError
from ..runtime.plan import Draw, Plan, Values, results_and_kept
from ..runtime.replay import Replay
from ..runtime.router import Route
from ..schedule.builder import KernelCall, PlanBuilder
from ..schedule.planner import Planner, arguments_of
from .backward import backward_op
from .traces import Traces

_SAVED = object()  # stands for a tensor that autograd keeps

Key = tuple[View, Scalar] | tuple[None, None]  # of random ops, as two terms. See `runtime.draws`


class Scheduled(NamedTuple):
    planner: Planner
    calls: list[KernelCall | Matmul]
    results: list[View]
    key: Key


class _Backward(NamedTuple):
    op: Op | None  # if kernels cover it
    sizes: Values = ()


class TapeOp(Op):
    def __init__(self, tape: Tape, name: str, on_trace: Callable[[], None]) -> None:
        self.count = len(tape.kinds) + sum(entry.literals.count(None) for entry in tape.entries)
        super().__init__(name, self._plan, self._play, _Recomputed(self, tape), self.count)
        self.tape, self.traces = tape, Traces(tape, name, on_trace)
        self.is_differentiable = any(tape.differentiable)
        self.foreach = Foreach(self)
        self._feeding: Feeding | None = None
        self._accepted: Bounded[Trace] = Bounded()
        self._backwards: Bounded[_Backward] = Bounded()

    def options(self, values: Values) -> tuple[str, ...]:
        """What a plan depends on, and `guard_of` does not tell."""
        return tuple([repr(values[n]) for n in self.traces.exact])

    def _play(self, values: Values, options: Values) -> Tensor | tuple[Tensor, ...]:
        results, _ = self.tape.play(values)
        return tuple(results) if len(results) > 1 else results[0]

    def has_own_gradient(self, values: Values, options: Values) -> bool:
        """Not if PyTorch would run forward, since backward could not repeat its random draws."""
        return len(values) == self.count and isinstance(self.find(values, options, False), Replay)

    def feeding(self, values: Values) -> Feeding:
        self._feeding = self._feeding or feeding_of(self.tape, values[: self.count])
        return self._feeding

    def differentiated(self, values: Values, options: Values) -> Tensor | tuple[Tensor, ...]:
        with torch.no_grad():
            outcome = self.untracked(values, options)
        results = self.attach(values, *results_and_kept(outcome))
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
            template.append(TensorSpec.of(value) if n in unsaved else value)
        pullback = functools.partial(self._pullback, tuple(template))
        return attach(pullback, self.feeding(values).stages, results, inputs, saved)

    def _pullback(self, template: Values, request: Backward) -> Gradients:
        saved, values = iter(request.saved), []
        for n, value in enumerate(template):
            if type(value) is TensorSpec:
                value = value.empty(request.needs[n])  # for its layout alone
            values.append(next(saved) if value is _SAVED else value)
        wanted = tuple(n for n, is_needed in enumerate(request.needs) if is_needed)
        pulled = iter(self.pull_back(tuple(values), tuple(request.grads), wanted, request.cuts))
        return [*(next(pulled) if is_needed else None for is_needed in request.needs), *pulled]

    def pull_back(
        self, values: Values, grads: Values, wanted: tuple[int, ...], cuts: Mapping[int, Edge] = {}
    ) -> Gradients:
        """For the wanted values and then the cuts, by PyTorch if no kernel covers this."""
        every = wanted + tuple(self.count + n for n in cuts)
        if (by_kernels := self.gradients(values, grads, every)) is not None:
            return by_kernels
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
        planner, calls, results, key = self.scheduled(builder)
        builder.is_repeatable &= options == self.options(builder.values)
        plan, kept = builder.plan(calls, *results), (*key, *planner.kept)
        if not self.is_differentiable or builder.is_direct or not any(kept):
            return plan
        return replace(plan, kept=tuple(x.value_index if x else None for x in kept))

    def scheduled(self, builder: PlanBuilder) -> Scheduled:
        values = builder.values[: self.count]
        trace, sizes = self.trace(values, (), ())
        guards = id(trace), *(guard_of(value) for value in values if not isinstance(value, Tensor))
        if guards not in self._accepted:
            trace.require_accepted(values)
            self._accepted.keep(guards, trace)
        key = _drawn_key(builder) if trace.draws else (None, None)
        planner = Planner(builder, trace.graph, [*arguments_of(builder, self.count), *key, *sizes])
        results = [result for result in trace.graph.results if result]
        if outs := builder.values[self.count :]:
            as_outs(self.name, outs, len(results))
        views = builder.results(self.count, [planner.layout(result) for result in results])
        has_backward = self.is_differentiable and not builder.is_direct
        keeps = self._read_by_backward(values, trace.graph) if has_backward else []
        return Scheduled(planner, planner.calls(results, views, keeps), views, key)

    def _read_by_backward(self, values: Values, forward: Graph) -> Sequence[int]:
        """Of the costly nodes. A reduction is small, and not worth a trace to find that out."""
        if not forward.has(Opaque):
            return forward.costly
        try:
            backward = self.whole_backward(values)
        except Unsupported:
            return []
        needed = backward.needed(backward.result_nodes, backward.costly[: len(forward.costly)])
        return [
            n for n, twin in zip(forward.costly, backward.costly, strict=False) if twin in needed
        ]

    def whole_backward(self, values: Values) -> Graph:
        """From all results to all inputs that have gradients."""
        wanted = tuple(n for n, kind in enumerate(self.tape.kinds) if kind.requires_grad)
        grads = tuple(has_gradient or None for has_gradient in self.tape.differentiable)
        return self.trace(values, grads, wanted)[0].graph

    def gradients(
        self, values: Values, grads: Values, wanted: tuple[int, ...], overwrites_first: bool = False
    ) -> Values | None:
        """For the `wanted` values, or None if no kernel covers this.

        Result n counts as value `count + n`, and gradients stop at those that are wanted.
        With `overwrites_first`, the first value's gradient takes its place where that is safe.
        `RESULT` among the wanted is given only if one launch can do all that.
        """
        values, kept = values[: self.count], values[self.count :]
        op, sizes = self._backward(values, grads, wanted)
        if op and overwrites_first:
            with contextlib.suppress(OverlapError):  # which comes before any launch
                return op(values + grads + kept, (True, *sizes))  # type: ignore[no-any-return]
        if op is None or RESULT in wanted:
            return None
        return op(values + grads + kept, (False, *sizes))  # type: ignore[no-any-return]

    def _backward(self, values: Values, grads: Values, wanted: tuple[int, ...]) -> _Backward:
        layouts = [(x.shape, x.stride()) if isinstance(x, Tensor) else None for x in values]
        key = wanted, *layouts, *[grad is None for grad in grads]
        if known := self._backwards.get((self.options(values), key)):
            return known
        try:
            trace, sizes = self.trace(values, grads, wanted)
            require(RESULT not in wanted or not trace.draws)  # it has no key yet
            new = _Backward(
                backward_op(self.name, trace.graph, self.count + len(grads), wanted), sizes
            )
        except Unsupported:
            new = _Backward(None)
        # Tracing may have changed the options.
        return self._backwards.keep((self.options(values), key), new, len(values))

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
        cuts = [self._cut(values, n - self.count) for n in wanted if n >= self.count]
        return self.traces.find(values, grads, wanted, cuts)


def _drawn_key(builder: PlanBuilder) -> Key:
    on_device, on_host = (builder.add(Draw(builder.device, place)) for place in (True, False))
    return View(on_device, torch.int64, (), (), alignment=8), Scalar(on_host, torch.int64)


class _Recomputed(Derivative):
    """Backward recomputes from the tape, so only the inputs and a few numbers a row are saved."""

    fills_grads = False

    def __init__(self, op: TapeOp, tape: Tape) -> None:
        self.op = op
        self.differentiable = () if all(tape.differentiable) else tape.differentiable

    def backward(self, values: Values, options: Values, grads: Values, wanted: Values) -> Gradients:
        return self.op.pull_back(values, grads, wanted)


def _viewed_at(edge: Edge, recomputed: Tensor) -> Tensor:
    """A view, so that the hooks of the result itself do not run twice."""
    return edge.holding(recomputed).view_as(recomputed)
