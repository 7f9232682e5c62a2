"""What an ATen call gives, aliases and saves, and whether a kernel could hold it. Fakes say."""

import dataclasses
import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge, saved_tensors_hooks

from ..compat.autograd import creation_of, hide_saved_tensor_hooks
from ..compat.dispatcher import OpOverload, schema_of
from ..compat.tensors import storage_of
from ..compiler.ir.graph import Graph
from ..compiler.ir.tensors import TensorSpec
from ..compiler.passes.fakes import faking
from ..compiler.passes.tape import Argument, Entry, Kind, State, Tape, tensors_of
from ..compiler.passes.tracing import Request, trace_once
from ..dispatch.cache import Bounded
from ..dispatch.guards import guard_of
from ..refusals import Unsupported
from ..runtime.plan import Values
from .forms import form_of, updated_by

_serials = itertools.count()
_known: Bounded["OutputMetadata"] = Bounded(16_384)
_graphs: Bounded[Graph | tuple[type[Unsupported], str]] = Bounded(16_384)


class Call(NamedTuple):
    """One call, with its arguments as on a tape. `values` are its tensors' specs, then scalars."""

    op: OpOverload
    arguments: tuple[Argument, ...]
    state: State
    specs: tuple[TensorSpec, ...]
    scalars: Values

    @classmethod
    def of(cls, op: OpOverload, given: Sequence[object], state: State) -> "Call":
        """From each of the schema's arguments. A constant may come in a tuple of its own."""
        specs, scalars = list[TensorSpec](), list[float]()

        def encoded(value: object) -> Argument:
            if isinstance(value, TensorSpec):
                specs.append(value)
                return len(specs) - 1
            if type(value) is int or type(value) is float:
                scalars.append(value)
                return type(value)
            if isinstance(value, list):
                return list, *map(encoded, value)
            return None, value[0] if isinstance(value, tuple) else value

        return cls(op, tuple(map(encoded, given)), state, tuple(specs), tuple(scalars))

    @property
    def name(self) -> str:
        return str(schema_of(self.op).name).rpartition("::")[2]

    @property
    def writes(self) -> bool:
        return bool(schema_of(self.op).is_mutable)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def updates(self) -> tuple[int, ...]:
        """The inputs that it writes with no word in its schema, and no change of version."""
        names = (argument.name for argument in schema_of(self.op).arguments)
        given = dict(zip(names, self.arguments, strict=True))
        return tuple(x for name in updated_by(self.op, given) if isinstance(x := given[name], int))

    def played(self, fakes: Sequence[Tensor], scalars: Values) -> tuple[object, list[Tensor]]:
        """What PyTorch's own op returns, and its results, which end in the inputs' updates."""
        returned = self.entry(is_traced=False)(fakes, iter(scalars))
        return returned, tensors_of(returned) + [fakes[n].detach().clone() for n in self.updates]

    def entry(self, is_traced: bool) -> Entry:
        has_key = is_traced and self.is_random
        function = form_of(self.op, self.writes, has_key, is_traced)
        keys = (len(self.specs), len(self.specs) + 1) if has_key else ()
        keywords = tuple(x.name for x in schema_of(self.op).arguments if x.kwarg_only)
        literals = (None,) * len(self.scalars)
        return Entry(self.name, function, keys + self.arguments, keywords, self.state, literals)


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
    """All that holds of a call for many sizes. csrc/lessons.h reads its fields."""

    op: OpOverload
    entry: Entry  # if it draws, its last two tensors are the key
    kinds: tuple[Kind, ...]
    ranks: tuple[int, ...]
    results: tuple[ResultKind, ...]
    returns: tuple[Return, ...]
    returned_input: int | None  # that it returns as it is
    is_view: bool  # of its first input
    view_creation: int | None  # autograd's `CreationMeta`, if it tracks the view
    writes: bool  # its first input
    updates: tuple[int, ...]  # the inputs that its last results overwrite
    is_random: bool
    gets_gradient: tuple[bool, ...]  # for each input, whether a gradient does
    saves_input: tuple[bool, ...]  # for backward, when PyTorch runs it
    saves_result: tuple[bool, ...]
    saves: bool  # anything at all
    is_head: bool = False  # a matmul that makes logits
    is_matmul: bool = False  # any other
    is_lookup: bool = False  # in its first input
    sums_by_index: bool = False
    reduces: bool = False
    is_pointwise: bool = False
    serial: int = field(default=-1, compare=False)

    def overwritten_by(self, result: int) -> int | None:
        """The place of the input whose memory a result takes."""
        place = result - len(self.results) + len(self.updates)
        return self.updates[place] if place >= 0 else 0 if self.writes else None

    def interned(self) -> "OutputMetadata":
        return _known.get(self) or _known.keep(
            self, dataclasses.replace(self, serial=next(_serials))
        )

    def play(self, values: Values) -> list[Tensor]:
        return tensors_of(self.entry(values[: len(self.kinds)], iter(values[len(self.kinds) :])))


