"""One pass over some heads' chunks, for all the row reductions that read the same rows of them.

Views that pick or reshape rows move before the heads: they are applied to each head's input, and to
every other input that comes by rows. A transpose moves there too, and swaps the head's
input with its weight. What is left is an ordinary graph over matrices, of one chunk.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...capture.graph import AtenCall, AtenGraph
from ...capture.operation import Operation, TensorArgument, tensors_of
from ...capture.recorded import RecordedCall
from ...compiler.ir.tensors import TensorSpec
from ..function import FusedFunction
from ..regions.cache import unless_a_size
from .executor import call_last, run_by_chunks
from .loop import Projection
from .observed import through_logits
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
        inputs, held, scalars, specs = (
            dict(zip(numbers, each, strict=False))
            for numbers in (self.inputs, self.held, self.scalars, self.made)
        )
        device = specs[self.made[0]].device
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            results = _Run(self, inputs, scalars, specs).results(device)
            if held and any(x.requires_grad for x in results.values()):
                return through_logits(AtenGraph(self.calls), inputs, held, scalars, results)
        return list(results.values())


class _Run(NamedTuple):
    """One call of a pass. The mappings are by the recorded graph's numbers."""

    chunked: ChunkedPass
    inputs: Mapping[int, Tensor]
    scalars: Mapping[int, float]
    specs: Mapping[int, TensorSpec]

    def results(self, device: torch.device) -> dict[int, Tensor]:
        chunked = self.chunked
        others = {n: self._other_input(other) for other, n in chunked.others.items()}
        split = [n for other, n in chunked.others.items() if other.views is not None]
        combinations = [self._combination(call, others) for call in chunked.reductions]
        combinations.sort(key=lambda combination: not combination.is_tracked)
        first, *rest = combinations
        # If only one total has a gradient, the executor makes that while the logits exist.
        is_lone_total = first.is_tracked and not any(each.is_tracked for each in rest)
        divisor = first.divisor(device) if is_lone_total else None
        ends = [x for each in combinations for x in chunked.reductions[each.call].results]

        def of_chunk(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip([*chunked.heads.values(), *split], tensors, strict=True))
            made = chunked.chunk_graph.run(others | given, self.scalars)
            return tuple(made[x] for x in ends)

        projections = list(map(self._projection, chunked.heads))
        args = (*(others[n] for n in split), of_chunk)
        # To find ignored rows, the host waits. That pays for padded tokens, and not for a batch.
        has_tokens = any(head.call.operation.name == "linear" for head in chunked.heads)
        ignored = first.ignored_rows if has_tokens and not rest else None
        by_row = iter(run_by_chunks(_fused_chunk, projections, args, divisor, ignored))
        results = dict[int, Tensor]()
        for combination in combinations:
            values: Sequence[Tensor] = [next(by_row) for _ in combination.call.results]
            if combination is not first or divisor is None:
                values = combination.combine(values)
            for x, value in zip(combination.call.results, values, strict=True):
                results[x] = value.to(self.specs[x].dtype).reshape(self.specs[x].shape)
        return {x: results[x] for x in chunked.results}

    def _combination(self, call: RecordedCall, others: Mapping[int, Tensor]) -> Combination:
        rows = self.chunked.rows
        own = [others[n] for n in self.chunked.reductions[call].inputs if n in others]
        scalars = [self.scalars[n] for n in call.scalars]
        shape = self._rows_of(rows.sources[call][0])
        return Combination(call, rows.roles[call], shape, own, scalars)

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
            return x.flatten() if x.ndim > 1 else x
        if other.has_columns:
            return self._viewed(x.expand(*rows, x.shape[-1]), other.views)
        if not other.views:
            return x.expand(rows).reshape(-1)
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
