"""What is found by running one call on fake tensors. It is kept, in memory and on disk.

Each answer comes with a size formula, whose guards say for which other sizes it holds.
"""

import contextlib
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from .. import progress
from ..compat.tracers import DATA_DEPENDENT, python_kernels
from ..compiler.ir.graph import Graph
from ..compiler.ir.tensors import TensorKind
from ..compiler.passes.tracing import NoKernel, Request, trace_once
from ..dispatch.cache import Bounded
from ..dispatch.guards import guard_of
from ..refusals import Unsupported
from ..runtime.disk.cache import ANSWER_LIMIT, load_or_compute
from ..runtime.plan import Values
from ..sizes.formula import SizeFormula
from ..sizes.symbols import Symbols
from .call import ConcreteCall
from .metadata import OutputMetadata, UnusualAliasing, key_specs, run_on_fakes


class Failure(enum.Enum):
    UNUSUAL_ALIASING = enum.auto()  # see `UnusualAliasing`
    DATA_DEPENDENT = enum.auto()  # its results' sizes or values, which no fake tensor has
    RAISED = enum.auto()


class CallAnalysis(NamedTuple):
    sizes: SizeFormula  # it gives the results' layouts, as `run_on_fakes` lists them
    metadata: OutputMetadata | Failure


class LoweredCall(NamedTuple):
    sizes: SizeFormula
    graph: Graph | str  # a string is the reason for a refusal
    lacks_kernel: bool = False


class _Guarded(Protocol):
    @property
    def sizes(self) -> SizeFormula: ...


_Answer = TypeVar("_Answer", bound=_Guarded)
_analyses: Bounded[list[CallAnalysis]] = Bounded(16_384)
_lowered: Bounded[list[LoweredCall]] = Bounded(16_384)


def analysis_of(call: ConcreteCall) -> CallAnalysis:
    return _known_or_new(_analyses, "analysis", call, lambda: _analyse(call))


def lowered_alone(metadata: OutputMetadata, call: ConcreteCall) -> Graph:
    """The call in the compiler's IR. It raises `Unsupported` if no kernel can hold the call."""
    found = _known_or_new(_lowered, "lowered", call, lambda: _lower(metadata, call))
    if isinstance(found.graph, Graph):
        return found.graph
    raise NoKernel(found.graph) if found.lacks_kernel else Unsupported(found.graph)


def _known_or_new(
    known: Bounded[list[_Answer]], topic: str, call: ConcreteCall, work_out: Callable[[], _Answer]
) -> _Answer:
    def holds(answer: _Answer) -> bool:
        return answer.sizes(call.values) is not None

    key = _without_sizes(call)
    answers = known.get((call.operation, key), [])
    found = next(filter(holds, answers), None)
    if found is None:
        found = load_or_compute(lambda: (topic, call.operation.fingerprint, key), holds, work_out)
        known.keep((call.operation, key), [found, *answers][:ANSWER_LIMIT])
    return found


def _without_sizes(call: ConcreteCall) -> Hashable:
    """A scalar counts by its range, which decides whether PyTorch takes it."""
    kinds = tuple((TensorKind.of(spec), len(spec.shape)) for spec in call.specs)
    return kinds, tuple(map(repr if call.has_float_sizes else guard_of, call.scalars))


@progress.waiting()
def _analyse(call: ConcreteCall) -> CallAnalysis:
    """With symbols an op may raise, or take another path than the real kernel. So it runs twice."""
    metadata, layouts = _metadata_or_failure(call)
    if metadata is Failure.DATA_DEPENDENT:
        return CallAnalysis(SizeFormula(), metadata)
    sizes = SizeFormula.only_for(call.values, layouts)
    if metadata is Failure.RAISED:
        return CallAnalysis(sizes, metadata)
    # Some C++ kernels, such as padding's, take no symbols. Python's own for them do.
    for kernels in (contextlib.nullcontext, python_kernels):
        symbols = Symbols(call.values)
        with kernels():
            symbolic, formulas = _metadata_or_failure(call.with_values(symbols.values))
        general = symbols.formula(formulas)
        if symbolic == metadata and _are_same_integers(general(call.values), layouts):
            sizes = general
            if not symbols.has_pinned_any():
                break
    return CallAnalysis(sizes, metadata)


def _metadata_or_failure(call: ConcreteCall) -> tuple[OutputMetadata | Failure, list[int]]:
    try:
        return run_on_fakes(call)
    except UnusualAliasing:
        return Failure.UNUSUAL_ALIASING, []
    except DATA_DEPENDENT:
        return Failure.DATA_DEPENDENT, []
    except Exception:
        return Failure.RAISED, []


def _are_same_integers(found: Values | None, expected: Sequence[int]) -> bool:
    """A float that equals its integer does not count."""
    return found == tuple(expected) and all(type(number) is int for number in found)


def _lower(metadata: OutputMetadata, call: ConcreteCall) -> LoweredCall:
    """The graph is of these sizes. A trace with symbols finds where it would come out alike."""
    specs = call.specs + (key_specs(metadata.results[0].device) if metadata.is_random else ())
    plain = _graph_or_refusal(Request(metadata.as_region(call.scalars), specs, is_checked=True))
    if isinstance(plain.graph, Graph) and plain.graph.is_pointwise:
        return plain
    literals = [None if type(x) is int else x for x in call.scalars]
    values = *specs, *(x for x in call.scalars if type(x) is int)
    symbols = Symbols(values)
    symbolic = _graph_or_refusal(Request(metadata.as_region(literals), values), symbols)
    if isinstance(plain.graph, Graph):
        is_alike = isinstance(symbolic.graph, Graph)
    else:
        is_alike = plain.lacks_kernel and symbolic.lacks_kernel
    sizes = symbols.formula([]) if is_alike else SizeFormula.only_for(call.values)
    return plain._replace(sizes=sizes)


def _graph_or_refusal(request: Request, symbols: Symbols | None = None) -> LoweredCall:
    try:
        return LoweredCall(SizeFormula(), trace_once("", request, {}, symbols).graph)
    except Unsupported as refusal:
        return LoweredCall(SizeFormula(), str(refusal), isinstance(refusal, NoKernel))
