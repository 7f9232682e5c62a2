"""From each op's arguments to a plan.

An op with a PyTorch twin leaves every call that is not plainly valid to the twin, and so raises
exactly its errors. A tensor past an op's inputs is its `out=`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..launcher.call import Call, require
from ..launcher.function import ScalarFunction
from ..launcher.operands import Number, View, as_number
from ..launcher.plan import Plan
from ..launcher.pointwise import (
    Arithmetic,
    Output,
    copy_work,
    pointwise_work,
    require_fits,
    warn_if_lossy,
)
from ..launcher.promotion import category
from ..launcher.scalars import plus
from ..launcher.tiling import Stream
from ..strides import contiguous_strides, has_self_overlap, is_dense, result_strides
from . import checks
from .definitions import band_row_count
from .passes import Cycle, band_work, diagonal_of, set_diagonal_work, sum_work

FAR = 2**64  # past any diagonal
PLUS = ScalarFunction(plus)


def _input(call: Call, position: int = 0, least_dims: int = 0) -> View:
    require(isinstance(call.values[position], torch.Tensor))
    view = call.tensor(position, "input")
    require(len(view.shape) >= least_dims)
    return view


def _result(call: Call, dtype: torch.dtype, shape: Sequence[int], inputs: int = 1) -> View:
    strides = contiguous_strides(shape)
    if len(call.values) == inputs:
        return call.allocate(dtype, shape, strides)
    require(_input(call, inputs).dtype == dtype)
    return call.out(inputs, tuple(shape), strides)


def _like_clone(call: Call, x: View) -> View:
    is_kept = is_dense(x.shape, x.strides)
    return call.allocate(
        x.dtype, x.shape, x.strides if is_kept else result_strides((x.shape, x.strides))
    )


def _matrices_last(view: View, dim1: int, dim2: int) -> View:
    rank = len(view.shape)
    require(-rank <= dim1 < rank and -rank <= dim2 < rank and (dim1 - dim2) % rank)
    last = [dim1 % rank, dim2 % rank]
    return view.permute([*(dim for dim in range(rank) if dim not in last), *last])


def _values(call: Call, diagonal: View) -> View | Number:
    """The call's second value, for the elements of `diagonal`."""
    values = call.operand(1, "values")
    if isinstance(values, View):
        return values.expand(diagonal.shape)
    require_fits(call.name, call.values[1], diagonal.dtype)
    return values


def update(call: Call, offset: int, adds: bool) -> Plan:
    checks.diagonal_update(call.name, *call.values, offset)  # type: ignore[call-arg]
    x = call.tensor(0, "x")
    values, out = _values(call, diagonal_of(x, offset)), _like_clone(call, x)
    return call.plan(set_diagonal_work(call, out, x, values, offset, adds=adds), out)


def update_in_place(call: Call, offset: int, adds: bool) -> Plan:
    checks.diagonal_update(call.name, *call.values, offset)  # type: ignore[call-arg]
    x = call.destination(0, "x")
    diagonal = diagonal_of(x, offset)
    values = _values(call, diagonal)
    if not adds:
        return call.plan(copy_work(call, diagonal, values), x)
    warn_if_lossy(call.name, values.dtype, x.dtype)
    arithmetic = Arithmetic(x.dtype, rounds="nothing", counts_bools=True)
    output = Output(diagonal, x.dtype)
    return call.plan(pointwise_work(call, PLUS, [diagonal, values], [output], arithmetic), x)


def diag_fill_band(call: Call, num_lower: int, num_upper: int) -> Plan:
    checks.band_scale(call.name, *call.values)
    x = call.tensor(0, "x")
    scale, out = call.tensor(1, "scale").expand(x.shape[:-1]), _like_clone(call, x)
    m, n = x.shape[-2:]
    cycle = Cycle(band_row_count(m, n, num_lower, num_upper) * n, num_upper < 0)
    return call.plan(set_diagonal_work(call, out, x, scale, max(num_upper, 0), cycle=cycle), out)


def batch_diag(call: Call, offset: int) -> Plan:
    checks.matrices(call.name, call.values[0])
    return diagonal_copy(call, offset, -2, -1)


