"""Loads and stores of the tiles that `schedule.tiles.tiling` plans.

A tile's values are 1-D, row after row. Each operand is loaded as [vectors, width] in its own
orientation, with one offset and one mask bit a vector, which is what lets Triton emit 16-byte
accesses. The compiler then moves values between threads if it must.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..ir.tensors import Argument
from ..ir.tiles import TileWalk, Tiling
from .inlining import Parts
from .source import Arguments, Source
from .values import Value


class Vectors(NamedTuple):
    """The row and column at which each of a walk's vectors begins, and whether it exists."""

    rows: str
    cols: str
    mask: str
    number: int


class Tile:
    def __init__(self, arguments: Arguments, tiling: Tiling, first_row: str, first_col: str):
        self.arguments, self.source, self.tiling = arguments, arguments.source, tiling
        self.first_row, self.first_col = first_row, first_col

    @classmethod
    def numbered(cls, arguments: Arguments, tiling: Tiling, number: str) -> "Tile":
        let, cols = arguments.source.let, tiling.cols
        if tiling.rows is None or tiling.across is None:
            step = cols.block if cols.step is None else arguments.slot(cols.step, "tile_step")
            return cls(arguments, tiling, "0", let("first_col", f"{number} * {step}"))
        down, across = arguments.divide(number, tiling.across, "tiles_across")
        first_row = let("first_row", f"{down} * {tiling.rows.block}")
        return cls(arguments, tiling, first_row, let("first_col", f"({across}) * {cols.block}"))

    def vectors(self, walk: TileWalk, is_whole: bool = True) -> Vectors:
        """Where all lines of the tile are equal it gives only the first, unless `is_whole`."""
        let, slot, tiling = self.source.let, self.arguments.slot, self.tiling
        per_line = walk.length // walk.width
        count = per_line * (walk.lines if is_whole or walk.lines_differ else 1)
        vector = let("vector", f"tl.arange(0, {count})")
        line = f"{vector} // {per_line}"
        along = vector if count == per_line else f"{vector} % {per_line}"
        along += f" * {walk.width}" if walk.width > 1 else ""
        down, across = (along, line) if walk.transposed else (line, along)
        rows = let("rows", f"{self.first_row} + {down}")
        cols = let("cols", f"{self.first_col} + {across}")
        bounds = [f"{cols} < {slot(tiling.cols.count, 'n_cols')}"]
        if tiling.cols.step is not None:
            bounds.append(f"{along} < {slot(tiling.cols.step, 'tile_step')}")
        if tiling.rows is not None:
            bounds.append(f"{rows} < {slot(tiling.rows.count, 'n_rows')}")
        if tiling.limit is not None:
            place = self.offsets(rows, cols, tiling.walks[-1], "place")
            bounds.append(f"{place} < {slot(tiling.limit, 'limit')}")
        return Vectors(rows, cols, let("mask", conjunction(bounds)), count)

    def offsets(self, rows: str, cols: str, walk: TileWalk, name: str) -> str:
        """Of the elements at these rows and columns."""
        arguments, tiling = self.arguments, self.tiling
        terms = [cols] if walk.flat else []
        if walk.col_strides is not None:
            terms.append(arguments.offset_along(cols, tiling.cols, walk.col_strides, name))
        if walk.row_strides is not None and tiling.rows:
            terms.append(arguments.offset_along(rows, tiling.rows, walk.row_strides, name))
        terms = terms or [f"{cols} * 0"]
        if walk.start is not None:
            terms.insert(0, arguments.slot(walk.start, f"{name}_start"))
        return self.source.let(f"{name}_offsets", " + ".join(terms))

    def load(self, argument: Argument, name: str, wanted: str | None = None) -> Parts:
        """An operand's parts, as stored. `wanted` may switch off some of its vectors."""
        assert argument.walk is not None
        walk = self.tiling.walks[argument.walk]
        rows, cols, mask, count = self.vectors(walk, is_whole=wanted is not None)
        mask = mask if wanted is None else self.source.let("mask", f"{mask} & {wanted}")
        offsets, width = self.offsets(rows, cols, walk, name), 1 if walk.repeats else walk.width
        access = VectorAccess(self.arguments, argument, name, offsets, mask, count, width)
        parts = []
        for part in access.load(self.tiling.load_policy):
            values = part.template
            if walk.repeats:
                values = repeated(values, count, walk.width)
            if walk.gather is not None:
                values = f"tl.gather({values}, {self._gathered_places(walk.gather)}, 0)"
            values = in_tile_order(values, count * walk.width, walk)
            parts.append(Value(values, part.dtype))
        return tuple(parts)

    def store(self, argument: Argument, name: str, parts: Parts) -> None:
        """Parts that are tiles, or scalars that stand for all elements."""
        assert argument.walk is not None
        walk = self.tiling.walks[argument.walk]
        size = walk.lines * walk.length
        texts = [f"{part.named(self.source, name).template}.broadcast_to({size})" for part in parts]
        if walk.transposed:
            texts = [
                f"{x}.reshape({walk.length}, {walk.lines}).trans().reshape({size})" for x in texts
            ]
        rows, cols, mask, count = self.vectors(walk)
        offsets = self.offsets(rows, cols, walk, name)
        access = VectorAccess(self.arguments, argument, name, offsets, mask, count, walk.width)
        access.store(texts, self.tiling.store_policy)

    def _gathered_places(self, terms: int) -> str:
        """See `_gather_terms` in schedule/tiles/awkward.py."""

        def term(n: int, name: str) -> str:
            return f"{self.arguments.slot(terms + n, name)}.to(tl.uint32)"

        axis = self.tiling.cols
        lanes = self.source.let("lanes", f"tl.arange(0, {axis.block}).to(tl.uint32)")
        places = f"{lanes} * {term(0, 'gather_stride')}"
        for dim in range(len(axis.divisors)):
            quotient = f"tl.umulhi({lanes}, {term(2 * dim + 1, 'reciprocal')})"
            places = (
                f"{self.source.let('places', places)} + {quotient} * {term(2 * dim + 2, 'jump')}"
            )
        # Idle lanes may overshoot.
        return self.source.let("places", f"(({places}) & {axis.block - 1}).to(tl.int32)")


