"""Passes over whole matrices, and a reduction along their diagonals.

The passes use the pointwise tiling, with one more stream that is computed rather than loaded:
`column - row`, shifted so that 0 is the diagonal, or the band's lower edge.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from ..ir.tensors import Argument
from ..ir.tiles import Axis, TileWalk, Tiling
from . import steps
from .casts import convert, decode, encode, from_memory, with_lazy_bits
from .inlining import Parts
from .source import Arguments
from .tiles import Tile, VectorAccess, repeated, write_tiles
from .values import Value, spelled, where
from .variant import Code

_ZERO = (Value.full(0, tl.int8),)


class _Piece(NamedTuple):
    """The lanes of each vector that lie in one row of a matrix."""

    cols: str  # of one of them
    distance: str  # from the diagonal, extended to lane 0
    first: str
    last: str


@dataclass(frozen=True)
class MatrixPass(Code):
    tiling: Tiling
    out: Argument
    source: Argument | None  # None for zeros, or in place
    distance: int  # the walk that gives column - row
    is_ragged: bool  # a vector of a dense operand may go on into the next row

    def write(self, arguments: Arguments) -> None:
        write_tiles(arguments, self.tiling, arguments.program_id(), self.write_tile)

    def write_tile(self, tile: Tile) -> None:
        raise NotImplementedError

    def step(self, tile: Tile, walk: TileWalk) -> str:
        """The change of distance from one lane of a vector to the next."""
        distance = tile.tiling.walks[self.distance]
        slot = distance.row_strides if walk.transposed else distance.col_strides
        return (
            str(int(distance.flat))
            if slot is None
            else tile.arguments.slot(slot, "distance_stride")
        )

    def pieces(self, tile: Tile, walk: TileWalk) -> list[_Piece]:
        """Each vector is one piece of a row, or at most two."""
        let, distances = tile.source.let, tile.tiling.walks[self.distance]
        (rows, cols, *_), last = tile.vectors(walk), walk.width - 1
        distance = tile.offsets(rows, cols, distances, "distance")
        if not (self.is_ragged and walk.flat and last):
            return [_Piece(cols, distance, "0", str(last))]
        ends = let("last_cols", f"{cols} + {last}")
        _, place = tile.arguments.divide(ends, tile.tiling.cols.divisors[0], "size", is_size=True)
        split = let("split", f"tl.maximum({last} - ({place}), 0)")
        beyond = (
            f"{tile.offsets(rows, ends, distances, 'distance')} - {last} * {self.step(tile, walk)}"
        )
        return [
            _Piece(cols, distance, "0", let("before_split", f"{split} - 1")),
            _Piece(ends, let("beyond", beyond), split, str(last)),
        ]


@dataclass(frozen=True)
class SetDiagonal(MatrixPass):
    """Each program copies a tile, or zeros, with the diagonal's values put in or added."""

    values: Argument
    adds: bool
    cycle: int | None  # slots: a divisor, then `Cycle.limit` and the values' stride

    @property
    def name(self) -> str:
        return "add_diagonal" if self.adds else "set_diagonal"

    def write_tile(self, tile: Tile) -> None:
        source, let, format = tile.source, tile.source.let, self.out.format
        assert format
        walk = tile.tiling.walks[0]
        parts = encode(source, _ZERO, format)
        if self.source:
            parts = with_lazy_bits(source, tile.load(self.source, "matrix"), self.source)
            if self.source.format and self.source.format != format:  # a sum that promotes
                parts = encode(source, decode(source, parts, self.source.format), format)
                parts = steps.named(source, parts, "promoted")
        rows, _, mask, count = tile.vectors(walk)
        lanes = let("lanes", f"tl.arange(0, {count * walk.width}) % {walk.width}")
        for cols, distance, first, last in self.pieces(tile, walk):
            lane = let("lane", f"tl.where({self.step(tile, walk)} < 0, {distance}, -{distance})")
            hit = let("hit", f"{mask} & ({lane} >= {first}) & ({lane} <= {last})")
            value, hit = self._value(tile, rows, cols, hit, count)
            value = (convert if self.adds else encode)(source, value, format)
            chosen = let("chosen", f"tl.where({hit}, {lane}, -1).to(tl.int32)")
            is_here = Value(let("is_here", f"{repeated(chosen, count, walk.width)} == {lanes}"))
            each = (f"{x.named(source, 'value').template}.broadcast_to({count})" for x in value)
            new = tuple(Value(repeated(x, count, walk.width), value[0].dtype) for x in each)
            if self.adds:
                pairs = zip(decode(source, parts, format), new, strict=True)
                sums = tuple(a | b if a.dtype == tl.int1 else a + b for a, b in pairs)
                new = encode(source, sums, format)
            updated = tuple(where(is_here, a, b) for a, b in zip(new, parts, strict=True))
            parts = steps.named(source, updated, "updated")
        tile.store(self.out, "out", with_lazy_bits(source, parts, self.out))

    def _value(self, tile: Tile, rows: str, cols: str, hit: str, count: int) -> tuple[Parts, str]:
        """The value for each piece that is hit, and which those really are."""
        arguments, let, walks = tile.arguments, tile.source.let, tile.tiling.walks
        if self.values.walk is None:
            return steps.scalar(arguments, self.values), hit
        offsets = tile.offsets(rows, cols, walks[self.values.walk], "values")
        if self.cycle is not None:
            element = tile.offsets(rows, cols, walks[self.values.walk + 1], "element")
            hit = let("hit", f"{hit} & ({element} < {arguments.slot(self.cycle + 3, 'limit')})")
            _, turn = arguments.divide(element, self.cycle, "cycle")
            stride = arguments.slot(self.cycle + 4, "cycle_stride")
            offsets = let("values_offsets", f"{offsets} + ({turn}) * {stride}")
        stored = VectorAccess(arguments, self.values, "values", offsets, hit, count).load()
        return from_memory(tile.source, stored, self.values), hit


