"""All of a call that a region's plan can depend on, and how two such calls differ."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.ir.tensors import TensorSpec
from ..compiler.schedule.builder import PLAIN_TENSORS
from ..runtime.device import runs_on
from ..runtime.plan import Values


class TensorInMemory(NamedTuple):
    """A tensor that a plan may read, as opposed to a spec that only gives a layout."""

    spec: TensorSpec
    misalignment: int | None  # from 16 bytes. None if it has no memory, or is a subclass

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorInMemory":
        address = tensor.data_ptr() if type(tensor) in PLAIN_TENSORS else 0
        return cls(TensorSpec.of(tensor).detached(), address % 16 if address else None)


Described = TensorInMemory | TensorSpec | float | None


class CallLayouts(NamedTuple):
    values: tuple[Described, ...]
    options: tuple[int, ...]

    @classmethod
    def of(cls, values: Values, options: tuple[int, ...]) -> "CallLayouts":
        return cls(
            tuple(TensorInMemory.of(x) if isinstance(x, Tensor) else x for x in values), options
        )

    def launching_device(self) -> torch.device | None:
        devices = (spec.device for spec in map(_spec_of, self.values) if spec)
        return next(filter(runs_on, devices), None)

    def without_sizes(self) -> tuple[object, ...]:
        """What is left when a size program has taken the sizes, strides and scalars."""
        return self.options, *map(_without_sizes, self.values)

    def change_from(self, earlier: "CallLayouts") -> str:
        """For a user, the first of the likely causes of a new plan."""
        pairs = list(zip(earlier.values, self.values, strict=False))
        if any((old is None) != (new is None) for old, new in pairs):
            return "other results had gradients"
        specs = [(_spec_of(old), _spec_of(new)) for old, new in pairs]
        for old, new in specs:
            if old and new and tuple(old.shape) != tuple(new.shape):
                return f"a tensor's shape went from {list(old.shape)} to {list(new.shape)}"
        for old, new in specs:
            if old and new and old.strides != new.strides:
                return f"a tensor's strides went from {list(old.strides)} to {list(new.strides)}"
        for before, now in pairs:
            if isinstance(now, int | float) and repr(before) != repr(now):
                return f"a scalar went from {before} to {now}"
        if self.options != earlier.options:
            return "other gradients were wanted, or other tensors could be overwritten"
        if self.without_sizes() != earlier.without_sizes():
            return "a tensor's address was aligned otherwise"
        return "no layout changed, so a setting did, or its plan had been evicted"


def _spec_of(value: Described) -> TensorSpec | None:
    if isinstance(value, TensorInMemory):
        return value.spec
    return value if isinstance(value, TensorSpec) else None


def _without_sizes(value: Described) -> object:
    if isinstance(value, TensorInMemory):
        return _without_sizes(value.spec), value.misalignment
    if isinstance(value, TensorSpec):
        return value.dtype, value.device, len(value.shape)
    return None if value is None else type(value)
