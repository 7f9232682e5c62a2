"""Finds a graph's wide stretches, such as an MLP: calls that widen each row and narrow it again.

A stretch has the matmuls that widen, the calls around them that go row by row, and one narrow
result. Nothing else reads the tensors inside it, so they need never be whole.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...capture.recorded import RecordedCall, RecordedGraph
from .row_calls import CallRole, MatmulOperands, has_rows, role_of

Roles = Mapping[RecordedCall, CallRole]


class Stretch(NamedTuple):
    roles: Roles  # of its calls, in order
    result: int
    cut_inputs: set[int]  # the inputs that are cut into chunks. Every chunk reads the others whole


def stretch_through(
    graph: RecordedGraph, pending: Sequence[RecordedCall], narrowing: RecordedCall
) -> Stretch | None:
    """The stretch in which this matmul reads the wide rows, if there is one worth chunking."""
    wide_operand = MatmulOperands.of(narrowing).input
    widening = _widening_before(pending, wide_operand)
    wide = graph.guarded[wide_operand]
    if not widening or graph.guarded[narrowing.results[0]].shape[-1] >= wide.shape[-1]:
        return None
    search = _Search(graph, pending, wide.numel // wide.shape[-1], wide.shape[-1])
    found = list(search.stretches_with({narrowing, *widening}))
    if not found:
        return None

    # A checkpoint recomputes a stretch's result if a later call saves anything. So those calls are
    # taken in, such as a norm after an MLP. Among what then remains, we take the least memory.
    most_calls = _saving_call_count(found[-1])
    candidates = (stretch for stretch in found if _saving_call_count(stretch) == most_calls)
    best = min(candidates, key=lambda stretch: _stored_bytes(graph, stretch))
    best = search.with_earlier_calls(best)
    wide_bytes = graph.bytes_of(call.results[0] for call in widening)
    return best if wide_bytes > _extra_bytes(graph, best) else None


def _widening_before(pending: Sequence[RecordedCall], operand: int) -> list[RecordedCall]:
    """The widening matmuls whose results reach the operand through no other matmul."""
    reached, widening = {operand}, list[RecordedCall]()
    for call in reversed(pending):
        if reached.isdisjoint(call.results):
            continue
        if not call.metadata.is_matmul:
            reached.update(call.inputs)
        elif call.metadata.widens:
            widening.append(call)
    return widening


def _saving_call_count(stretch: Stretch) -> int:
    return sum(call.metadata.saves for call in stretch.roles)


def _stored_bytes(graph: RecordedGraph, stretch: Stretch) -> int:
    return sum(graph.specs[x].distinct_bytes for x in (stretch.result, *stretch.cut_inputs))


def _extra_bytes(graph: RecordedGraph, stretch: Stretch) -> int:
    """What the loop holds for all its weights at once: autocast's copies, and gradients' sums."""
    total = 0
    for matmul in (call for call, role in stretch.roles.items() if role is CallRole.MATMUL):
        weight, result = graph.guarded[MatmulOperands.of(matmul).weight], matmul.metadata.results[0]
        if weight.dtype != result.dtype:
            total += weight.numel * result.dtype.itemsize
        if not (weight.requires_grad and result.requires_grad):
            continue
        if weight.dtype.itemsize == 2:
            total += weight.numel * 2  # its float32 sum, beyond the gradient itself
        else:  # the sum is the gradient, which eager would make about halfway through
            total += weight.numel * weight.dtype.itemsize // 2
    return total


@dataclass(frozen=True)
class _Search:
    graph: RecordedGraph
    pending: Sequence[RecordedCall]
    row_count: int
    width: int  # of the wide rows

    def stretches_with(self, required: set[RecordedCall]) -> Iterator[Stretch]:
        """Those that begin with these calls and go on to what reads them, the shortest first."""
        roles, made = dict[RecordedCall, CallRole](), set[int]()
        for call in self.pending:
            if call not in required and made.isdisjoint(call.inputs):
                continue
            role = role_of(self.graph, call, self.row_count)
            if role is None:
                return
            roles[call] = role
            made.update(call.results)
            if required.issubset(roles) and (stretch := self._as_stretch(roles)):
                yield stretch

    def with_earlier_calls(self, stretch: Stretch) -> Stretch:
        """With those that nothing else reads, such as a norm, whose result is then not stored."""
        for call in reversed(self.pending):
            if call in stretch.roles or stretch.cut_inputs.isdisjoint(call.results):
                continue
            if role := role_of(self.graph, call, self.row_count):
                stretch = self._as_stretch({**stretch.roles, call: role}) or stretch
        return stretch

    def _as_stretch(self, roles: Roles) -> Stretch | None:
        """None if these calls have more than one result, or a wide tensor is stored in any case."""
        graph = self.graph
        made = {x for call in roles for x in call.results}
        read_outside = {x for call in self.pending if call not in roles for x in call.inputs}
        results = [x for x in made if graph.held[x] or x in read_outside]
        if len(results) != 1:
            return None
        (result,) = results
        last = graph.producers[result]
        if last.metadata.is_view or roles[last] is CallRole.RESHAPE:
            return None

        cut_inputs, uncut_inputs = set[int](), set[int]()
        for call, role in roles.items():
            cut = self._cut_inputs_of(call, role)
            cut_inputs.update(cut)
            uncut_inputs.update(set(call.inputs) - cut)
            if not self._is_aligned(call, cut, result):
                return None
        if not uncut_inputs.isdisjoint(cut_inputs | made):
            return None
        stored = result, *self._with_all_rows(cut_inputs - made)
        if any(graph.guarded[x].shape[-1] >= self.width for x in stored):
            return None
        ordered = {call: roles[call] for call in self.pending if call in roles}
        return Stretch(ordered, result, cut_inputs - made)

    def _cut_inputs_of(self, call: RecordedCall, role: CallRole) -> set[int]:
        if role is CallRole.MATMUL:
            return {MatmulOperands.of(call).input}
        return {x for x in call.inputs if len(self.graph.specs[x].shape) >= 2}

    def _with_all_rows(self, operands: set[int]) -> set[int]:
        """Those with all the rows. The others broadcast."""
        return {x for x in operands if has_rows(self.graph.guarded[x], self.row_count)}

    def _is_aligned(self, call: RecordedCall, cut_inputs: set[int], result: int) -> bool:
        """An input with a row for each sample, say, is cut by the dimensions of the result."""
        guarded = self.graph.guarded
        if all(has_rows(guarded[x], 1) for x in cut_inputs - self._with_all_rows(cut_inputs)):
            return True
        return guarded[call.results[0]].shape[:-1] == guarded[result].shape[:-1]
