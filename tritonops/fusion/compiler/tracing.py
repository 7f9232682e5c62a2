"""From a tape to a program, for its results or for their gradients.

The tape is played on fake tensors, with a marker for each number that is an input. Where PyTorch
does more with a number than pass it on, the trace is *pinned* to that number's value.
"""

import contextlib
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ...planning.refusals import REFUSED, Unsupported
from ...runtime.plan import Values
from ...runtime.torch_state import is_composite, unobserved
from ..capture.fakes import Example, faking
from ..capture.recording import name_of
from ..capture.tape import Player, Tape
from .lowering import Lowering, NotPointwise, WritesArgument, decompositions
from .program import Extent, Load, Program, Result
from .sums import gather_sums

aten = torch.ops.aten
# Whether these do anything depends on dtypes alone.
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool"}
_CASTS |= {"dropout", "__pos__"}


class Request(NamedTuple):
    tape: Tape
    values: Values  # with an `Example` for each tensor
    grads: tuple[Example | None, ...] = ()  # of its results
    wanted: tuple[int, ...] = ()  # the inputs whose gradients to trace instead of its results


@dataclass(frozen=True)
class Trace:
    """The program's arguments are the request's `values`, and then its `grads`."""

    program: Program
    reads_layout: bool  # it holds for these shapes and strides only
    pinned: frozenset[int]  # and for these numbers' present values
    graph: fx.Graph
    markers: Mapping[float, int]

    def require_accepted(self, values: Values) -> None:
        """Have PyTorch check dtypes and numbers' ranges, which it does not for fake tensors."""

        def real(value: Any) -> Any:
            if isinstance(value, fx.Node):
                example = value.meta["val"]
                return torch.ones((1,) * example.ndim, dtype=example.dtype, device="cpu")
            if type(value) in (int, float) and value in self.markers:
                return values[self.markers[value]]
            return torch.device("cpu") if isinstance(value, torch.device) else value

        with unobserved():
            for node in self.graph.nodes:
                if getattr(node.target, "namespace", None) == "aten" and not node.target.is_view:
                    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), real)
                    try:
                        node.target(*args, **kwargs)
                    except Exception:
                        raise Unsupported(REFUSED) from None


def trace(name: str, request: Request, pinned: Collection[int]) -> Trace:
    numbers = range(len(request.tape.kinds), len(request.values))
    free = [n for n in numbers if n not in pinned]
    found = _for_all_values(name, request, free) if free else None
    if found is None:
        found = _trace(name, request, {})
        free = [*_free_among(name, request, free)]
        found = (free and _for_all_values(name, request, free)) or found
    pinned = frozenset(numbers).difference(found.markers.values())
    program = replace(found.program, inlines=not pinned and not found.reads_layout)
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
        first = _trace(name, request, markers(False))
        # One that is never loaded was rounded, or branched on.
        is_loaded = {*map(Load, free)}.issubset(first.program.steps)
        if is_loaded and first.program == _trace(name, request, markers(True)).program:
            return first
    return None


def _trace(name: str, request: Request, markers: Mapping[float, int]) -> Trace:
    values = [*request.values, *request.grads]
    for marker, position in markers.items():
        values[position] = marker
    graph, lowering = fx.Graph(), Lowering(markers, takes_sizes=True)
    try:
        outputs, reads_layout = _play(graph, request, values)
    except Exception:
        raise Unsupported(REFUSED) from None
    outputs = gather_sums(graph, outputs) if request.wanted else outputs
    for node in graph.find_nodes(op="placeholder"):
        lowering.argument(node, node.meta["position"])
    try:
        lowering.lower(node for node in graph.nodes if node.op != "placeholder")
        results: Any = tuple(n and Result(lowering.read(n), n.meta["val"].device) for n in outputs)
    except NotPointwise as error:
        if request.wanted:
            raise Unsupported(f"{error} in the derivative") from None
        is_write = isinstance(error, WritesArgument)
        hint = "use out=" if is_write else "only pointwise ops and casts fuse"
        raise RuntimeError(f"{name} cannot be fused: it calls {error}: {hint}") from None
    reads_layout |= Extent in map(type, lowering.steps)
    return Trace(Program((*lowering.steps,), results), reads_layout, frozenset(), graph, markers)


def _play(graph: fx.Graph, request: Request, values: list[Any]) -> tuple[list[Any], bool]:
    """The nodes that are asked for, and whether the graph holds for these layouts only."""
    tape, log, count = request.tape, _Log(graph), len(request.tape.kinds)
    # Ops skip empty tensors.
    reads_layout = any(0 in example.shape for example in values[:count])
    with faking():
        for n, value in enumerate(values):
            if isinstance(value, Example):
                values[n] = value.empty(n < count and tape.kinds[n].requires_grad)
                log.bind(graph.placeholder(f"value{n}"), values[n]).meta["position"] = n
        player = Player(iter(values[:count]), tape.given, iter(values[count:]))
        with log:
            for entry in tape.entries:
                before, name = len(graph.nodes), name_of(entry.function)
                player.play(entry)
                # What has nothing to do now, such as `sum_to_size`, may have for another layout.
                reads_layout |= len(graph.nodes) == before and name not in _CASTS
                reads_layout |= name == "contiguous" or "memory_format" in entry.keywords
            results: Any = [player.tensors[n] for n in tape.results]
            if request.wanted:
                log.is_backward, grads = True, values[len(request.values) :]
                results = gradients(results, grads, [values[n] for n in request.wanted], False)
    return [None if result is None else log.nodes[id(result)] for result in results], reads_layout


class _Log(TorchDispatchMode):
    """Builds a graph of ATen calls. `make_fx` would patch `nn.Module` for all threads meanwhile."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.graph, self.nodes, self.is_backward = graph, dict[int, fx.Node](), False

    def bind(self, node: fx.Node, value: Any) -> fx.Node:
        node.meta.update(val=value, is_backward=self.is_backward)
        if isinstance(value, Tensor):
            self.nodes[id(value)] = node
        else:
            for n, item in enumerate(value or ()):
                self.bind(self.graph.call_function(operator.getitem, (node, n)), item)
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in decompositions() or (func.namespace == "aten" and is_composite(func)):
            with self:
                return decompositions().get(func, func.decompose)(*args, **kwargs)
        result = func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # what `torch.tensor` makes
            with unobserved():
                func, args = aten.full.default, ([*args[0].shape], args[0].flatten().tolist()[0])
        if func.namespace != "prim":
            args, kwargs = pytree.tree_map_only(Tensor, lambda t: self.nodes[id(t)], (args, kwargs))
            self.bind(self.graph.call_function(func, args, kwargs), result)
        return result


def gradients(
    results: Sequence[Tensor], grads: Sequence[Any], inputs: list[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    used = [n for n, grad in enumerate(grads) if grad is not None and results[n].requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, given = [results[n] for n in used], [grads[n] for n in used]
    return torch.autograd.grad(outputs, inputs, given, create_graph=create_graph, allow_unused=True)
