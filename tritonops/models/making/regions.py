"""How to make a group's calls: which share kernels, which PyTorch makes, and which go unmade."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.tensors import TensorSpec
from ...passes.tape import name_of
from ...refusals import Refusal, Unsupported
from ...runtime.plan import results_and_kept
from ..surroundings import unprofiled
from .pieces import Node, Piece, Value
from .saving import saving

ALONE = "it is alone, and one pass in PyTorch too"
STORED = "its logits were read, or no plain cross-entropy took them"
# Alone, anything else gains nothing, and `relu` or `softmax` would save one more tensor.
_WORTH_ALONE = "norm", "gelu", "silu", "mish", "dropout", "cross_entropy"


def regions_of(nodes: Sequence[Node], alive: Sequence[Value]) -> list["Region"]:
    """In the order to run them. A matmul comes alone, and rows are normalised before they are cut.

    A kernel that did both would need float32 buffers, which cost more than one stored result.
    """
    regions, done = [], set[int]()
    needed = _ancestors(nodes, alive, done)
    for n in needed:
        outcome, inputs = nodes[n]
        early = [n] if outcome.is_matmul else []
        if outcome.is_view and outcome.results[0].numel < outcome.inputs[0].numel:
            early = _ancestors(nodes, inputs[:1], done)
            early *= any(nodes[m].outcome.reduces for m in early)
        if outcome.is_view and _is_held_and_read(nodes, n, alive, needed):
            early = _ancestors(nodes, [(n, 0)], done)
        if early:
            used = (x for m in needed if m not in early for x in nodes[m].inputs)
            wanted = [x for x in dict.fromkeys([*alive, *used]) if _maker(x) in early]
            regions.append(Region(nodes, wanted, done))
            done = {*done, *early}
    return [*regions, Region(nodes, alive, done)]


def _is_held_and_read(
    nodes: Sequence[Node], view: int, alive: Sequence[Value], needed: Sequence[int]
) -> bool:
    """Inside a kernel, the gradient of what reads such a view would pass it by."""
    held = {x for x in alive if _maker(x) == view}
    if not held or not nodes[view].outcome.results[0].requires_grad:
        return False
    for n in needed:
        if held.intersection(nodes[n].inputs):
            if not nodes[n].outcome.is_view:
                return True
            held.update((n, k) for k in range(len(nodes[n].outcome.results)))
    return False


class Region:
    """It gives the `wanted` values. Views among them stay views, of what it computes."""

    def __init__(self, nodes: Sequence[Node], wanted: Sequence[Value], done: set[int]) -> None:
        self.nodes, self.done, self.needed = nodes, done, _ancestors(nodes, wanted, done)
        self.views: list[int] = []
        stored = [
            x for x in dict.fromkeys(map(self._behind_views, wanted)) if _maker(x) in self.needed
        ]
        self.views = sorted({*self.views})
        calls = _ancestors(nodes, stored, done)
        self.computed = [n for n in calls if not nodes[n].outcome.is_view]
        self.names = [name_of(nodes[n].outcome.entry.function).strip("_") for n in self.computed]
        self.reason: str | None = STORED if self.names == ["linear"] else ALONE
        self.bytes_saved = 0
        if len(self.computed) > 1 or any(w in name for name in self.names for w in _WORTH_ALONE):
            self.whole = Piece(nodes, calls, stored)
            self.pieces = self._cut(calls, stored) or [self.whole]
            self.reason = self._refusal()
            self.bytes_saved = self._bytes_saved()

    def run(self, known: dict[Value, Tensor], hooks: Any) -> None:
        """Adds to `known`. `hooks` are those for saved tensors that the model has set."""
        if self.reason is None:
            self.reason = self._launch(known, hooks)
        for n in self.needed if self.reason else self.views:
            outcome, inputs = self.nodes[n]
            with unprofiled() if outcome.is_view else contextlib.nullcontext():
                results = outcome.play([known[x] for x in inputs])
            known.update({(n, k): result for k, result in enumerate(results)})

    def _launch(self, known: dict[Value, Tensor], hooks: Any) -> str | None:
        op, values = self.whole.op, (*[known[x] for x in self.whole.inputs], *self.whole.numbers)
        try:
            replay = op.find(values, op.options(values), False)
        except Exception as error:  # of the compiler, which must not stop a model that worked
            return f"it does not compile ({type(error).__name__})"
        if isinstance(replay, Refusal):
            return replay.reason
        results, kept = results_and_kept(replay(values))
        for value, result in zip(self.whole.results, results, strict=True):
            known[value] = _laid_out(result, self._spec(value))
        if op.is_differentiable:
            with saving(hooks), unprofiled():
                for piece in (piece for piece in self.pieces if piece.op.is_differentiable):
                    own = [
                        known[x].detach() if x in piece.inputs else known[x] for x in piece.results
                    ]
                    rows = kept if piece is self.pieces[-1] else ()
                    given = (*(known[x] for x in piece.inputs), *piece.numbers)
                    own = piece.op.attach(given, own, rows, piece.unsaved)
                    known.update(zip(piece.results, own, strict=True))
        return None

    def _refusal(self) -> str | None:
        try:
            for piece in self.pieces:
                piece.find_saved()
        except Unsupported as refusal:
            return str(refusal)
        return None

    def _cut(self, calls: Sequence[int], stored: Sequence[Value]) -> list[Piece]:
        """Before a norm whose input is stored anyway. Then backward reads that, and not its terms.

        The norm's piece passes that input on, and so sums its two gradients itself.
        """
        for value in reversed(stored):
            head = _ancestors(self.nodes, [value], self.done)
            tail = [n for n in calls if n not in head]
            shared = {x for n in tail for x in self.nodes[n].inputs if _maker(x) in head}
            reduces = [any(self.nodes[n].outcome.reduces for n in part) for part in (head, tail)]
            if shared == {value} and reduces == [False, True]:
                early = [x for x in stored if _maker(x) in head]
                late = [value, *(x for x in stored if x not in early)]
                return [Piece(self.nodes, head, early), Piece(self.nodes, tail, late)]
        return []

    def _behind_views(self, value: Value) -> Value:
        while (n := _maker(value)) in self.needed and self.nodes[n].outcome.is_view:
            self.views.append(n)
            value = self.nodes[n].inputs[0]
        return value

    def _spec(self, value: Any) -> TensorSpec:
        return self.nodes[value[0]].outcome.results[value[1]]  # type: ignore[no-any-return]

    def _bytes_saved(self) -> int:
        outcomes = [self.nodes[n].outcome for n in self.computed]
        apart = [spec for outcome in outcomes for spec in (*outcome.inputs, *outcome.results)]
        together = [*self.whole.examples, *map(self._spec, self.whole.results)]
        return sum(spec.distinct_bytes for spec in apart) - sum(
            spec.distinct_bytes for spec in together
        )


def _maker(value: Value) -> int:
    return -1 if isinstance(value, int) else value[0]


def _ancestors(nodes: Sequence[Node], values: Iterable[Value], done: set[int]) -> list[int]:
    """The calls that are still to be made for these values."""
    makers = {*map(_maker, values)}
    for n in reversed(range(len(nodes))):
        if n in makers and n not in done:
            makers.update(map(_maker, nodes[n].inputs))
    return sorted(makers - done - {-1})


def _laid_out(result: Tensor, spec: TensorSpec) -> Tensor:
    """With the strides that the model has been told of."""
    dtype, device, shape, strides, _ = spec
    if result.stride() == strides:
        return result
    if all(n == 1 or a == b for n, a, b in zip(shape, result.stride(), strides, strict=True)):
        return result.as_strided_(shape, strides)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(result)
