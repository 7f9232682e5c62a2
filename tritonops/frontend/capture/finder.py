"""From a call of a user's function to the op of the tape that gives its results."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.dispatcher import pytree
from ...compat.jit import INTERPRETED
from ...dispatch.cache import Bounded
from ...dispatch.guards import exactly
from ...runtime.device import device_type
from ...runtime.plan import Values
from ...runtime.torch_state import autocast_dtype, eager_state, in_forward_mode
from ...schedule.builder import PLAIN_TENSORS
from ..tape_op import TapeOp
from . import pure
from .recording import CONSTANTS, Recording, Tapes, Unrecordable

TRACE_WARNING = 32  # traces of one function


class TapeCall(NamedTuple):
    op: TapeOp
    values: Values
    structure: pytree.TreeSpec | None  # of the function's result, unless that is one tensor
    repeat: "Repeat | None" = None  # if the function did not have to run
    reads_layout: bool = True  # so that it may do something else for other sizes


class Repeat(NamedTuple):
    """What a pure function would record again, while its bindings hold."""

    op: TapeOp
    tensors: Sequence[int]  # among the arguments
    numbers: Values
    structure: pytree.TreeSpec | None
    bindings: tuple[pure.Binding, ...]


class TapeFinder:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.tapes = Tapes(name)
        self.ops: Bounded[TapeOp] = Bounded()
        self.bindings: tuple[pure.Binding, ...] | None = None
        self.is_open = False  # known not to be pure
        self.repeats: Bounded[Repeat | bool] = Bounded()  # True where layouts count too
        self.unrecordable: Bounded[bool] = Bounded()
        self.traces, self.calls = 0, list[dict[str, Any]]()

    def find(self, values: Values, keywords: tuple[str, ...]) -> TapeCall | None:
        """None if the function must run as it is. The last values go by keyword."""
        if (state := eager_state()) is None or in_forward_mode():
            return None
        guards = list(map(_kind, values))
        key = state, autocast_dtype(), keywords, *guards, *_twice(values)
        if (repeat := self.repeats.get(key)) is True:
            repeat = self.repeats.get((key, _layouts(values)))
        self._remember(values, keywords)
        if isinstance(repeat, Repeat) and pure.hold(repeat.bindings):
            inputs = *map(values.__getitem__, repeat.tensors), *repeat.numbers
            return TapeCall(repeat.op, inputs, repeat.structure, repeat)
        bindings = self.bindings
        if not self.is_open and (bindings is None or not pure.hold(bindings)):
            bindings = self.bindings = pure.bindings_of(self.function)
            self.is_open = bindings is None
        if (recording := self._record(values, keywords, state)) is None:
            return None
        tape, inputs = recording.tape, recording.values
        op = self.ops.get(tape) or self.ops.keep(tape, TapeOp(tape, self.name, self._count_trace))
        if bindings is not None and recording.is_repeatable and None not in guards:
            places = [n for n, value in enumerate(values) if isinstance(value, Tensor)]
            if recording.reads_layout:
                self.repeats.keep(key, True, 1)
                key = key, _layouts(values)
            repeat = Repeat(op, places, inputs[len(places) :], recording.structure, bindings)
            self.repeats.keep(key, repeat, 1)
        return TapeCall(op, inputs, recording.structure, None, recording.reads_layout)

    def _record(self, values: Values, keywords: Values, state: Any) -> Recording | None:
        tensors = [value for value in values if isinstance(value, Tensor)]
        key = state, *map(_kind, tensors)
        if INTERPRETED or (device := device_type()) is None or key in self.unrecordable:
            return None
        for tensor in tensors:
            is_plain = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided
            is_near = tensor.device.type == device or (tensor.is_cpu and not tensor.ndim)
            if not is_plain or not is_near or tensor.is_nested or tensor.is_complex():
                return None
        try:
            recording = self.tapes.record(self.function, values, keywords)
        except Unrecordable as error:
            if error.reason:
                self.unrecordable.keep(key, True, 1)
                warnings.warn(f"{self.name} runs unfused: {error.reason}", stacklevel=4)
            return None
        kinds = recording.tape.kinds
        return recording if any(kind.device.type == device for kind in kinds) else None

    def _remember(self, values: Values, keywords: Values) -> None:
        if TRACE_WARNING - 4 <= self.traces < TRACE_WARNING:
            self.calls = [*self.calls[-7:], _summary(self.function, values, keywords)]

    def _count_trace(self) -> None:
        self.traces += 1
        if self.traces == TRACE_WARNING:
            last = self.calls[-1] if self.calls else {}
            changing = [name for name in last if any(c.get(name) != last[name] for c in self.calls)]
            cause = f"argument {' and '.join(changing)}" if changing else "state that it reads"
            message = f"{self.name} was traced {self.traces} times, as its {cause} keeps changing"
            warnings.warn(
                f"{message}: see 'What makes it trace again' in docs/fusion.md", stacklevel=2
            )


def _kind(value: Any) -> Any:
    """What a pure function can tell of an argument, layouts aside. None if it may be more."""
    kind = type(value)
    if kind in PLAIN_TENSORS:
        return kind, value.dtype, value.device, not value.ndim, value.requires_grad
    return exactly(value) if kind is float or kind is int or kind in CONSTANTS else None


def _twice(values: Values) -> Values:
    """Which arguments are the same object, if any are."""
    ids = [id(value) for value in values if type(value) in PLAIN_TENSORS]
    return () if len({*ids}) == len(ids) else tuple(map(ids.index, ids))


def _layouts(values: Values) -> Hashable:
    return tuple((x.shape, x.stride()) for x in values if isinstance(x, Tensor))


def _summary(function: Callable[..., Any], values: Values, keywords: Values) -> dict[str, Any]:
    names = inspect.getfullargspec(function).args if inspect.isfunction(function) else []
    count = len(values) - len(keywords)
    labels = [*map(repr, names[:count]), *map(str, range(len(names), count)), *map(repr, keywords)]
    guards = (_layouts((x,)) if isinstance(x, Tensor) else _kind(x) for x in values)
    return dict(zip(labels, guards, strict=True))
