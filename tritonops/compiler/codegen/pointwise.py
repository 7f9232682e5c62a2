"""Kernels in which each element's results depend on that element's inputs alone."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..ir.body import Body, Fetch
from ..ir.formats import FORMATS
from ..ir.kernel import Compute, Immediate
from ..ir.tensors import Argument
from ..ir.tiles import Tiling
from . import steps
from .casts import convert, from_memory, to_memory
from .inlining import Parts
from .source import Arguments
from .tiles import Tile, write_tiles
from .values import Value
from .variant import Code, kernel_name


@dataclass(frozen=True)
class Pointwise(Code):
    """Each program computes one tile."""

    body: Body
    tiling: Tiling
    is_one_op: bool  # PyTorch rounds between ops: `x * s - x * s` is 0 only if both products are
    # A step that is one number. If it is true, no store changes anything.
    idle_if: int | None = None

    @property
    def name(self) -> str:
        return kernel_name("pointwise", self.body)

    @property
    def ops(self) -> list[str]:
        return self.body.ops

    @property
    def contracts(self) -> bool:
        return self.is_one_op

    def write(self, arguments: Arguments) -> None:
        source, program = arguments.source, arguments.program_id()
        if self.idle_if is not None:
            tile = Tile.numbered(arguments, self.tiling, program)
            value = values_of(self.body, tile, self.body.needed_for(self.idle_if))[self.idle_if]
            (is_idle,) = convert(source, value, FORMATS[torch.bool])
            with source.block(f"if {is_idle.text(source)}:"):
                source.line("return")
        write_tiles(arguments, self.tiling, program, self.write_tile)

    def write_tile(self, tile: Tile) -> None:
        values = values_of(self.body, tile)
        if self.body.needs_barrier:
            tile.source.line("tl.debug_barrier()  # an output may be an input")
        for n, put in enumerate(self.body.puts):
            stored = to_memory(tile.source, values[put.value], put.argument)
            tile.store(put.argument, f"out{n}", stored)


def values_of(body: Body, tile: Tile, wanted: Container[int] | None = None) -> list[Parts]:
    """Of each step, or of those `wanted`. All loads come first, to be in flight together."""
    own = {n: step for n, step in enumerate(body.steps) if wanted is None or n in wanted}
    values: list[Parts] = [()] * len(body.steps)
    fetches = ((n, step) for n, step in enumerate(body.steps) if isinstance(step, Fetch))
    for number, (n, fetch) in enumerate(fetches):
        if n in own:
            values[n] = _fetched(tile, fetch.argument, f"in{number}")
    for n, step in own.items():
        if isinstance(step, Compute):
            operands = [values[m] for m in step.operands]
            values[n] = steps.computed(tile.source, step.operation, operands)
        elif isinstance(step, Immediate):
            values[n] = steps.immediate(step)
    return values


def _fetched(tile: Tile, argument: Argument, name: str) -> Parts:
    arguments, format = tile.arguments, argument.format
    if format is None and argument.walk is None:
        return steps.scalar(arguments, argument)
    if format is None:
        assert argument.walk is not None
        rows, cols, *_ = tile.vectors(walk := tile.tiling.walks[argument.walk])
        return (Value(tile.offsets(rows, cols, walk, "position"), arguments.index_dtype),)
    if argument.walk is None:
        pointer = arguments.operand(argument.operand, f"{name}_ptr")
        addresses = (pointer, f"{pointer} + 1")[: format.parts]
        stored = tuple(Value(f"tl.load({address})", format.storage) for address in addresses)
    else:
        stored = tile.load(argument, name)
    return steps.named(tile.source, from_memory(tile.source, stored, argument), f"x{name[2:]}")


class Part(NamedTuple):
    code: Pointwise
    first_operand: int  # among the kernel's
    first_slot: int


@dataclass(frozen=True)
class PointwiseParts(Code):
    """Each program computes one tile of the part that it falls in.

    The geometry begins with each part's first program, and then their total.
    """

    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        return kernel_name("parts", self.parts[0].code.body)

    def write(self, arguments: Arguments) -> None:
        source, program = arguments.source, arguments.program_id()
        firsts = [arguments.slot(n, f"first_program{n}") for n in range(len(self.parts) + 1)]
        for part, first, end in zip(self.parts, firsts, firsts[1:], strict=False):
            arguments.first_operand, arguments.first_slot = part.first_operand, part.first_slot
            with source.block(f"if ({first} <= {program}) & ({program} < {end}):"):
                number = source.let("tile", f"{program} - {first}")
                write_tiles(arguments, part.code.tiling, number, part.code.write_tile)
