"""A program tells C++ how to run a graph. C++ reads these fields by name."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..capture.recorded import RecordedGraph
from ..dispatch.sized import Kernels
from ..sizes import SizeProgram
from .output_nodes import RegionBackward


class StepKind(enum.IntEnum):
    EAGER = 0  # PyTorch makes the calls
    FILL_VIEW = 1  # the same, with no history: the region before it gives the view's gradient
    REGION = 2  # our kernels compute them. If the step has none, its function launches them
    PYTHON = 3  # a function gives their results


class ProgramStep(NamedTuple):
    kind: StepKind
    calls: Sequence[int]  # that it stands for
    inputs: Sequence[int] = ()
    scalars: Sequence[int] = ()
    results: Sequence[int] = ()
    stored: Sequence[int] = ()  # the results that are not views. For PYTHON, the specs to pass
    targets: Sequence[int] = ()  # for each of those, the input that it overwrites, or NEW_MEMORY
    kernels: Kernels | None = None
    backward: RegionBackward | None = None
    function: Callable[..., Sequence[Tensor]] | None = None
    dead: Sequence[int] = ()  # the operands that nothing reads or holds afterwards


class CallLabel(NamedTuple):
    """How the report counts a call."""

    call: int
    label: int
    label_if_unplanned: int  # if its region turns out to have no plan


class Program(NamedTuple):
    sizes: SizeProgram  # the program holds wherever these guards do
    steps: Sequence[ProgramStep]
    labels: Sequence[CallLabel]


def sizes_with_totals(graph: RecordedGraph, saved: int = 0, unstored: int = 0) -> SizeProgram:
    """Its two outputs are the bytes that fusing saves, and those of logits that are not stored."""
    sizes = graph.traced.sizes
    sizes.give(saved)
    sizes.give(unstored)
    return sizes
