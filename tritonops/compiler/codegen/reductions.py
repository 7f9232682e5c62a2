"""Reductions: each has one or more accumulators, and a rule by which two sets of them combine."""

import functools
import math
from collections.abc import Sequence

import torch
import triton.language as tl

from ..ir.kernel import Fold
from ..ir.operations import Arithmetic, ScalarOperation
from ..ir.scalar_function import ScalarFunction
from . import scalars
from .casts import convert
from .inlining import applied, expanded
from .row_parts import RowPart, Span
from .values import Value, alike, spelled, where

Accumulators = tuple[Value, ...]
_TERM = ScalarFunction(scalars.term_of_sum)
RULES = {
    "sum": scalars.plus,
    "prod": scalars.times,
    "logaddexp": scalars.log_of_sum,
    "moments": scalars.pooled,
    "max": scalars.larger,
    "min": scalars.smaller,
    "argmax": scalars.first_largest,
    "argmin": scalars.first_smallest,
}


def neutral_of(op: str, dtype: torch.dtype) -> Value:
    compute = Arithmetic(dtype, counts_bools=True).format.compute
    limits: tuple[float, float] = (0, 1)
    if dtype.is_floating_point:
        limits = -math.inf, math.inf
    elif dtype != torch.bool:
        limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    fixed = {"sum": 0, "moments": 0, "prod": 1}
    return Value.full(fixed.get(op, limits[op.endswith("min")]), compute)


class Reduction:
    """A tile of accumulators, which a loop may add to, and another for the rows' ends.

    Along a row, a thread reduces each vector first, and so keeps one accumulator for it.
    """

    def __init__(self, span: Span, fold: Fold) -> None:
        self.span, self.source, self.fold = span, span.arguments.source, fold
        self.operands = fold.operands  # the steps whose values it takes
        # A position's neutral is the last there can be.
        ops = (fold.op, "min") if fold.op.startswith("arg") else (fold.op,) * len(fold.dtypes)
        self.neutrals = tuple(map(neutral_of, ops, fold.dtypes))
        self.looped: Accumulators = ()
        self.tiles: list[Accumulators] = []
        self.axis, self.width = 1, 1

    def start(self, down: bool = False) -> None:
        """Before a loop, along the rows or `down` the columns."""
        tiling, self.axis = self.span.tiling, 0 if down else 1
        self.width = 1 if down or len(self.fold.dtypes) > 1 else tiling.width_along
        shape = tiling.rows.block, tiling.cols.block // self.width
        texts = (
            f"tl.full({shape}, {spelled(x.literal)}, {spelled(x.dtype)})" for x in self.neutrals
        )
        names = [self.source.variable(f"{self.fold.op}_acc", text) for text in texts]
        self.looped = tuple(
            Value(name, x.dtype) for name, x in zip(names, self.neutrals, strict=True)
        )
        self.tiles.insert(0, self.looped)

    def add(self, values: Sequence[Value], part: RowPart, is_looped: bool) -> None:
        values = [x.to(neutral.dtype) for x, neutral in zip(values, self.neutrals, strict=False)]
        if not is_looped:
            self.tiles.insert(0, self._first(values, Value(part.col_mask)))
            return
        along = part.vector_mask if self.width > 1 else part.col_mask
        updated = self._added(values, Value(along if self.axis else part.row_mask))
        texts = [x.text(self.source) for x in updated]
        self.source.line(f"{', '.join(x.template for x in self.looped)} = {', '.join(texts)}")

    def total(self) -> Accumulators:
        tiles = self.tiles
        if self.span.tiling.pieces > 1:  # a thread combines its own, so that threads meet once
            tiles = [functools.reduce(self._combined, reversed(tiles))]
        first, *others = (self._reduced(tile, self.axis) for tile in tiles)
        for other in others:
            first = self._combined(first, other)
        return tuple(x.named(self.source, self.fold.op) for x in first)

    def _first(self, values: Sequence[Value], mask: Value) -> Accumulators:
        return tuple(where(mask, *pair) for pair in zip(values, self.neutrals, strict=True))

    def _added(self, values: Sequence[Value], mask: Value) -> Accumulators:
        terms = [self._of_vectors(self._vectors(x), self.fold.op) for x in values]
        return self._combined(self.looped, Reduction._first(self, terms, mask))

    def _vectors(self, x: Value) -> Value:
        if self.width == 1:
            return x
        rows, cols = self.span.tiling.rows.block, self.span.tiling.cols.block
        tile = f"tl.broadcast_to({x.text(self.source)}, {rows, cols})"
        text = f"{tile}.reshape{rows, cols // self.width, self.width}"
        return Value(self.source.let("vectors", text), x.dtype)

    def _of_vectors(self, x: Value, op: str) -> Value:
        if self.width == 1:
            return x
        rule = self.source.refer(RULES[op].fn.__name__, RULES[op])
        return Value(self.source.let(op, f"tl.reduce({x.text(self.source)}, 2, {rule})"), x.dtype)

    def _combined(self, a: Accumulators, b: Accumulators) -> Accumulators:
        result = expanded(RULES[self.fold.op], *a, *b)
        return result if isinstance(result, tuple) else (result,)

    def _reduced(self, tile: Accumulators, axis: int) -> Accumulators:
        given = ", ".join(x.text(self.source) for x in tile)
        if self.fold.op == "moments":
            name = self.source.refer("moments", scalars.moments)
            found = self.source.let("found", f"{name}({given}, {axis})")
            return tuple(Value(f"{found}[{n}]", x.dtype) for n, x in enumerate(tile))
        rule = RULES[self.fold.op]
        rule = self.source.refer(rule.fn.__name__, rule)
        if len(tile) == 1:
            return (Value(f"tl.reduce({given}, {axis}, {rule}, keep_dims=True)", tile[0].dtype),)
        # Positions may be the same for all rows, and values the same along them.
        both = self.source.let(
            "both", f"tl.reduce(tl.broadcast({given}), {axis}, {rule}, keep_dims=True)"
        )
        return tuple(Value(f"{both}[{n}]", x.dtype) for n, x in enumerate(tile))


