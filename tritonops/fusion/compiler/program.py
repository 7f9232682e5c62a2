"""A computation, free of sizes.

A step refers to an earlier one by a `View` or `Number` whose `value_index` is that step's index.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...planning.operands import Constant, Number, View
from ...planning.pointwise import Arithmetic, Input
from ...planning.scalar_function import ScalarFunction
from .views import Rule


@dataclass(frozen=True)
class Load:
    """One of the program's arguments. It also stands for a size that is given as one."""

    argument: int


Shape = tuple[int | Load, ...]


@dataclass(frozen=True)
class Literal:
    value: float = field(compare=False)
    text: str  # tells 1 from 1.0 and 0.0 from -0.0. With none, it is never compiled in
    serial: int  # keeps literals apart, so that the code is the same when two happen to be equal


@dataclass(frozen=True)
class Position:
    """Each element is its own number, as a contiguous tensor counts them."""

    shape: Shape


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
class Viewed:
    source: View
    rule: Rule
    arguments: tuple[Any, ...]  # the rule's, after the source's shape


@dataclass(frozen=True)
class Reshaped:
    source: View
    shape: Shape  # of which one size may be -1


@dataclass(frozen=True)
class Joined:
    sources: tuple[View, ...]
    dim: int


@dataclass(frozen=True)
class Gathered:
    """As `torch.gather`, which asserts that the index is in range."""

    source: View
    dim: int
    index: View
    message: str


@dataclass(frozen=True)
class Checked:
    """Its source, an index, once it is asserted to lie in `range(length)`."""

    source: View
    length: int | Load
    message: str  # in which # stands for the index


@dataclass(frozen=True)
class Reduced:
    """It has its source's dtype, and keeps `dims` at size 1."""

    source: View
    op: str  # "sum", "max" or "min"
    dims: tuple[int, ...]


Step = Load | Literal | Position | Apply | Viewed | Reshaped | Joined | Gathered | Checked | Reduced


def sources_of(step: Step) -> list[int]:
    if isinstance(step, Load | Literal | Position):
        return []
    if isinstance(step, Apply | Joined):
        return [x.value_index for x in (step.operands if isinstance(step, Apply) else step.sources)]
    return [step.source.value_index, *([step.index.value_index] if type(step) is Gathered else [])]


class Result(NamedTuple):
    value: View
    device: torch.device
    order: tuple[int, ...] | None = None  # of its dimensions in memory, unless a pointwise op's


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    results: tuple[Result | None, ...]  # None for a gradient that does not exist
    reductions: tuple[int, ...] = ()  # in the function's order, which its backward shares
    inlines: bool = True  # its literals. If they may change, they are given at launch instead

    @property
    def is_pointwise(self) -> bool:
        return all(isinstance(step, Load | Literal | Apply) for step in self.steps)

    def needed(self, results: Iterable[int], stored: Container[int] = ()) -> list[int]:
        """The steps that these steps' values depend on, in order, as far back as `stored` ones."""
        found = set(results)
        for n in reversed(range(len(self.steps))):
            if n in found and n not in stored:
                found.update(sources_of(self.steps[n]))
        return sorted(found)
