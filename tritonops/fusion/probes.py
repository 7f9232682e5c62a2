"""Checks, on a few CPU elements, that this PyTorch behaves as the recorder assumes.

The recorder swaps a live tensor's vtable, sets write hooks on storages and rewires autograd's
edges. A later PyTorch could compile all that and give stale values. Nothing here traces or
compiles, and no backward pass runs, since after one the process could not fork.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType

import torch
from torch import Tensor

from ..capture.call_info import Action, CallInfo, TracedCall, at_any_size
from ..capture.metadata import OutputMetadata, ResultKind, Return, ReturnKind
from ..capture.recorded import RecordedGraph
from ..compat.dispatcher import excluding_key
from ..compiler.ir.tensors import TensorKind
from ..runtime.torch_state import PAUSED, RECORDER, unobserved
from ..sizes.formula import SizeFormula
from .builder import ProgramBuilder
from .policies.base import Policy
from .program import Program
from .regions.cache import RegionCache, unless_a_size

VALUES, NEGATED = [1.0, 2.0], [-1.0, -2.0]
Probe = Callable[[], bool]

# Each must compute a lazy tensor.
_READS: dict[str, Callable[[Tensor], object]] = {
    "data_ptr": Tensor.data_ptr,
    "untyped_storage": Tensor.untyped_storage,
    "data": lambda x: x.data,
    "tolist": Tensor.tolist,
    "an op": Tensor.clone,
}
# Each must run the deferred calls that read a tensor, though it is given another alias of it.
_WRITES: dict[str, Callable[[Tensor], object]] = {
    "data_ptr": Tensor.data_ptr,
    "an op": Tensor.zero_,
    "freeing the storage": lambda x: x.untyped_storage().resize_(0),
}


class _DefersNegation(Policy):
    """And has PyTorch make it when it is wanted. It uses no fake tensor, whose import is slow."""

    def decide_early(self, traced: TracedCall) -> CallInfo:
        if traced.call.name != "neg":
            return at_any_size(Action.RUN)
        (x,) = traced.call.specs
        metadata = OutputMetadata(
            operation=traced.call.operation,
            kinds=(TensorKind.of(x),),
            ranks=(1,),
            scalar_count=0,
            results=(ResultKind(x.dtype, x.device, 1, x.requires_grad),),
            returns=(Return(ReturnKind.TENSOR),),
            gets_gradient=(x.requires_grad,),
            saves_input=(False,),
            saves_result=(False,),
        )
        layouts = SizeFormula.only_for(traced.call.values, [len(VALUES), 1, 0])
        return self.decide(traced, metadata, layouts)

    def decide(
        self, traced: TracedCall, metadata: OutputMetadata, layouts: SizeFormula
    ) -> CallInfo:
        return traced.deferred(metadata, layouts)

    def program_of(self, graph: RecordedGraph, requested: Sequence[int], reader: str) -> Program:
        builder = ProgramBuilder(graph, RegionCache("probe", unless_a_size))
        builder.add_eager(builder.pending(builder.wanted))
        return builder.finish()


class _Probes:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.site = module.Site(module.Policy(_DefersNegation(), False, "cpu"), False, [])

    def __iter__(self) -> Iterator[tuple[str, Probe]]:
        """Each with what we rely on."""
        for name, read in _READS.items():
            yield f"a lazy tensor is computed for {name}", functools.partial(self._sees_read, read)
        for name, write in _WRITES.items():
            probe = functools.partial(self._sees_write, write)
            yield f"a storage reports {name}, through any alias", probe
        yield "a tensor's autograd node can be replaced", self._replaces_a_node
        yield "an autograd node's edges can be rewired", self._rewires_edges

    def _deferring(self) -> AbstractContextManager[None]:
        return self.module.Block(self.site, None, True)  # type: ignore[no-any-return]

    def _sees_read(self, read: Callable[[Tensor], object]) -> bool:
        x = _input()
        with self._deferring():
            y = x.neg()
            was_lazy = self.module.is_lazy(y)
            read(y)
            return was_lazy and not self.module.is_lazy(y) and y.tolist() == NEGATED

    def _sees_write(self, write: Callable[[Tensor], object]) -> bool:
        x = _input()
        alias = x.data
        with self._deferring():
            y = x.neg()
            was_lazy = self.module.is_lazy(y)
            with excluding_key(RECORDER, True):  # as in a thread that does not record
                write(alias)
            has_run = was_lazy and not self.module.is_lazy(y) and y.tolist() == NEGATED
            del y  # or the block's end would compute it, perhaps from memory that has been freed
        return has_run

    def _replaces_a_node(self) -> bool:
        x = _input().requires_grad_()
        with self._deferring():
            y = x.neg()
        return y.grad_fn is not None and _gradient_below(y.grad_fn) == NEGATED

    def _rewires_edges(self) -> bool:
        x = _input().requires_grad_()
        with self._deferring():
            y = x.neg()
            node = y.grad_fn  # which must go on leading to `x`, now that we hold it
        return node is not None and y.grad_fn is node and _gradient_below(node) == NEGATED


def _input() -> Tensor:
    return torch.tensor(VALUES, dtype=torch.float32, device="cpu")


def _gradient_below(node: torch.autograd.graph.Node) -> list[float]:
    """What a chain of nodes passes on to its leaf."""
    gradient = _input()
    while not hasattr(node, "variable"):
        gradient = node(gradient)  # type: ignore[operator]
        below = node.next_functions[0][0]
        assert below is not None
        node = below
    return gradient.tolist()


def _by_pytorch_alone(probe: Probe) -> bool:
    """The switch may be on, and is neither to launch its calls nor to count them."""
    with unobserved(hides_modes=False), excluding_key(PAUSED, True), torch.enable_grad():
        return probe()


def broken_reliance(module: ModuleType) -> str | None:
    """The first thing that we rely on, and that does not hold."""
    for reliance, probe in _Probes(module):
        try:
            holds = module.in_pristine_state(functools.partial(_by_pytorch_alone, probe))
        except Exception as error:
            return f"{reliance} ({type(error).__name__}: {error})"
        if not holds:
            return reliance
    return None
