"""From each op's arguments to a plan.

An op that PyTorch has too leaves every call that is not plainly valid to PyTorch, and so raises
exactly its errors. A tensor past an op's inputs is its `out=`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...compiler.codegen.scalars import plus
from ...compiler.ir.operations import Arithmetic
from ...compiler.ir.promotion import category, common_dtype, require_castable
from ...compiler.ir.scalar_function import ScalarFunction
from ...compiler.ir.tensors import Scalar, View
from ...compiler.ir.tiles import Stream
from ...compiler.schedule.builder import PlanBuilder
from ...compiler.schedule.pointwise import Output, copy_calls, pointwise_calls, require_fits
from ...refusals import require
from ...runtime.plan import Plan
from ...runtime.scalars import as_scalar
from ...strides import clone_strides, contiguous_strides, has_self_overlap
from . import checks
from .passes import Cycle, band_calls, diagonal_of, set_diagonal_calls, sum_calls, triangle_calls
from .references import band_row_count
from .triangle_layout import Triangle

FAR = 2**64  # past any diagonal
PLUS = ScalarFunction(plus)


def _input(builder: PlanBuilder, position: int = 0, least_dims: int = 0) -> View:
    require(isinstance(builder.values[position], torch.Tensor))
    view = builder.tensor(position, "input")
    require(len(view.shape) >= least_dims)
    return view


def _result(
    builder: PlanBuilder, dtype: torch.dtype, shape: Sequence[int], inputs: int = 1
) -> View:
    strides = contiguous_strides(shape)
    if len(builder.values) == inputs:
        return builder.allocate(dtype, shape, strides)
    require(_input(builder, inputs).dtype == dtype)
    return builder.out(inputs, tuple(shape), strides)


def _like_clone(builder: PlanBuilder, x: View) -> View:
    return builder.allocate(x.dtype, x.shape, clone_strides(x.shape, x.strides))


def _matrices_last(view: View, dim1: int, dim2: int) -> View:
    rank = len(view.shape)
    require(-rank <= dim1 < rank and -rank <= dim2 < rank and (dim1 - dim2) % rank)
    last = [dim1 % rank, dim2 % rank]
    return view.permute([*(dim for dim in range(rank) if dim not in last), *last])


def _values(builder: PlanBuilder, diagonal: View) -> View | Scalar:
    """The call's second value, for the elements of `diagonal`."""
    values = builder.operand(1, "values")
    if isinstance(values, View):
        return values.expand(diagonal.shape)
    require_fits(builder.name, builder.values[1], diagonal.dtype)
    return values


def _addend(builder: PlanBuilder, diagonal: View) -> tuple[View | Scalar, torch.dtype]:
    """The call's second value, and the dtype that `add` gives its sum with `diagonal`."""
    values = builder.operand(1, "values")
    dtype = common_dtype([diagonal, values], "default")
    return values.expand(diagonal.shape) if isinstance(values, View) else values, dtype


def _broadcast_matrices(builder: PlanBuilder, offset: int) -> View:
    """The call's matrices, with a stride of 0 wherever only the values have a batch."""
    shape = checks.updated_shape(builder.name, builder.values[0], builder.values[1], offset)
    x = builder.tensor(0, "x")
    while len(x.shape) < len(shape):
        x = x.unsqueeze(0)
    return x.expand(shape)


def _updated(builder: PlanBuilder, x: View, dtype: torch.dtype) -> View:
    """Where `x` goes with its new diagonal: a tensor like its clone, or the call's `out=`."""
    if len(builder.values) == 2:
        return _like_clone(builder, replace(x, dtype=dtype))
    out_dtype = builder.tensor(2, "out").dtype
    require_castable(builder.name, dtype, out_dtype)
    require(out_dtype == dtype, "out of another dtype")  # the result is rounded, and then cast
    return builder.out(2, x.shape, clone_strides(x.shape, x.strides))


