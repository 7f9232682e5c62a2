"""Takes a region out of a graph. Equal regions share one op, in all layers and at all sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import progress
from ...capture.forms import FOR_ANY_FLOAT
from ...capture.graph import AtenCall, AtenGraph, Region
from ...capture.operation import ScalarArgument
from ...capture.recorded import RecordedCall, RecordedGraph
from ...compat.dispatcher import holds_sizes, schema_of
from ...compiler.ir.tensors import TensorKind
from ...compiler.passes.tracing import Trace
from ...dispatch.cache import Bounded
from ...runtime.plan import Values
from .op import RegionOp


class ScalarUse(NamedTuple):
    value: float
    is_default: bool  # in the schema
    is_for_sizes: bool  # the schema takes a size or an index there

    @property
    def is_size(self) -> bool:
        """0, 1, -1 and the end of an open slice stay the same when sizes change."""
        return self.is_for_sizes and type(self.value) is int and 1 < self.value < 2**62


LiteralRule = Callable[[ScalarUse, RecordedGraph], bool]


def unless_a_size(use: ScalarUse, graph: RecordedGraph) -> bool:
    """A model's scalars are mostly constants."""
    return not use.is_size


class RegionUse(NamedTuple):
    """Where a graph uses a region's op: the operands and scalars that it takes, and its results."""

    op: RegionOp
    calls: Sequence[RecordedCall]
    inputs: list[int]
    scalars: list[int]
    results: Sequence[int]
    internal: Sequence[int]  # results that are stored only for backward, and get no gradient

    def values(self, graph: RecordedGraph) -> Values:
        """With a spec for each tensor."""
        return *(graph.specs[x] for x in self.inputs), *(graph.scalars[n] for n in self.scalars)

    def trace(self, graph: RecordedGraph, is_backward: bool = False) -> Trace:
        """The graph's program then holds only for the sizes and scalars that the trace does."""
        planner, values = self.op.plans, self.values(graph)
        trace = planner.trace_backward(values) if is_backward else planner.trace(values)
        guarded_scalars = (graph.guarded_scalars[n] for n in self.scalars)
        trace.sizes_for((*(graph.guarded[x] for x in self.inputs), *guarded_scalars))
        for position in trace.pinned:
            graph.pin_scalar(self.scalars[position - len(self.inputs)])
        return trace


class RegionCache:
    """A scalar is compiled into the kernels if `is_literal` says so, until it is seen to vary."""

    def __init__(self, name: str, is_literal: LiteralRule) -> None:
        self.name, self.is_literal = name, is_literal
        self._ops: Bounded[RegionOp] = Bounded()

    def find(
        self,
        graph: RecordedGraph,
        calls: Sequence[RecordedCall],
        results: Sequence[int],
        first_inputs: Sequence[int] = (),
        internal: Sequence[int] = (),
    ) -> RegionUse:
        made = [x for call in calls for x in call.results]
        read = (*first_inputs, *(x for call in calls for x in call.inputs), *results)
        inputs = [x for x in dict.fromkeys(read) if x not in made]
        scalars = [n for call in calls for n in call.scalars]
        numbers = {x: n for n, x in enumerate(inputs + made)}
        own_calls = tuple(renumbered(call, numbers, scalars) for call in calls)
        kinds = tuple(TensorKind.of(graph.specs[x]) for x in inputs)
        own_results = tuple(numbers[x] for x in results)
        tracked = tuple(graph.specs[x].requires_grad and x not in internal for x in results)

        key = own_calls, kinds, own_results, tracked
        op = self._ops.get(key)
        known = op.region.literals if op else tuple(self._first_literals(graph, calls))
        pairs = zip(known, scalars, strict=True)
        literals = tuple(x if repr(x) == repr(graph.scalars[n]) else None for x, n in pairs)
        if op is None or literals.count(None) > known.count(None):
            own_graph = AtenGraph(_for_any_float(call, literals) for call in own_calls)
            is_random = any(call.metadata.is_random for call in calls)
            region = Region(own_graph, kinds, own_results, tracked, literals, is_random)
            if op is not None:
                progress.note_planned_again(f"{region.summary}: a scalar began to vary")
            op = self._ops.keep(key, RegionOp(region, self.name))

        variables = [n for n, literal in zip(scalars, literals, strict=True) if literal is None]
        for n in scalars:
            if n not in variables:
                graph.pin_scalar(n)
        return RegionUse(op, calls, inputs, variables, results, internal)

    def _first_literals(
        self, graph: RecordedGraph, calls: Sequence[RecordedCall]
    ) -> Iterator[float | None]:
        for call in calls:
            declared = {each.name: each for each in schema_of(call.operation.op).arguments}
            for name, leaf in call.operation.leaves():
                if isinstance(leaf, ScalarArgument):
                    value = graph.scalars[call.scalars[leaf.index]]
                    default = declared[name].default_value
                    is_default = type(value) is type(default) and value == default
                    use = ScalarUse(value, is_default, holds_sizes(declared[name].real_type))
                    yield value if self.is_literal(use, graph) else None


def renumbered(call: AtenCall, numbers: dict[int, int], scalars: list[int]) -> AtenCall:
    inputs = tuple(numbers[x] for x in call.inputs)
    results = tuple(numbers[x] for x in call.results)
    return AtenCall(call.operation, inputs, results, tuple(map(scalars.index, call.scalars)))


def _for_any_float(call: AtenCall, literals: Sequence[float | None]) -> AtenCall:
    """If its last float varies, it may need a form whose trace holds for every value."""
    general = FOR_ANY_FLOAT.get(call.operation.function)
    if general is None:
        return call
    _, last = call.operation.arguments[-1]
    is_float = isinstance(last, ScalarArgument) and last.type is float
    if not is_float or literals[call.scalars[-1]] is not None:
        return call
    return replace(call, operation=replace(call.operation, function=general))
