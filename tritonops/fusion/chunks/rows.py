"""Which of a graph's calls take the rows of its heads' logits one at a time.

Such an operand's first dimensions count rows, and at most one more runs along the row. It is *wide*
if that one still has the classes. A call from wide operands to narrow ones is a *sink*.
"""

import enum
from collections.abc import Sequence

from ...capture.metadata import OutputMetadata
from ...capture.recorded import Calls, Held
from ...compat.dispatcher import schema_of

_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "contiguous"}
_RESHAPES |= {"squeeze", "unsqueeze", "expand", "alias"}
_SELECTIONS = {"slice", "select", "narrow"}
_TRANSPOSES = {"transpose", "permute", "movedim", "swapaxes", "mT"}
# Each reduction that can go along the rows first, and then across them. An extreme's gradient
# would be shared otherwise among ties.
SUMS = {"sum", "mean"}
EXTREMES = {
    "amax": "amax",
    "max": "amax",
    "amin": "amin",
    "min": "amin",
    "any": "any",
    "all": "all",
}
_CLASS_LOSSES = {"cross_entropy_loss", "nll_loss_nd", "nll_loss"}
_POINTWISE_LOSSES = {"kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}


class Role(enum.Enum):
    HEAD = enum.auto()
    RESHAPE = enum.auto()  # it gives the same rows in the same order
    SELECT = enum.auto()  # some of them
    CLASSES_FIRST = enum.auto()  # as a class loss takes a batch of sequences
    ROW = enum.auto()  # a row for each row
    REDUCTION = enum.auto()  # along the rows and across them
    POINTWISE_LOSS = enum.auto()
    CLASS_LOSS = enum.auto()


def constant(metadata: OutputMetadata, name: str) -> object:
    """One of a call's arguments that is no tensor, scalar or size. None if it has none such."""
    names = [argument.name for argument in schema_of(metadata.op).arguments]
    given = dict(zip(names, metadata.entry.arguments, strict=False)).get(name)
    if not isinstance(given, tuple):
        return None
    return given[1] if given[0] is None else [item[1] for item in given[1:]]


class Rows:
    def __init__(self, graph: Calls, calls: Sequence[int]) -> None:
        self.graph = graph
        self.roles: dict[int, Role] = {}  # by call
        self.sources: dict[int, list[int]] = {}  # by call: the inputs that come by rows
        self.leading: dict[int, int] = {}  # by operand: how many of its dimensions count rows
        self.wide: set[int] = set()
        self._transposed: set[int] = set()
        for n in calls:
            self._consider(n)

    def is_sink(self, call: int) -> bool:
        _, inputs, results, _ = self.graph[call]
        return (
            call in self.roles and results[0] not in self.wide and not self.wide.isdisjoint(inputs)
        )

    def _consider(self, n: int) -> None:
        graph, (metadata, inputs, results, _) = self.graph, self.graph[n]
        if metadata.is_head:
            self.roles[n], self.sources[n] = Role.HEAD, []
            self._note(results[0], metadata.results[0].rank - 1, is_wide=True)
            return
        known = sorted((x for x in inputs if x in self.leading), key=lambda x: x not in self.wide)
        if not known or metadata.is_random:
            return
        first, sources = known[0], [x for x in known if self._has_same_rows(x, known[0])]
        if not self.wide.isdisjoint(set(known) - set(sources)):
            return
        if (role := self._role(n, first)) is None:
            return
        self.roles[n], self.sources[n] = role, [first] if role is Role.SELECT else sources
        shape, result = graph.guarded[first].shape, graph.guarded[results[0]].shape
        if role in (Role.RESHAPE, Role.SELECT, Role.CLASSES_FIRST):
            self._note(results[0], len(result) - 1, is_wide=True)
            self._transposed.update(results if role is Role.CLASSES_FIRST else ())
        elif role is Role.ROW:
            keeps_classes = len(result) == len(shape) and result[-1] == shape[-1]
            for x in results:
                self._note(
                    x,
                    self.leading[first],
                    first in self.wide and (metadata.is_view or keeps_classes),
                )

    def _note(self, operand: int, leading: int, is_wide: bool) -> None:
        """A narrow one that can be looked at is read as it is, so that all its gradient shows."""
        graph = self.graph
        if is_wide or not (graph.held[operand] and graph.specs[operand].requires_grad):
            self.leading[operand] = leading
        self.wide.update([operand] * is_wide)

    def _has_same_rows(self, a: int, b: int) -> bool:
        count, (own, other) = self.leading[a], (self.graph.guarded[x].shape for x in (a, b))
        is_alike = count == self.leading[b] and (a in self._transposed) == (b in self._transposed)
        return is_alike and len(own) == len(other) and own[:count] == other[:count]

    def _role(self, n: int, source: int) -> Role | None:
        graph, (metadata, inputs, results, _) = self.graph, self.graph[n]
        name, leading = metadata.entry.name, self.leading[source]
        before, after = graph.guarded[source].shape, graph.guarded[results[0]].shape
        if any(graph.held[x] == Held.BY_NODE for x in inputs if x in self.wide):
            return None
        if name in _CLASS_LOSSES and source in self.wide:
            has_classes_second = leading == 1 or source in self._transposed
            is_soft = graph.specs[inputs[1]].dtype.is_floating_point
            is_plain = inputs[0] in self.wide and not (is_soft and leading > 1)
            return Role.CLASS_LOSS if has_classes_second and is_plain else None
        if source in self._transposed:
            return None
        keeps_rows = after[:leading] == before[:leading] and len(after) <= leading + 1
        if metadata.is_pointwise and name not in _RESHAPES:
            return Role.ROW if keeps_rows and len(after) == len(before) else None
        if source not in self.wide:
            dim = constant(metadata, "dim")
            return (
                Role.ROW
                if name in ("squeeze", "unsqueeze") and keeps_rows and dim in (-1, leading)
                else None
            )
        if name == "index":
            indices = metadata.entry.arguments[1]
            is_of_rows = (
                isinstance(indices, tuple) and len(indices[1:]) <= leading and len(after) > 1
            )
            return Role.SELECT if is_of_rows and self.wide.isdisjoint(inputs[1:]) else None
        if metadata.is_view or name in _RESHAPES:
            return (
                self._role_of_view(n, source) if source == inputs[0] and len(results) == 1 else None
            )
        if name in _POINTWISE_LOSSES:
            shapes = (graph.guarded[x].shape for x in inputs)
            is_whole = all(shape == before for shape in shapes)
            return None if not is_whole else Role.POINTWISE_LOSS if not after else Role.ROW
        return self._role_of_reduction(n, source, keeps_rows) if source == inputs[0] else None

    def _role_of_view(self, n: int, source: int) -> Role | None:
        graph, (metadata, _, results, _) = self.graph, self.graph[n]
        name, before, after = metadata.entry.name, graph.guarded[source], graph.guarded[results[0]]
        last = len(before.shape) - 1
        if name in _SELECTIONS and constant(metadata, "dim") in (-1, last):
            return Role.ROW
        if len(after.shape) < 2 or after.dtype != before.dtype:
            return None
        if name in _SELECTIONS:
            return Role.SELECT
        if name in _RESHAPES:
            is_same = after.shape[-1] == before.shape[-1] and after.numel == before.numel
            return Role.RESHAPE if is_same else None
        swapped = (before.strides[0], before.strides[-1], before.strides[1])
        is_swapped = name in _TRANSPOSES and last == 2 and after.strides == swapped
        is_swapped &= after.shape[:2] == (before.shape[0], before.shape[-1])
        return Role.CLASSES_FIRST if is_swapped else None

    def _role_of_reduction(self, n: int, source: int, keeps_rows: bool) -> Role | None:
        """Or of anything else that names the dimensions that it works along."""
        graph, (metadata, inputs, _, _) = self.graph, self.graph[n]
        name, leading = metadata.entry.name, self.leading[source]
        named = constant(metadata, "dim")
        listed = [named] if isinstance(named, int) else named if isinstance(named, list) else []
        dims = {dim % (leading + 1) for dim in listed}
        if dims == {leading}:
            rows = graph.guarded[source].shape[:-1]
            is_aligned = all(graph.guarded[x].shape[:-1] == rows for x in inputs)
            return Role.ROW if keeps_rows and is_aligned else None
        is_total = name in SUMS or (name in EXTREMES and not metadata.results[0].requires_grad)
        is_alone = len(inputs) == len(metadata.results) == 1
        return Role.REDUCTION if is_total and is_alone and (not dims or leading in dims) else None
