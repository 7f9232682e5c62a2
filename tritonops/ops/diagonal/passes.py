"""Plan launches of the diagonal kernels. Matrices are the last two dimensions of a view."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton

from ...compiler.codegen.diagonal import (
    ClearOutsideBand,
    EmbedTriangle,
    KeepBand,
    PackTriangle,
    SetDiagonal,
    SumDiagonals,
)
from ...compiler.codegen.variant import Code
from ...compiler.ir.tensors import Argument, Parameter, Scalar, View
from ...compiler.ir.tiles import SECTOR_BYTES, Grid, Stream, Tiling
from ...compiler.schedule.builder import KernelCall, PlanBuilder
from ...compiler.schedule.pointwise import copy_calls, warn_if_lossy
from ...compiler.schedule.tiles.tiling import Slots, Space, arrange, index_bits, lay_out
from ...runtime.device import sizes_of
from ...strides import contiguous_strides
from .checks import diagonal_length
from .triangle_layout import Triangle

SUM_BLOCK = 512  # elements that a program of `sum_diagonals` loads at a time


class Cycle(NamedTuple):
    """Element e of a matrix takes value e % rows, if e < limit. See `diag_fill_band`."""

    limit: int
    is_last_column: bool


def diagonal_of(matrices: View, offset: int) -> View:
    *batch, m, n = matrices.shape
    *batch_strides, down, across = matrices.strides
    length = diagonal_length(m, n, offset)
    start = (offset * across if offset >= 0 else -offset * down) if length else 0
    shape, strides = (*batch, length), (*batch_strides, down + across)
    return replace(matrices, shape=shape, strides=strides, start=matrices.start + start)


def _coordinate(matrices: View, down: int, across: int, start: int) -> Stream:
    return Stream((*[0] * (len(matrices.shape) - 2), down, across), start)


class _Pass(NamedTuple):
    fields: tuple[Tiling, Argument, Argument | None, int, bool]  # of a `MatrixPass`
    grid: Grid
    operands: list[tuple[int, Parameter]]
    slots: Slots

    def calls(self, code: Code) -> list[KernelCall]:
        grid = self.grid._replace(geometry=tuple(self.slots.values))
        return [KernelCall(code, grid, self.operands)]


def _tile(
    builder: PlanBuilder, views: Sequence[View], space: Space, is_scalar: bool = False
) -> _Pass:
    """The streams of `space` are the views', then the distance, then any others."""
    row = space.sizes[0]
    widest = 1 if is_scalar else min(16, 1 << (row.bit_length() - 1))  # no vector spans three rows
    tiling, grid = lay_out(space, sizes_of(builder.device).warp, widest)
    walks = tiling.walks
    arguments = [Argument.of(view, n, n) for n, view in enumerate(views)]
    is_ragged = len(space.sizes) > 1 and any(walk.flat and row % walk.width for walk in walks)
    fields = (tiling, arguments[0], arguments[1] if arguments[1:] else None, len(views), is_ragged)
    operands = [view.operand(walk) for view, walk in zip(views, walks, strict=False)]
    return _Pass(fields, grid, operands, Slots(grid.index_bits, grid.geometry))


def set_diagonal_calls(
    builder: PlanBuilder,
    out: View,
    source: View | None,
    values: View | Scalar,
    offset: int,
    *,
    adds: bool = False,
    cycle: Cycle | None = None,
) -> list[KernelCall]:
    """Write `source`, or zeros, to `out`, with `values` along a diagonal. They have its shape."""
    if not math.prod(out.shape):
        return []
    if not diagonal_of(out, offset).shape[-1]:
        return copy_calls(builder, out, source or builder.constant(0))
    warn_if_lossy(builder.name, values.dtype, out.dtype)
    m, n = out.shape[-2:]
    views = [out, source] if source else [out]
    for other in (source, values):
        if isinstance(other, View):
            builder.keep_apart(out, other, may_coincide=other is source)
    is_last_column = cycle is not None and cycle.is_last_column
    streams = [view.stream() for view in views]
    streams += [
        _coordinate(out, 0, 1, 1 - n) if is_last_column else _coordinate(out, -1, 1, -offset)
    ]
    # A value is found from the index that a vector of `out` does not run along.
    by_row = is_last_column or m == 1 or (n > 1 and out.strides[-1] < out.strides[-2])
    if isinstance(values, View):
        step = 0 if cycle else values.strides[-1]
        along = (step, 0, min(offset, 0) * step) if by_row else (0, step, -max(offset, 0) * step)
        streams += [Stream((*values.strides[:-1], *along[:2]), along[2], parts=values.format.parts)]
    if is_last_column:
        streams += [_coordinate(out, n, 0, n - 1)]
    elif cycle:
        streams += [_coordinate(out, *(n + 1, 0, offset) if by_row else (0, n + 1, -offset * n))]
    space = arrange(out.shape, streams)
    distance, *lookups = (stream.strides[0] for stream in space.streams[len(views) :])
    if isinstance(values, View):
        space = space._replace(reach=values.reach)
    tiled = _tile(builder, views, space, is_scalar=distance == 0 or any(lookups))
    if isinstance(values, Scalar):
        argument = Argument(len(views))
        tiled.operands.append(builder.scalar(values, out.format))
    else:
        argument = Argument.of(values, len(views), len(views) + 1)
        tiled.operands.append(values.operand(None))
    slot = None
    if cycle:
        slot = tiled.slots.add_divisor(m)
        tiled.slots.add(cycle.limit, values.strides[-1])
    return tiled.calls(SetDiagonal(*tiled.fields, argument, adds, slot))


