"""Reductions: each has one or more accumulators, and a rule by which two sets of them combine."""

import math
from collections.abc import Sequence

import torch
import triton.language as tl

from ..ir.kernel import Fold
from ..ir.operations import Arithmetic, Operation
from . import scalars
from .casts import convert
from .inlining import applied, expanded
from .source import Source
from .values import Value, alike, spelled, where

Accumulators = tuple[Value, ...]
_RULES = {
    "sum": scalars.plus,
    "max": scalars.larger,
    "min": scalars.smaller,
    "argmax": scalars.first_largest,
    "argmin": scalars.first_smallest,
}


def _neutral(op: str, dtype: torch.dtype) -> Value:
    compute = Arithmetic(dtype, counts_bools=True).format.compute
    limits: tuple[float, float] = (0, 1)
    if dtype.is_floating_point:
        limits = -math.inf, math.inf
    elif dtype != torch.bool:
        limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return Value.full(0 if op == "sum" else limits[op.endswith("min")], compute)


class Reduction:
    """A tile of accumulators, which a loop may add to, and another for the rows' ends."""

    def __init__(self, source: Source, fold: Fold) -> None:
        self.source, self.fold = source, fold
        self.operands = fold.operands  # the steps whose values it takes
        ops = fold.op, "min"  # a position's neutral is the last there can be
        self.neutrals = tuple(map(_neutral, ops, fold.dtypes))
        self.looped: Accumulators | None = None
        self.tiles: list[Accumulators] = []

    def start(self, shape: str) -> None:
        """Before a loop."""
        texts = (
            f"tl.full({shape}, {spelled(x.literal)}, {spelled(x.dtype)})" for x in self.neutrals
        )
        names = [self.source.variable(f"{self.fold.op}_acc", text) for text in texts]
        self.looped = tuple(
            Value(name, x.dtype) for name, x in zip(names, self.neutrals, strict=True)
        )
        self.tiles.insert(0, self.looped)

    def add(self, values: Sequence[Value], mask: str, is_looped: bool) -> None:
        terms = self._masked(values, mask)
        if not is_looped:
            self.tiles.insert(0, self._first(terms))
            return
        assert self.looped
        updated = [x.text(self.source) for x in self._combined(self.looped, terms)]
        self.source.line(f"{', '.join(x.template for x in self.looped)} = {', '.join(updated)}")

    def total(self, axis: int) -> Accumulators:
        first, *others = (self._reduced(tile, axis) for tile in self.tiles)
        for other in others:
            first = Reduction._combined(self, first, other)
        return tuple(x.named(self.source, self.fold.op) for x in first)

    def _masked(self, values: Sequence[Value], mask: str) -> Accumulators:
        pairs = zip(values, self.neutrals, strict=False)
        return tuple(where(Value(mask), x.to(neutral.dtype), neutral) for x, neutral in pairs)

    def _first(self, terms: Accumulators) -> Accumulators:
        return terms

    def _combined(self, a: Accumulators, b: Accumulators) -> Accumulators:
        result = expanded(_RULES[self.fold.op], *a, *b)
        return result if isinstance(result, tuple) else (result,)

    def _reduced(self, tile: Accumulators, axis: int) -> Accumulators:
        rule = _RULES[self.fold.op]
        rule = self.source.refer(rule.fn.__name__, rule)
        given = ", ".join(x.text(self.source) for x in tile)
        if len(tile) == 1:
            return (Value(f"tl.reduce({given}, {axis}, {rule}, keep_dims=True)", tile[0].dtype),)
        # Positions may be the same for all rows, and values the same along them.
        both = self.source.let(
            "both", f"tl.reduce(tl.broadcast({given}), {axis}, {rule}, keep_dims=True)"
        )
        return tuple(Value(f"{both}[{n}]", x.dtype) for n, x in enumerate(tile))


class SumOfExponentials(Reduction):
    """`sum(exp(x - shift))`, taken in the pass that finds the shift.

    Its accumulators are a peak and a total, and stand for `total * exp(peak)`.
    """

    def __init__(self, source: Source, fold: Fold, x: int, exp: Operation) -> None:
        super().__init__(source, fold)
        self.operands, self.exp = (x,), exp
        self.neutrals = _neutral("max", fold.dtypes[0]), *self.neutrals

    def shift_by(self, shift: Value) -> None:
        """Leaves the terms of a plain sum."""
        self.tiles = [(total * self._exp(peak - shift),) for peak, total in self.tiles]

    def _first(self, terms: Accumulators) -> Accumulators:
        return terms[0].named(self.source, "peak"), Value.full(1, terms[0].dtype)

    def _combined(self, a: Accumulators, b: Accumulators) -> Accumulators:
        (peak, total), x = a, b[0].named(self.source, "term")
        gap = where(x == peak, 0, -alike("tl.abs")(x - peak))
        ratio = self._exp(gap).named(self.source, "ratio")
        highest = alike("tl.maximum")(peak, x, propagate_nan=tl.PropagateNan.ALL)
        return highest, where(x > peak, total * ratio + 1, total + ratio)

    def _exp(self, x: Value) -> Value:
        (result,) = applied(self.source, self.exp.function, [x])
        return convert(self.source, result, self.exp.casts[0].format)[0]
