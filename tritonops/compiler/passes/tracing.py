"""From a region of ATen calls to the IR, for its results or for their gradients.

The region is run on fake tensors, with symbols for their sizes, and with a marker for each scalar
that is an input. Where PyTorch does more with a scalar than pass it on, the trace is *pinned* to
that scalar's value.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, fx

from ... import progress
from ...compat.dispatcher import OpOverload
from ...ops.publish import op_of
from ...refusals import REFUSED, Unsupported
from ...runtime.plan import Values
from ...runtime.torch_state import unobserved
from ...sizes.formula import SizeFormula
from ...sizes.symbols import Symbols, example_size
from ...strides import dimension_order
from ..ir.graph import Graph, Load
from ..ir.tensors import TensorKind
from .fakes import faking
from .log import Log
from .lowering import Lowering, NotFusable

RESULT = -1  # at the end of `wanted`, each asks for one of the results too


class NoKernel(Unsupported):
    """The text is the op that no kernel could hold."""


class Traceable(Protocol):
    """What a trace needs of a `Region`. See capture/graph.py."""

    @property
    def kinds(self) -> Sequence[TensorKind]: ...
    @property
    def results(self) -> Sequence[int]: ...
    def run(
        self,
        values: Values,
        substitutes: Mapping[int, Callable[[Tensor], Tensor]],
        before_call: Callable[[str], None],
    ) -> list[Tensor]: ...


class Request(NamedTuple):
    region: Traceable
    values: Values  # with a spec for each tensor
    grads: Values = ()  # for each result, None if it has no gradient
    # The tensors whose gradients to trace: inputs, and then results, at which gradients stop.
    wanted: tuple[int, ...] = ()
    is_checked: bool = False  # so it is refused if PyTorch's real kernels would raise


@dataclass(frozen=True)
class Trace:
    """The graph's arguments: the request's `values` and `grads`, and then sizes."""

    graph: Graph
    sizes: SizeFormula | None  # None if it holds wherever the same dimensions broadcast
    pinned: frozenset[int] = frozenset()  # it holds for these scalars' present values only

    def sizes_for(self, values: Values) -> Values | None:
        """None if it does not hold for them."""
        return self.sizes(values) if self.sizes else ()


def _require_accepted(aten_graph: fx.Graph) -> None:
    """Have PyTorch check dtypes and scalars' ranges, which it does not for fake tensors."""

    def real(value: fx.node.Argument) -> fx.node.Argument:
        if isinstance(value, fx.Node):
            if not isinstance(example := value.meta["val"], Tensor):
                return example_size(example)
            return torch.ones((1,) * example.ndim, dtype=example.dtype, device="cpu")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    with unobserved():
        for node in aten_graph.nodes:
            if isinstance(node.target, OpOverload) and _takes_no_size(node.target):
                args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), real)
                try:
                    node.target(*args, **kwargs)
                except Exception:
                    raise Unsupported(REFUSED) from None


def _takes_no_size(op: OpOverload) -> bool:
    is_fill = any(word in op.name() for word in ("fill", "_like", "scalar_tensor"))
    return op.namespace == "aten" and (is_fill or op_of(op) is not None)


def trace(name: str, request: Request, pinned: Collection[int]) -> Trace:
    """The most general one there is. Most regions take no scalar, and are traced once."""
    scalars = list(range(len(request.region.kinds), len(request.values)))
    floats = [n for n in scalars if type(request.values[n]) is float]
    general = None if floats else _for_all_sizes(name, request, {})
    if general and (general.sizes or not scalars):
        return general
    plain = trace_once(name, request, {})
    if plain.sizes:  # then an integer may be a size, which no marker can stand for
        scalars = floats
    free = [n for n in scalars if n not in pinned]
    best = _for_all_values(name, request, free) if free else plain
    if best is None:
        free = list(_free_among(name, request, free))
        best = _for_all_values(name, request, free) if free else None
        best, free = (best, free) if best else (plain, [])
    pinned = frozenset(scalars).difference(free)
    if not best.sizes:
        general = best
    elif floats:
        general = _for_all_sizes(name, request, _markers(request, free))
    best = general or best  # and without symbols it holds for these layouts alone
    graph = replace(best.graph, inlines=general is not None and not pinned)
    return replace(best, graph=graph, pinned=pinned)


def _for_all_sizes(name: str, request: Request, markers: Mapping[float, int]) -> Trace | None:
    """None if it fails, as some of PyTorch's ops take no symbols."""
    with contextlib.suppress(Unsupported):
        return trace_once(name, request, markers, Symbols(request.values))
    return None


def _free_among(name: str, request: Request, doubtful: Sequence[int]) -> Iterator[int]:
    """By bisection, of scalars that are not all free."""
    middle = len(doubtful) // 2
    for half in (doubtful[:middle], doubtful[middle:]) if middle else ():
        is_free = _for_all_values(name, request, half)
        yield from half if is_free else _free_among(name, request, half)