@dataclass(frozen=True)
class BandPass(MatrixPass):
    breadth: int  # slot of the band's last distance

    def reaches(self, tile: Tile, walk: TileWalk) -> str:
        """Which vectors reach into the band."""
        let, step, each = tile.source.let, self.step(tile, walk), []
        breadth = tile.arguments.slot(self.breadth, "breadth")
        pieces = self.pieces(tile, walk)
        for _, distance, first, last in pieces:
            begin = let("begin", distance if first == "0" else f"{distance} + {first} * {step}")
            end = let("end", f"{distance} + {last} * {step}")
            meets = f"(tl.maximum({begin}, {end}) >= 0) & (tl.minimum({begin}, {end}) <= {breadth})"
            each.append(
                let("reaches", meets if len(pieces) == 1 else f"({first} <= {last}) & {meets}")
            )
        return let("reaches", " | ".join(each))

    def kept(self, tile: Tile, walk: TileWalk) -> str:
        """[vectors, width] of the elements that lie in the band."""
        let, unsigned = tile.source.let, tile.arguments.index.replace("int", "uint")
        lanes = let("lanes", f"tl.arange(0, {walk.width})[None, :]")
        near, *far = self.pieces(tile, walk)
        distances = f"{near.distance}[:, None]"
        for piece in far:
            is_far = f"{lanes} >= {piece.first}[:, None]"
            distances = f"tl.where({is_far}, {piece.distance}[:, None], {distances})"
        distances = let("distances", f"{distances} + {lanes} * {self.step(tile, walk)}")
        breadth = tile.arguments.slot(self.breadth, "breadth")
        # As unsigned numbers, the negative ones are beyond it too.
        return let("kept", f"{distances}.to({unsigned}) <= {breadth}.to({unsigned})")


@dataclass(frozen=True)
class KeepBand(BandPass):
    """Each program copies what a tile has of the band, and zeroes the rest without loading it."""

    skips_loads: bool

    @property
    def name(self) -> str:
        return "keep_band"

    def write_tile(self, tile: Tile) -> None:
        assert self.source
        source, (out, given, *_) = tile.source, tile.tiling.walks
        wanted = self.reaches(tile, given) if self.skips_loads else None
        parts = with_lazy_bits(source, tile.load(self.source, "matrix", wanted), self.source)
        parts = with_lazy_bits(source, parts, self.out)
        kept = Value(f"{self.kept(tile, out)}.reshape({out.lines * out.length})")
        tile.store(self.out, "out", tuple(where(kept, x, Value.full(0, x.dtype)) for x in parts))


@dataclass(frozen=True)
class ClearOutsideBand(BandPass):
    """Each program zeroes a tile's vectors outside the band, then single elements at its edge."""

    @property
    def name(self) -> str:
        return "clear_outside_band"

    def write_tile(self, tile: Tile) -> None:
        assert self.out.format
        walk, let, format = tile.tiling.walks[0], tile.source.let, self.out.format
        (rows, cols, mask, count), reaches = tile.vectors(walk), self.reaches(tile, walk)
        offsets, outside = (
            tile.offsets(rows, cols, walk, "out"),
            let("outside", f"{mask} & ~{reaches}"),
        )
        access = VectorAccess(tile.arguments, self.out, "out", offsets, outside, count, walk.width)
        zeros = let("zeros", f"tl.full(({count * walk.width},), 0, {spelled(format.storage)})")
        access.store([zeros] * format.parts)
        if walk.width > 1:
            edge = let("edge", f"({mask} & {reaches})[:, None] & ~{self.kept(tile, walk)}")
            tile.source.line(f"tl.store({access.pointers}, 0, {edge})")


