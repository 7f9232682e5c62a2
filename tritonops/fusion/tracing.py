"""Trace a user's function, or its gradients, into a program."""

import functools
import os
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..launcher.call import Unsupported
from ..launcher.plan import Values
from ..launcher.user_function import UserFunction
from .lowering import Lowering, NotPointwise, WritesArgument, decompositions
from .program import Program, Result
from .variables import Formula, Variable, Variables

_READS_DATA = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"}
_READS_DATA |= {"__array__", "__bool__", "__complex__", "__float__", "__index__", "__int__"}
# Facts that a trace is filed under anyway. Any other answer makes it hold for one layout only.
_HARMLESS = {"dim", "ndim", "dtype", "device", "is_cpu", "is_cuda", "is_nested", "layout"}
_HARMLESS |= {"is_complex", "is_floating_point", "result_type", "promote_types"}


class Example(NamedTuple):
    """Stands for a tensor."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Request(NamedTuple):
    function: Callable[..., Any]
    args: Values
    autocast: tuple[str, torch.dtype] | None
    grads: Values = ()  # of its results, some of which may be None
    wanted: tuple[int, ...] = ()  # the arguments whose gradients to trace instead of its results


@dataclass(frozen=True)
class Trace:
    """The program's arguments are the request's `args` and `grads`, and then the `formulas`."""

    program: Program
    structure: pytree.TreeSpec
    formulas: tuple[Formula, ...]
    reads_layout: bool
    pinned: frozenset[int]  # the float arguments for whose present values alone it holds


class _Watch(TorchFunctionMode):
    """Sees what a graph would freeze without a word."""

    def __init__(self, name: str, variables: Variables) -> None:
        super().__init__()
        self.name, self.variables, self.reads_layout = name, variables, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _READS_DATA:
            raise self.refusal(f"{name} reads a tensor's data. For a branch, use torch.where")
        args, kwargs = pytree.tree_map(self.unwrap, (args, kwargs or {}))
        result = func(*args, **kwargs)
        answers = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        self.reads_layout |= name not in _HARMLESS and not all(map(torch.is_tensor, answers))
        self.reads_layout |= name == "contiguous" or "memory_format" in kwargs  # may do nothing
        return result

    def unwrap(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, torch._subclasses.FakeTensor):
            raise self.refusal("it uses a captured tensor. Pass the tensor as an argument")
        return self.variables.marker(value) if type(value) is Variable else value

    def refusal(self, reason: str) -> RuntimeError:
        libraries = (torch.__path__[0], __file__.removesuffix("tracing.py"))
        frame = [f for f in traceback.extract_stack() if not f.filename.startswith(libraries)][-1]
        place = f"{frame.filename}, line {frame.lineno} ({frame.line}): " if frame.line else ""
        return RuntimeError(f"{self.name} cannot be fused: {place}{reason}")


def trace(name: str, request: Request, pinned: Collection[int]) -> Trace:
    return _tracer(os.getpid()).submit(_trace_and_pin, name, request, pinned).result()


@functools.cache
def _tracer(_process: int) -> ThreadPoolExecutor:
    """A thread of its own has none of the caller's modes, hooks, autocast or inference mode.

    It must live on: torch 2.11 may keep a pointer into the first thread that fakes a tensor.
    """
    return ThreadPoolExecutor(1, "tritonops-tracer")


def _trace_and_pin(name: str, request: Request, pinned: Collection[int]) -> Trace:
    """Pins more of the float arguments until the program is right for all values of the others."""
    floats = {n for n, arg in enumerate(request.args) if type(arg) is float}
    free = floats.difference(pinned)
    try:
        found = _trace(name, request, free, None)
        # PyTorch may work out one constant from another. Then it moves with the marker.
        more = found.pinned or {
            n for n in free if _trace(name, request, free, n).program != found.program
        }
    except Exception:
        if not free:
            raise
        more = free  # the function's own error will come again
    if more:
        return _trace_and_pin(name, request, {*pinned, *more})
    is_special = found.reads_layout or free != floats or int in map(type, request.args)
    program = replace(found.program, inlines=not is_special)
    return replace(found, program=program, pinned=frozenset(pinned))


def _trace(name: str, request: Request, free: Collection[int], moved: int | None) -> Trace:
    from torch.fx.experimental.proxy_tensor import make_fx  # which takes a second

    values, count = (*request.args, *request.grads), len(request.args)
    positions = [n for n, value in enumerate(values) if isinstance(value, Example)]
    watch, structures = _Watch(name, Variables(request.args, moved)), []

    def run(*tensors: Tensor) -> list[Any]:
        given = dict(zip(positions, tensors, strict=True))
        known = [given.get(n, value) for n, value in enumerate(values)]
        device, dtype = request.autocast or (tensors[0].device.type, None)
        with torch.autocast(device, dtype, enabled=dtype is not None), watch:
            returned = request.function(*watch.variables.stand_ins(known[:count], free))
            results, structure = pytree.tree_flatten(returned)
            if not results or not all(map(torch.is_tensor, map(watch.unwrap, results))):
                raise TypeError(f"{name} must return tensors to be fused, got {type(returned)}")
        structures.append(structure)
        if not request.wanted:
            return results
        _require_builtin_derivatives(results)
        return [*gradients(results, known[count:], [known[n] for n in request.wanted], False)]

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [values[n].empty().requires_grad_(n in request.wanted) for n in positions]
    graph: Any = make_fx(run, decompositions(), tracing_mode="fake")(*fakes).graph
    constants = pytree.tree_leaves([(node.args, dict(node.kwargs)) for node in graph.nodes])
    watch.variables.pin_lost({constant for constant in constants if type(constant) is float})
    shift = len(values)
    lowering = Lowering({marker: shift + n for marker, n in watch.variables.markers.items()})
    for node, position in zip(graph.find_nodes(op="placeholder"), positions, strict=True):
        lowering.argument(node, position)
        if position >= count:
            lowering.gradients.add(node)
    try:
        lowering.lower(node for node in graph.nodes if node.op not in ("placeholder", "output"))
        results = tuple(
            node and Result(lowering.read(node), node.meta["val"].device)
            for node in graph.output_node().args[0]
        )
    except NotPointwise as error:
        if request.wanted:
            raise Unsupported(f"{error} in the derivative") from None
        hint = (
            "use out=" if isinstance(error, WritesArgument) else "only pointwise ops and casts fuse"
        )
        raise RuntimeError(f"{name} cannot be fused: it calls {error}: {hint}") from None
    return Trace(
        Program((*lowering.steps,), results),
        structures[0],
        tuple(variable.formula for variable in watch.variables.used),
        watch.reads_layout or not all(fake.numel() for fake in fakes),  # ops skip empty tensors
        frozenset(watch.variables.pinned),
    )


def _require_builtin_derivatives(results: list[Tensor]) -> None:
    """Lowering drops the sums in a derivative, which is right only for those of broadcasting."""
    pending: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
            if is_python and not isinstance(getattr(node, "user", None), UserFunction):
                raise Unsupported("a derivative written in Python")
            seen.add(node)
            pending += [following for following, _ in node.next_functions]


def gradients(
    results: Sequence[Tensor], grads: Sequence[Any], inputs: list[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    used = [n for n, grad in enumerate(grads) if grad is not None and results[n].requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, given = [results[n] for n in used], [grads[n] for n in used]
    return torch.autograd.grad(outputs, inputs, given, create_graph=create_graph, allow_unused=True)
