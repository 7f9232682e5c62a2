"""Plan once, launch many times: plans by the facts of a call."""

import bisect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..runtime.device import INTERPRETED
from .call import Call, NeedsTracing, Unsupported
from .context import eager_state
from .operands import as_number
from .plan import Plan, Values

Kept = TypeVar("Kept")
PLAN_LIMIT = 1024  # for each op
VALUE_LIMIT = 200_000  # of all its plans together, which counts for long lists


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


TRACED = Refusal(NeedsTracing, "tracing or transform")


class Bounded(dict[Hashable, Kept]):
    """Starts afresh when it is full. That is cheaper on every hit than keeping an order of use."""

    weight = 0

    def keep(self, key: Hashable, value: Kept, weight: int) -> Kept:
        if len(self) >= PLAN_LIMIT or self.weight >= VALUE_LIMIT:
            self.clear()
            self.weight = 0
        self.weight += weight
        self[key] = value
        return value


def _refuse_interpreter(*_: object) -> Plan:
    raise Unsupported("TRITON_INTERPRET")


class Plans:
    """The plans that `planner(call, *options)` makes. Options count by value."""

    def __init__(self, name: str, planner: Callable[..., Plan], is_users: bool = False) -> None:
        # The interpreter rounds wrongly, so it is only for stepping through users' functions.
        planner = planner if is_users or not INTERPRETED else _refuse_interpreter
        self.name, self.planner = name, planner
        self.known: Bounded[Plan | Refusal] = Bounded()

    def find(
        self, values: Values, options: tuple[Any, ...] = (), is_direct: bool = True
    ) -> Plan | Refusal:
        state = eager_state()
        if state is None:
            return TRACED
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
            self.known.keep(key, found, len(values))
        return found
