"""One pass over some heads' chunks, for all the row reductions that read the same rows of them.

Views that pick or reshape rows move before the heads: they are applied to each head's input, and to
every other input that comes by rows. A transpose moves there too, and swaps the head's
input with its weight. What is left is an ordinary graph over matrices, of one chunk.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...capture.graph import AtenCall, AtenGraph
from ...capture.operation import Operation, TensorArgument, tensors_of
from ...capture.recorded import RecordedCall
from ...compat.dispatcher import no_autocast
from ...compiler.ir.tensors import TensorSpec
from ..function import FusedFunction
from ..regions.cache import unless_a_size
from .executor import call_last, run_row_function
from .loop import Projection
from .observed import LogitsHistory
from .recording import RecordingCache, RowFunction
from .reductions import Combination, per_row
from .rows import REARRANGING, Role, RowAnalysis

# Those between some rows and their reduction, up to the last that selects or transposes. Only the
# first can be a transpose.
Views = tuple[RecordedCall, ...]
_DETACH = torch.ops.aten.detach.default
# All passes share this, so that equal ones share their kernels.
_fused_chunk = FusedFunction(call_last, unless_a_size)
_ONE_TENSOR = (("self", TensorArgument(0)),)


class Head(NamedTuple):
    call: RecordedCall
    views: Views


class _OtherInput(NamedTuple):
    """An operand that does not come from a head, such as the targets."""

    operand: int
    beside: int  # the operand whose rows it goes with
    views: Views | None  # None if every chunk reads it whole
    has_columns: bool
    is_transposed: bool


class ChunkedPass:
    """A program step's function: it takes `inputs`, `held`, `scalars` and the specs of `made`."""

    def __init__(self, rows: RowAnalysis, reductions: Sequence[RecordedCall]) -> None:
        self.rows, graph = rows, rows.graph
        # These map to operands of the chunk's graph.
        self.heads: dict[Head, int] = {}
        self.others: dict[_OtherInput, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._covered = set[RecordedCall]()
        self._chunk_calls: list[AtenCall] = []
        self.reductions = {
            call: self._add_call(call, per_row(call, rows.roles[call]), views=(), is_last=True)
            for call in reductions
        }
        self.chunk_graph = AtenGraph(self._chunk_calls)
        # The executor lets the first head's gradient take its logits' memory.
        heads = sorted(self.heads, key=lambda head: not head.call.metadata.results[0].requires_grad)
        self.heads = {head: self.heads[head] for head in heads}

        self.calls = sorted(self._covered, key=lambda call: call.number)
        selections = (call for call in self.calls if rows.roles[call] is Role.SELECT)
        inputs = [x for head in heads for x in head.call.inputs]
        inputs += [x for call in selections for x in call.inputs[1:]]
        self.inputs = list(dict.fromkeys(inputs + [other.operand for other in self.others]))
        self.scalars = [n for call in self.calls for n in call.scalars]
        self.made = [x for call in self.calls for x in call.results]
        self.results = [x for call in reductions for x in call.results]
        wide = (x for x in self.made if x in rows.wide)
        self.held = [x for x in wide if graph.held[x] and graph.specs[x].requires_grad]
        self.recordings = RecordingCache()

    @functools.cached_property
    def combinations(self) -> list[Combination]:
        """Those that have gradients come first."""
        others = set(self.others.values())
        found = [
            Combination(call, self.rows.roles[call], [n for n in own.inputs if n in others])
            for call, own in self.reductions.items()
        ]
        return sorted(found, key=lambda combination: not combination.is_tracked)

    @functools.cached_property
    def _logits_history(self) -> LogitsHistory:
        return LogitsHistory(AtenGraph(self.calls), self.inputs, self.held, self.results)

    def is_transposed_by(self, views: Views) -> bool:
        return bool(views) and self.rows.roles[views[0]] is Role.TRANSPOSE

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _add_call(
        self, call: RecordedCall, operation: Operation, views: Views, is_last: bool = False
    ) -> AtenCall:
        """To the chunk's graph, after all that it reads."""
        self._covered.add(call)
        inputs = tuple(
            self._by_rows(x, views) if x in self.rows.sources[call] else self._other(call, n, views)
            for n, x in enumerate(call.inputs)
        )
        results = tuple(self._number((x, None if is_last else views)) for x in call.results)
        self._chunk_calls.append(AtenCall(operation, inputs, results, call.scalars))
        return self._chunk_calls[-1]

    def _by_rows(self, operand: int, views: Views) -> int:
        """The chunk's operand for those rows of this one that the views leave."""
        graph, key = self.rows.graph, (operand, views)
        if key in self._numbers:
            return self._numbers[key]
        call = graph.producers[operand]
        role = self.rows.roles[call]
        self._covered.add(call)
        if role is Role.HEAD:
            self.heads[Head(call, views)] = self._number(key)
        elif role not in REARRANGING:
            self._add_call(call, call.operation.with_constant("dim", -1), views)
        else:
            if role is Role.TRANSPOSE and self.is_transposed_by(views):
                views = views[1:]
            elif views or role in (Role.SELECT, Role.TRANSPOSE):
                views = (call, *views)
            source = self._by_rows(call.inputs[0], views)
            if graph.specs[operand].requires_grad == graph.specs[call.inputs[0]].requires_grad:
                return source
            detach = Operation(_DETACH, _DETACH, _ONE_TENSOR, call.operation.state)
            self._chunk_calls.append(AtenCall(detach, (source,), (self._number(key),), ()))
        return self._number(key)

    def _other(self, call: RecordedCall, position: int, views: Views) -> int:
        graph, beside = self.rows.graph, self.rows.sources[call][0]
        shape, rank = graph.guarded[call.inputs[position]].shape, len(graph.specs[beside].shape)
        is_transposed = bool(shape) and self.is_transposed_by(views)
        if is_transposed:
            beside = views[0].results[0]
            shape = shape[::-1] if len(shape) == 2 else (*shape, 1)
        if self.rows.roles[call] is Role.CLASS_LOSS:
            has_columns, is_whole = len(shape) == rank, position > 1  # the classes' weights
        else:
            has_columns = rank > self.rows.leading[beside]
            row_sizes = shape[:-1] if has_columns else shape
            is_whole = call.metadata.is_pointwise and all(size == 1 for size in row_sizes)
        own_views = None if is_whole else views
        other = _OtherInput(call.inputs[position], beside, own_views, has_columns, is_transposed)
        return self.others.setdefault(other, self._number(other))

    def __call__(self, *given: Any) -> Sequence[Tensor]:
        each = iter(given)
        inputs = dict(zip(self.inputs, each, strict=False))
        held = dict(zip(self.held, each, strict=False))
        scalars = dict(zip(self.scalars, each, strict=False))
        specs = dict(zip(self.made, each, strict=True))
        with torch.set_grad_enabled(True), no_autocast():
            results = _Run(self, inputs, scalars, specs).results()
            if held and any(x.requires_grad for x in results):
                return self._logits_history.attach(inputs, held, scalars, results)
        return results

    def of_chunk(self, scalars: Mapping[int, float], *tensors: Tensor) -> tuple[Tensor, ...]:
        """The reductions' values for each row, from a chunk of each head and the other inputs."""
        given = dict(zip([*self.heads.values(), *self.others.values()], tensors, strict=True))
        made = self.chunk_graph.run(given, scalars)
        ends = (self.reductions[each.call].results for each in self.combinations)
        return tuple(made[x] for results in ends for x in results)


class _Run(NamedTuple):
    """One call of a pass. The mappings are by the recorded graph's numbers."""

    chunked: ChunkedPass
    inputs: Mapping[int, Tensor]
    scalars: Mapping[int, float]
    specs: Mapping[int, TensorSpec]

    def results(self) -> list[Tensor]:
        chunked, scalars = self.chunked, self.scalars
        others = {n: self._other_input(other) for other, n in chunked.others.items()}
        projections = [self._projection(head) for head in chunked.heads]
        x = projections[0].input
        first, *rest = chunked.combinations
        # If only one total has a gradient, the executor makes that while the logits exist.
        divisor = None
        if first.is_tracked and not (rest and rest[0].is_tracked):
            divisor = first.divisor(others, scalars, self._rows_read_by(first), x.device)
        # To find ignored rows, the host waits. That pays for padded tokens, and not for a batch.
        has_tokens = any(head.call.operation.name == "linear" for head in chunked.heads)
        ignored = first.ignored_rows(others, scalars) if has_tokens and not rest else None
        function = self._row_function(others)
        by_row = iter(run_row_function(function, projections, x.shape[:1], divisor, ignored))

        results = dict[int, Tensor]()
        for combination in chunked.combinations:
            values: Sequence[Tensor] = [next(by_row) for _ in combination.call.results]
            if combination is not first or divisor is None:
                rows = self._rows_read_by(combination)
                values = combination.combine(values, others, scalars, rows)
            for operand, value in zip(combination.call.results, values, strict=True):
                results[operand] = _as_spec(value, self.specs[operand])
        return [results[operand] for operand in chunked.results]

    def _row_function(self, others: Mapping[int, Tensor]) -> RowFunction:
        chunked = self.chunked
        args = *others.values(), functools.partial(chunked.of_chunk, self.scalars)
        by_row = [n for n, other in enumerate(chunked.others) if other.views is not None]
        key = repr(self.scalars)  # which tells 1 from 1.0, and 0.0 from -0.0
        return RowFunction(_fused_chunk, args, by_row, chunked.recordings, key)

    def _rows_read_by(self, combination: Combination) -> tuple[int, ...]:
        return self._rows_of(self.chunked.rows.sources[combination.call][0])

    def _projection(self, head: Head) -> Projection:
        logits, tensors = head.call.metadata.results[0], (self.inputs[x] for x in head.call.inputs)
        x, weight, *bias = tensors if logits.requires_grad else map(Tensor.detach, tensors)
        if head.call.operation.name != "linear":
            weight = weight.T
        if self.chunked.is_transposed_by(head.views):
            x, weight = weight, x
        return Projection(self._viewed(x, head.views), weight, next(iter(bias), None), logits.dtype)

    def _other_input(self, other: _OtherInput) -> Tensor:
        x, rows = self.inputs[other.operand], self._rows_of(other.beside)
        if other.is_transposed:
            x = torch.atleast_2d(x).T
        if other.views is None:
            # Always a new tensor, or a recording could take two inputs for one.
            return x.flatten() if x.ndim > 1 else x.view_as(x)
        if other.has_columns:
            return self._viewed(x.expand(*rows, x.shape[-1]), other.views)
        if not other.views:
            return (x if x.shape == rows else x.expand(rows)).flatten()
        return self._viewed(x.expand(rows).unsqueeze(-1), other.views).squeeze(-1)

    def _rows_of(self, operand: int) -> tuple[int, ...]:
        shape, rows = self.specs[operand].shape, self.chunked.rows
        is_transposed = operand in rows.transposed
        return (shape[0], shape[2]) if is_transposed else shape[: rows.leading[operand]]

    def _viewed(self, x: Tensor, views: Views) -> Tensor:
        """The rows of it that the views leave, as a matrix."""
        for view in views:
            if self.chunked.rows.roles[view] is Role.SELECT:
                # Another reduction may need the gradient that this view did not.
                state = view.operation.state._replace(is_grad_enabled=True)
                tensors = [x, *(self.inputs[index] for index in view.inputs[1:])]
                scalars = [self.scalars[n] for n in view.scalars]
                (x,) = tensors_of(replace(view.operation, state=state)(tensors, scalars))
            else:
                x = x.reshape(*self._rows_of(view.results[0]), x.shape[-1])
        return x.reshape(-1, x.shape[-1])


def _as_spec(x: Tensor, spec: TensorSpec) -> Tensor:
    x = x.to(spec.dtype)
    return x if x.shape == spec.shape else x.reshape(spec.shape)
