"""What a fused function defers: every call, as one region. One that no kernel holds is an error."""

import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from ...capture.call_info import Action, CallInfo, TracedCall
from ...capture.metadata import Call, OutputMetadata, graph_of
from ...capture.recorded import Calls
from ...compat.tracers import DATA_DEPENDENT
from ...compiler.passes.tracing import NoKernel
from ...refusals import NO_KERNEL, Unsupported
from ...sizes import SizeProgram
from ..program import Program, ProgramBuilder
from ..regions.cache import Scalar, Tapes
from .base import Policy

_FRONTEND = str(Path(__file__).parents[2] / "frontend/fuse.py")
_LIBRARIES = torch.__path__[0], str(Path(__file__).parents[2])
_READS_DATA = "reads a tensor's data. For a branch, use torch.where"


class FunctionPolicy(Policy):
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

    def unrecordable(self, call: Call) -> CallInfo:
        if {torch.Tag.data_dependent_output} & {*call.op.tags} or call.name in (
            "item",
            "is_nonzero",
        ):
            raise self._refusal(f"{call.name} {_READS_DATA}")
        return CallInfo(Action.RUN, SizeProgram())

    def failed(self, call: Call, traced: TracedCall, error: Exception) -> CallInfo:
        if isinstance(error, DATA_DEPENDENT):
            raise self._refusal(f"{error.func} depends on a tensor's data") from None
        return super().failed(call, traced, error)

    def consider(
        self, call: Call, traced: TracedCall, metadata: OutputMetadata, layouts: list[int]
    ) -> CallInfo:
        try:
            graph_of(metadata, call)
        except NoKernel as refusal:
            raise self._refusal(f"it calls {refusal}: {NO_KERNEL}") from None
        except Unsupported:
            return CallInfo(Action.RUN, traced.sizes)
        return traced.taking(metadata, layouts)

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
        if frame.f_code.co_filename != __file__ and "policies" not in str(
            frame.f_globals.get("__package__")
        ):
            yield frame
        frame = frame.f_back
