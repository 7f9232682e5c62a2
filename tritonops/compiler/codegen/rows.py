"""A kernel over rows: a pass over each row for each level of its reductions.

A row that fits a tile is read in the first pass that needs it, and stays in registers. A longer one
is looped over in each pass. An unaligned row has two parts: its aligned middle, and its two ends.
A width such as 768 is several *pieces*, since a tile's is a power of two. So is a short row with no
vectors, so that one thread has several of its elements.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from ..ir.body import Body, Fetch, Put
from ..ir.formats import FORMATS
from ..ir.kernel import Check, Compute, Fold, Immediate, Scan, name_of
from ..ir.tiles import RowTiling
from . import conversions, scalars, steps
from .casts import cast, convert, from_memory, to_memory
from .reductions import RULES, Moments, Reduction, SumOfExponentials, neutral_of
from .row_parts import RowPart, Span
from .source import Arguments
from .values import Value, spelled
from .variant import Code, kernel_name


@dataclass(frozen=True)
class Rows(Code):
    """Each program takes a few rows, or a share of one that is long."""

    body: Body
    tiling: RowTiling
    by_row: tuple[bool, ...]  # for each step, whether it changes from row to row
    by_col: tuple[bool, ...]  # and whether along the row
    early: tuple[int, ...]  # steps that must be read before any row is overwritten

    @property
    def name(self) -> str:
        return kernel_name("rows", self.body)

    @property
    def ops(self) -> list[str]:
        return self.body.ops

    @property
    def contracts(self) -> bool:
        return False

    @property
    def asserts(self) -> bool:
        return any(isinstance(step, Check) for step in self.body.steps)

    def write(self, arguments: Arguments) -> None:
        _Writer(self, arguments).write()


class _Exponent(NamedTuple):
    """The two calls in `sum(exp(x - shift))`."""

    exp: Compute
    difference: Compute


class _Writer:
    def __init__(self, code: Rows, arguments: Arguments) -> None:
        self.code, self.tiling, self.steps = code, code.tiling, code.body.steps
        self.arguments, self.source = arguments, arguments.source
        self.span = Span(arguments, code.tiling)
        self.shape = f"({self.tiling.rows.block}, {self.tiling.cols.block})"
        self.values: dict[tuple[int, int], Value] = {}  # see `_key`
        self.carries: dict[int, str] = {}  # of the scans in the loop that is being written
        fetches = [n for n, step in enumerate(self.steps) if isinstance(step, Fetch)]
        self.input_numbers = {n: number for number, n in enumerate(fetches)}
        folds = {n: put.partial for n, put in enumerate(code.body.puts) if put.partial}
        pieces = range(code.tiling.pieces)
        shared = {(x.op, x.operands): [self._reduction(x) for _ in pieces] for x in folds.values()}
        self.partials = {n: shared[x.op, x.operands] for n, x in folds.items()}  # for each piece
        self.exponents: dict[int, _Exponent] = {}
        self.levels: list[int] = []  # for each step, the passes that must end before it is known
        for n, step in enumerate(self.steps):
            level = max((self.levels[m] for m in step.operands), default=0)
            if exponent := self._exponent(n):
                self.exponents[n], (x, shift) = exponent, exponent.difference.operands
                level = max(self.levels[x], self.levels[shift] - 1)
            self.levels.append(level + isinstance(step, Fold))

    def _reduction(self, fold: Fold) -> Reduction:
        is_of_elements = fold.op == "moments" and isinstance(
            self.steps[fold.operands[2]], Immediate
        )
        return (Moments if is_of_elements else Reduction)(self.span, fold)

    def _exponent(self, n: int) -> _Exponent | None:
        """If step n is a sum that a loop can take in the pass that finds its shift."""
        fold = self.steps[n]
        if not isinstance(fold, Fold) or fold.op != "sum" or not self.tiling.is_looped:
            return None
        exp = self._call_of("exp", fold.operands[0])
        difference = exp and self._call_of("sub", exp.operands[0])
        if not exp or not difference or len(difference.operands) != 2:
            return None
        is_alike = difference.operation.dtype == fold.dtypes[0]
        is_one_a_row = not self.code.by_col[difference.operands[1]]
        return _Exponent(exp, difference) if is_alike and is_one_a_row else None

    def _call_of(self, name: str, n: int) -> Compute | None:
        step = self.steps[n]
        return step if isinstance(step, Compute) and name_of(step) == name else None

    def write(self) -> None:
        span, puts = self.span, self.code.body.puts
        lines = span.lines(span.first_row)
        pieces = span.pieces(lines)
        for reduction in dict.fromkeys(itertools.chain(*self.partials.values())):
            reduction.start(down=self.tiling.sums_rows)
        if self.tiling.sums_rows:
            for piece in pieces:
                self._compute([n for n, varies in enumerate(self.code.by_row) if not varies], piece)
            block = self.tiling.rows.block
            with self._loop(f"for row in range({span.first_row}, {span.end_row}, {block}):"):
                self._prefetch(f"row + {block}")
                self._passes(span.lines("row"))
        else:
            self._passes(lines)
        share = [Value(span.share, self.arguments.index_dtype)]
        for n, reductions in self.partials.items():
            fold = puts[n].partial
            assert fold
            parts = pieces if self.tiling.sums_rows else [lines]
            for reduction, part in zip(reductions, parts, strict=True):
                self._put(n, puts[n], part, reduction.total()[fold.result], share)

    def _prefetch(self, first_row: str) -> None:
        for n, number in self.input_numbers.items() if self.tiling.prefetches else ():
            fetch = self.steps[n]
            assert isinstance(fetch, Fetch)
            if fetch.operands or fetch.argument.format is None or fetch.argument.walk is None:
                continue
            walk = self.tiling.walks[fetch.argument.walk]
            if walk.by_row and walk.by_col and walk.flat_cols:
                self.span.prefetch(first_row, fetch.argument, f"in{number}")

    def _passes(self, lines: RowPart) -> None:
        puts = dict(enumerate(self.code.body.puts))
        wide = {n: put for n, put in puts.items() if put.partial or self.tiling.walks[n].by_col}
        stored = (self.levels[m] + 1 for put in wide.values() for m in put.operands)
        # No offset depends on an index into a dimension of size 1, which is asserted all the same.
        used = {m for user in (*self.steps, *puts.values()) for m in user.operands}
        checks = [n for n, x in enumerate(self.steps) if isinstance(x, Check) and n not in used]
        wide_checks = [n for n in checks if self.code.by_col[n]]
        last = max([*self.levels, *stored, *(self.levels[n] + 1 for n in wide_checks)])
        self._compute(self.code.early, lines)
        for level in range(1, last + 1):
            duties = (wide, wide_checks) if level == last else ({}, [])
            self._pass(lines, self._reductions(level), *duties)
        narrow = {n: put for n, put in puts.items() if n not in wide}
        self._compute([put.value for put in narrow.values()], lines)
        self._compute(set(checks).difference(wide_checks), lines)
        self._store(narrow, lines)

    def _reductions(self, level: int) -> dict[int, Reduction]:
        """By the step of each accumulator that is used."""
        by_step, shared = {}, dict[tuple[str, tuple[int, ...]], Reduction]()
        for n, step in enumerate(self.steps):
            if not isinstance(step, Fold) or self.levels[n] != level:
                continue
            reduction = self._reduction(step)
            if exponent := self.exponents.get(n):
                x, exp = exponent.difference.operands[0], exponent.exp.operation
                reduction = SumOfExponentials(self.span, step, x, exp)
            by_step[n] = shared.setdefault((step.op, step.operands), reduction)
        return by_step

    def _pass(
        self,
        lines: RowPart,
        by_step: Mapping[int, Reduction],
        puts: Mapping[int, Put],
        checks: list[int],
    ) -> None:
        span, reductions = self.span, {id(x): (n, x) for n, x in by_step.items()}.values()
        wanted = [m for _, reduction in reductions for m in reduction.operands]
        wanted += [m for put in puts.values() for m in put.operands] + checks
        missing = self._missing(wanted, lines)
        self._compute([n for n in missing if not self.code.by_col[n]], lines)
        if self.tiling.is_peeled:
            self._part(span.ends(lines), wanted, reductions, puts)
        if self.tiling.is_looped:
            for _, reduction in reductions:
                reduction.start()
            self.carries = {n: self._carry(x) for n in missing if type(x := self.steps[n]) is Scan}
            has_order = by_step or self.carries or any(put.partial for put in puts.values())
            with self._loop(
                f"for col in {span.tiles(backwards=any(self.levels) and not has_order)}:"
            ):
                self._part(span.middle(lines, span.aligned_col("col")), wanted, reductions, puts)
        else:
            pieces = span.pieces(lines)
            for piece in pieces if len(pieces) > 1 else ():  # no load can move ahead of a store
                self._compute([n for n in missing if n in self.input_numbers], piece)
            for piece in pieces:
                self._part(piece, wanted, reductions, puts)
        for n, reduction in by_step.items():
            if isinstance(reduction, SumOfExponentials):
                self._compute(self.exponents[n].difference.operands[1:], lines)
                reduction.shift_by(self._term(self.exponents[n].difference, 1, lines))
            fold = self.steps[n]
            assert isinstance(fold, Fold)
            self.values[n, False] = reduction.total()[fold.result]

    def _part(
        self,
        part: RowPart,
        wanted: Sequence[int],
        reductions: Iterable[tuple[int, Reduction]],
        puts: Mapping[int, Put],
    ) -> None:
        self._compute(wanted, part)
        for n, reduction in reductions:
            values = [self._value(m, part) for m in reduction.operands]
            if n in self.exponents:
                values = [self._term(self.exponents[n].difference, 0, part)]
            reduction.add(values, part, self.tiling.is_looped and part.is_wide)
        for reduction in dict.fromkeys(
            self.partials[n][part.piece] for n in puts if n in self.partials
        ):
            reduction.add([self._value(m, part) for m in reduction.operands], part, part.is_wide)
        self._store({n: put for n, put in puts.items() if not put.partial}, part)

    def _term(self, difference: Compute, place: int, part: RowPart) -> Value:
        """One side of a subtraction, as that would be given it."""
        value, way = (
            self._value(difference.operands[place], part),
            difference.operation.casts[place],
        )
        return cast(self.source, (value,), way.rounded_to, way.format)[0]

    def _store(self, puts: Mapping[int, Put], part: RowPart) -> None:
        if puts and self.code.body.needs_barrier:
            self.source.line("tl.debug_barrier()  # an output may be an input")
        for n, put in puts.items():
            indices = [self._value(m, part) for m in put.indices]
            self._put(n, put, part, self._value(put.value, part), indices)

    def _put(self, n: int, put: Put, part: RowPart, value: Value, indices: Sequence[Value]) -> None:
        (stored,) = to_memory(self.source, (value,), put.argument)
        self.span.store(part, put.argument, indices, stored, put.adds, f"out{n}")

    def _key(self, n: int, part: RowPart) -> tuple[int, int]:
        """A step that changes along the row has a value for each piece, and one for the ends."""
        if not self.code.by_col[n]:
            return n, 0
        return n, part.piece if part.is_wide else -1

    def _value(self, n: int, part: RowPart) -> Value:
        return self.values[self._key(n, part)]

    def _missing(self, wanted: Iterable[int], part: RowPart) -> list[int]:
        """The steps that must be written for these to be known, in order."""
        needed, missing = set(wanted), []
        for n in reversed(range(len(self.steps))):
            if n in needed and self._key(n, part) not in self.values:
                missing.append(n)
                needed.update(self.steps[n].operands)
        return missing[::-1]

    def _compute(self, wanted: Iterable[int], part: RowPart) -> None:
        for n in self._missing(wanted, part):
            step = self.steps[n]
            operands = [self._value(m, part) for m in step.operands]
            if isinstance(step, Fetch):
                value = self._fetched(n, step, operands, part)
            elif isinstance(step, Immediate):
                (value,) = steps.immediate(step)
            elif isinstance(step, Compute):
                (value,) = steps.computed(self.source, step.operation, [(x,) for x in operands])
            elif isinstance(step, Check):
                value = self._checked(n, step, operands, part)
            else:
                assert isinstance(step, Scan)  # a fold is known once its pass has ended
                value = self._scanned(n, step, operands[0])
            self.values[self._key(n, part)] = value

    def _fetched(self, n: int, fetch: Fetch, operands: list[Value], part: RowPart) -> Value:
        argument, number = fetch.argument, self.input_numbers[n]
        if argument.walk is None:
            return steps.scalar(self.arguments, argument)[0]
        indices, mask = operands[: len(fetch.indices)], None if fetch.mask is None else operands[-1]
        if argument.format is None:
            offsets = self.span.positions(part, self.tiling.walks[argument.walk], indices)
            return Value(offsets, self.arguments.index_dtype)
        stored = self.span.load(part, argument, indices, mask, f"in{number}")
        # A short row may be multiplied by its weight in pairs, which assembly would prevent.
        is_long = self.tiling.is_looped and any(self.levels) and part.is_wide
        if is_long and stored.dtype == tl.bfloat16 and self.tiling.walks[argument.walk].width > 1:
            name = self.source.refer("widened", conversions.widened)
            stored = Value(f"{name}({stored.text(self.source)})", tl.float32)
        return from_memory(self.source, (stored,), argument)[0].named(self.source, f"x{number}")

    def _checked(self, n: int, check: Check, operands: list[Value], part: RowPart) -> Value:
        source, let = self.source, self.source.let
        index = operands[0].to(tl.int64).named(source, "index").template
        is_outside = let("is_outside", f"{index}.to(tl.uint64) >= {operands[1].text(source)}")
        mask = self.span.mask(part, self.code.by_row[n], self.code.by_col[n], *operands[2:])
        fails = let("fails", f"{is_outside} & {mask}") if mask else is_outside
        # A simulator learns the value from this comment in the assembly, which costs nothing.
        comment = f"// asserted $1, $2: {check.message}"
        given = f"{comment!r}, '=vr,vr,vl', [{fails}.to(tl.int32), {index}]"
        source.line(f"tl.inline_asm_elementwise({given}, tl.int32, False, 1)")
        source.line(f"tl.device_assert(~{fails}, {check.message.replace('# ', '')!r})")
        return Value(let("checked", f"tl.where({is_outside}, 0, {index})"), tl.int64)

    def _carry(self, scan: Scan) -> str:
        neutral = neutral_of(scan.op, scan.dtype)
        full = (
            f"({self.tiling.rows.block}, 1), {spelled(neutral.literal)}, {spelled(neutral.dtype)}"
        )
        return self.source.variable("carry", f"tl.full({full})")

    def _scanned(self, n: int, scan: Scan, value: Value) -> Value:
        source, block, name = self.source, self.tiling.cols.block, f"cum{scan.op}"
        (value,) = convert(source, (value,), FORMATS[scan.dtype])
        rule = source.refer(RULES[scan.op].fn.__name__, RULES[scan.op])
        tile = f"tl.broadcast_to({value.text(source)}, {self.shape})"
        so_far = f"tl.associative_scan({tile}, 1, {rule})"
        if n not in self.carries:
            return Value(source.let(name, so_far), value.dtype)
        so_far = source.variable(name, f"{rule}({self.carries[n]}, {so_far})")
        last = f"tl.where(tl.arange(0, {block})[None, :] == {block - 1}, {so_far}, 0)"
        plus = source.refer("plus", scalars.plus)
        source.line(f"{self.carries[n]} = tl.reduce({last}, 1, {plus}, keep_dims=True)")
        return Value(so_far, value.dtype)

    @contextlib.contextmanager
    def _loop(self, head: str) -> Iterator[None]:
        before = dict(self.values)
        with self.source.block(head):
            yield
        self.values = before
