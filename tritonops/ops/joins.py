"""`cat` and `stack`, from any strides and with casts."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compiler.ir.promotion import category, promote_pair
from ..compiler.ir.tensors import View
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.lists import plan_copies
from ..compiler.schedule.parts import FEW, merged
from ..compiler.schedule.pointwise import copy_calls
from ..dispatch.builtin import BuiltinOp, builtin
from ..refusals import require
from ..runtime.plan import Plan
from ..strides import channels_last_strides, contiguous_strides


@builtin
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.cat`."""
    return _CAT(_values(tensors, out), (dim, out is not None))


@builtin
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.stack`."""
    return _STACK(_values(tensors, out), (dim, out is not None))


def _values(tensors: Sequence[Tensor], out: Tensor | None) -> tuple[Tensor, ...]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"tensors must be a list or tuple of tensors, got {type(tensors).__name__}")
    return tuple(tensors) if out is None else (*tensors, out)


def _suggests_channels_last(view: View) -> bool:
    """PyTorch's guess at a memory format: strides that grow in the order C, W, H, N."""
    shape, strides, least = view.shape, view.strides, view.strides[1:2]
    if len(shape) not in (4, 5) or 0 in shape or least == (0,):
        return False
    (reached,) = least
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < reached or (dim == 0 and reached == strides[1]):
            return False
        reached = strides[dim] * shape[dim]
    return True


def _plan(builder: PlanBuilder, dim: int, has_out: bool, adds_dim: bool) -> Plan:
    count = len(builder.values) - has_out
    require(
        count and type(dim) is int and all(isinstance(value, Tensor) for value in builder.values)
    )
    views = [builder.tensor(n, "tensors") for n in range(count)]
    rank = max(len(view.shape) for view in views) + adds_dim
    require(-rank <= dim < rank)
    dim %= rank
    if adds_dim:
        require(all(view.shape == views[0].shape for view in views))
        views = [view.unsqueeze(dim) for view in views]
    dtype = functools.reduce(promote_pair, (view.dtype for view in views))
    require(dtype.itemsize > 1 or not dtype.is_floating_point or len({v.dtype for v in views}) == 1)
    is_channels_last = all(map(_suggests_channels_last, views))
    views = [view for view in views if view.shape != (0,) or rank == 1]  # these fit any shape
    others = {(*view.shape[:dim], *view.shape[dim + 1 :], len(view.shape)) for view in views}
    require(len(others) == 1)
    shape = (*views[0].shape[:dim], sum(v.shape[dim] for v in views), *views[0].shape[dim + 1 :])
    strides = (channels_last_strides if is_channels_last else contiguous_strides)(shape)
    if has_out:
        require(category(dtype) <= category(builder.values[-1].dtype))
    out = builder.out(count, shape, strides) if has_out else builder.allocate(dtype, shape, strides)
    sizes = (view.shape[dim] * out.strides[dim] for view in views)
    starts = itertools.accumulate(sizes, initial=0)
    pairs = [(replace(out, shape=v.shape, start=s), v) for v, s in zip(views, starts, strict=False)]
    for view in views:
        builder.keep_apart(out, view)
    if len(pairs) > FEW and not has_out:
        return plan_copies(builder, pairs, out)
    return builder.plan(
        merged([call for pair in pairs for call in copy_calls(builder, *pair)]), out
    )


def _op(name: str, function: Callable[..., Tensor]) -> BuiltinOp:
    def reference(*arguments: Any) -> Tensor:
        *tensors, dim, has_out = arguments
        return function(tensors[:-1], dim, out=tensors[-1]) if has_out else function(tensors, dim)

    op = BuiltinOp(name, functools.partial(_plan, adds_dim=name == "stack"), reference)
    op.covers(name, lambda tensors, dim: (tuple(tensors), (dim, False)))
    return op


_CAT, _STACK = _op("cat", torch.cat), _op("stack", torch.stack)
