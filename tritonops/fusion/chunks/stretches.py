"""Finds a graph's wide stretches, such as an MLP: calls that widen each row and narrow it again.

A stretch begins at the matmuls that widen, takes the calls that read them row by row, and ends in
one narrow result. Nothing else reads the tensors inside it, so they need never be whole.
"""

import enum
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...capture.recorded import RecordedCall, RecordedGraph
from ...compat.dispatcher import schema_of
from ...compiler.passes.randomness import PHILOX_WORDS
from .rows import RESHAPES, dims_of

_ROW_NORMS = {"layer_norm", "native_layer_norm", "rms_norm"}
_DROPOUTS = {"dropout", "native_dropout"}
_COLUMN_VIEWS = {"slice", "narrow", "chunk", "split", "split_with_sizes", "tensor_split"}


class Kind(enum.Enum):
    """What a call does with the rows."""

    MATMUL = enum.auto()  # it multiplies them by a weight
    RESHAPE = enum.auto()  # it gives the same rows in the same order
    ROW = enum.auto()  # it gives a row for each row


class MatmulOperands(NamedTuple):
    input: int
    weight: int
    bias: int | None

    @classmethod
    def of(cls, name: str, inputs: Sequence[int]) -> "MatmulOperands":
        if name == "addmm":
            return cls(inputs[1], inputs[2], inputs[0])
        return cls(inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None)


class Stretch(NamedTuple):
    kinds: dict[RecordedCall, Kind]  # of its calls, in order
    result: int
    by_row: set[int]  # the inputs that are cut into chunks. Every chunk reads the others whole


def stretch_through(
    graph: RecordedGraph, pending: Sequence[RecordedCall], narrowing: RecordedCall
) -> Stretch | None:
    """The stretch in which this matmul reads the wide rows, if there is one worth running so."""
    widening = _widening_before(graph, pending, narrowing)
    if not widening:
        return None
    width = _columns(graph, _operands_of(narrowing).input)
    required = {narrowing, *widening}
    found = list(_Growth(graph, width).stretches(pending, required))
    if not found:
        return None
    # A checkpoint recomputes a stretch's result if a later call saves anything. So those calls are
    # taken in, such as a norm after an MLP. Of what then remains, we take the least.
    most_saving = _saving_count(found[-1])
    best = min(
        (stretch for stretch in found if _saving_count(stretch) == most_saving),
        key=lambda stretch: _whole_bytes(graph, stretch),
    )
    wide_bytes = graph.bytes_of(call.results[0] for call in widening)
    return best if wide_bytes > _extra_gradient_bytes(graph, best) else None


def _operands_of(matmul: RecordedCall) -> MatmulOperands:
    return MatmulOperands.of(matmul.operation.name, matmul.inputs)


def _columns(graph: RecordedGraph, operand: int) -> int:
    return graph.guarded[operand].shape[-1]


def _saving_count(stretch: Stretch) -> int:
    return sum(call.metadata.saves for call in stretch.kinds)


def _whole_bytes(graph: RecordedGraph, stretch: Stretch) -> int:
    return sum(graph.specs[x].distinct_bytes for x in (stretch.result, *stretch.by_row))


def _extra_gradient_bytes(graph: RecordedGraph, stretch: Stretch) -> int:
    """What it costs to sum the weights' gradients in float32."""
    matmuls = (call for call, kind in stretch.kinds.items() if kind is Kind.MATMUL)
    weights = (graph.guarded[_operands_of(call).weight] for call in matmuls)
    return sum(x.numel * max(4 - x.dtype.itemsize, 0) for x in weights if x.requires_grad)


def _widening_before(
    graph: RecordedGraph, pending: Sequence[RecordedCall], narrowing: RecordedCall
) -> list[RecordedCall]:
    """The matmuls that widen the rows which this one narrows."""
    wide = _operands_of(narrowing).input
    reached, widening = {wide}, list[RecordedCall]()
    for call in reversed(pending):
        if reached.isdisjoint(call.results):
            continue
        if not call.metadata.is_matmul:
            reached.update(call.inputs)
        elif call.metadata.widens:
            widening.append(call)
    if not widening or _columns(graph, narrowing.results[0]) >= _columns(graph, wide):
        return []
    return widening