def band_calls(
    builder: PlanBuilder, out: View, source: View | None, lowest: int, highest: int
) -> list[KernelCall]:
    """Keep the diagonals from `lowest` to `highest`: of `source`, or without one in place."""
    if not math.prod(out.shape):
        return []
    m, n = out.shape[-2:]
    lowest, highest = (max(-m, min(offset, n)) for offset in (lowest, highest))
    views = [out, source] if source else [out]
    if source:
        builder.keep_apart(out, source, may_coincide=True)
    if not source or source.is_stored_like(out):
        views = [view.as_bits() for view in views]
    streams = [*(view.stream() for view in views), _coordinate(out, -1, 1, -lowest)]
    tiled = _tile(builder, views, arrange(out.shape, streams)._replace(reach=m + n))
    breadth = tiled.slots.add(highest - lowest)
    if not source:
        return tiled.calls(ClearOutsideBand(*tiled.fields, breadth))
    skips_loads = n * out.dtype.itemsize > SECTOR_BYTES  # a shorter row arrives whole regardless
    return tiled.calls(KeepBand(*tiled.fields, breadth, skips_loads))


def triangle_calls(
    builder: PlanBuilder, matrices: View, packed: View, triangle: Triangle, *, packs: bool
) -> list[KernelCall]:
    """Copy each matrix's triangle to its vector, or else back. What is written is contiguous."""
    if not math.prod(packed.shape):
        return [] if packs else copy_calls(builder, matrices, builder.constant(0))
    if packed.is_stored_like(matrices):
        matrices, packed = matrices.as_bits(), packed.as_bits()
    m, n = triangle.rows, triangle.cols
    *batch_strides, stride = packed.strides
    views = [matrices]
    if packs:
        # The first view decides the order of a tile. This one has the vector's, and is never read.
        row_major = contiguous_strides(matrices.shape)
        unaligned = packed.dtype.itemsize
        views.insert(
            0, replace(packed, shape=matrices.shape, strides=row_major, alignment=unaligned)
        )
    if triangle.is_upper:  # rows, columns and the vector all count from their ends
        lowest, highest = triangle.offset, n
        edge = _coordinate(matrices, -1, 0, triangle.edge + m - 1)
        start = triangle.length - 1 + triangle.skipped - (n - 1)
    else:
        lowest, highest = -m, triangle.offset
        edge = _coordinate(matrices, 1, 0, triangle.edge)
        start = -triangle.skipped
    distance = _coordinate(matrices, -1, 1, -lowest)
    in_row = Stream((*batch_strides, 0, stride), start * stride, parts=packed.format.parts)
    space = arrange(matrices.shape, [*(view.stream() for view in views), distance, in_row, edge])
    reach = max(packed.reach, m + n, n * (n + 1))
    tiled = _tile(builder, views, space._replace(reach=reach))
    if not packs:
        tiled.operands.append(packed.operand(None))
    argument = Argument.of(packed, 0 if packs else 1, len(views) + 1)
    breadth = tiled.slots.add(highest - lowest)
    columns = tiled.slots.add(n, -stride if triangle.is_upper else stride)
    kernel = PackTriangle if packs else EmbedTriangle
    return tiled.calls(kernel(*tiled.fields, breadth, argument, columns))


def sum_calls(out: View, diagonals: View) -> list[KernelCall]:
    """Sum over the last dimension into `out`, which is contiguous."""
    if not (count := math.prod(out.shape)):
        return []
    length, stride = diagonals.shape[-1], diagonals.strides[-1]
    starts = diagonals.stream()._replace(strides=diagonals.strides[:-1])
    space = arrange(out.shape, [out.stream(), starts])
    reach = max(diagonals.reach, length + SUM_BLOCK, stride)
    slots = Slots(index_bits(space._replace(reach=reach), SUM_BLOCK))
    lanes = min(triton.next_power_of_2(max(length, 1)), SUM_BLOCK)
    code = SumDiagonals(
        Argument.of(out, 0, None),
        Argument.of(diagonals, 1, None),
        slots.add_axis(space.sizes, SUM_BLOCK // lanes, count),
        slots.add(*space.streams[1].strides),
        slots.add(length, stride),
        lanes,
    )
    grid = Grid(tuple(slots.values), slots.bits, triton.cdiv(count, code.batch.block), 4)
    return [KernelCall(code, grid, [out.operand(None), diagonals.operand(None)])]