class Aliases(Unsupported):
    """Its results share memory with its inputs in some way other than as views of the first."""


def metadata_of(call: Call) -> tuple[OutputMetadata, list[int]]:
    """And its results' layouts. It raises whatever fake tensors do."""
    with faking():
        hide_saved_tensor_hooks(False)
        fakes = [spec.empty(spec.requires_grad) for spec in call.specs]
        kept: list[Tensor] = []  # so that no two storages have one address
        with saved_tensors_hooks(kept.append, lambda _: kept[0]):
            returned, results = call.played(fakes, call.scalars)
        saved = {*map(storage_of, kept)}
        storages = list(map(storage_of, fakes))
        same = next((n for n, fake in enumerate(fakes) if fake is returned), None)
        shared = [storage_of(x) in storages for x in results]
        is_view = bool(results) and {*map(storage_of, results)} == {*storages[:1]}
        is_untracked = any(x.requires_grad and x.grad_fn is None for x in results)
        if same is None and ((any(shared) and not is_view) or is_untracked):
            raise Aliases
        if not is_view and len({*map(storage_of, results)}) < len(results):
            raise Aliases
        reached = _leaves_behind([x.grad_fn for x in results if x.grad_fn])
        gets_gradient = [x.requires_grad and get_gradient_edge(x).node in reached for x in fakes]
        saves_result = tuple(not is_view and storage_of(x) in saved for x in results)
        creation = creation_of(results[0]) if is_view and same is None else None
    keys = key_specs(results[0].device) if call.is_random and results else ()
    specs, is_single = call.specs + keys, len(schema_of(call.op).returns) == 1
    metadata = OutputMetadata(
        call.op,
        call.entry(is_traced=bool(results)),
        tuple(map(Kind.of, specs)),
        tuple(len(spec.shape) for spec in specs),
        tuple(ResultKind(x.dtype, x.device, x.ndim, x.requires_grad) for x in results),
        tuple(map(_length, [returned] if is_single else cast(Values, returned or ()))),
        same,
        is_view,
        creation,
        call.writes,
        call.updates,
        bool(keys),
        (*gets_gradient, *[False] * len(keys)),
        (*(storage in saved for storage in storages), *[True] * len(keys)),
        saves_result,
        bool(saved),
    )
    return metadata, layouts_of(results, is_view)


def layouts_of(results: Sequence[Tensor], is_view: bool) -> list[int]:
    """Each one's sizes and strides, and how many bytes into its source a view begins."""
    return [
        cast(int, number)
        for x in results
        for number in (*x.shape, *x.stride(), x.storage_offset() * x.itemsize * int(is_view))
    ]


def key_specs(device: torch.device) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(torch.int64, place, (), ()) for place in (device, torch.device("cpu")))


def _length(returned: object) -> Return:
    if isinstance(returned, list | tuple):
        return Return(ReturnKind.LIST, len(returned))
    return Return(ReturnKind.NONE if returned is None else ReturnKind.TENSOR)


def _leaves_behind(nodes: list[Node]) -> set[Node]:
    reached = set[Node]()
    while nodes:
        if (node := nodes.pop()) not in reached:
            reached.add(node)
            nodes += [below for below, _ in node.next_functions if below]
    return reached


def graph_of(metadata: OutputMetadata, call: Call) -> Graph:
    """Of the call alone. It raises `Unsupported` if there is none, or if PyTorch would raise."""
    key = metadata, *map(guard_of, call.scalars)
    if (found := _graphs.get(key)) is None:
        count, keys = (
            len(metadata.kinds),
            key_specs(metadata.results[0].device) * metadata.is_random,
        )
        tape = Tape(
            (metadata.entry._replace(literals=call.scalars),),
            metadata.kinds,
            tuple(range(count, count + len(metadata.results))),
            tuple(result.requires_grad for result in metadata.results),
        )
        try:
            trace = trace_once("", Request(tape, call.specs + keys), {})
            trace.require_accepted(())
            found = _graphs.keep(key, trace.graph)
        except Unsupported as refusal:
            found = _graphs.keep(key, (type(refusal), str(refusal)))
    if isinstance(found, Graph):
        return found
    raise found[0](found[1])
