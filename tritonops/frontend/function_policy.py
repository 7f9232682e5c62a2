"""What a fused function defers: every call, as one region. One that no kernel holds is an error."""

import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from ..compat.tracers import DATA_DEPENDENT
from ..passes.tracing import NoKernel
from ..recorder.graphs import Calls
from ..recorder.lessons import Action, Lesson, TracedCall
from ..recorder.outcomes import Call, Outcome, graph_of
from ..recorder.programs import Program, ProgramBuilder
from ..recorder.tapes import Scalar, Tapes
from ..recorder.teacher import Teacher
from ..refusals import NO_KERNEL, Unsupported
from ..sizes import SizeProgram

_FRONTEND = str(Path(__file__).with_name("fuse.py"))
_LIBRARIES = torch.__path__[0], str(Path(__file__).parents[1])
_READS_DATA = "reads a tensor's data. For a branch, use torch.where"


class FunctionPolicy(Teacher):
    def __init__(self, name: str) -> None:
        self.name, self.spelled = name, set[str]()
        self.tapes = Tapes(name, self._is_constant)

    def _is_constant(self, scalar: Scalar, graph: Calls) -> bool:
        """One that the function spells out, or that PyTorch has filled in."""
        if scalar.is_size and any(scalar.value in spec.shape for spec in graph.specs):
            return False
        is_filled_in = (
            type(scalar.value) is int and not 1 < scalar.value < 2**62 and not scalar.is_operand
        )
        return scalar.is_default or is_filled_in or repr(scalar.value) in self.spelled

    def at_a_glance(self, call: Call, traced: TracedCall) -> None:
        for frame in _functions_frames():
            constants = frame.f_code.co_consts
            items = [x for each in constants for x in (each if type(each) is tuple else [each])]
            self.spelled.update(repr(x) for x in items if type(x) is int or type(x) is float)

    def unrecordable(self, call: Call) -> Lesson:
        if {torch.Tag.data_dependent_output} & {*call.op.tags} or call.name in (
            "item",
            "is_nonzero",
        ):
            raise self._refusal(f"{call.name} {_READS_DATA}")
        return Lesson(Action.RUN, SizeProgram())

    def failed(self, call: Call, traced: TracedCall, error: Exception) -> Lesson:
        if isinstance(error, DATA_DEPENDENT):
            raise self._refusal(f"{error.func} depends on a tensor's data") from None
        return super().failed(call, traced, error)

    def consider(
        self, call: Call, traced: TracedCall, outcome: Outcome, layouts: list[int]
    ) -> Lesson:
        try:
            graph_of(outcome, call)
        except NoKernel as refusal:
            raise self._refusal(f"it calls {refusal}: {NO_KERNEL}") from None
        except Unsupported:
            return Lesson(Action.RUN, traced.sizes)
        return traced.taking(outcome, layouts)

    def program_of(self, graph: Calls) -> Program:
        return ProgramBuilder(graph, self.tapes).finish()

    def _refusal(self, reason: str) -> RuntimeError:
        place = ""
        for frame in _functions_frames():
            file, number = frame.f_code.co_filename, frame.f_lineno
            if not file.startswith(_LIBRARIES):
                place = f"{file}, line {number} ({linecache.getline(file, number).strip()}): "
                break
        return RuntimeError(f"{self.name} cannot be fused: {place}{reason}")


def _functions_frames() -> Iterator[FrameType]:
    """From the one that makes the present call, out to that of the fused function."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != _FRONTEND:
        if frame.f_code.co_filename != __file__ and "recorder" not in str(
            frame.f_globals.get("__package__")
        ):
            yield frame
        frame = frame.f_back
