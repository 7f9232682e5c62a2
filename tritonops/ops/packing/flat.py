"""`pack` and its relatives.

With `order="logical"` a member's elements lie in a flat buffer as `reshape(-1)` has them. With
`order="memory"`, a dense member's keep their order in memory, and its view keeps its strides.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...compiler.ir.promotion import promote_pair
from ...compiler.ir.tensors import TensorSpec, View
from ...compiler.schedule.builder import PlanBuilder, common_device
from ...compiler.schedule.lists import plan_copies
from ...dispatch.builtin import BuiltinOp, builtin
from ...dispatch.gradients import Context
from ...runtime.plan import Plan, Values
from ...runtime.torch_state import eager_state, in_forward_mode, requires_grad
from .layouts import Order, as_vector, keeps_strides, members, packed_strides, views


@builtin
def total_numel(tensors: Iterable[Tensor]) -> int:
    """How many elements the tensors have together."""
    return sum([tensor.numel() for tensor in members("total_numel", tensors)])


@builtin
def is_packed(tensors: Iterable[Tensor], *, order: Order = "logical") -> bool:
    """Whether they are contiguous, of one dtype, and back to back, in order, in one storage."""
    tensors = [tensor for tensor in members("is_packed", tensors, order) if tensor.numel()]
    if not tensors:
        return True
    first, offset = tensors[0], tensors[0].storage_offset()
    for tensor in tensors:
        if not (
            tensor.untyped_storage() is first.untyped_storage()
            and tensor.storage_offset() == offset
            and (tensor.dtype, tensor.is_conj(), tensor.is_neg())
            == (first.dtype, first.is_conj(), first.is_neg())
            and (tensor.is_contiguous() or keeps_strides(tensor.shape, tensor.stride(), order))
        ):
            return False
        offset += tensor.numel()
    return True


@builtin
def pack(
    tensors: Iterable[Tensor],
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    order: Order = "logical",
) -> Tensor:
    """A new 1-D tensor with all their elements, cast to `dtype`, or else to their common dtype."""
    tensors = members("pack", tensors, order)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"pack: dtype must be a torch.dtype, got {dtype!r}")
    if out is None:
        return _PACK(tensors, (dtype, order)) if tensors else torch.empty(0, dtype=dtype)
    members("pack", [out])
    if dtype not in (None, out.dtype):
        raise RuntimeError(f"pack: dtype is {dtype}, but out is {out.dtype}")
    return _PACK_INTO((out, *tensors), (order,))


@builtin
def unpack(flat: Tensor, like: Iterable[Tensor], *, order: Order = "logical") -> list[Tensor]:
    """Views of `flat`, with the shapes of the tensors in `like`."""
    like = members("unpack", like, order)
    _check_flat("unpack", "flat", flat, like)
    return views(flat, [(tuple(tensor.shape), tensor.stride()) for tensor in like], order)


@builtin
def unpack_into(flat: Tensor, tensors: Iterable[Tensor], *, order: Order = "logical") -> None:
    """Copy `flat` back into the tensors, with casts."""
    _UNPACK_INTO(
        (*members("unpack_into", [flat]), *members("unpack_into", tensors, order)), (order,)
    )


@builtin
def as_flat(tensors: Iterable[Tensor], *, order: Order = "logical") -> Tensor:
    """Equal to `pack(tensors)`, but where they are already packed it shares their memory."""
    tensors = members("as_flat", tensors, order)
    is_traced = torch.compiler.is_compiling() or eager_state() is None or in_forward_mode()
    first = None if is_traced else next((tensor for tensor in tensors if tensor.numel()), None)
    if (
        first is None
        or _common_dtype(tensors) != first.dtype
        or not is_packed(tensors, order=order)
    ):
        return pack(tensors, order=order)
    if requires_grad(tensors):
        return _Alias.apply(order, *tensors)  # type: ignore[no-any-return]
    return _alias(tensors)


def _alias(tensors: Sequence[Tensor]) -> Tensor:
    first = next(tensor for tensor in tensors if tensor.numel())
    return first.detach().as_strided([total_numel(tensors)], [1])


class _Alias(torch.autograd.Function):
    """A plain view of the first member would hand it every member's gradient."""

    @staticmethod
    def forward(ctx: Context, order: str, *tensors: Tensor) -> Tensor:
        ctx.order, ctx.layouts = order, [(tuple(t.shape), t.stride()) for t in tensors]
        return _alias(tensors).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Values:
        return None, *views(grad, ctx.layouts, ctx.order)


