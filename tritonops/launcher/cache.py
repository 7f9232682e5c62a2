"""Plan once, launch many times: plans by the facts of a call."""

import bisect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime.device import INTERPRETED
from .call import Call, NeedsTracing, Unsupported
from .context import eager_state
from .operands import as_number
from .plan import Plan, Values

PLAN_LIMIT = 1024  # for each op


def _number_classes() -> list[float]:
    """Bounds between which PyTorch accepts or refuses all numbers alike, for every dtype."""
    floats = (torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.bfloat16, torch.float)
    largest = [0, 255, *(2**bits - 1 for bits in (7, 15, 31, 63))]
    largest += [torch.finfo(dtype).max for dtype in (*floats, torch.double)]
    least = [-(2**bits) for bits in (7, 15, 31, 63)] + [-bound for bound in largest]
    return sorted({*least, *(math.nextafter(bound, math.inf) for bound in largest), 2**63})


_CLASSES = _number_classes()
_BY_VALUE = {bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter


def describe(value: Any) -> Hashable:
    """All that a plan may depend on. It keeps no tensor alive."""
    kind = type(value)
    if kind is _Tensor or kind is _Parameter:
        try:
            address = value.data_ptr()
            return (
                value.dtype,
                value.shape,
                value.stride(),
                value.device,
                address % 16 if address else None,
                value.is_conj(),
                value.is_neg(),
                value.requires_grad,
            )
        except RuntimeError:
            return value.layout, value.is_nested
    if kind is float or kind is int:
        return kind, bisect.bisect(_CLASSES, value)
    if kind in _BY_VALUE:
        return value  # type: ignore[no-any-return]
    if kind is complex:
        return kind, describe(value.real), describe(value.imag)
    return kind, describe(as_number(value))


@dataclass(frozen=True)
class Refusal:
    """Why there is no plan: `Unsupported` without the traceback, which holds tensors."""

    kind: type[Unsupported]
    reason: str


_TRACED = Refusal(NeedsTracing, "tracing or transform")


def _refuse_interpreter(*_: object) -> Plan:
    raise Unsupported("TRITON_INTERPRET")


class Plans:
    """The plans that `planner(call, *options)` makes. Options count by value."""

    def __init__(self, name: str, planner: Callable[..., Plan], is_users: bool = False) -> None:
        # The interpreter rounds wrongly, so it is only for stepping through users' functions.
        planner = planner if is_users or not INTERPRETED else _refuse_interpreter
        self.name, self.planner = name, planner
        self.known: dict[Hashable, Plan | Refusal] = {}

    def find(
        self, values: Values, options: tuple[Any, ...] = (), is_direct: bool = True
    ) -> Plan | Refusal:
        state = eager_state()
        if state is None:
            return _TRACED
        key = (state, options, is_direct, *map(describe, values))
        found = self.known.get(key)
        if found is None:
            try:
                call = Call(self.name, values, is_direct)
                found = self.planner(call, *options)
                if not call.is_repeatable:
                    return found
            except Unsupported as refusal:
                found = Refusal(type(refusal), str(refusal))
            if len(self.known) >= PLAN_LIMIT:
                self.known.clear()  # cheaper on every hit than keeping an order of use
            self.known[key] = found
        return found
