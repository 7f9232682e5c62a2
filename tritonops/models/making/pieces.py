"""Some of a group's calls as a tape, which all layers and all sizes share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...dispatch.cache import Bounded
from ...fusion.capture.recording import name_of
from ...fusion.capture.tape import Entry, Tape
from ...fusion.compiler.program import Load
from ...fusion.tape_op import TapeOp
from ...runtime.plan import Values
from ..outcomes import Meta, Outcome, example_of, kind_of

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
        metas: dict[Value, Meta] = {}
        for n in calls:
            for value, meta in zip(nodes[n].inputs, nodes[n].outcome.inputs, strict=True):
                if isinstance(value, int) or value[0] not in calls:
                    metas[value] = meta
        self.inputs, self.results = [*metas], results
        self.examples = [*map(example_of, metas.values())]
        kinds = (*map(kind_of, metas.values()),)
        for n in calls:
            metas |= {(n, k): meta for k, meta in enumerate(nodes[n].outcome.results)}
        places = {value: place for place, value in enumerate(metas)}
        entries = [_rewired(nodes[n], places) for n in calls]
        ends = (*[places[value] for value in results],)
        tape = Tape((*entries,), len(kinds), kinds, ends, (*[metas[x][4] for x in results],))
        self.op, self.numbers = _shared(tape)
        self.unsaved: set[int] = set()

    def find_saved(self) -> None:
        """Raises `Unsupported` if no kernel gives backward."""
        tape = self.op.tape
        if self.op.is_differentiable:
            wanted = (*[n for n, kind in enumerate(tape.kinds) if kind.requires_grad],)
            grads = (*[has_gradient or None for has_gradient in tape.differentiable],)
            program = self.op.trace((*self.examples, *self.numbers), grads, wanted)[0].program
            needed = program.needed(x.value.value_index for x in program.results if x)
            loads = {step for n in needed if type(step := program.steps[n]) is Load}
            self.unsaved = {n for n in range(len(self.inputs)) if Load(n) not in loads}


def _rewired(node: Node, places: dict[Value, int]) -> Entry:
    def argument(old: Any) -> Any:
        if type(old) is int:
            return places[node.inputs[old]]
        return (old[0], *map(argument, old[1:])) if type(old) is tuple and old[0] else old

    return replace(node.outcome.entry, arguments=(*map(argument, node.outcome.entry.arguments),))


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
    known, op = _ops.get(key) or ((*guesses,), None)
    literals = (*[a if repr(a) == repr(b) else None for a, b in zip(known, numbers, strict=True)],)
    if op is None or literals.count(None) != known.count(None):
        each = iter(literals)
        entries = (replace(e, literals=(*[next(each) for _ in e.literals],)) for e in tape.entries)
        op = TapeOp(replace(tape, entries=(*entries,)), "fuse_model", lambda: None)
        _ops.keep(key, (literals, op))
    return op, (*[x for x, literal in zip(numbers, literals, strict=True) if literal is None],)
