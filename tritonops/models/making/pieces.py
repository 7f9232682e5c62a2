"""Some of a group's calls as a tape, which all layers and all sizes share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...dispatch.cache import Bounded
from ...frontend.tape_op import TapeOp
from ...ir.graph import Load
from ...ir.tensors import TensorSpec
from ...passes.tape import Entry, Tape, name_of
from ...runtime.plan import Values
from ..outcomes import Outcome, kind_of

Value = int | tuple[int, int]  # one of a group's real tensors, or a result of one of its calls
_TAKE_SIZES = {"view", "reshape", "expand", "repeat", "narrow", "unflatten", "__getitem__"}


class Node(NamedTuple):
    """A call, free of its tensors."""

    outcome: Outcome
    inputs: tuple[Value, ...]


_ops: Bounded[tuple[Values, TapeOp]] = Bounded()  # with the literals of each


class Piece:
    """Its op takes `inputs` and then `numbers`, and gives `results`."""

    def __init__(
        self, nodes: Sequence[Node], calls: Sequence[int], results: Sequence[Value]
    ) -> None:
        specs: dict[Value, TensorSpec] = {}
        for n in calls:
            for value, spec in zip(nodes[n].inputs, nodes[n].outcome.inputs, strict=True):
                if isinstance(value, int) or value[0] not in calls:
                    specs[value] = spec
        self.inputs, self.results = list(specs), results
        self.examples = list(specs.values())
        kinds = tuple(map(kind_of, specs.values()))
        for n in calls:
            specs |= {(n, k): spec for k, spec in enumerate(nodes[n].outcome.results)}
        places = {value: place for place, value in enumerate(specs)}
        entries = [_rewired(nodes[n], places) for n in calls]
        ends = tuple(places[value] for value in results)
        tape = Tape(
            tuple(entries), len(kinds), kinds, ends, tuple(specs[x].requires_grad for x in results)
        )
        self.op, self.numbers = _shared(tape)
        self.unsaved: set[int] = set()

    def find_saved(self) -> None:
        """Raises `Unsupported` if no kernel gives backward."""
        if self.op.is_differentiable:
            graph = self.op.whole_backward((*[x.detached() for x in self.examples], *self.numbers))
            loads = {graph.nodes[n] for n in graph.needed(graph.result_nodes)}
            self.unsaved = {n for n in range(len(self.inputs)) if Load(n) not in loads}


def _rewired(node: Node, places: dict[Value, int]) -> Entry:
    def argument(old: Any) -> Any:
        if type(old) is int:
            return places[node.inputs[old]]
        return (old[0], *map(argument, old[1:])) if type(old) is tuple and old[0] else old

    return replace(node.outcome.entry, arguments=tuple(map(argument, node.outcome.entry.arguments)))


def _shared(tape: Tape) -> tuple[TapeOp, Values]:
    """A number is compiled in until it is seen to vary. Sizes are known to."""
    calls = (
        (e.function, e.arguments, e.keywords, e.is_grad_enabled, e.autocast) for e in tape.entries
    )
    key = *calls, tape.kinds, tape.results
    numbers = [number for entry in tape.entries for number in entry.literals]
    guesses = (
        None
        if type(number) is int and number > 1 and name_of(entry.function) in _TAKE_SIZES
        else number
        for entry in tape.entries
        for number in entry.literals
    )
    known, op = _ops.get(key) or (tuple(guesses), None)
    literals = tuple(a if repr(a) == repr(b) else None for a, b in zip(known, numbers, strict=True))
    if op is None or literals.count(None) != known.count(None):
        each = iter(literals)
        entries = (replace(e, literals=tuple(next(each) for _ in e.literals)) for e in tape.entries)
        op = TapeOp(replace(tape, entries=tuple(entries)), "fuse_model", lambda: None)
        _ops.keep(key, (literals, op))
    return op, tuple(x for x, literal in zip(numbers, literals, strict=True) if literal is None)
