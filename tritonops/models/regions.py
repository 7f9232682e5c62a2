"""How to make a group's calls: which share kernels, which PyTorch makes, and which go unmade."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..fusion.capture.recording import name_of
from ..planning.refusals import Refusal, Unsupported
from ..runtime.plan import Keeping
from .outcomes import Meta
from .pieces import Node, Piece, Value
from .saving import adopt, saving

ALONE = "it is alone, and one pass in PyTorch too"
# Alone, anything else gains nothing, and `relu` or `softmax` would save one more tensor.
_WORTH_ALONE = "norm", "gelu", "silu", "mish", "dropout", "cross_entropy"


class Region:
    """It gives the values that are `alive`. Views among them stay views, of what it computes."""

    def __init__(self, nodes: Sequence[Node], alive: Sequence[Value]) -> None:
        self.nodes, self.alive = nodes, alive
        self.needed = self._ancestors(alive)
        self.products = [n for n in self.needed if nodes[n].outcome.is_product]
        self.views: list[int] = []
        stored = [x for x in dict.fromkeys(map(self._base, alive)) if not self._is_given(x)]
        self.views = sorted({*self.views})
        calls = [n for n in self._ancestors(stored) if n not in self.products]
        self.works = [n for n in calls if not nodes[n].outcome.is_view]
        self.names = [name_of(nodes[n].outcome.entry.function).strip("_") for n in self.works]
        self.reason: str | None = ALONE  # that PyTorch makes the calls
        self.bytes_saved = 0
        if len(self.works) > 1 or any(w in name for name in self.names for w in _WORTH_ALONE):
            self.whole = Piece(nodes, calls, stored)
            self.pieces = self._cut(calls, stored) or [self.whole]
            self.reason = self._refusal()
            self.bytes_saved = self._bytes_saved()

    def run(self, tensors: Sequence[Tensor], hooks: Any) -> list[Tensor]:
        """`hooks` are those for saved tensors that the model has set."""
        known: dict[Value, Tensor] = dict(enumerate(tensors))
        self._play(self.products, known)
        if self.reason is None:
            self.reason = self._launch(known, hooks)
        self._play(self.needed if self.reason else self.views, known)
        return [known[value] for value in self.alive]

    def _play(self, calls: Iterable[int], known: dict[Value, Tensor]) -> None:
        for n in calls:
            outcome, inputs = self.nodes[n]
            if not outcome.is_product or (n, 0) not in known:
                for k, result in enumerate(outcome.play([known[x] for x in inputs])):
                    known[n, k] = result

    def _launch(self, known: dict[Value, Tensor], hooks: Any) -> str | None:
        op, values = self.whole.op, (*[known[x] for x in self.whole.inputs], *self.whole.numbers)
        try:
            replay = op.find(values, op.options(values), False)
        except Exception as error:  # of the compiler, which must not stop a model that worked
            return f"it does not compile ({type(error).__name__})"
        if isinstance(replay, Refusal):
            return replay.reason
        found = replay(values)
        found, kept = found if type(found) is Keeping else (found, ())
        results = found if type(found) is tuple else (found,)
        for value, result in zip(self.whole.results, results, strict=True):
            known[value] = _laid_out(result, self._meta(value))
        if op.is_differentiable:
            with saving(hooks):
                for piece in (piece for piece in self.pieces if piece.op.is_differentiable):
                    own = [
                        known[x].detach() if x in piece.inputs else known[x] for x in piece.results
                    ]
                    rows = kept if piece is self.pieces[-1] else ()
                    own = adopt(piece, own, rows, *[known[x] for x in piece.inputs])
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
            head = [n for n in self._ancestors([value]) if n in calls]
            tail = [n for n in calls if n not in head]
            shared = {x for n in tail for x in self.nodes[n].inputs if self._maker(x) in head}
            reduces = [any(self.nodes[n].outcome.reduces for n in part) for part in (head, tail)]
            if shared == {value} and reduces == [False, True]:
                early = [x for x in stored if self._maker(x) in head]
                late = [value, *(x for x in stored if x not in early)]
                return [Piece(self.nodes, head, early), Piece(self.nodes, tail, late)]
        return []

    def _ancestors(self, values: Iterable[Value]) -> list[int]:
        found = {*map(self._maker, values)}
        for n in reversed(range(len(self.nodes))):
            if n in found:
                found.update(map(self._maker, self.nodes[n].inputs))
        return sorted(found - {-1})

    def _base(self, value: Value) -> Value:
        while not isinstance(value, int) and self.nodes[value[0]].outcome.is_view:
            self.views.append(value[0])
            value = self.nodes[value[0]].inputs[0]
        return value

    @staticmethod
    def _maker(value: Value) -> int:
        return -1 if isinstance(value, int) else value[0]

    def _is_given(self, value: Value) -> bool:
        return isinstance(value, int) or value[0] in self.products

    def _meta(self, value: Any) -> Meta:
        return self.nodes[value[0]].outcome.results[value[1]]  # type: ignore[no-any-return]

    def _bytes_saved(self) -> int:
        outcomes = [self.nodes[n].outcome for n in self.works]
        apart = [meta for outcome in outcomes for meta in (*outcome.inputs, *outcome.results)]
        together = [*self.whole.examples, *map(self._meta, self.whole.results)]
        return sum(map(bytes_of, apart)) - sum(map(bytes_of, together))


def bytes_of(meta: Any) -> int:
    dtype, _, shape, strides, *_ = meta
    return int(
        dtype.itemsize * math.prod(n for n, step in zip(shape, strides, strict=True) if step)
    )


def _laid_out(result: Tensor, meta: Meta) -> Tensor:
    """With the strides that the model has been told of."""
    dtype, device, shape, strides, _ = meta
    if result.stride() == strides:
        return result
    if all(n == 1 or a == b for n, a, b in zip(shape, result.stride(), strides, strict=True)):
        return result.as_strided_(shape, strides)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(result)
