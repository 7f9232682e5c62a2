"""A tape: ATen calls that were recorded, free of data and sizes, to be played again.

An argument on a tape is an index among the tensors so far, `int` or `float` for a scalar,
`(None, constant)`, or `list` and then its items. No call on it writes to a tensor.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.dispatcher import pytree
from ...dispatch.builtin import call
from ...runtime.device import device_type
from ...runtime.plan import Values
from ...runtime.torch_state import autocast_dtype
from ..ir.tensors import TensorSpec

Argument = int | type | tuple[Any, ...]


class Kind(NamedTuple):
    """All of a tensor that the dtypes and gradients of later results can depend on."""

    dtype: torch.dtype
    device: torch.device
    is_scalar: bool
    requires_grad: bool

    @classmethod
    def of(cls, spec: TensorSpec) -> "Kind":
        return cls(spec.dtype, spec.device, not spec.shape, spec.requires_grad)


class State(NamedTuple):
    """All outside its arguments that a call's meaning depends on."""

    is_grad_enabled: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype

    @classmethod
    def present(cls) -> "State":
        return cls(torch.is_grad_enabled(), autocast_dtype(), torch.get_default_dtype())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if (default := torch.get_default_dtype()) != self.default_dtype:
                stack.callback(torch.set_default_dtype, default)
                torch.set_default_dtype(self.default_dtype)
            if self.autocast != autocast_dtype():
                options = self.autocast, self.autocast is not None, False
                stack.enter_context(torch.autocast(device_type() or "cpu", *options))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            yield


class Entry(NamedTuple):
    """One call."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Argument, ...]
    keywords: tuple[str, ...]  # of the last arguments
    state: State
    literals: tuple[float | None, ...]  # for each scalar: its value, or None if it is an input

    def __call__(self, tensors: Sequence[Tensor], inputs: Iterator[float]) -> Any:
        scalars = (next(inputs) if known is None else known for known in self.literals)
        args = [_decoded(argument, tensors, scalars) for argument in self.arguments]
        with contextlib.nullcontext() if self.state == State.present() else self.state.restored():
            return call(self.function, args, self.keywords)


def _decoded(argument: Argument, tensors: Sequence[Tensor], scalars: Iterator[float]) -> object:
    if not isinstance(argument, tuple):
        return tensors[argument] if isinstance(argument, int) else next(scalars)
    kind, *items = argument
    return items[0] if kind is None else [_decoded(item, tensors, scalars) for item in items]


class Cut(NamedTuple):
    """As soon as a tensor is made, it gives way to another, by default one that stops gradients."""

    place: int
    stand_in: Callable[[Tensor], Tensor] = lambda tensor: tensor.detach().requires_grad_()


@dataclass(frozen=True, eq=False)
class Tape:
    """Its *values* are its input tensors, and then the scalars that are inputs."""

    entries: tuple[Entry, ...]
    kinds: tuple[Kind, ...]
    results: tuple[int, ...]
    differentiable: tuple[bool, ...]
    is_random: bool = False  # from keys among its inputs

    @functools.cached_property
    def count(self) -> int:
        """Of its values."""
        return len(self.kinds) + sum(entry.literals.count(None) for entry in self.entries)

    def play(
        self,
        values: Values,
        cuts: Sequence[Cut] = (),
        announce: Callable[[str], None] = lambda name: None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Its results, and the tensor that each cut has put in."""
        tensors, scalars = list[Tensor](), iter(values[len(self.kinds) :])
        stand_ins = {cut.place: cut.stand_in for cut in cuts}

        def add(made: Sequence[Tensor]) -> None:
            for tensor in made:
                stand_in = stand_ins.get(len(tensors))
                tensors.append(stand_in(tensor) if stand_in else tensor)

        add(values[: len(self.kinds)])
        for entry in self.entries:
            announce(entry.name)
            add(tensors_of(entry(tensors, scalars)))
        return [tensors[n] for n in self.results], [tensors[cut.place] for cut in cuts]


def tensors_of(result: object) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
