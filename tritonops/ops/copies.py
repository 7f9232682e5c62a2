"""Copies, casts and fills."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.ir.tensors import View
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.pointwise import copy_calls, require_fits
from ..dispatch.builtin import BuiltinOp, builtin
from ..refusals import require
from ..runtime.plan import Plan, Values
from ..runtime.scalars import as_scalar
from ..runtime.torch_state import unobserved
from ..strides import has_self_overlap


@builtin
def copy_(dst: Tensor, src: Tensor | complex, non_blocking: bool = False) -> Tensor:
    """As `Tensor.copy_`: broadcast `src` into `dst`, with a cast. Returns `dst`."""
    return _COPY((dst, src), (non_blocking,))


@builtin
def fill_(input: Tensor, value: Tensor | complex) -> Tensor:
    """As `Tensor.fill_`."""
    return _FILL((input, value))


@builtin
def clone(input: Tensor, *, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    """As `torch.clone`."""
    return _CLONE((input,), (None, memory_format))


@builtin
def contiguous(
    input: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """As `Tensor.contiguous`: `input` itself if it already is."""
    if input.is_contiguous(memory_format=memory_format):
        return input
    return clone(input, memory_format=memory_format)


@builtin
def to(
    input: Tensor,
    dtype: torch.dtype,
    *,
    copy: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    """As `Tensor.to(dtype)`: a cast, and a change of layout in the same pass."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"to: dtype must be a torch.dtype, got {dtype!r}")
    if input.dtype == dtype and not copy:
        return input.to(dtype, memory_format=memory_format)
    return _TO((input,), (dtype, memory_format))


@builtin
def positive(input: Tensor) -> Tensor:
    """As `torch.positive`: `input` itself."""
    return torch.positive(input)


def _plan_new(
    builder: PlanBuilder, dtype: torch.dtype | None, memory_format: torch.memory_format
) -> Plan:
    require(isinstance(builder.values[0], Tensor))
    source = builder.tensor(0, "input")
    with unobserved():
        like = torch.empty_strided(source.shape, source.strides, device="meta")
        strides = torch.empty_like(like, memory_format=memory_format).stride()
    out = builder.allocate(dtype or source.dtype, source.shape, strides)
    return builder.plan(copy_calls(builder, out, source), out)


def _split_new(input: Tensor, **options: Any) -> tuple[Values, Values]:
    require(options.get("device") in (None, input.device) and not options.get("pin_memory"))
    return (input,), (options.get("dtype"), options.get("memory_format") or torch.preserve_format)


def _split_copy(dst: Tensor, src: Any, non_blocking: bool) -> tuple[Values, Values]:
    require(getattr(src, "is_cpu", dst.is_cpu) == dst.is_cpu, "tensors on several devices")
    return (dst, src), ()


def _plan_copy(builder: PlanBuilder, non_blocking: bool = False) -> Plan:
    dst, src = builder.destination(0, "dst"), builder.operand(1, "src")
    if isinstance(src, View):
        try:
            src = src.expand(dst.shape)
        except ValueError as error:
            raise RuntimeError(f"{builder.name}: src: {error}") from None
    return builder.plan(copy_calls(builder, dst, src), dst)


def _plan_fill(builder: PlanBuilder) -> Plan:
    input, value = builder.values
    is_scalar = value.ndim == 0 if isinstance(value, Tensor) else as_scalar(value) is not None
    require(is_scalar and isinstance(input, Tensor))
    require(not has_self_overlap(input.shape, input.stride()), "expanded tensor")  # a legal call
    # PyTorch reads a CPU tensor beside a GPU's as a number, and checks its range.
    if isinstance(value, Tensor) and value.device != input.device:
        require(value.dtype == input.dtype, "0-dim tensor that may be out of range")
    require_fits(builder.name, value, input.dtype)
    return _plan_copy(builder)


def _copy_each(dst: Sequence[Tensor], src: Any) -> list[Tensor]:
    return _COPY.foreach((dst, src), (False,))


def _fill_each(input: Sequence[Tensor], value: Any) -> list[Tensor]:
    return _FILL.foreach((input, value))


def _clone_each(
    input: Sequence[Tensor], *, memory_format: torch.memory_format = torch.preserve_format
) -> list[Tensor]:
    return _CLONE.foreach((input,), (None, memory_format))


def _to_each(input: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    cast = iter(
        _TO.foreach(([x for x in input if x.dtype != dtype],), (dtype, torch.preserve_format))
    )
    return [x if x.dtype == dtype else next(cast) for x in input]


for _op, _each in [(copy_, _copy_each), (fill_, _fill_each), (clone, _clone_each), (to, _to_each)]:
    _op.foreach = _each  # type: ignore[attr-defined]


def _torch_copy(dst: Tensor, src: Any, non_blocking: bool) -> Tensor:
    return dst.copy_(src, non_blocking)


_CLONE = BuiltinOp("clone", _plan_new, lambda x, _, layout: x.clone(memory_format=layout))
_CLONE.covers("clone", _split_new)
_TO = BuiltinOp(
    "to", _plan_new, lambda x, dtype, layout: x.to(dtype, copy=True, memory_format=layout)
)
_TO.covers("_to_copy", _split_new)
_COPY = BuiltinOp("copy_", _plan_copy, _torch_copy)
_COPY.covers("copy_", _split_copy)
_FILL = BuiltinOp("fill_", _plan_fill, lambda input, value: input.fill_(value))
_FILL.covers("fill_", lambda input, value: ((input, value), ()), ["Scalar", "Tensor"])
