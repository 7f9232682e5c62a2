"""A policy answers two questions from C++: whether to defer a call, and how to run a graph."""

import abc
from collections.abc import Sequence

from ...capture.call import ConcreteCall
from ...capture.call_info import Action, CallInfo, TracedCall, at_any_size, size_positions
from ...capture.metadata import OutputMetadata, UnusualAliasing, metadata_of
from ...capture.recorded import CallFromCpp, RecordedGraph
from ...compiler.ir.tensors import TensorSpec
from ...runtime.device import device_type
from ...runtime.plan import Values
from ...runtime.torch_state import is_composite
from ..program import Program


class Policy(abc.ABC):
    """C++ calls `analyse` and `program`, and keeps their answers. Subclasses have the choices."""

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
        if not call.is_recordable:
            return self.decide_unrecordable(call)
        try:
            metadata, layouts = metadata_of(call)
        except UnusualAliasing:
            can_decompose = is_composite(call.operation.op) and not call.writes
            return traced.guarded(Action.DECOMPOSE if can_decompose else Action.RUN)
        except Exception as error:
            return self.decide_failed(traced, error)
        if metadata.returned_input is not None:
            return traced.deferred(metadata, layouts)
        if not metadata.results or any(layouts[n] == 0 for n, _ in size_positions(metadata)):
            return traced.exactly(Action.RUN)
        return self.decide(traced, metadata, layouts)

    def decide_early(self, traced: TracedCall) -> CallInfo | None:
        """Before the call is run on fakes, which is slow."""
        return None

    def decide_unrecordable(self, call: ConcreteCall) -> CallInfo:
        return at_any_size(Action.NEVER)

    def decide_failed(self, traced: TracedCall, error: Exception) -> CallInfo:
        """The call raised on fakes. If it is wrong, PyTorch is to raise its own error."""
        return traced.exactly(Action.RUN)

    @abc.abstractmethod
    def decide(self, traced: TracedCall, metadata: OutputMetadata, layouts: list[int]) -> CallInfo:
        """For a call that a graph could hold."""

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


def can_be_read(spec: TensorSpec) -> bool:
    """By a kernel: it is on the device, or is a 0-dim CPU tensor, which is passed by value."""
    return spec.device.type == device_type() or (spec.device.type == "cpu" and not spec.shape)