def _markers(request: Request, free: Sequence[int], is_moved: bool = False) -> dict[float, int]:
    """They lie in ranges that suit every op, and are like no constant that anyone would write."""
    steps = {n: 2 * place + is_moved for place, n in enumerate(free)}
    return {
        41 + step if type(request.values[n]) is int else 0.3711930542871649 + step / 65537: n
        for n, step in steps.items()
    }


def _for_all_values(name: str, request: Request, free: Sequence[int]) -> Trace | None:
    """A constant that PyTorch works out from a scalar shows by moving with its marker."""
    with contextlib.suppress(Unsupported):
        first = trace_once(name, request, _markers(request, free))
        # One that is never loaded was rounded, or branched on.
        if all(Load(n) in first.graph.nodes for n in free):
            moved = trace_once(name, request, _markers(request, free, is_moved=True))
            return first if first.graph == moved.graph else None
    return None


@progress.waiting()
def trace_once(
    name: str, request: Request, markers: Mapping[float, int], symbols: Symbols | None = None
) -> Trace:
    """The `symbols` are for the request's values. They record guards even if it is refused."""
    progress.count("traces")
    marked = {n: marker for marker, n in markers.items()}
    given = symbols.values if symbols else request.values
    values = tuple(marked.get(n, value) for n, value in enumerate(given))
    log = Log(first_size=len(values) + len(request.grads))
    try:
        with faking():
            outputs = _run(log, request, values)
    except Exception:
        raise Unsupported(REFUSED) from None
    log.merge_equal_sizes()
    graph = _lowered(Lowering(name, markers), log.graph, outputs, request)
    if request.is_checked:
        _require_accepted(log.graph)
    if request.wanted:
        count = len(outputs) - len(request.region.results)
        recomputed = tuple(graph.result_nodes[-len(request.region.results) :])
        graph = replace(graph, results=graph.results[:count], recomputed=recomputed)
    if graph.is_pointwise:
        if log.sizes:  # which a pointwise graph has no arguments for
            raise Unsupported("a size in a pointwise graph")
        return Trace(graph, None)
    pairs = zip(graph.results, outputs, strict=False)
    results = [x._replace(order=_order_of(node)) if x and node else None for x, node in pairs]
    if symbols:
        sizes = symbols.formula([node.meta["val"] for node in log.sizes.values()])
    else:
        sizes = SizeFormula.only_for(request.values)
    return Trace(replace(graph, results=tuple(results)), sizes)


def _lowered(
    lowering: Lowering, aten_graph: fx.Graph, outputs: Sequence[fx.Node | None], request: Request
) -> Graph:
    for node in aten_graph.find_nodes(op="placeholder"):
        if node.users or node.meta["position"] < len(request.values) or node in outputs:
            lowering.argument(node, node.meta["position"])
    try:
        lowering.lower(node for node in aten_graph.nodes if node.op != "placeholder")
        return lowering.graph([lowering.result(node) if node else None for node in outputs])
    except NotFusable as error:
        raise NoKernel(f"{error} in the derivative" if request.wanted else str(error)) from None


def _order_of(node: fx.Node) -> tuple[int, ...]:
    """Of its value's dimensions in memory."""
    example = node.meta["val"]
    shape, strides = (list(map(example_size, x)) for x in (example.shape, example.stride()))
    return dimension_order(shape, strides)


def _run(log: Log, request: Request, values: Values) -> list[fx.Node | None]:
    """The nodes that are asked for. After any gradients come the results."""
    region, count = request.region, len(request.region.kinds)
    inputs = [values[n].empty(kind.requires_grad) for n, kind in enumerate(region.kinds)]
    for n, input in enumerate(inputs):
        log.placeholder(n, input)
    stops = {n - count: _as_leaf for n in request.wanted if n >= count}
    with log:
        name_call = functools.partial(setattr, log, "function")
        results = region.run((*inputs, *values[count:]), stops, name_call)
    if not request.wanted:
        return [log.nodes[id(result)] for result in results]
    grads: list[Tensor | None] = []
    for n, (result, has_gradient) in enumerate(zip(results, request.grads, strict=True)):
        grads.append(result.new_empty(result.shape) if has_gradient else None)
        if has_gradient:
            log.placeholder(len(values) + n, grads[-1])
    wanted = [inputs[n] for n in request.wanted if 0 <= n < count]
    wanted += [results[n] for n in stops]
    with log:
        log.is_backward, log.function = True, "backward"
        outputs = list(gradients(results, grads, wanted, create_graph=False))
    outputs += results[: request.wanted.count(RESULT)]
    return [None if x is None else log.nodes[id(x)] for x in outputs + results]


def _as_leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def gradients(
    results: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    create_graph: bool,
) -> Sequence[Tensor | None]:
    pairs = zip(results, grads, strict=False)
    used = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, given = zip(*used, strict=True)
    return torch.autograd.grad(outputs, inputs, given, create_graph=create_graph, allow_unused=True)