def diagonal_copy(call: Call, offset: int, dim1: int, dim2: int) -> Plan:
    diagonal = diagonal_of(_matrices_last(_input(call), dim1, dim2), offset)
    out = _result(call, diagonal.dtype, diagonal.shape)
    return call.plan(copy_work(call, out, diagonal), out)


def diag_embed(call: Call, offset: int, dim1: int, dim2: int) -> Plan:
    values = _input(call, least_dims=1)
    batch, rank = iter(values.shape[:-1]), len(values.shape) + 1
    _matrices_last(replace(values, shape=(0,) * rank, strides=(0,) * rank), dim1, dim2)
    side = values.shape[-1] + abs(offset)
    require(side < 2**31)
    shape = [side if dim in (dim1 % rank, dim2 % rank) else next(batch) for dim in range(rank)]
    out = _result(call, values.dtype, shape)
    work = set_diagonal_work(call, _matrices_last(out, dim1, dim2), None, values, offset)
    return call.plan(work, out)


def diag(call: Call, offset: int) -> Plan:
    rank = len(_input(call).shape)
    require(rank in (1, 2))
    return (diag_embed if rank == 1 else diagonal_copy)(call, offset, 0, 1)


def embed_in(call: Call, shape: tuple[int, ...], offset: int) -> Plan:
    """Zeros of `shape`, with the call's value along a diagonal."""
    values = _input(call)
    out = _result(call, values.dtype, shape)
    values = values.expand(diagonal_of(out, offset).shape)
    return call.plan(set_diagonal_work(call, out, None, values, offset), out)


def diagonal_scatter(call: Call, offset: int, dim1: int, dim2: int) -> Plan:
    x, values = _input(call), _input(call, 1)
    source = _matrices_last(x, dim1, dim2)
    require(values.shape == diagonal_of(source, offset).shape)
    is_kept = not has_self_overlap(x.shape, x.strides)  # gaps and all, as in PyTorch
    out = call.allocate(x.dtype, x.shape, x.strides) if is_kept else _like_clone(call, x)
    work = set_diagonal_work(call, _matrices_last(out, dim1, dim2), source, values, offset)
    return call.plan(work, out)


def eye(call: Call) -> Plan:
    out = call.destination(0, "out")
    return call.plan(set_diagonal_work(call, out, None, call.constant(1), 0), out)


def fill_diagonal_(call: Call, wrap: Any) -> Plan:
    shape, value = _input(call, least_dims=2).shape, call.values[1]
    is_scalar = value.ndim == 0 if isinstance(value, torch.Tensor) else as_number(value) is not None
    require(is_scalar and type(wrap) is bool and (len(shape) == 2 or len(set(shape)) == 1))
    x, limit = call.destination(0, "input"), None
    diagonal = replace(x, shape=(min(shape),), strides=(sum(x.strides),))
    if wrap and len(shape) == 2 and shape[0] > shape[1] + 1:
        (m, n), (down, across) = shape, x.strides  # it starts anew after each n + 1 rows
        diagonal = replace(x, shape=(-(-m // (n + 1)), n), strides=((n + 1) * down, down + across))
        limit = Stream((n + 1, 1)), m
    return call.plan(copy_work(call, diagonal, _values(call, diagonal), limit), x)


def band_part(call: Call, num_lower: int, num_upper: int) -> Plan:
    checks.matrices(call.name, call.values[0])
    x = call.tensor(0, "x")
    out = _result(call, x.dtype, x.shape)
    lowest, highest = (FAR if count < 0 else count for count in (num_lower, num_upper))
    return call.plan(band_work(call, out, x, -lowest, highest), out)


def triangle(call: Call, diagonal: int, is_upper: bool, in_place: bool) -> Plan:
    x = _input(call, least_dims=2)
    out = call.destination(0, "input") if in_place else _result(call, x.dtype, x.shape)
    edges = (diagonal, FAR) if is_upper else (-FAR, diagonal)
    return call.plan(band_work(call, out, None if in_place else x, *edges), out)


def trace(call: Call) -> Plan:
    checks.matrices(call.name, call.values[0])
    x = call.tensor(0, "input")
    out = _result(call, x.dtype if category(x.dtype) >= 2 else torch.int64, x.shape[:-2])
    return call.plan(sum_work(out, diagonal_of(x, 0)), out)
