"""A sweep: one walk over some heads' chunks, for all the sinks that read the same rows of them.

Views that pick or reshape rows are moved before the heads: to their inputs, and to all else that
comes by rows. What is left is a function of matrices, which `linear_losses` fuses. Each of that
function's values has a *slot*.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...capture.recorded import Calls
from ...compiler.ir.tensors import TensorSpec
from ...frontend.fuse import fuse
from ...fused.linear import linear_losses
from .executor import Layer
from .observed import through_logits
from .reductions import Bound, Sink
from .rows import Role, Rows

Path = tuple[int, ...]  # the views between some rows and their sink, up to the last that selects
_MOVED = Role.RESHAPE, Role.SELECT, Role.CLASSES_FIRST


class Head(NamedTuple):
    call: int
    path: Path


class _Beside(NamedTuple):
    """An operand from outside, which is cut up with the rows of another unless `path` is None."""

    operand: int
    other: int
    path: Path | None
    has_columns: bool


class _Step(NamedTuple):
    call: int | None  # or else it detaches
    inputs: Sequence[int]  # slots
    results: Sequence[int]


class Sweep:
    """It is called with its `inputs`, `held` and `scalars`, and a spec for each of `made`."""

    def __init__(self, graph: Calls, rows: Rows, sinks: Sequence[int]) -> None:
        self.sinks, self.roles, self.leading = sinks, rows.roles, rows.leading
        self.sources, self.makers = rows.sources, graph.makers
        walk = _Walk(graph, rows)
        self.ends = {n: walk.inputs_of(n, ()) for n in sinks}
        self.steps, self.besides = walk.steps, walk.besides
        tracked_first = sorted(
            walk.heads, key=lambda x: not graph[x.call].metadata.results[0].requires_grad
        )
        self.heads = {head: walk.heads[head] for head in tracked_first}
        self.calls = {n: graph[n] for n in sorted(walk.calls)}
        layers = [x for head in self.heads for x in graph[head.call].inputs]
        selections = (call for n, call in self.calls.items() if rows.roles[n] is Role.SELECT)
        indices = [x for call in selections for x in call.inputs[1:]]
        self.inputs = list(dict.fromkeys(layers + indices + [x.operand for x in self.besides]))
        self.made = [x for call in self.calls.values() for x in call.results]
        wide = (x for x in self.made if x in rows.wide)
        self.held = [x for x in wide if graph.held[x] and graph.specs[x].requires_grad]
        self.scalars = [n for call in self.calls.values() for n in call.scalars]

    def __call__(self, *given: object) -> Sequence[Tensor]:
        each = iter(given)
        tensors, held, scalars, specs = (
            dict(zip(numbers, each, strict=False))
            for numbers in (self.inputs, self.held, self.scalars, self.made)
        )
        calls = {n: Bound.of(call, scalars) for n, call in self.calls.items()}  # type: ignore[arg-type]
        run = _Run(self, calls, tensors, specs)  # type: ignore[arg-type]
        with torch.enable_grad(), torch.autocast(run.device.type, enabled=False):
            results = run.results()
            if held and any(x.requires_grad for x in results.values()):
                return through_logits(results, tensors, held, list(calls.values()))  # type: ignore[arg-type]
        return list(results.values())


class _Walk:
    """From sinks back to their heads."""

    def __init__(self, graph: Calls, rows: Rows) -> None:
        self.graph, self.rows = graph, rows
        self.heads: dict[Head, int] = {}  # with their slots
        self.besides: dict[_Beside, int] = {}
        self.steps: list[_Step] = []
        self.calls: set[int] = set()
        self._slots: dict[Hashable, int] = {}

    def _slot(self, key: Hashable) -> int:
        return self._slots.setdefault(key, len(self._slots))

    def inputs_of(self, n: int, path: Path) -> list[int]:
        self.calls.add(n)
        sources = self.rows.sources[n]
        return [
            self._by_rows(x, path) if x in sources else self._beside(n, place, path)
            for place, x in enumerate(self.graph[n].inputs)
        ]

    def _beside(self, n: int, place: int, path: Path) -> int:
        graph, other = self.graph, self.rows.sources[n][0]
        operand, rank = graph[n].inputs[place], len(graph.specs[other].shape)
        shape = graph.guarded[operand].shape
        if self.rows.roles[n] is Role.CLASS_LOSS:
            has_columns, is_whole = len(shape) == rank, place > 1
        else:
            has_columns = rank > self.rows.leading[other]
            rows = shape[:-1] if has_columns else shape
            is_whole = graph[n].metadata.is_pointwise and all(size == 1 for size in rows)
        beside = _Beside(operand, other, None if is_whole else path, has_columns)
        return self.besides.setdefault(beside, self._slot(beside))

    def _by_rows(self, operand: int, path: Path) -> int:
        graph, n = self.graph, self.graph.makers[operand]
        role, inputs, results = self.rows.roles[n], graph[n].inputs, graph[n].results
        self.calls.add(n)
        if (operand, path, n) in self._slots:
            return self._slot((operand, path, n))
        if role is Role.HEAD:
            return self.heads.setdefault(Head(n, path), self._slot((operand, path, n)))
        if role in _MOVED:
            source = self._by_rows(inputs[0], (n, *path) if path or role is Role.SELECT else path)
            if graph.specs[operand].requires_grad == graph.specs[inputs[0]].requires_grad:
                return source
            step = _Step(None, [source], [self._slot((operand, path, n))])
        else:
            step = _Step(n, self.inputs_of(n, path), [self._slot((x, path, n)) for x in results])
        self.steps.append(step)
        return self._slot((operand, path, n))


class _Run:
    """One call of a sweep."""

    def __init__(
        self,
        sweep: Sweep,
        calls: Mapping[int, Bound],
        tensors: Mapping[int, Tensor],
        specs: Mapping[int, TensorSpec],
    ) -> None:
        self.sweep, self.calls, self.tensors, self.specs = sweep, calls, tensors, specs
        self.device = specs[sweep.made[0]].device

    def results(self) -> dict[int, Tensor]:
        """By operand, in the order of the sinks."""
        sweep = self.sweep
        given = {slot: self._beside(beside) for beside, slot in sweep.besides.items()}
        cut = [slot for beside, slot in sweep.besides.items() if beside.path is not None]
        self.slots = [*sweep.heads.values(), *cut]
        self.whole = {slot: x for slot, x in given.items() if slot not in cut}
        sinks = ((n, self._sink(n, given)) for n in sweep.sinks)
        self.sinks = dict(sorted(sinks, key=lambda pair: not pair[1].is_tracked))
        first, *others = self.sinks.values()
        is_lone_total = first.is_tracked and not any(sink.is_tracked for sink in others)
        divisor = first.divisor(self.device) if is_lone_total else None
        layers, args = list(map(self._layer, sweep.heads)), (*map(given.get, cut), self)
        columns = iter(
            linear_losses(_of_chunk, layers, args, divisor, None if others else first.ignoring)
        )
        made: dict[int, Tensor] = {}
        for n, sink in self.sinks.items():
            own: Sequence[Tensor] = [next(columns) for _ in sweep.calls[n].results]
            own = own if sink is first and divisor is not None else sink.of_all(own)
            for operand, x in zip(sweep.calls[n].results, own, strict=True):
                made[operand] = x.to(self.specs[operand].dtype).reshape(self.specs[operand].shape)
        return {x: made[x] for n in sweep.sinks for x in sweep.calls[n].results}

    def _layer(self, head: Head) -> Layer:
        metadata, inputs, _, _ = self.sweep.calls[head.call]
        result, own = metadata.results[0], (self.tensors[x] for x in inputs)
        input, weight, *bias = (x if result.requires_grad else x.detach() for x in own)
        return Layer(self._along(input, head.path), weight, bias[0] if bias else None, result.dtype)

    def _rows_of(self, operand: int) -> tuple[int, ...]:
        shape, sweep = self.specs[operand].shape, self.sweep
        is_transposed = sweep.roles[sweep.makers[operand]] is Role.CLASSES_FIRST
        return (shape[0], shape[2]) if is_transposed else shape[: sweep.leading[operand]]

    def _beside(self, beside: _Beside) -> Tensor:
        x, rows = self.tensors[beside.operand], self._rows_of(beside.other)
        if beside.path is None:
            return x.flatten() if x.ndim > 1 else x
        if beside.has_columns:
            return self._along(x.expand(*rows, x.shape[-1]), beside.path)
        return (
            self._along(x.expand(rows).unsqueeze(-1), beside.path).squeeze(-1)
            if beside.path
            else x.expand(rows).reshape(-1)
        )

    def _along(self, x: Tensor, path: Path) -> Tensor:
        """The rows of it that a path leaves, as a matrix."""
        for n in path:
            if self.sweep.roles[n] is Role.SELECT:
                indices = (self.tensors[index] for index in self.sweep.calls[n].inputs[1:])
                (x,) = self.calls[n].with_gradients()(x, *indices)
            else:
                x = x.reshape(*self._rows_of(self.sweep.calls[n].results[0]), x.shape[-1])
        return x.reshape(-1, x.shape[-1])

    def _sink(self, n: int, given: Mapping[int, Tensor]) -> Sink:
        sweep = self.sweep
        beside = [given[slot] for slot in sweep.ends[n] if slot in given]
        return Sink(sweep.roles[n], self.calls[n], self._rows_of(sweep.sources[n][0]), beside)

    def of_chunk(self, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        values = self.whole | dict(zip(self.slots, given, strict=True))
        for call, inputs, results in self.sweep.steps:
            own = [values[slot] for slot in inputs]
            made = (
                [own[0].detach()]
                if call is None
                else self.calls[call].with_constant("dim", -1)(*own)
            )
            values.update(zip(results, made, strict=True))
        inputs_of = {n: [values[slot] for slot in self.sweep.ends[n]] for n in self.sinks}
        return tuple(x for n, sink in self.sinks.items() for x in sink.of_rows(*inputs_of[n]))


@fuse
def _of_chunk(*given: Tensor | _Run) -> tuple[Tensor, ...]:
    *tensors, run = given
    return run.of_chunk(tensors)  # type: ignore[union-attr, arg-type]