def _common_dtype(tensors: Sequence[Tensor | View]) -> torch.dtype:
    return functools.reduce(promote_pair, [tensor.dtype for tensor in tensors])


def _check_flat(name: str, label: str, flat: object, tensors: Sequence[Tensor]) -> None:
    if not isinstance(flat, Tensor):
        raise TypeError(f"{name}: {label} must be a tensor, got {type(flat).__name__}")
    if flat.shape != (needed := (sum([tensor.numel() for tensor in tensors]),)):
        raise RuntimeError(f"{name}: {label} has shape {tuple(flat.shape)}, but needs {needed}")


def _slots(flat: View, tensors: Sequence[View], order: str) -> Iterator[View]:
    (step,), start = flat.strides, 0
    for tensor in tensors:
        strides = tuple(step * s for s in packed_strides(tensor.shape, tensor.strides, order))
        yield replace(flat, shape=tensor.shape, strides=strides, start=start * step)
        start += math.prod(tensor.shape)


def _plan_pack(builder: PlanBuilder, dtype: torch.dtype | None, order: str) -> Plan:
    tensors = [builder.tensor(n, "tensors") for n in range(len(builder.values))]
    count = sum(math.prod(tensor.shape) for tensor in tensors)
    flat = builder.allocate(dtype or _common_dtype(tensors), [count], [1])
    return plan_copies(builder, list(zip(_slots(flat, tensors, order), tensors, strict=True)), flat)


def _plan_pack_into(builder: PlanBuilder, order: str) -> Plan:
    _check_flat("pack", "out", builder.values[0], builder.values[1:])
    flat = builder.destination(0, "out")
    tensors = [builder.tensor(n, "tensors") for n in range(1, len(builder.values))]
    return plan_copies(builder, list(zip(_slots(flat, tensors, order), tensors, strict=True)), flat)


def _plan_unpack_into(builder: PlanBuilder, order: str) -> Plan:
    _check_flat("unpack_into", "flat", builder.values[0], builder.values[1:])
    tensors = [builder.destination(n, f"member {n - 1}") for n in range(1, len(builder.values))]
    flat = builder.tensor(0, "flat")
    return plan_copies(builder, list(zip(tensors, _slots(flat, tensors, order), strict=True)), flat)


def _torch_pack(*arguments: Any) -> Tensor:
    *tensors, dtype, order = arguments
    common_device("pack", tensors)
    dtype = dtype or _common_dtype(tensors)
    return torch.cat([as_vector(tensor, order).to(dtype) for tensor in tensors])


def _torch_pack_into(out: Tensor, *arguments: Any) -> Tensor:
    *tensors, order = arguments
    _check_flat("pack", "out", out, tensors)
    common_device("pack", [out, *tensors])
    if requires_grad([out, *tensors]):
        raise RuntimeError("pack: out= does not support automatic differentiation")
    return out.copy_(_torch_pack(*tensors, out.dtype, order)) if tensors else out


def _torch_unpack_into(flat: Tensor, *arguments: Any) -> Tensor:
    *tensors, order = arguments
    common_device("unpack_into", [flat, *tensors])
    if requires_grad([tensor for tensor in tensors if tensor.is_leaf]):
        raise RuntimeError(
            "unpack_into: a leaf that requires grad cannot be written: use torch.no_grad()"
        )
    for tensor, view in zip(tensors, unpack(flat, tensors, order=order), strict=True):
        tensor.copy_(view)
    return flat


def _pack_adjoint(
    grad: Tensor, needs: Sequence[bool], specs: Sequence[TensorSpec], _: object, order: str
) -> Values:
    return tuple(
        view if need else None
        for view, need in zip(
            views(grad, [(spec.shape, spec.strides) for spec in specs], order), needs, strict=True
        )
    )


_PACK = BuiltinOp("pack", _plan_pack, _torch_pack, _pack_adjoint)
_PACK_INTO = BuiltinOp("pack", _plan_pack_into, _torch_pack_into)
_UNPACK_INTO = BuiltinOp("unpack_into", _plan_unpack_into, _torch_unpack_into)
