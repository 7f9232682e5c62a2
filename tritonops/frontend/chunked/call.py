"""One call of a module, which can be made again on any of its rows."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...compat.dispatcher import pytree
from ...compat.modules import attribute_dicts, parametrizations_uncached
from ...fusion.stretches.pieces import piece_of
from ...fusion.stretches.sizes import RowRange
from ...runtime.plan import Values

BoundForward = Callable[[Values, dict[str, Any]], object]  # it takes args and kwargs


class TensorAttribute(NamedTuple):
    module: nn.Module
    name: str
    value: Tensor


def _tensor_attributes(module: nn.Module) -> Iterator[TensorAttribute]:
    """Its parameters, buffers and other tensors, and those of its submodules."""
    for each in module.modules():
        items = (item for owner in attribute_dicts(each) for item in owner.items())
        yield from (TensorAttribute(each, name, x) for name, x in items if isinstance(x, Tensor))


def _copied(attributes: Mapping[str, object]) -> dict[str, object]:
    """With their containers copied too, such as the dicts of a module's parameters and hooks."""
    return {
        name: copy.copy(value) if isinstance(value, dict | list | set) else value
        for name, value in attributes.items()
    }


def _set_attributes(module: nn.Module, attributes: Mapping[str, object]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


class NotRowByRow(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        module = repr(name) if name else "the model"
        super().__init__(f"fuse_model: {module} cannot be in `chunk`, since {reason}")


class ModuleCall:
    """Its *inputs* are its tensor arguments, and then the module's tensors that need gradients.

    It holds no input, so that autograd and a checkpoint decide how long those live.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        forward: BoundForward,
        args: Values,
        kwargs: dict[str, Any],
    ) -> None:
        self.name, self._forward = name, forward
        leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self._positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        arguments = [leaves[n] for n in self._positions]
        self.argument_count = len(arguments)
        self.leading: torch.Size = arguments[0].shape[:-1]
        self.by_row = [n for n, x in enumerate(arguments) if _has_rows(x, self.leading)]

        attributes = list(_tensor_attributes(module))
        self._tracked = [item for item in attributes if item.value.requires_grad]
        self.fixed_tensors = [item.value for item in attributes if not item.value.requires_grad]
        self._states = {each: _copied(vars(each)) for each in module.modules()}

    def inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return [*arguments, *(item.value for item in self._tracked)]

    def pieces(self, inputs: Sequence[Tensor], rows: RowRange) -> list[Tensor]:
        return [piece_of(x, rows) if n in self.by_row else x for n, x in enumerate(inputs)]

    @contextlib.contextmanager
    def as_at_the_call(self) -> Iterator[None]:
        """In a block, the module has the attributes that it had then. Changes to them are dropped.

        By the time of backward it may be in evaluation, or have another adapter switched on.
        """
        with contextlib.ExitStack() as stack:
            for module, state in self._states.items():
                stack.callback(_set_attributes, module, dict(vars(module)))
                _set_attributes(module, _copied(state))
            yield

    @contextlib.contextmanager
    def reading(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """In a block, these inputs stand in for the module's tensors that need gradients."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(parametrizations_uncached())
            for item, x in zip(self._tracked, inputs[self.argument_count :], strict=True):
                owner = next(each for each in attribute_dicts(item.module) if item.name in each)
                stack.callback(owner.__setitem__, item.name, owner[item.name])
                owner[item.name] = x
            yield

    def __call__(self, pieces: Sequence[Tensor]) -> Tensor:
        """Inside `reading`. It takes a piece of each input."""
        leaves = list(self._leaves)
        for position, x in zip(self._positions, pieces, strict=False):
            leaves[position] = x
        result = self._forward(*pytree.tree_unflatten(leaves, self._structure))
        if not isinstance(result, Tensor):
            raise NotRowByRow(self.name, f"it returns a {type(result).__name__}, not one tensor")
        if result.shape[:-1] != pieces[0].shape[:-1]:
            shapes = f"{list(result.shape)} for {list(pieces[0].shape)}"
            raise NotRowByRow(self.name, f"it does not give a row for each row: it gave {shapes}")
        return result


def _has_rows(x: Tensor, leading: torch.Size) -> bool:
    """A row or a number for each of the first argument's rows, or rows that broadcast to those."""
    if x.ndim != len(leading) + 1:
        return x.shape == leading
    return all(size in (1, full) for size, full in zip(x.shape, leading, strict=False))
