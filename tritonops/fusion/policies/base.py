"""A policy answers two questions from C++: whether to defer a call, and how to run a graph."""

import abc
from collections.abc import Sequence
from dataclasses import replace

from ... import progress
from ...capture.analysis import Failure, analysis_of
from ...capture.call import ConcreteCall
from ...capture.call_info import Action, CallInfo, TracedCall, at_any_size
from ...capture.metadata import OutputMetadata
from ...capture.recorded import CallFromCpp, RecordedGraph
from ...compiler.ir.graph import Graph, Scattered
from ...compiler.ir.tensors import TensorSpec
from ...runtime.device import device_type
from ...runtime.plan import Values
from ...runtime.torch_state import is_composite
from ...sizes.formula import SizeFormula
from ...strides import has_self_overlap
from ..program import Program

ALIASED = "its target is a view, has another alias, is not dense, or is needed by an earlier call"


class Policy(abc.ABC):
    """C++ calls `analyse` and `program`, and keeps their answers. Subclasses have the choices."""

    @progress.waiting()
    def analyse(
        self, name: str, overload: str, given: Values, state: Values, vocabularies: Sequence[int]
    ) -> CallInfo:
        call = ConcreteCall.from_cpp(name, overload, given, state)
        if call.is_query:
            return at_any_size(Action.QUERY)
        traced = TracedCall(call, vocabularies)
        if info := self.decide_early(traced):
            return info
        if not all(map(can_be_read, call.specs)) or call.has_wrong_index_dtypes:
            return at_any_size(Action.RUN)
        if any(0 in spec.shape for spec in call.specs):
            return traced.guarded(Action.RUN)
        if call.writes and has_self_overlap(traced.specs[0].shape, traced.specs[0].strides):
            return traced.guarded(Action.RUN)
        if not call.is_recordable:
            return self.decide_unrecordable(call)
        layouts, metadata = analysis_of(call)
        if isinstance(metadata, Failure):
            return self.decide_failed(traced, metadata)
        if metadata.returned_input is not None:
            return traced.deferred(metadata, layouts)
        numbers = layouts(call.values) or ()
        if not metadata.results or any(numbers[n] == 0 for n in metadata.size_positions()):
            return traced.exactly(Action.RUN)
        return self.decide(traced, metadata, layouts)

    def decide_early(self, traced: TracedCall) -> CallInfo | None:
        """Before the call is run on fakes, which is slow."""
        return None

    def decide_unrecordable(self, call: ConcreteCall) -> CallInfo:
        return at_any_size(Action.NEVER)

    def decide_failed(self, traced: TracedCall, failure: Failure) -> CallInfo:
        """No graph can hold the call. If it is wrong, PyTorch is to raise its own error."""
        if failure is Failure.RAISED:
            return traced.exactly(Action.RUN)
        call, has_parts = traced.call, failure is Failure.UNUSUAL_ALIASING
        can_decompose = has_parts and is_composite(call.operation.op) and not call.writes
        return traced.guarded(Action.DECOMPOSE if can_decompose else Action.RUN)

    @abc.abstractmethod
    def decide(
        self, traced: TracedCall, metadata: OutputMetadata, layouts: SizeFormula
    ) -> CallInfo:
        """For a call that a graph could hold."""

    @progress.waiting()
    def program(
        self,
        calls: Sequence[CallFromCpp],
        specs: Sequence[TensorSpec],
        scalars: Values,
        held: Sequence[int],
        requested: Sequence[int],
        reader: str,
        is_checkpointed: bool,
        outlives_scope: bool,
    ) -> Program:
        graph = RecordedGraph(calls, specs, scalars, held, is_checkpointed, outlives_scope)
        return self.program_of(graph, requested, reader.rpartition("::")[2])

    @abc.abstractmethod
    def program_of(self, graph: RecordedGraph, requested: Sequence[int], reader: str) -> Program:
        """If the graph has a head, the op `reader` wants the memory of the `requested` operands."""


def with_kind_of_write(metadata: OutputMetadata, lowered: Graph) -> OutputMetadata:
    assigns = any(isinstance(node, Scattered) and not node.adds for node in lowered.nodes)
    return replace(metadata, writes_by_index=metadata.writes and assigns)


def can_be_read(spec: TensorSpec) -> bool:
    """By a kernel: it is on the device, or is a 0-dim CPU tensor, which is passed by value."""
    return spec.device.type == device_type() or (spec.device.type == "cpu" and not spec.shape)
