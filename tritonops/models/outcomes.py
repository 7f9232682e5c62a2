"""What a PyTorch call would give, and whether a kernel could hold it. Fake tensors say, once."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..compat.dispatcher import pytree
from ..compat.tensors import storage_of
from ..dispatch.cache import Bounded
from ..frontend.capture.recording import CONSTANTS
from ..ir.graph import Gathered, Standalone
from ..ir.tensors import TensorSpec
from ..passes import randomness
from ..passes.fakes import faking
from ..passes.log import Decomposing
from ..passes.tape import Entry, Kind, Player, Tape, name_of
from ..passes.tracing import Request, trace_once
from ..refusals import NO_KERNEL, Unsupported
from ..runtime.device import device_type
from ..runtime.plan import Values

_LOSSES = functional.cross_entropy, functional.nll_loss


class NotData(Exception):
    """An argument that no tape can hold."""


class Signature(NamedTuple):
    """A call's arguments are as on a tape, where its tensors count from 0."""

    function: Callable[..., Any]
    arguments: Values
    keywords: tuple[str, ...]
    is_grad_enabled: bool
    autocast: torch.dtype | None


@dataclass(eq=False, slots=True)
class Outcome:
    entry: Entry  # with all its numbers as literals. If it draws, its last tensor is the key
    inputs: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    structure: pytree.TreeSpec | None  # of its result, unless that is one tensor
    same: int | None  # the tensor that it returns as it is
    is_view: bool  # of its first tensor
    is_pointwise: bool = False
    reduces: bool = False
    draws: bool = False
    is_matmul: bool = False  # PyTorch makes it, if anything needs it

    def play(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        player = Player(iter(tensors), len(tensors), iter(()))
        player.play(self.entry)
        return player.tensors[len(tensors) :]


_outcomes: Bounded[Outcome | str] = Bounded(16_384)
_traits: Bounded[dict[str, bool] | str] = Bounded()  # these hold for any sizes


def encode(value: Any, tensors: list[Tensor], numbers: list[float]) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return len(tensors) - 1
    if kind is float or kind is int:
        numbers.append(value)
        return kind
    if kind in CONSTANTS:
        return None, value
    if kind is slice:
        value = value.start, value.stop, value.step
    elif kind is not tuple and kind is not list and kind is not torch.Size:
        raise NotData
    return kind, *[encode(item, tensors, numbers) for item in value]


def kind_of(spec: TensorSpec) -> Kind:
    return Kind(spec.dtype, spec.device, not spec.shape, spec.requires_grad)


def outcome_of(
    signature: Signature, numbers: Sequence[float], specs: tuple[TensorSpec, ...], is_matmul: bool
) -> Outcome | str:
    """Or why PyTorch must make the call now, which is empty if that is of no interest."""
    key = signature, repr(numbers), specs
    if (found := _outcomes.get(key)) is None:
        found = _outcomes.keep(key, _try(signature, tuple(numbers), specs, is_matmul))
    return found


def _try(
    signature: Signature, numbers: Values, specs: tuple[TensorSpec, ...], is_matmul: bool
) -> Outcome | str:
    entry, kinds = Entry(*signature, numbers), tuple(map(kind_of, specs))
    general = signature, kinds, *[len(spec.shape) for spec in specs]
    if isinstance(refusal := _traits.get(general), str):
        return refusal
    if any(
        0 in shape or (device.type != device_type() and shape) for _, device, shape, *_ in specs
    ):
        return ""
    try:
        outcome = _faked(entry, specs)
    except Exception:
        return ""  # so that the error is PyTorch's own
    if any(0 in shape or device.type != device_type() for _, device, shape, *_ in outcome.results):
        return ""
    if is_matmul:
        outcome.is_matmul = True
        return outcome
    # A reshape may be a view or a copy, and a dropout may be nothing.
    key = general, outcome.is_view, *[0 < number < 1 for number in numbers]
    if isinstance(traits := _traits.get(key) or _traits.keep(key, _traced(outcome, kinds)), str):
        return _traits.keep(general, traits) if traits == NO_KERNEL else traits  # type: ignore[return-value]
    for name, value in traits.items():
        setattr(outcome, name, value)
    if outcome.draws:
        entry.function, entry.arguments = _keyed(entry.function), (len(specs), *entry.arguments)
        outcome.inputs = (*specs, TensorSpec(torch.int64, outcome.results[0].device, (), ()))
    return outcome


def _faked(entry: Entry, specs: tuple[TensorSpec, ...]) -> Outcome:
    with faking():
        fakes = [spec.empty(spec.requires_grad) for spec in specs]
        result = Player(iter(fakes), len(fakes), iter(())).play(entry)
        leaves, structure = pytree.tree_flatten(result)
        same = next((n for n, fake in enumerate(fakes) if fake is result), None)
        storages = {*map(storage_of, leaves)}
        is_view = storages == {storage_of(fakes[0])}
        if not leaves or (storages & {*map(storage_of, fakes)} and not is_view and same is None):
            raise NotData
        results = tuple(map(TensorSpec.of, leaves))
    return Outcome(entry, specs, results, None if structure.is_leaf() else structure, same, is_view)


def _traced(outcome: Outcome, kinds: tuple[Kind, ...]) -> dict[str, bool] | str:
    count, differentiable = len(kinds), tuple(spec.requires_grad for spec in outcome.results)
    results = tuple(range(count, count + len(differentiable)))
    tape = Tape((outcome.entry,), count, kinds, results, differentiable)
    with contextlib.suppress(Unsupported, RuntimeError):
        traced = trace_once("", Request(tape, outcome.inputs), {})
        graph = traced.graph
        if graph.has(Standalone):
            return NO_KERNEL
        # A lookup's gradient is a scatter, which only a loss's is simple enough to fuse.
        if graph.has(Gathered) and outcome.entry.function not in _LOSSES:
            return NO_KERNEL
        if traced.draws and "dropout" not in name_of(outcome.entry.function):
            return "it draws PyTorch's own random numbers"
        return {
            "is_pointwise": graph.is_pointwise,
            "reduces": bool(graph.costly),
            "draws": traced.draws,
        }
    return NO_KERNEL


@functools.cache
def _keyed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A random op as a function of a key, so that it draws when it is asked for, not when made."""

    def keyed(key: Tensor, *args: Any, **kwargs: Any) -> Any:
        with randomness.drawing_from(key), Decomposing(randomness.DECOMPOSITIONS):
            return function(*args, **kwargs)

    keyed.__name__ = name_of(function)
    return keyed
