"""From a tape to a program, for its results or for their gradients.

The tape is played on fake tensors, with a marker for each number that is an input. Where PyTorch
does more with a number than pass it on, the trace is *pinned* to that number's value. A program
that is not pointwise is traced once more, with symbols for its sizes.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...ops.publish import op_of
from ...planning.refusals import REFUSED, Unsupported
from ...runtime.plan import Values
from ...runtime.torch_state import unobserved
from ...strides import dimension_order
from ..capture.fakes import faking
from ..capture.recording import name_of
from ..capture.tape import Cut, Player, Tape
from .checks import checked_call
from .log import Log
from .lowering import Lowering, NotFusable, WritesArgument
from .program import Load, Program, Result
from .randomness import drawing_from
from .symbols import Sizes, Symbols, example_size

# Whether these do anything depends on dtypes alone.
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool"}
_CASTS |= {"dropout", "__pos__"}
RESULT = -1  # as the last of `wanted`, it asks for the first result too


class Request(NamedTuple):
    tape: Tape
    values: Values  # with an `Example` for each tensor
    grads: Values = ()  # for each result, None if it has no gradient
    wanted: tuple[int, ...] = ()  # the inputs whose gradients to trace instead of its results
    cuts: Sequence[Cut] = ()  # for those of the wanted that are results, which count after `values`


@dataclass(frozen=True)
class Trace:
    """The program's arguments: the request's `values` and `grads`, a key in two parts, sizes."""

    program: Program
    sizes: Sizes | None  # None if it holds wherever the same dimensions broadcast
    draws: bool
    graph: fx.Graph
    markers: Mapping[float, int]
    pinned: frozenset[int] = frozenset()  # it holds for these numbers' present values only

    def require_accepted(self, values: Values) -> None:
        """Have PyTorch check dtypes and numbers' ranges, which it does not for fake tensors."""

        def real(value: Any) -> Any:
            if isinstance(value, fx.Node):
                if not isinstance(example := value.meta["val"], Tensor):
                    return example_size(example)
                return torch.ones((1,) * example.ndim, dtype=example.dtype, device="cpu")
            if type(value) in (int, float) and value in self.markers:
                return values[self.markers[value]]
            return torch.device("cpu") if isinstance(value, torch.device) else value

        with unobserved():
            for node in self.graph.nodes:
                if getattr(node.target, "namespace", None) == "aten" and _takes_no_size(
                    node.target
                ):
                    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), real)
                    try:
                        node.target(*args, **kwargs)
                    except Exception:
                        raise Unsupported(REFUSED) from None


def _takes_no_size(op: Any) -> bool:
    return bool(op_of(op) or any(word in op.name() for word in ("fill", "_like", "scalar_tensor")))


def trace(name: str, request: Request, pinned: Collection[int]) -> Trace:
    plain = trace_once(name, request, {})
    numbers = range(len(request.tape.kinds), len(request.values))
    if plain.sizes:  # then an integer may be a size, which no marker can stand for
        numbers = [n for n in numbers if type(request.values[n]) is float]  # type: ignore[assignment]
    free = [n for n in numbers if n not in pinned]
    found = _for_all_values(name, request, free) if free else plain
    if found is None:
        free = [*_free_among(name, request, free)]
        found = (free and _for_all_values(name, request, free)) or plain
    pinned = frozenset(numbers).difference(found.markers.values())
    is_general = not found.sizes
    if found.sizes:
        # Some of PyTorch's ops take no symbols. Such a trace holds for these layouts alone.
        with contextlib.suppress(Unsupported, RuntimeError):
            found, is_general = trace_once(name, request, found.markers, Symbols), True
    program = replace(found.program, inlines=is_general and not pinned)
    return replace(found, program=program, pinned=pinned)


def _free_among(name: str, request: Request, doubtful: Sequence[int]) -> Iterator[int]:
    middle = len(doubtful) // 2
    for half in (doubtful[:middle], doubtful[middle:]) if middle else ():
        yield from (
            half if _for_all_values(name, request, half) else _free_among(name, request, half)
        )


def _for_all_values(name: str, request: Request, free: Sequence[int]) -> Trace | None:
    """A constant that PyTorch works out from a number shows by moving with its marker."""

    def markers(moved: bool) -> dict[float, int]:
        # In ranges that suit every op, and like no constant that anyone would write.
        steps = {n: 2 * place + moved for place, n in enumerate(free)}
        return {
            41 + step if type(request.values[n]) is int else 0.3711930542871649 + step / 65537: n
            for n, step in steps.items()
        }

    with contextlib.suppress(Unsupported, RuntimeError):
        first = trace_once(name, request, markers(False))
        # One that is never loaded was rounded, or branched on.
        is_loaded = {*map(Load, free)}.issubset(first.program.steps)
        if is_loaded and first.program == trace_once(name, request, markers(True)).program:
            return first
    return None