def diag_fill(builder: PlanBuilder, offset: int) -> Plan:
    x = _broadcast_matrices(builder, offset)
    values = _values(builder, diagonal_of(x, offset))
    out = _updated(builder, x, x.dtype)
    return builder.plan(set_diagonal_calls(builder, out, x, values, offset), out)


def diag_fill_(builder: PlanBuilder, offset: int) -> Plan:
    checks.update_in_place(builder.name, *builder.values, offset)  # type: ignore[call-arg]
    x = builder.destination(0, "x")
    diagonal = diagonal_of(x, offset)
    return builder.plan(copy_calls(builder, diagonal, _values(builder, diagonal)), x)


def diag_add(builder: PlanBuilder, offset: int) -> Plan:
    x = _broadcast_matrices(builder, offset)
    values, dtype = _addend(builder, diagonal_of(x, offset))
    out = _updated(builder, x, dtype)
    return builder.plan(set_diagonal_calls(builder, out, x, values, offset, adds=True), out)


def diag_add_(builder: PlanBuilder, offset: int) -> Plan:
    checks.update_in_place(builder.name, *builder.values, offset)  # type: ignore[call-arg]
    x = builder.destination(0, "x")
    diagonal = diagonal_of(x, offset)
    values, dtype = _addend(builder, diagonal)
    require_castable(builder.name, dtype, x.dtype)
    arithmetic = Arithmetic(dtype, rounds="nothing", counts_bools=True)
    output = Output(diagonal, diagonal.dtype)
    return builder.plan(pointwise_calls(builder, PLUS, [diagonal, values], [output], arithmetic), x)


def diag_fill_band(builder: PlanBuilder, num_lower: int, num_upper: int) -> Plan:
    checks.band_scale(builder.name, *builder.values)
    x = builder.tensor(0, "x")
    scale, out = builder.tensor(1, "scale").expand(x.shape[:-1]), _like_clone(builder, x)
    m, n = x.shape[-2:]
    cycle = Cycle(band_row_count(m, n, num_lower, num_upper) * n, num_upper < 0)
    return builder.plan(
        set_diagonal_calls(builder, out, x, scale, max(num_upper, 0), cycle=cycle), out
    )


def batch_diag(builder: PlanBuilder, offset: int) -> Plan:
    checks.matrices(builder.name, builder.values[0])
    return diagonal_copy(builder, offset, -2, -1)


def diagonal_copy(builder: PlanBuilder, offset: int, dim1: int, dim2: int) -> Plan:
    diagonal = diagonal_of(_matrices_last(_input(builder), dim1, dim2), offset)
    out = _result(builder, diagonal.dtype, diagonal.shape)
    return builder.plan(copy_calls(builder, out, diagonal), out)


def diag_embed(builder: PlanBuilder, offset: int, dim1: int, dim2: int) -> Plan:
    values = _input(builder, least_dims=1)
    batch, rank = iter(values.shape[:-1]), len(values.shape) + 1
    _matrices_last(replace(values, shape=(0,) * rank, strides=(0,) * rank), dim1, dim2)
    side = values.shape[-1] + abs(offset)
    require(side < 2**31)
    shape = [side if dim in (dim1 % rank, dim2 % rank) else next(batch) for dim in range(rank)]
    out = _result(builder, values.dtype, shape)
    calls = set_diagonal_calls(builder, _matrices_last(out, dim1, dim2), None, values, offset)
    return builder.plan(calls, out)


def diag(builder: PlanBuilder, offset: int) -> Plan:
    rank = len(_input(builder).shape)
    require(rank in (1, 2))
    return (diag_embed if rank == 1 else diagonal_copy)(builder, offset, 0, 1)


def embed_in(builder: PlanBuilder, shape: tuple[int, ...], offset: int) -> Plan:
    """Zeros of `shape`, with the call's value along a diagonal."""
    values = _input(builder)
    out = _result(builder, values.dtype, shape)
    values = values.expand(diagonal_of(out, offset).shape)
    return builder.plan(set_diagonal_calls(builder, out, None, values, offset), out)


