"""Some of a graph's calls as a tape, whose op all layers and all sizes share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Argument as SchemaArgument

from ...capture.forms import FOR_ANY_FLOAT
from ...capture.metadata import OutputMetadata
from ...capture.recorded import Calls
from ...compat.dispatcher import schema_of
from ...compiler.passes.tape import Argument, Entry, Kind, Tape
from ...dispatch.cache import Bounded
from ...runtime.plan import Values
from .op import TapeOp


class Scalar(NamedTuple):
    value: float
    is_size: bool
    is_default: bool
    is_operand: bool  # as opposed to an index or a size


class Piece(NamedTuple):
    """Its op takes these of a graph's operands and then these scalars, and gives these results."""

    op: TapeOp
    calls: Sequence[int]
    inputs: list[int]
    scalars: list[int]
    results: Sequence[int]

    def specs(self, graph: Calls) -> Values:
        return *(graph.specs[x] for x in self.inputs), *(graph.scalars[n] for n in self.scalars)

    def guarded_specs(self, graph: Calls) -> Values:
        return *(graph.guarded[x] for x in self.inputs), *map(graph.guarded_scalar, self.scalars)


class Tapes:
    """A scalar is compiled in if `is_constant` guesses so, until it is seen to vary."""

    def __init__(self, name: str, is_constant: Callable[[Scalar, Calls], bool]) -> None:
        self.name, self.is_constant = name, is_constant
        self._ops: Bounded[tuple[Values, TapeOp]] = Bounded()  # with the literals of each

    def piece(
        self,
        graph: Calls,
        calls: Sequence[int],
        results: Sequence[int],
        first: Sequence[int] = (),
        spares: Sequence[int] = (),
    ) -> Piece:
        """Its inputs begin with the `first`. No gradient comes to the results that are `spares`."""
        made = [x for n in calls for x in graph[n].results]
        read = (*first, *(x for n in calls for x in graph[n].inputs), *results)
        inputs = [x for x in dict.fromkeys(read) if x not in made]
        places = {x: place for place, x in enumerate(inputs + made)}
        entries = [
            _rewired(graph[n].metadata.entry, [places[x] for x in graph[n].inputs]) for n in calls
        ]
        kinds = tuple(Kind.of(graph.specs[x]) for x in inputs)
        ends, scalars = (
            tuple(places[x] for x in results),
            [k for n in calls for k in graph[n].scalars],
        )
        differentiable = tuple(graph.specs[x].requires_grad and x not in spares for x in results)
        key = *entries, kinds, ends, differentiable, tuple(len(graph[n].results) for n in calls)
        known, op = self._ops.get(key) or (tuple(self._guesses(graph, calls)), None)
        given = (graph.scalars[n] for n in scalars)
        literals = tuple(
            a if repr(a) == repr(b) else None for a, b in zip(known, given, strict=True)
        )
        if op is None or literals.count(None) != known.count(None):
            each = iter(literals)
            own = (_with_literals(x, tuple(next(each) for _ in x.literals)) for x in entries)
            draws = any(graph[n].metadata.is_random for n in calls)
            op = TapeOp(Tape(tuple(own), kinds, ends, differentiable, draws), self.name)
            self._ops.keep(key, (literals, op))
        for n in (n for n, literal in zip(scalars, literals, strict=True) if literal is not None):
            graph.pin_scalar(n)
        variables = [n for n, literal in zip(scalars, literals, strict=True) if literal is None]
        return Piece(op, calls, inputs, variables, results)

    def _guesses(self, graph: Calls, calls: Sequence[int]) -> Iterator[float | None]:
        for metadata, _, _, scalars in map(graph.__getitem__, calls):
            for n, argument in zip(scalars, _takers(metadata), strict=True):
                value, default = graph.scalars[n], argument.default_value
                is_size = (
                    type(value) is int and 1 < value < 2**62 and _holds_sizes(argument.real_type)
                )
                is_default = type(value) is type(default) and value == default
                scalar = Scalar(value, is_size, is_default, not _holds_sizes(argument.real_type))
                yield value if self.is_constant(scalar, graph) else None


def _takers(metadata: OutputMetadata) -> Iterator[SchemaArgument]:
    """For each of a call's scalars, the schema's argument that it is given for."""
    own = metadata.entry.arguments[2 * metadata.is_random :]
    for argument, given in zip(schema_of(metadata.op).arguments, own, strict=True):
        items = given[1:] if isinstance(given, tuple) and given[0] is list else [given]
        yield from (argument for item in items if item is int or item is float)


def _holds_sizes(kind: Any) -> bool:
    return kind.kind() == "SymIntType" or any(map(_holds_sizes, kind.containedTypes()))


def _rewired(entry: Entry, places: Sequence[int]) -> Entry:
    def moved(old: Argument) -> Argument:
        if isinstance(old, tuple):
            return (list, *map(moved, old[1:])) if old[0] is list else old
        return places[old] if isinstance(old, int) else old

    return entry._replace(arguments=tuple(map(moved, entry.arguments)))


def _with_literals(entry: Entry, literals: Values) -> Entry:
    has_free_float = literals[-1:] == (None,) and entry.arguments[-1] is float
    function = FOR_ANY_FLOAT.get(entry.function) if has_free_float else None
    return entry._replace(function=function or entry.function, literals=literals)
