"""An ATen op with its constant arguments, ready to be called on any tensors and scalars."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat.dispatcher import OpOverload, pytree, schema_of
from ..ops.elementwise import custom_op
from ..runtime.device import device_type
from ..runtime.torch_state import autocast_dtype


@dataclass(frozen=True)
class TensorArgument:
    index: int  # among the call's tensors


@dataclass(frozen=True)
class ScalarArgument:
    """A number or a size, which may differ from one call to the next."""

    index: int  # among the call's scalars
    type: type


@dataclass(frozen=True)
class ConstantArgument:
    """A dimension, a dtype, a flag or None."""

    value: object


Leaf = TensorArgument | ScalarArgument | ConstantArgument
Argument = Leaf | tuple[Leaf, ...]  # a tuple stands for a list


class CallState(NamedTuple):
    """The thread-local state that changes what a call computes."""

    is_grad_enabled: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype

    @classmethod
    def current(cls) -> "CallState":
        return cls(torch.is_grad_enabled(), autocast_dtype(), torch.get_default_dtype())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if torch.get_default_dtype() != self.default_dtype:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.default_dtype)
            if autocast_dtype() != self.autocast:
                device, enabled = device_type() or "cpu", self.autocast is not None
                stack.enter_context(torch.autocast(device, self.autocast, enabled, False))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            yield


@dataclass(frozen=True)
class Operation:
    op: OpOverload
    function: Callable[..., object]  # the op, or a substitute with its signature. See forms.py
    arguments: tuple[tuple[str, Argument], ...]  # by name, in the schema's order
    state: CallState

    @functools.cached_property
    def name(self) -> str:
        return str(schema_of(self.op).name).rpartition("::")[2]

    @functools.cached_property
    def _positional_count(self) -> int:
        return sum(not argument.kwarg_only for argument in schema_of(self.op).arguments)

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """For a key on disk. A user's op has its function's name here, and not its code."""
        is_users = self.op is torch.ops.tritonops.elementwise.default
        return self, is_users and custom_op.fingerprint_of(str(self.constants("key")[0]))

    def leaves(self) -> Iterator[tuple[str, Leaf]]:
        """Each argument with its name, and a list item by item."""
        for name, argument in self.arguments:
            for leaf in argument if isinstance(argument, tuple) else [argument]:
                yield name, leaf

    def constants(self, name: str) -> list[object]:
        """The value of a constant argument, or its items. Empty if there is no such constant."""
        leaves = (leaf for own, leaf in self.leaves() if own == name)
        return [leaf.value for leaf in leaves if isinstance(leaf, ConstantArgument)]

    def with_constant(self, name: str, value: object) -> "Operation":
        """The same with another value for an argument, if it has one of that name."""
        arguments = dict(self.arguments)
        if name in arguments:
            is_list = isinstance(arguments[name], tuple)
            arguments[name] = (ConstantArgument(value),) if is_list else ConstantArgument(value)
        return replace(self, arguments=tuple(arguments.items()))

    def __call__(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> object:
        count = self._positional_count
        args = [_value_of(argument, tensors, scalars) for _, argument in self.arguments[:count]]
        kwargs = {
            name: _value_of(argument, tensors, scalars) for name, argument in self.arguments[count:]
        }
        if self.state == CallState.current():
            return self.function(*args, **kwargs)
        with self.state.restored():
            return self.function(*args, **kwargs)


def _value_of(argument: Argument, tensors: Sequence[Tensor], scalars: Sequence[float]) -> object:
    if isinstance(argument, ConstantArgument):
        return argument.value
    if isinstance(argument, tuple):
        return [_value_of(item, tensors, scalars) for item in argument]
    return (tensors if isinstance(argument, TensorArgument) else scalars)[argument.index]


def tensors_of(returned: object) -> list[Tensor]:
    if isinstance(returned, Tensor):
        return [returned]
    return [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]
