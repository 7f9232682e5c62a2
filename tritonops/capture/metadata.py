"""What an ATen call returns, aliases and saves for backward, as found by running it on fakes."""

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge, saved_tensors_hooks

from ..compat.autograd import creation_of, hide_saved_tensor_hooks
from ..compat.dispatcher import excluding_key, schema_of
from ..compat.tensors import storage_of
from ..compiler.ir.tensors import TensorKind, TensorSpec
from ..compiler.passes.fakes import faking
from ..dispatch.cache import Bounded
from ..refusals import Unsupported
from ..runtime.plan import Values
from ..runtime.torch_state import PAUSED
from .call import ConcreteCall
from .forms import for_tracing
from .graph import AtenCall, AtenGraph, Region
from .operation import Operation, tensors_of

_serials = itertools.count()
_interned: Bounded["OutputMetadata"] = Bounded(16_384)


class ReturnKind(enum.IntEnum):
    NONE = 0
    TENSOR = 1
    LIST = 2


class Return(NamedTuple):
    """One of the values that a schema returns."""

    kind: ReturnKind
    length: int = 0  # of a list


class ResultKind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    rank: int
    requires_grad: bool


@dataclass(frozen=True)
class OutputMetadata:
    """All that holds of a call whatever its sizes. C++ reads most of these fields, by name."""

    operation: Operation
    kinds: tuple[TensorKind, ...]  # of its inputs. A random op's last two are its key
    ranks: tuple[int, ...]  # of the same
    scalar_count: int
    results: tuple[ResultKind, ...]
    returns: tuple[Return, ...]
    gets_gradient: tuple[bool, ...]  # for each input
    saves_input: tuple[bool, ...]  # for backward, when PyTorch makes the call
    saves_result: tuple[bool, ...]
    saves: bool = False  # any tensor at all, its own temporaries included
    returned_input: int | None = None  # as `x.to(x.dtype)` returns `x`
    is_view: bool = False  # of its first input
    view_creation: int | None = None  # autograd's `CreationMeta`, if it tracks the view
    writes: bool = False  # its first input
    writes_by_index: bool = False  # some of that input's elements. A policy fills this in
    updates: tuple[int, ...] = ()  # the inputs that its last results overwrite
    is_random: bool = False
    # A model's policy fills these in. The partitioner reads them all, and C++ the first three.
    is_head: bool = False  # a matmul that makes logits
    is_matmul: bool = False  # any other matmul or convolution
    widens: bool = False  # such a matmul that gives more columns, for enough rows to run by chunks
    is_lookup: bool = False  # it indexes its first input
    sums_by_index: bool = False
    reduces: bool = False
    is_pointwise: bool = False
    serial: int = field(default=-1, compare=False)  # by which C++ tells it from others

    def input_overwritten_by(self, result: int) -> int | None:
        """The position of the input whose memory a result takes."""
        returned_count = len(self.results) - len(self.updates)
        if result >= returned_count:
            return self.updates[result - returned_count]
        return 0 if self.writes else None

    def size_positions(self) -> Iterator[int]:
        """Where the results' sizes are in the flat list of layouts that `run_on_fakes` gives."""
        first = 0
        for result in self.results:
            yield from range(first, first + result.rank)
            first += 2 * result.rank + 1

    def interned(self) -> "OutputMetadata":
        if known := _interned.get(self):
            return known
        return _interned.keep(self, dataclasses.replace(self, serial=next(_serials)))

    def run_random_op(self, values: Values) -> list[Tensor]:
        """C++ makes a random op through this, so that it uses the key that was recorded."""
        count = len(self.kinds)
        with excluding_key(PAUSED, False):  # only our kernel gives that key's numbers
            return tensors_of(self.operation(values[:count], values[count:]))

    def as_region(self, literals: Sequence[float | None]) -> Region:
        """The call alone."""
        inputs = tuple(range(len(self.kinds)))
        results = tuple(range(len(inputs), len(inputs) + len(self.results)))
        graph = AtenGraph([AtenCall(self.operation, inputs, results, range(self.scalar_count))])
        differentiable = tuple(result.requires_grad for result in self.results)
        return Region(graph, self.kinds, results, differentiable, tuple(literals), self.is_random)


