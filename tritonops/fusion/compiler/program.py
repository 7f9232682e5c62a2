"""A pointwise computation, free of sizes.

A step refers to an earlier one by a `View` or `Number` whose `value_index` is that step's index.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...planning.operands import Constant, Number, View
from ...planning.pointwise import Arithmetic, Input
from ...planning.scalar_function import ScalarFunction


@dataclass(frozen=True)
class Load:
    """One of the program's arguments."""

    argument: int


@dataclass(frozen=True)
class Literal:
    value: float = field(compare=False)
    text: str  # tells 1 from 1.0 and 0.0 from -0.0
    serial: int  # keeps literals apart, so that the code is the same when two happen to be equal


@dataclass(frozen=True)
class Apply:
    function: ScalarFunction
    inputs: tuple[Input, ...]
    arithmetic: Arithmetic
    dtype: torch.dtype
    result: int = 0  # which of the function's
    is_rounded: bool = False  # to `dtype`. Otherwise a narrow float stays in float32
    like: tuple[View, ...] = ()  # gives the shape, but is not read
    memory_format: torch.memory_format = torch.preserve_format

    @property
    def operands(self) -> list[View | Number]:
        return [x for x in self.inputs if not isinstance(x, Constant)]


@dataclass(frozen=True)
class Extent:
    """Gives a shape, and has no value."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Sum:
    """Over `dims`, keeping the last `rank` dimensions."""

    value: View
    dims: tuple[int, ...]
    rank: int
    device: torch.device

    @property
    def operands(self) -> list[View | Number]:
        return [self.value]


Step = Load | Literal | Apply | Extent | Sum


class Result(NamedTuple):
    value: View
    device: torch.device
    order: tuple[int, ...] | None = None  # of its dimensions in memory, if others count on it


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    results: tuple[Result | None, ...]  # None for a gradient that does not exist
    inlines: bool = True  # its literals. If they may change, they are given at launch instead

    def needed(self, results: Iterable[int], stored: Container[int] = ()) -> list[int]:
        """The steps that these steps' values depend on, in order, as far back as `stored` ones."""
        found = set(results)
        for n in reversed(range(len(self.steps))):
            if n in found and n not in stored and isinstance(step := self.steps[n], Apply | Sum):
                found.update(operand.value_index for operand in step.operands)
        return sorted(found)
