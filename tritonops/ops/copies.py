"""Copies, casts and fills."""

from typing import Any

from torch import Tensor

from ..launcher.call import Call, Unsupported
from ..launcher.operands import View, as_number
from ..launcher.plan import Plan
from ..launcher.pointwise import copy_work, require_fits
from ..launcher.routes import Route, builtin


@builtin
def copy_(dst: Tensor, src: Tensor | complex, non_blocking: bool = False) -> Tensor:
    """As `Tensor.copy_`: broadcast `src` into `dst`, with a cast. Returns `dst`."""
    return _COPY((dst, src), non_blocking)


@builtin
def fill_(input: Tensor, value: Tensor | complex) -> Tensor:
    """As `Tensor.fill_`."""
    return _FILL((input, value))


def _plan_copy(call: Call, non_blocking: bool = False) -> Plan:
    dst, src = call.destination(0, "dst"), call.operand(1, "src")
    if isinstance(src, View):
        try:
            src = src.expand(dst.shape)
        except ValueError as error:
            raise RuntimeError(f"{call.name}: src: {error}") from None
    return call.plan(copy_work(call, dst, src), dst)


def _plan_fill(call: Call) -> Plan:
    input, value = call.values
    is_scalar = value.ndim == 0 if isinstance(value, Tensor) else as_number(value) is not None
    if not is_scalar or not isinstance(input, Tensor) or 0 in input.stride():
        raise Unsupported("arguments that PyTorch refuses, or an expanded tensor")
    require_fits(call.name, value, input.dtype)
    return _plan_copy(call)


def _torch_copy(dst: Tensor, src: Any, non_blocking: bool) -> Tensor:
    return dst.copy_(src, non_blocking)


_COPY = Route("copy_", _plan_copy, _torch_copy)
_COPY.covers("copy_", lambda dst, src, non_blocking=False: ((dst, src), ()))
_FILL = Route("fill_", _plan_fill, lambda input, value: input.fill_(value))
_FILL.covers("fill_", lambda input, value: ((input, value), ()))
