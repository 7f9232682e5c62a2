"""Which calls of a graph take the rows of a head's logits one at a time.

An operand that comes by rows has leading dimensions that count the rows, and at most one more that
runs along a row. It is *wide* if that one still has the classes. A *row reduction* is a call from
wide operands to narrow ones, such as a loss or an argmax.
"""

import enum
from collections.abc import Sequence

from ...capture.recorded import Liveness, RecordedCall, RecordedGraph

RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "contiguous"}
RESHAPES |= {"squeeze", "unsqueeze", "expand", "alias"}
_SELECTIONS = {"slice", "select", "narrow"}
_TRANSPOSES = {"transpose", "permute", "movedim", "swapaxes", "mT", "t", "numpy_T"}
_POINTWISE_LOSSES = {"kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
CLASS_LOSSES = {"cross_entropy_loss", "nll_loss_nd", "nll_loss"}
# These can reduce each row first, and then the rows. An extreme can only if it has no gradient,
# which would be shared differently among ties.
SUMS = {"sum", "mean"}
EXTREMES = {"amax", "max", "amin", "min", "any", "all"}


class Role(enum.Enum):
    HEAD = enum.auto()
    RESHAPE = enum.auto()  # it gives the same rows in the same order
    SELECT = enum.auto()  # it gives some of the rows
    CLASSES_FIRST = enum.auto()  # (batch, classes, sequence), as a class loss takes its input
    TRANSPOSE = enum.auto()  # of a matrix: it gives the rows of a head with its operands swapped
    ROW = enum.auto()  # it gives a row for each row
    REDUCTION = enum.auto()  # along the rows and across them
    POINTWISE_LOSS = enum.auto()
    CLASS_LOSS = enum.auto()


REARRANGING = Role.RESHAPE, Role.SELECT, Role.CLASSES_FIRST, Role.TRANSPOSE


class RowAnalysis:
    def __init__(self, graph: RecordedGraph, calls: Sequence[RecordedCall]) -> None:
        self.graph = graph
        self.roles: dict[RecordedCall, Role] = {}
        self.sources: dict[RecordedCall, list[int]] = {}  # the inputs that come by rows
        self.leading: dict[int, int] = {}  # how many of an operand's dimensions count rows
        self.wide: set[int] = set()
        self.transposed: set[int] = set()  # with the classes first
        self.swappable: set[int] = set()  # matrices that are pointwise in heads with no bias
        for call in calls:
            self._add(call)

    def is_row_reduction(self, call: RecordedCall) -> bool:
        reads_wide = not self.wide.isdisjoint(call.inputs)
        return call in self.roles and reads_wide and call.results[0] not in self.wide

    def _add(self, call: RecordedCall) -> None:
        if call.metadata.is_head:
            self.roles[call], self.sources[call] = Role.HEAD, []
            self._add_operand(call.results[0], call.metadata.results[0].rank - 1, is_wide=True)
            if call.metadata.ranks == (2, 2):
                self.swappable.update(call.results)
            return
        by_rows = [x for x in call.inputs if x in self.leading]
        by_rows.sort(key=lambda x: x not in self.wide)
        if not by_rows or call.metadata.is_random:
            return
        first = by_rows[0]
        sources = [x for x in by_rows if self._has_same_rows(x, first)]
        has_other_rows = any(x in self.wide and x not in sources for x in by_rows)
        if has_other_rows or (role := self._role_of(call, first)) is None:
            return
        self.roles[call], self.sources[call] = role, [first] if role is Role.SELECT else sources
        before, after = (self.graph.guarded[x].shape for x in (first, call.results[0]))
        if role in REARRANGING:
            self._add_operand(call.results[0], len(after) - 1, is_wide=True)
        if role is Role.CLASSES_FIRST:
            self.transposed.update(call.results)
        is_pointwise = role is Role.ROW and call.metadata.is_pointwise and not call.metadata.is_view
        if (is_pointwise or role is Role.TRANSPOSE) and self.swappable.issuperset(sources):
            self.swappable.update(call.results)
        if role is Role.ROW:
            keeps_classes = len(after) == len(before) and after[-1] == before[-1]
            is_wide = first in self.wide and (call.metadata.is_view or keeps_classes)
            for x in call.results:
                self._add_operand(x, self.leading[first], is_wide)

    def _add_operand(self, operand: int, leading: int, is_wide: bool) -> None:
        # A narrow one that the user holds is read whole, so that a hook sees all its gradient.
        if is_wide or not (self.graph.held[operand] and self.graph.specs[operand].requires_grad):
            self.leading[operand] = leading
        if is_wide:
            self.wide.add(operand)

    def _has_same_rows(self, a: int, b: int) -> bool:
        count = self.leading[a]
        if count != self.leading[b] or (a in self.transposed) != (b in self.transposed):
            return False
        own, other = self.graph.guarded[a].shape, self.graph.guarded[b].shape
        return len(own) == len(other) and own[:count] == other[:count]

    def _role_of(self, call: RecordedCall, source: int) -> Role | None:
        graph, name, leading = self.graph, call.operation.name, self.leading[source]
        before, after = graph.guarded[source].shape, graph.guarded[call.results[0]].shape
        if any(graph.held[x] == Liveness.BY_NODE for x in call.inputs if x in self.wide):
            return None
        if name in CLASS_LOSSES and source in self.wide:
            has_classes_second = leading == 1 or source in self.transposed
            has_probabilities = graph.specs[call.inputs[1]].dtype.is_floating_point
            is_usual = call.inputs[0] in self.wide and not (has_probabilities and leading > 1)
            return Role.CLASS_LOSS if has_classes_second and is_usual else None
        if source in self.transposed:
            return None
        if name in _TRANSPOSES:
            return self._role_of_transpose(call, source) if source in self.wide else None
        keeps_rows = after[:leading] == before[:leading] and len(after) <= leading + 1
        if call.metadata.is_pointwise and name not in RESHAPES:
            return Role.ROW if keeps_rows and len(after) == len(before) else None
        if source not in self.wide:
            is_of_last = name in ("squeeze", "unsqueeze") and dims_of(call) in ([-1], [leading])
            return Role.ROW if is_of_last and keeps_rows else None
        if name == "index":
            index_count = sum(own == "indices" for own, _ in call.operation.leaves())
            picks_rows = index_count <= leading and len(after) > 1
            return Role.SELECT if picks_rows and self.wide.isdisjoint(call.inputs[1:]) else None
        if name in _POINTWISE_LOSSES:
            if any(graph.guarded[x].shape != before for x in call.inputs):
                return None
            return Role.ROW if after else Role.POINTWISE_LOSS
        if source != call.inputs[0]:
            return None
        if call.metadata.is_view or name in RESHAPES:
            return self._role_of_view(call, source) if len(call.results) == 1 else None
        return self._role_by_dims(call, source, keeps_rows)

    def _role_of_view(self, call: RecordedCall, source: int) -> Role | None:
        name = call.operation.name
        before, after = self.graph.guarded[source], self.graph.guarded[call.results[0]]
        last = len(before.shape) - 1
        if name in _SELECTIONS and dims_of(call) in ([-1], [last]):
            return None if name == "select" else Role.ROW  # one class is a view with no columns
        if len(after.shape) < 2 or after.dtype != before.dtype:
            return None
        if name in _SELECTIONS:
            return Role.SELECT
        if name in RESHAPES:
            keeps_rows = after.shape[-1] == before.shape[-1] and after.numel == before.numel
            return Role.RESHAPE if keeps_rows else None
        return None

    def _role_of_transpose(self, call: RecordedCall, source: int) -> Role | None:
        before, after = self.graph.guarded[source], self.graph.guarded[call.results[0]]
        if after.shape != _last_two_swapped(before.shape):
            return None
        if after.strides != _last_two_swapped(before.strides):
            return None
        if len(before.shape) == 3:
            return Role.CLASSES_FIRST
        return Role.TRANSPOSE if source in self.swappable else None

    def _role_by_dims(self, call: RecordedCall, source: int, keeps_rows: bool) -> Role | None:
        """For a reduction, or any other op that names the dimensions that it works along."""
        graph, name, leading = self.graph, call.operation.name, self.leading[source]
        dims = {dim % (leading + 1) for dim in dims_of(call)}
        if dims == {leading}:
            rows = graph.guarded[source].shape[:-1]
            is_aligned = all(graph.guarded[x].shape[:-1] == rows for x in call.inputs)
            return Role.ROW if keeps_rows and is_aligned else None
        is_tracked = call.metadata.results[0].requires_grad
        can_split = name in SUMS or (name in EXTREMES and not is_tracked)
        is_unary = len(call.inputs) == len(call.results) == 1
        return Role.REDUCTION if can_split and is_unary and (not dims or leading in dims) else None


def _last_two_swapped(sizes: Sequence[int]) -> tuple[int, ...]:
    return *sizes[:-2], sizes[-1], sizes[-2]


def dims_of(call: RecordedCall) -> list[int]:
    return [dim for dim in call.operation.constants("dim") if isinstance(dim, int)]
