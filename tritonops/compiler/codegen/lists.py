"""Kernels over lists of tensors. Each program finds its member in a table: see `runtime.tables`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import triton.language as tl

from ..ir.tensors import Parameter
from .pointwise import Pointwise, values_of
from .source import Arguments
from .tiles import Tile, in_tile_order, repeated, write_tail
from .values import spelled
from .variant import Code, kernel_name


@dataclass(frozen=True)
class PointwiseList(Code):
    """Each program computes a few tiles of one member of a list."""

    member: Pointwise
    operands: tuple[Parameter, ...]  # of one member
    slots: int  # of one member's geometry
    index_bits: int
    tiles: int  # for each program

    @property
    def name(self) -> str:
        return kernel_name("list", self.member.body)

    @property
    def contracts(self) -> bool:
        return self.member.contracts

    def write(self, arguments: Arguments) -> None:
        tiling = self.member.tiling
        with self._member(arguments) as (own, first, end):
            with own.source.block(f"for tile in range({first}, {end}):"):
                self.member.write_tile(Tile.numbered(own, tiling, own.widened("tile")))
            write_tail(own, tiling, first, self.member.write_tile)

    @contextlib.contextmanager
    def _member(self, arguments: Arguments) -> Iterator[tuple[Arguments, str, str]]:
        """This program's operands and geometry, its first tile, and the one after its last."""
        source, let, width = arguments.source, arguments.source.let, 2 + self.slots
        table, members = arguments.operand(0, "table"), arguments.slot(0, "n_members")
        program, count = arguments.program_id(), len(self.operands)
        geometries = let("geometries", f"{table} + {members} * {count}")
        owners = let(
            "owners", f"({geometries} + {members} * {width}).to(tl.pointer_type(tl.int32))"
        )
        member = let("member", f"tl.load({owners} + {program})")
        geometry = source.variable("geometry", f"{geometries} + {member} * {width}")
        cells = source.variable("cells", f"{table} + {member} * {count}")
        first = let("first_tile", f"({program} - tl.load({geometry}).to(tl.int32)) * {self.tiles}")
        end = f"tl.minimum({first} + {self.tiles}, tl.load({geometry} + 1).to(tl.int32))"
        own, end = Arguments(source, self.operands, self.index_bits), let("end_tile", end)
        place = len(source.lines)
        yield own, first, end
        # Only now is it known which of them are used, and under what names.
        for n, name in own.operand_names.items():
            source.insert(
                place, f"{name} = {_from_cell(f'tl.load({cells} + {n})', self.operands[n])}"
            )
        for n, name in own.slot_names.items():
            source.insert(place, f"{name} = tl.load({geometry} + {2 + n}).to({own.index})")


def _from_cell(bits: str, parameter: Parameter) -> str:
    dtype = tl.str_to_ty(str(parameter.type).lstrip("*"), None)
    if parameter.alignment:
        pointer = f"{bits}.to(tl.pointer_type({spelled(dtype)}))"
        return f"tl.multiple_of({pointer}, {parameter.alignment})"
    if dtype.is_floating():
        return f"{bits}.to(tl.float64, bitcast=True).to({spelled(dtype)})"
    return bits


@dataclass(frozen=True)
class SummedList(PointwiseList):
    """Each program stores the sum of a function over a few tiles of one member of a list."""

    @property
    def name(self) -> str:
        return kernel_name("summed_list", self.member.body)

    def write(self, arguments: Arguments) -> None:
        source, tiling = arguments.source, self.member.tiling
        with self._member(arguments) as (own, first, end):
            terms = self._terms(Tile.numbered(own, tiling, own.widened(first)))
            terms = source.variable("terms", terms)
            with source.block(f"for tile in range({first} + 1, {end}):"):
                source.line(
                    f"{terms} += {self._terms(Tile.numbered(own, tiling, own.widened('tile')))}"
                )
            total = source.variable("total", f"tl.sum({terms})")

            def add_tail(tile: Tile) -> None:
                source.line(f"{total} += tl.sum({self._terms(tile)})")

            write_tail(own, tiling, first, add_tail)
            source.line(
                f"tl.store({own.operand(0, 'sums_ptr')} + {first} // {self.tiles}, {total})"
            )

    def _terms(self, tile: Tile) -> str:
        (walk,), (value,) = tile.tiling.walks, values_of(self.member.body, tile)[-1]
        _, _, mask, count = tile.vectors(walk)
        exists = in_tile_order(repeated(mask, count, walk.width), count * walk.width, walk)
        return f"tl.where({exists}, {value.text(tile.source)}, 0)"