class UnusualAliasing(Unsupported):
    """The results share memory in some way other than as views of the first input."""


def run_on_fakes(call: ConcreteCall) -> tuple[OutputMetadata, list[int]]:
    """Its metadata and its results' layouts. It raises whatever the op raises for fake tensors.

    For each result in turn, the layouts have its sizes, its strides, and its offset into its source
    in bytes.
    """
    with faking():
        hide_saved_tensor_hooks(False)
        fakes = [spec.empty(spec.requires_grad) for spec in call.specs]
        packed = list[Tensor]()  # kept alive, so that no two storages have one address
        with saved_tensors_hooks(packed.append, lambda _: packed[0]):
            returned, results = call.on_fakes(fakes)
        returned_input, is_view = _aliasing_of(fakes, returned, results)
        _require_usual_aliasing(fakes, results, returned_input is not None, is_view)
        saved = set(map(storage_of, packed))
        reached = _nodes_behind(results)
        is_reached = [x.requires_grad and get_gradient_edge(x).node in reached for x in fakes]
        saves_input = tuple(storage_of(x) in saved for x in fakes)
        saves_result = tuple(not is_view and storage_of(x) in saved for x in results)
        creation = creation_of(results[0]) if is_view and returned_input is None else None
    keys = key_specs(results[0].device) if call.is_random and results else ()
    is_single = len(schema_of(call.operation.op).returns) == 1
    metadata = OutputMetadata(
        operation=for_tracing(call.operation, len(call.specs), bool(keys)),
        kinds=tuple(map(TensorKind.of, call.specs + keys)),
        ranks=tuple(len(spec.shape) for spec in call.specs + keys),
        scalar_count=len(call.scalars),
        results=tuple(ResultKind(x.dtype, x.device, x.ndim, x.requires_grad) for x in results),
        returns=tuple(map(_return_of, [returned] if is_single else cast(Values, returned or ()))),
        gets_gradient=tuple(is_reached) + (False,) * len(keys),
        saves_input=saves_input + (True,) * len(keys),
        saves_result=saves_result,
        saves=bool(saved),
        returned_input=returned_input,
        is_view=is_view,
        view_creation=creation,
        writes=call.writes,
        updates=call.updates,
        is_random=bool(keys),
    )
    return metadata, _layouts_of(results, is_view)


def _aliasing_of(
    inputs: Sequence[Tensor], returned: object, results: Sequence[Tensor]
) -> tuple[int | None, bool]:
    """The input that is returned as it is, and whether all results are views of the first."""
    returned_input = next((n for n, x in enumerate(inputs) if x is returned), None)
    is_view = bool(results) and {*map(storage_of, results)} == {*map(storage_of, inputs[:1])}
    return returned_input, is_view


def _require_usual_aliasing(
    inputs: Sequence[Tensor], results: Sequence[Tensor], returns_input: bool, is_view: bool
) -> None:
    storages = set(map(storage_of, results))
    aliases_input = not is_view and not storages.isdisjoint(map(storage_of, inputs))
    lacks_history = any(x.requires_grad and x.grad_fn is None for x in results)
    if not returns_input and (aliases_input or lacks_history):
        raise UnusualAliasing
    if not is_view and len(storages) < len(results):
        raise UnusualAliasing


def _layouts_of(results: Sequence[Tensor], is_view: bool) -> list[int]:
    layouts = list[int]()
    for x in results:
        offset = cast(int, x.storage_offset()) * x.itemsize if is_view else 0
        layouts += [*x.shape, *x.stride(), offset]
    return layouts


def key_specs(device: torch.device) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(torch.int64, own, (), ()) for own in (device, torch.device("cpu")))


def _return_of(returned: object) -> Return:
    if isinstance(returned, list | tuple):
        return Return(ReturnKind.LIST, len(returned))
    return Return(ReturnKind.NONE if returned is None else ReturnKind.TENSOR)


def _nodes_behind(results: Sequence[Tensor]) -> set[Node]:
    reached, pending = set[Node](), [x.grad_fn for x in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in reached:
            reached.add(node)
            pending += [below for below, _ in node.next_functions]
    return reached
