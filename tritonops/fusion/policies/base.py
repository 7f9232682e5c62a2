"""A policy's answers to C++. Each kind of fused code says for itself which calls it takes."""

from collections.abc import Sequence
from typing import NamedTuple

from ...capture.call_info import (
    Action,
    CallInfo,
    TracedCall,
    call_of,
    has_wrong_index_dtypes,
    is_question,
    is_recordable,
)
from ...capture.metadata import Aliases, Call, OutputMetadata, metadata_of
from ...capture.recorded import Calls, Demand, Described
from ...compat.dispatcher import schema_of
from ...compiler.ir.tensors import TensorSpec
from ...runtime.device import device_type
from ...runtime.plan import Values
from ...runtime.torch_state import is_composite
from ...sizes import SizeProgram
from ..output_nodes import OutputNode, output_nodes_of
from ..program import Program
from ..regions.cache import Tapes
from ..regions.op import TapeOp


class Captured(NamedTuple):
    """A whole graph as an op, which takes these of its operands and scalars."""

    sizes: SizeProgram
    op: TapeOp
    inputs: Sequence[int]
    scalars: Sequence[int]
    nodes: Sequence[OutputNode]
    steps: Values = ()
    labels: Values = ()


class Policy:
    tapes: Tapes

    def analyse(
        self, name: str, overload: str, given: Values, state: Values, vocabularies: Sequence[int]
    ) -> CallInfo:
        call = call_of(name, overload, given, state)
        if is_question(call.op):
            return CallInfo(Action.QUERY, SizeProgram())
        traced = TracedCall(call, vocabularies)
        if (early := self.at_a_glance(call, traced)) is not None:
            return early
        if not all(map(is_near, call.specs)) or has_wrong_index_dtypes(call):
            return CallInfo(Action.RUN, SizeProgram())
        if any(0 in spec.shape for spec in call.specs):
            return CallInfo(Action.RUN, traced.sizes)
        if not is_recordable(call.op):
            return self.unrecordable(call)
        try:
            metadata, layouts = metadata_of(call)
        except Aliases:
            can_decompose = is_composite(call.op) and not schema_of(call.op).is_mutable
            return CallInfo(Action.DECOMPOSE if can_decompose else Action.RUN, traced.sizes)
        except Exception as error:
            return self.failed(call, traced, error)
        if metadata.returned_input is not None:
            return traced.taking(metadata, layouts)
        if not metadata.results or not _has_elements(metadata, layouts):
            return traced.exactly(Action.RUN)
        return self.consider(call, traced, metadata, layouts)

    def at_a_glance(self, call: Call, traced: TracedCall) -> CallInfo | None:
        return None

    def unrecordable(self, call: Call) -> CallInfo:
        return CallInfo(Action.NEVER, SizeProgram())

    def failed(self, call: Call, traced: TracedCall, error: Exception) -> CallInfo:
        """Fake tensors have raised. PyTorch is to raise its own error, if the call has one."""
        return traced.exactly(Action.RUN)

    def consider(
        self, call: Call, traced: TracedCall, metadata: OutputMetadata, layouts: list[int]
    ) -> CallInfo:
        raise NotImplementedError

    def program(
        self,
        calls: Sequence[Described],
        specs: Sequence[TensorSpec],
        scalars: Values,
        held: Sequence[int],
        asked: Sequence[int],
        reader: str,
    ) -> Program:
        demand = Demand(asked, reader.rpartition("::")[2])
        return self.program_of(Calls(calls, specs, scalars, held, demand))

    def program_of(self, graph: Calls) -> Program:
        raise NotImplementedError

    def capture(
        self,
        calls: Sequence[Described],
        specs: Sequence[TensorSpec],
        scalars: Values,
        arguments: int,
        results: Sequence[int],
    ) -> Captured:
        graph = Calls(calls, specs, scalars)
        piece = self.tapes.piece(graph, graph.ancestors(results), results, range(arguments))
        graph.traced.sizes.give(0), graph.traced.sizes.give(0)  # as a program gives its bytes
        parts = piece.inputs, piece.scalars, output_nodes_of(graph, piece)
        return Captured(graph.traced.sizes, piece.op, *parts)


def is_near(spec: TensorSpec) -> bool:
    """On the device, or a 0-dim CPU tensor, which kernels take by value."""
    return spec.device.type == device_type() or (spec.device.type == "cpu" and not spec.shape)


def _has_elements(metadata: OutputMetadata, layouts: Sequence[int]) -> bool:
    first = 0
    for result in metadata.results:
        if 0 in layouts[first : first + result.rank]:
            return False
        first += 2 * result.rank + 1
    return True