class Moments(Reduction):
    """Of single elements. A lane has had one in each turn so far, or else has had its last."""

    def __init__(self, span: Span, fold: Fold) -> None:
        super().__init__(span, fold)
        self.elements: list[Value] = []  # of each piece of rows that stay in registers
        self.masks: list[Value] = []

    def start(self, down: bool = False) -> None:
        super().start(down)
        one = f"tl.full((), 0, {spelled(self.neutrals[0].dtype)})"
        self.turns = self.source.variable("turns", one)

    def _added(self, values: Sequence[Value], mask: Value) -> Accumulators:
        (mean, variance, count), fma = self.looped, alike("tl.fma")
        self.source.line(f"{self.turns} = {self.turns} + 1")
        turns = Value(self.turns, mean.dtype)
        share = where(mask, 1 / turns, 0).named(self.source, "share")
        gap = where(mask, values[0] - mean, 0).named(self.source, "gap")
        step = (gap * share).named(self.source, "step")
        variance = fma(step, gap - step, fma(-share, variance, variance))
        return mean + step, variance, where(mask, turns, count)

    def _first(self, values: Sequence[Value], mask: Value) -> Accumulators:
        self.elements.append(values[0])
        self.masks.append(mask)
        return super()._first(values, mask)

    def total(self) -> Accumulators:
        if self.looped or len(self.tiles) > self.span.tiling.pieces:
            return super().total()
        x, name = self.elements[0], self.source.refer("moments", scalars.moments_of_rows)
        pieces = "".join(f"{piece.text(self.source)}, " for piece in self.elements)
        masks = "".join(f"{mask.template}, " for mask in self.masks)
        count = f"{self.span.end_col}.to({spelled(x.dtype)})"
        found = self.source.let("found", f"{name}(({pieces}), ({masks}), {count})")
        return tuple(
            Value(f"{found}[{n}]", x.dtype).named(self.source, "moments") for n in range(3)
        )


class SumOfExponentials(Reduction):
    """`sum(exp(x - shift))`, taken in the pass that finds the shift.

    Its accumulators are a peak and a total, and stand for `total * exp(peak)`. A loop's peak is
    always finite, so that no infinity is taken from itself.
    """

    def __init__(self, span: Span, fold: Fold, x: int, exp: ScalarOperation) -> None:
        super().__init__(span, fold)
        self.operands, self.exp = (x,), exp
        compute = self.neutrals[0].dtype
        self.limit = torch.finfo(torch.float64 if compute == tl.float64 else torch.float32).max
        self.neutrals = Value.full(-self.limit, compute), *self.neutrals

    def shift_by(self, shift: Value) -> None:
        """Leaves the terms of a plain sum."""
        exp = self.exp.function
        self.tiles = [(total * self._applied(exp, peak - shift),) for peak, total in self.tiles]

    def _first(self, values: Sequence[Value], mask: Value) -> Accumulators:
        peak = where(mask, values[0], -math.inf).named(self.source, "peak")
        return peak, Value.full(1, values[0].dtype)

    def _added(self, values: Sequence[Value], mask: Value) -> Accumulators:
        (old, total), x = self.looped, self._vectors(values[0].named(self.source, "term"))
        highest = alike("tl.maximum")(old, where(mask, self._of_vectors(x, "max"), old))
        limit = Value.full(self.limit, old.dtype)
        peak = alike("tl.minimum")(highest, limit).named(self.source, "peak")
        each = Value(peak.template + "[:, :, None]" * (self.width > 1), peak.dtype)
        terms = self._of_vectors(self._applied(_TERM, x - each), "sum")
        return peak, alike("tl.fma")(total, self._applied(_TERM, old - peak), where(mask, terms, 0))

    def _applied(self, function: ScalarFunction, x: Value) -> Value:
        (result,) = applied(self.source, function, [x])
        return convert(self.source, result, self.exp.casts[0].format)[0]
