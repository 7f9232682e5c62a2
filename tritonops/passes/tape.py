"""A tape: the PyTorch calls that a function made, free of data and sizes, to be played again.

An argument on a tape is an index among the tensors so far, the `Kind` of an input that is first met
there, `int` or `float` for a number, `(None, constant)`, or a sequence's type and then its items.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.dispatcher import pytree
from ..compat.tensors import with_base_replaced
from ..dispatch.builtin import call
from ..runtime.device import device_type
from ..runtime.plan import Values
from ..runtime.torch_state import autocast_dtype


class Kind(NamedTuple):
    """All of a tensor that the dtypes and gradients of later results can depend on."""

    dtype: torch.dtype
    device: torch.device
    is_scalar: bool
    requires_grad: bool


@dataclass(eq=False, slots=True)
class Entry:
    """One call. The tapes of a function share their beginnings, and so form a tree."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]  # of the last arguments
    is_grad_enabled: bool
    autocast: torch.dtype | None
    literals: tuple[float | None, ...]  # for each number: its value, or None if it is an input
    place: str = ""  # in the user's source, for errors
    structure: pytree.TreeSpec | None = None  # of its result, unless that is one tensor
    has_tensors: tuple[bool, ...] = ()  # for each leaf of that, which is otherwise None
    mixes_dtypes: bool = False  # then the one that it gives depends on which tensors are 0-dim
    following: dict[Any, Any] = field(default_factory=dict)


class Cut(NamedTuple):
    """After so many calls, a tensor gives way to one that gradients do not flow past."""

    place: int
    after: int
    stand_in: Callable[[Tensor], Tensor] = lambda tensor: tensor.detach().requires_grad_()


@dataclass(frozen=True, eq=False)
class Tape:
    """Its *values* are its input tensors, of which `given` are met before any call, and numbers."""

    entries: tuple[Entry, ...]
    given: int
    kinds: tuple[Kind, ...]
    results: tuple[int, ...]
    differentiable: tuple[bool, ...]

    @functools.cached_property
    def repeated(self) -> dict[int, int]:
        """The results that are an argument or an earlier result, by their place among those."""
        places = [*range(self.given), *self.results]
        firsts = {n: places.index(place) for n, place in enumerate(self.results)}
        return {n: first for n, first in firsts.items() if first != self.given + n}

    def play(self, values: Values, cuts: Sequence[Cut] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """Its results, and the tensor that each cut has put in."""
        count, stand_ins = len(self.kinds), dict[int, Tensor]()
        player = Player(iter(values[:count]), self.given, iter(values[count:]))
        for done, entry in enumerate(self.entries):
            stand_ins |= player.cut(cuts, done)
            player.play(entry)
        stand_ins |= player.cut(cuts, len(self.entries))
        return [player.tensors[n] for n in self.results], [stand_ins[n] for n in range(len(cuts))]


class Player:
    """Makes a tape's calls, on real tensors or fake ones."""

    def __init__(self, inputs: Iterator[Tensor], given: int, numbers: Iterator[float]) -> None:
        self.inputs, self.numbers, self.device = inputs, numbers, device_type() or "cpu"
        self.tensors = [next(inputs) for _ in range(given)]
        self.last: tuple[list[Any], Any] = [], None  # the last call's arguments and result

    def play(self, entry: Entry) -> Any:
        literals = (next(self.numbers) if known is None else known for known in entry.literals)
        args = [self._decode(argument, literals) for argument in entry.arguments]
        if (entry.is_grad_enabled, entry.autocast) == (torch.is_grad_enabled(), autocast_dtype()):
            result = call(entry.function, args, entry.keywords)
        else:
            with (
                torch.set_grad_enabled(entry.is_grad_enabled),
                torch.autocast(self.device, entry.autocast, enabled=entry.autocast is not None),
            ):
                result = call(entry.function, args, entry.keywords)
        leaves = [result] if isinstance(result, Tensor) else pytree.tree_leaves(result)
        self.tensors += [leaf for leaf in leaves if leaf is not None]
        self.last = args, result
        return result

    def cut(self, cuts: Sequence[Cut], done: int) -> dict[int, Tensor]:
        """Make those of the cuts that are due after `done` calls, in all aliases."""
        stand_ins = {}
        for n, cut in enumerate(cuts):
            if cut.after == done:
                old = self.tensors[cut.place]
                new = stand_ins[n] = cut.stand_in(old)
                self.tensors = [
                    new if x is old else with_base_replaced(x, old, new) for x in self.tensors
                ]
        return stand_ins

    def _decode(self, argument: Any, numbers: Iterator[float]) -> Any:
        if type(argument) is int:
            return self.tensors[argument]
        if type(argument) is Kind:
            self.tensors.append(next(self.inputs))
            return self.tensors[-1]
        if type(argument) is not tuple:
            return next(numbers)
        kind, *items = argument
        if kind is None:
            return items[0]
        items = [self._decode(item, numbers) for item in items]
        return slice(*items) if kind is slice else kind(items)


def name_of(function: Any) -> str:
    """Of a function, or of the property that it gets."""
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", name) if name == "__get__" else name)