def trace_once(
    name: str, request: Request, markers: Mapping[float, int], symbolic: Any = None
) -> Trace:
    values = [*request.values]
    for marker, position in markers.items():
        values[position] = marker
    symbols: Symbols | None = symbolic and symbolic(values)
    log, lowering = Log(len(values) + len(request.grads) + 2), Lowering(name, markers)
    try:
        with faking(symbols and symbols.environment):
            outputs, reads_layout = _play(log, request, symbols.values if symbols else values)
    except Exception:
        raise Unsupported(REFUSED) from None
    for node in log.graph.find_nodes(op="placeholder"):
        if node.users or node.meta["position"] < len(values) or node in outputs:
            lowering.argument(node, node.meta["position"])
    try:
        lowering.lower(node for node in log.graph.nodes if node.op != "placeholder")
        results = [n and Result(lowering.read(n), n.meta["val"].device) for n in outputs]
    except NotFusable as error:
        if request.wanted:
            raise Unsupported(f"{error} in the derivative") from None
        place = error.node.meta["place"] if error.node else ""
        hint = "use out=" if isinstance(error, WritesArgument) else "no kernel of ours does that"
        raise RuntimeError(f"{name} cannot be fused: {place}it calls {error}: {hint}") from None
    program = Program((*lowering.steps,), (*results,), (*lowering.reductions,))
    sizes: Any = None
    if reads_layout or not program.is_pointwise:
        ordered = (
            r and r._replace(order=order_of(n)) for r, n in zip(results, outputs, strict=True)
        )
        program = replace(program, results=(*ordered,))
        sizes = symbols.sizes([*log.sizes]) if symbols else _only_for(request.values)
    return Trace(program, sizes, log.draws, log.graph, markers)


def _only_for(known: Values) -> Sizes:
    def facts(values: Values) -> Values:
        return (*[value for value in values if type(value) is not float],)

    return lambda values: () if facts(values) == facts(known) else None


def order_of(node: fx.Node) -> tuple[int, ...]:
    """Of its value's dimensions in memory."""
    example = node.meta["val"]
    return dimension_order(*([*map(example_size, x)] for x in (example.shape, example.stride())))


def _play(log: Log, request: Request, values: list[Any]) -> tuple[list[Any], bool]:
    """The nodes that are asked for, and whether the graph may differ for another layout."""
    tape, count = request.tape, len(request.tape.kinds)
    reads_layout = any(0 in example.shape for example in request.values[:count])  # ops skip those
    for n in range(count):
        values[n] = log.placeholder(n, values[n].empty(tape.kinds[n].requires_grad))
    key = log.key(next((x.device for x in values[:count] if not x.is_cpu), values[0].device))
    player = Player(iter(values[:count]), tape.given, iter(values[count:]))
    stand_ins: dict[int, Tensor] = {}
    with log, drawing_from(key):
        for done, entry in enumerate(tape.entries):
            stand_ins |= player.cut(request.cuts, done)
            before, name, log.place = len(log.graph.nodes), name_of(entry.function), entry.place
            log.function = name
            player.play(checked_call(entry))
            # What has nothing to do now, such as `sum_to_size`, may have for another layout.
            reads_layout |= len(log.graph.nodes) == before and name not in _CASTS
            reads_layout |= name == "contiguous" or "memory_format" in entry.keywords
        stand_ins |= player.cut(request.cuts, len(tape.entries))
    results: Any = [player.tensors[n] for n in tape.results]
    if request.wanted:
        grads = [
            None if grad is None else log.placeholder(n, result.new_empty(result.shape))
            for n, (result, grad) in enumerate(
                zip(results, request.grads, strict=True), len(values)
            )
        ]
        with log:
            log.is_backward, log.function = True, "backward"
            inputs = [values[n] for n in request.wanted if 0 <= n < len(values)]
            inputs += [stand_ins[n] for n in range(len(request.cuts))]
            own = results[: RESULT in request.wanted]
            results = [*gradients(results, grads, inputs, False), *own]
    return [None if result is None else log.nodes[id(result)] for result in results], reads_layout


def gradients(
    results: Sequence[Tensor], grads: Sequence[Any], inputs: list[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    used = [n for n, grad in enumerate(grads) if grad is not None and results[n].requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, given = [results[n] for n in used], [grads[n] for n in used]
    return torch.autograd.grad(outputs, inputs, given, create_graph=create_graph, allow_unused=True)