def diagonal_scatter(builder: PlanBuilder, offset: int, dim1: int, dim2: int) -> Plan:
    x, values = _input(builder), _input(builder, 1)
    source = _matrices_last(x, dim1, dim2)
    require(values.shape == diagonal_of(source, offset).shape)
    is_kept = not has_self_overlap(x.shape, x.strides)  # gaps and all, as in PyTorch
    out = builder.allocate(x.dtype, x.shape, x.strides) if is_kept else _like_clone(builder, x)
    calls = set_diagonal_calls(builder, _matrices_last(out, dim1, dim2), source, values, offset)
    return builder.plan(calls, out)


def eye(builder: PlanBuilder) -> Plan:
    out = builder.destination(0, "out")
    return builder.plan(set_diagonal_calls(builder, out, None, builder.constant(1), 0), out)


def fill_diagonal_(builder: PlanBuilder, wrap: Any) -> Plan:
    shape, value = _input(builder, least_dims=2).shape, builder.values[1]
    is_scalar = value.ndim == 0 if isinstance(value, torch.Tensor) else as_scalar(value) is not None
    require(is_scalar and type(wrap) is bool and (len(shape) == 2 or len(set(shape)) == 1))
    x, limit = builder.destination(0, "input"), None
    diagonal = replace(x, shape=(min(shape),), strides=(sum(x.strides),))
    if wrap and len(shape) == 2 and shape[0] > shape[1] + 1:
        (m, n), (down, across) = shape, x.strides  # it starts anew after each n + 1 rows
        diagonal = replace(x, shape=(-(-m // (n + 1)), n), strides=((n + 1) * down, down + across))
        limit = Stream((n + 1, 1)), m
    return builder.plan(copy_calls(builder, diagonal, _values(builder, diagonal), limit), x)


def band_part(builder: PlanBuilder, num_lower: int, num_upper: int) -> Plan:
    checks.matrices(builder.name, builder.values[0])
    x = builder.tensor(0, "x")
    out = _result(builder, x.dtype, x.shape)
    lowest, highest = (FAR if count < 0 else count for count in (num_lower, num_upper))
    return builder.plan(band_calls(builder, out, x, -lowest, highest), out)


def triangle(builder: PlanBuilder, diagonal: int, is_upper: bool, in_place: bool) -> Plan:
    x = _input(builder, least_dims=2)
    out = builder.destination(0, "input") if in_place else _result(builder, x.dtype, x.shape)
    edges = (diagonal, FAR) if is_upper else (-FAR, diagonal)
    return builder.plan(band_calls(builder, out, None if in_place else x, *edges), out)


def embed_triangle(builder: PlanBuilder, rows: int, cols: int, offset: int, is_upper: bool) -> Plan:
    packed = builder.tensor(0, "packed")
    out = _result(builder, packed.dtype, (*packed.shape[:-1], rows, cols))
    layout = Triangle(rows, cols, offset, is_upper)
    return builder.plan(triangle_calls(builder, out, packed, layout, packs=False), out)


def pack_triangle(builder: PlanBuilder, offset: int, is_upper: bool) -> Plan:
    x = builder.tensor(0, "x")
    layout = Triangle(x.shape[-2], x.shape[-1], offset, is_upper)
    out = _result(builder, x.dtype, (*x.shape[:-2], layout.length))
    return builder.plan(triangle_calls(builder, x, out, layout, packs=True), out)


def trace(builder: PlanBuilder) -> Plan:
    checks.matrices(builder.name, builder.values[0])
    x = builder.tensor(0, "input")
    out = _result(builder, x.dtype if category(x.dtype) >= 2 else torch.int64, x.shape[:-2])
    return builder.plan(sum_calls(out, diagonal_of(x, 0)), out)
