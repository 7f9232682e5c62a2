"""A finished plan: all that is left to do on each call."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from ..runtime.launch import Launch
from ..strides import overlaps
from .operands import View

Values = tuple[Any, ...]


class OverlapError(RuntimeError):
    """A write would depend on the order in which threads happen to run."""


def overlap_error(name: str) -> OverlapError:
    return OverlapError(
        f"{name}: unsupported operation: the tensor that is written partly overlaps another "
        "operand, so some elements refer to a single memory location. Clone one of them first"
    )


def require_writable(name: str, tensors: Sequence[torch.Tensor]) -> None:
    if not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, tensors)):
        raise RuntimeError(
            f"{name}: an inference tensor cannot be updated in place outside inference mode: "
            "clone it first"
        )


class Hazard(NamedTuple):
    """A view that is written, and another that may share memory with it."""

    written: int  # positions among the call's values
    other: int
    nearest: int  # the two are apart unless their pointers differ by between these many bytes
    farthest: int
    may_coincide: bool  # at one address, each element is read by the program that writes it
    views: tuple[View, View]


@functools.lru_cache(maxsize=1024)
def share_memory(written: View, other: View, distance: int) -> bool:
    return overlaps(written.in_bytes(max(-distance, 0)), other.in_bytes(max(distance, 0)))


@dataclass(slots=True)
class Plan:
    name: str
    makers: Sequence[Callable[[Values], Any]]  # each appends a value, such as a new result
    written: Sequence[int]  # the caller's tensors whose version must advance
    hazards: Sequence[Hazard]
    launches: Sequence[tuple[Launch, Callable[[Values], Values]]]
    result: Callable[[Values], Any]

    def __call__(self, values: Values) -> Any:
        if self.hazards or self.written:
            self.check_writes(values)
        for make in self.makers:
            values += (make(values),)
        for launch, pick_operands in self.launches:
            launch(pick_operands(values))
        for position in self.written:
            increment_version(values[position])
        return self.result(values)

    def check_writes(self, values: Values) -> None:
        for position in self.written:
            if values[position].is_inference():
                require_writable(self.name, [values[position]])
        for written, other, nearest, farthest, may_coincide, views in self.hazards:
            distance = values[other].data_ptr() - values[written].data_ptr()
            is_near = nearest < distance < farthest and (distance or not may_coincide)
            if is_near and share_memory(*views, distance):
                raise overlap_error(self.name)