@dataclass
class _Growth:
    """A stretch that takes in one call after another."""

    graph: RecordedGraph
    width: int  # of its wide rows
    kinds: dict[RecordedCall, Kind] = field(default_factory=dict)
    made: set[int] = field(default_factory=set)
    by_row: set[int] = field(default_factory=set)
    whole: set[int] = field(default_factory=set)
    # The results of the calls that broadcast an input over some rows only, such as one sample's.
    partly_broadcast: list[int] = field(default_factory=list)

    def stretches(
        self, pending: Sequence[RecordedCall], required: Collection[RecordedCall]
    ) -> Iterator[Stretch]:
        """Each that has the required calls, from the shortest to the longest."""
        for call in pending:
            if call not in required and self.made.isdisjoint(call.inputs):
                continue
            if not self._add(call):
                return
            result = self._lone_result(pending)
            if result is not None and all(each in self.kinds for each in required):
                yield Stretch(dict(self.kinds), result, set(self.by_row))

    def _lone_result(self, pending: Sequence[RecordedCall]) -> int | None:
        """The one tensor that is needed outside, if the stretch can end in it."""
        graph = self.graph
        read_outside = {x for call in pending if call not in self.kinds for x in call.inputs}
        needed = [x for x in self.made if graph.held[x] or x in read_outside]
        if len(needed) != 1 or self.kinds[graph.producers[needed[0]]] is Kind.RESHAPE:
            return None
        (result,) = needed
        if graph.producers[result].metadata.is_view or _columns(graph, result) >= self.width:
            return None
        leading = graph.guarded[result].shape[:-1]
        is_aligned = all(graph.guarded[x].shape[:-1] == leading for x in self.partly_broadcast)
        return result if is_aligned else None

    def _add(self, call: RecordedCall) -> bool:
        """False if the call does not go row by row, and the stretch can grow no further."""
        graph = self.graph
        kind = self._kind_of(call)
        if kind is None:
            return False
        result = graph.guarded[call.results[0]]
        for x in call.inputs:
            is_by_row = len(graph.specs[x].shape) >= 2
            if kind is Kind.MATMUL:
                is_by_row = x == _operands_of(call).input
            if x in self.made:
                continue
            (self.by_row if is_by_row else self.whole).add(x)
            if not is_by_row:
                continue
            spec = graph.guarded[x]
            if spec.shape[:-1] == result.shape[:-1]:
                if spec.shape[-1] >= self.width:
                    return False  # a wide tensor is stored in any case
            elif spec.numel != spec.shape[-1]:
                self.partly_broadcast.append(call.results[0])
        self.kinds[call] = kind
        self.made.update(call.results)
        return self.by_row.isdisjoint(self.whole)

    def _kind_of(self, call: RecordedCall) -> Kind | None:
        graph, metadata, name = self.graph, call.metadata, call.operation.name
        if metadata.is_matmul:
            return Kind.MATMUL if self._is_by_weight(call) else None
        results = [graph.guarded[x] for x in call.results]
        if metadata.writes or metadata.updates or any(len(x.shape) < 2 for x in results):
            return None
        if (name in RESHAPES or name == "slice") and self._is_reshape(call):
            return Kind.RESHAPE
        sources = [graph.guarded[x] for x in call.inputs if x in self.made]
        if not sources or any(x.shape[:-1] != results[0].shape[:-1] for x in sources + results):
            return None
        return Kind.ROW if self._stays_in_its_row(call) else None

    def _is_by_weight(self, call: RecordedCall) -> bool:
        graph, (x, weight, bias) = self.graph, _operands_of(call)
        if "conv" in call.operation.name or schema_of(call.operation.op).overload_name:
            return False
        for n in call.scalars:  # the factors of `addmm`
            graph.pin_scalar(n)
        bias_shape = (_columns(graph, call.results[0]),)
        has_usual_bias = bias is None or graph.guarded[bias].shape == bias_shape
        has_own_weight = weight != x and self.made.isdisjoint((weight, bias))
        has_no_factors = all(graph.scalars[n] == 1 for n in call.scalars)
        return has_usual_bias and has_own_weight and has_no_factors

    def _is_reshape(self, call: RecordedCall) -> bool:
        before, after = self.graph.guarded[call.inputs[0]], self.graph.guarded[call.results[0]]
        return (
            self.made.issuperset(call.inputs)
            and (after.dtype, after.requires_grad) == (before.dtype, before.requires_grad)
            and (after.numel, after.shape[-1]) == (before.numel, before.shape[-1])
        )

    def _stays_in_its_row(self, call: RecordedCall) -> bool:
        graph, metadata, name = self.graph, call.metadata, call.operation.name
        shape = graph.guarded[call.results[0]].shape
        if metadata.is_random:
            return name in _DROPOUTS and shape[-1] % PHILOX_WORDS == 0
        if name in _ROW_NORMS:
            normalized_rank = sum(own == "normalized_shape" for own, _ in call.operation.leaves())
            return normalized_rank == 1
        if metadata.is_pointwise and not metadata.is_view:
            # `type_as` reads a tensor that need not broadcast, and a batch norm counts dimensions.
            broadcasts = all(_broadcasts(graph.guarded[x].shape, shape) for x in call.inputs)
            return broadcasts and "norm" not in name
        if metadata.is_view and name not in _COLUMN_VIEWS:
            return False
        is_along_rows = [dim % len(shape) for dim in dims_of(call)] == [len(shape) - 1]
        return is_along_rows and all(graph.guarded[x].shape[:-1] == shape[:-1] for x in call.inputs)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own == other or own == 1 for own, other in pairs)