@dataclass(frozen=True)
class TrianglePass(BandPass):
    """Between matrices and vectors that hold their band, a triangle, row after row."""

    packed: Argument  # its walk leaves out the rows before, and the next walk is `Triangle.edge`
    columns: int  # slots of a matrix's number of columns, and of the vector's stride

    def packed_access(self, tile: Tile) -> VectorAccess:
        """Element by element, since a packed row may begin at any address."""
        assert self.packed.walk is not None
        let, walks = tile.source.let, tile.tiling.walks
        walk = walks[self.packed.walk]
        columns = tile.arguments.slot(self.columns, "columns")
        stride = tile.arguments.slot(self.columns + 1, "packed_stride")
        rows, cols, mask, count = tile.vectors(walk)
        edge = tile.offsets(rows, cols, walks[self.packed.walk + 1], "edge")
        short = let("short_rows", f"tl.minimum({edge}, {columns})")
        before = let("before", f"(({short} * ({short} + 1)) >> 1) + ({edge} - {short}) * {columns}")
        in_row = tile.offsets(rows, cols, walk, "in_row")
        offsets = let("packed_offsets", f"{in_row} + {before} * {stride}")
        inside = let("inside", f"{mask} & {self.reaches(tile, walk)}")
        return VectorAccess(tile.arguments, self.packed, "packed", offsets, inside, count)


@dataclass(frozen=True)
class EmbedTriangle(TrianglePass):
    """Each program writes a tile of the matrices: the triangle from its vector, and zeros."""

    @property
    def name(self) -> str:
        return "embed_triangle"

    def write_tile(self, tile: Tile) -> None:
        assert self.packed.walk is not None
        parts = with_lazy_bits(tile.source, self.packed_access(tile).load(), self.packed)
        kept = Value(self.reaches(tile, tile.tiling.walks[self.packed.walk]))
        tile.store(self.out, "out", tuple(where(kept, x, Value.full(0, x.dtype)) for x in parts))


@dataclass(frozen=True)
class PackTriangle(TrianglePass):
    """Each program copies what a tile has of the triangle to its vector, and loads no more."""

    @property
    def name(self) -> str:
        return "pack_triangle"

    def write_tile(self, tile: Tile) -> None:
        assert self.source
        wanted = self.reaches(tile, tile.tiling.walks[1])
        parts = with_lazy_bits(tile.source, tile.load(self.source, "matrix", wanted), self.source)
        self.packed_access(tile).store([part.text(tile.source) for part in parts])


@dataclass(frozen=True)
class SumDiagonals(Code):
    """Each program sums the diagonals of a few matrices, in an order that never changes."""

    out: Argument
    source: Argument
    batch: Axis
    strides: int  # slot of the batch's strides
    length: int  # slots of the diagonal's length and stride
    lanes: int

    @property
    def name(self) -> str:
        return "sum_diagonals"

    def write(self, arguments: Arguments) -> None:
        source, let, format = arguments.source, arguments.source.let, self.out.format
        assert format
        block, size = self.batch.block, self.batch.block * self.lanes
        length, stride = (
            arguments.slot(self.length, "length"),
            arguments.slot(self.length + 1, "stride"),
        )
        matrices = let("matrices", f"{arguments.program_id()} * {block} + tl.arange(0, {block})")
        exists = let("exists", f"{matrices} < {arguments.slot(self.batch.count, 'n_matrices')}")
        starts = let("starts", arguments.offset_along(matrices, self.batch, self.strides, "batch"))
        zeros = f"tl.full(({size},), 0, {spelled(format.compute)})"
        sums = [source.variable("sums", zeros) for _ in range(format.parts)]
        with source.block(f"for first in range(0, {length}, {self.lanes}):"):
            along = let("along", f"(first + tl.arange(0, {self.lanes}))[None, :]")
            mask = let("mask", f"({exists}[:, None] & ({along} < {length})).reshape({size})")
            offsets = let("offsets", f"({starts}[:, None] + {along} * {stride}).reshape({size})")
            stored = VectorAccess(arguments, self.source, "diagonals", offsets, mask, size).load()
            value = convert(source, from_memory(source, stored, self.source), format)
            for total, part in zip(sums, value, strict=True):
                source.line(f"{total} += tl.where({mask}, {part.text(source)}, 0)")
        totals = (f"tl.sum({x}.reshape({block}, {self.lanes}), 1)" for x in sums)
        stored = encode(source, tuple(Value(x, format.compute) for x in totals), format)
        access = VectorAccess(arguments, self.out, "out", matrices, exists, block)
        access.store([part.text(source) for part in stored])
