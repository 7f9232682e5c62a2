"""A fused function defers every call that a kernel can hold, and makes one region of each graph."""

import contextlib
import linecache
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from ...capture.analysis import Failure, lowered_alone
from ...capture.call import ConcreteCall
from ...capture.call_info import Action, CallInfo, TracedCall, at_any_size
from ...capture.metadata import OutputMetadata
from ...capture.recorded import CallFromCpp, RecordedGraph
from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.tracing import NoKernel
from ...refusals import NO_KERNEL, Unsupported
from ...report import label_of
from ...runtime.plan import Values
from ...sizes import SizeProgram
from ...sizes.formula import SizeFormula
from ..builder import ProgramBuilder
from ..output_nodes import OutputNode, output_nodes_of
from ..program import Program, sizes_with_totals
from ..regions.cache import LiteralRule, RegionCache, ScalarUse
from ..regions.op import RegionOp
from .base import ALIASED, Policy, with_kind_of_write

_PACKAGE = Path(__file__).parents[2]
_CALLER = str(_PACKAGE / "fusion" / "function.py")
_LIBRARIES = torch.__path__[0], str(_PACKAGE), contextlib.__file__


class CapturedRegion(NamedTuple):
    """A function's whole graph as an op, which takes these of its operands and scalars.

    C++ caches it as a `Program` with no steps.
    """

    sizes: SizeProgram
    op: RegionOp
    inputs: Sequence[int]
    scalars: Sequence[int]
    nodes: Sequence[OutputNode]
    steps: tuple[()] = ()
    labels: tuple[()] = ()


class FunctionPolicy(Policy):
    def __init__(self, name: str, is_literal: LiteralRule | None, is_strict: bool) -> None:
        self.name, self.is_strict = name, is_strict
        self.regions = RegionCache(name, is_literal or self._is_literal)
        self._numbers_in_source = set[str]()

    def _is_literal(self, use: ScalarUse, graph: RecordedGraph) -> bool:
        """A scalar that the function spells out, or that PyTorch has filled in."""
        if use.is_size and any(use.value in spec.shape for spec in graph.specs):
            return False
        is_filled_in = type(use.value) is int and use.is_for_sizes and not use.is_size
        return use.is_default or is_filled_in or repr(use.value) in self._numbers_in_source

    def decide_early(self, traced: TracedCall) -> None:
        for frame in _frames_of_function():
            for constant in frame.f_code.co_consts:
                items = constant if type(constant) is tuple else [constant]
                self._numbers_in_source.update(repr(x) for x in items if type(x) in (int, float))

    def decide_unrecordable(self, call: ConcreteCall) -> CallInfo:
        is_tagged = torch.Tag.data_dependent_output in call.operation.op.tags
        if is_tagged or call.name in ("item", "is_nonzero"):
            reason = f"{call.name} reads a tensor's data. For a branch, use torch.where"
            return at_any_size(Action.RUN, self._leave(call, reason))
        return at_any_size(Action.RUN)

    def decide_failed(self, traced: TracedCall, failure: Failure) -> CallInfo:
        if failure is Failure.DATA_DEPENDENT:
            reason = f"{traced.call.operation.op} depends on a tensor's data"
            return traced.guarded(Action.RUN, self._leave(traced.call, reason))
        return super().decide_failed(traced, failure)

    def decide(
        self, traced: TracedCall, metadata: OutputMetadata, layouts: SizeFormula
    ) -> CallInfo:
        try:
            lowered = lowered_alone(metadata, traced.call)
        except NoKernel as refusal:
            reason = f"it calls {refusal}: {NO_KERNEL}"
            return traced.guarded(Action.RUN, self._leave(traced.call, reason))
        except Unsupported as refusal:
            return traced.guarded(Action.RUN, label_of(traced.call.name, _with_line(str(refusal))))
        info = traced.deferred(with_kind_of_write(metadata, lowered), layouts)
        if metadata.writes or metadata.updates:  # C++ counts this label if it cannot defer the call
            return info._replace(label=label_of(traced.call.name, _with_line(ALIASED)))
        return info

    def program_of(self, graph: RecordedGraph, requested: Sequence[int], reader: str) -> Program:
        return ProgramBuilder(graph, self.regions).finish()

    def capture(
        self,
        calls: Sequence[CallFromCpp],
        specs: Sequence[TensorSpec],
        scalars: Values,
        argument_count: int,
        results: Sequence[int],
    ) -> CapturedRegion:
        """C++ calls this in place of `program`, when the caller will run the graph itself."""
        graph = RecordedGraph(calls, specs, scalars)
        use = self.regions.find(graph, graph.ancestors(results), results, range(argument_count))
        nodes = output_nodes_of(graph, use)
        return CapturedRegion(sizes_with_totals(graph), use.op, use.inputs, use.scalars, nodes)

    def _leave(self, call: ConcreteCall, reason: str) -> int:
        """The label of a call that no kernel holds. For a strict function, that is an error."""
        if self.is_strict:
            raise RuntimeError(f"{self.name} cannot be fused: {_with_line(reason)}")
        return label_of(call.name, _with_line(reason))


def _with_line(reason: str) -> str:
    """The innermost line of the user's code that leads to the present call."""
    for frame in _frames_of_function():
        file, number = frame.f_code.co_filename, frame.f_lineno
        if not file.startswith(_LIBRARIES):
            return f"{file}, line {number} ({linecache.getline(file, number).strip()}): {reason}"
    return reason


def _frames_of_function() -> Iterator[FrameType]:
    """From the frame that makes the present call, out to that of the fused function."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != _CALLER:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back