def write_tiles(
    arguments: Arguments, tiling: Tiling, program: str, write: Callable[[Tile], None]
) -> None:
    """A program's own tile, and for the first program the ragged tail too."""
    write(Tile.numbered(arguments, tiling, program))
    write_tail(arguments, tiling, program, write)


def write_tail(
    arguments: Arguments, tiling: Tiling, number: str, write: Callable[[Tile], None]
) -> None:
    if tiling.tail is not None and tiling.tail_start is not None:
        with arguments.source.block(
            f"if {number} == 0:  # the elements past the last whole vector"
        ):
            write(
                Tile(arguments, tiling.tail, "0", arguments.slot(tiling.tail_start, "tail_start"))
            )


class VectorAccess:
    """`count` vectors of one operand, each `width` elements from its offset."""

    def __init__(
        self,
        arguments: Arguments,
        argument: Argument,
        name: str,
        offsets: str,
        mask: str,
        count: int,
        width: int = 1,
    ) -> None:
        assert argument.format
        self.source, self.format, self.name = arguments.source, argument.format, name
        self.count, self.lanes = count, width * argument.format.parts
        if self.lanes > 1:
            offsets, mask = _spread(self.source, offsets, width, self.lanes), f"{mask}[:, None]"
        self.pointers = f"{arguments.operand(argument.operand, f'{name}_ptr')} + {offsets}"
        self.mask = mask

    def load(self, policy: str = "") -> Parts:
        """What is masked off is undefined."""
        options = f', eviction_policy="{policy}"' if policy else ""
        data, size = f"tl.load({self.pointers}, {self.mask}{options})", self.count * self.lanes
        if self.format.parts == 1:
            data = self.source.let(
                self.name, data if self.lanes == 1 else f"{data}.reshape({size})"
            )
            return (Value(data, self.format.storage),)
        pair = self.source.let(self.name, f"{data}.reshape({size // 2}, 2).split()")
        return tuple(Value(f"{pair}[{n}]", self.format.storage) for n in range(2))

    def store(self, parts: list[str], policy: str = "") -> None:
        options = f', cache_modifier="{policy}"' if policy else ""
        data = parts[0] if len(parts) == 1 else f"tl.join({parts[0]}, {parts[1]})"
        data += f".reshape({self.count}, {self.lanes})" if self.lanes > 1 else ""
        self.source.line(f"tl.store({self.pointers}, {data}, {self.mask}{options})")


def _spread(source: Source, offsets: str, width: int, lanes: int) -> str:
    # The offsets are multiples of the width already. Rounding them down proves it to the compiler.
    vectors = f"({offsets} >> {width.bit_length() - 1})" if width > 1 else offsets
    return source.let("elements", f"{vectors}[:, None] * {lanes} + tl.arange(0, {lanes})[None, :]")


def conjunction(conditions: list[str]) -> str:
    return conditions[0] if len(conditions) == 1 else " & ".join(f"({x})" for x in conditions)


def repeated(values: str, count: int, width: int) -> str:
    """One value a vector becomes one an element."""
    if width == 1:
        return values
    return f"{values}[:, None].broadcast_to({count}, {width}).reshape({count * width})"


def in_tile_order(values: str, size: int, walk: TileWalk) -> str:
    if walk.lines == 1 and not walk.transposed:
        return values
    values += f".reshape({size // walk.length}, {walk.length})"
    if size < walk.lines * walk.length:
        values += f".broadcast_to({walk.lines}, {walk.length})"
    return f"{values}{'.trans()' * walk.transposed}.reshape({walk.lines * walk.length})"
