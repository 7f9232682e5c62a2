"""One call of a module, which can be made again on any of its rows."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...compat.dispatcher import pytree
from ...compat.modules import attribute_dicts
from ...fusion.stretches.pieces import piece_of
from ...fusion.stretches.sizes import RowRange
from ...runtime.plan import Values

Forward = Callable[[Values, dict[str, Any]], object]  # it takes args and kwargs


class Attribute(NamedTuple):
    owner: dict[str, Any]
    name: str
    value: Tensor


def tensor_attributes(module: nn.Module) -> list[Attribute]:
    """Its parameters, buffers and other tensors, and those of its submodules."""
    owners = (owner for each in module.modules() for owner in attribute_dicts(each))
    items = (Attribute(owner, *item) for owner in owners for item in owner.items())
    return [item for item in items if isinstance(item.value, Tensor)]


class NotRowByRow(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        module = repr(name) if name else "the model"
        super().__init__(f"fuse_model: {module} cannot be in `chunk`, since {reason}")


class ModuleCall:
    """Its *inputs* are its tensor arguments, and then the module's tensors that need gradients.

    It holds no input, so that autograd and a checkpoint decide how long those live.
    """

    def __init__(
        self, name: str, module: nn.Module, forward: Forward, args: Values, kwargs: dict[str, Any]
    ) -> None:
        self.name, self._forward = name, forward
        leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self._positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        arguments = [leaves[n] for n in self._positions]
        self.argument_count = len(arguments)
        self.leading: torch.Size = arguments[0].shape[:-1]
        self.by_row = [n for n, x in enumerate(arguments) if _has_rows(x, self.leading)]

        # The module may have other tensors, or be in evaluation, by the time of backward.
        attributes = tensor_attributes(module)
        self._tracked = [item for item in attributes if item.value.requires_grad]
        self._fixed = [item for item in attributes if not item.value.requires_grad]
        self._modes = [(vars(x), "training", x.training) for x in module.modules()]

    def inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return [*arguments, *(item.value for item in self._tracked)]

    @property
    def fixed_tensors(self) -> list[Tensor]:
        """Those of the module that need no gradient."""
        return [item.value for item in self._fixed]

    def pieces(self, inputs: Sequence[Tensor], rows: RowRange) -> list[Tensor]:
        return [piece_of(x, rows) if n in self.by_row else x for n, x in enumerate(inputs)]

    @contextlib.contextmanager
    def installed(
        self, inputs: Sequence[Tensor], substitutes: Mapping[int, Tensor] = {}
    ) -> Iterator[None]:
        """In a block, the module is as it was at the call, with these tensors among its own.

        `substitutes` has some to stand for fixed tensors, by `id`.
        """
        pairs = zip(self._tracked, inputs[self.argument_count :], strict=True)
        attributes = [item._replace(value=x) for item, x in pairs]
        attributes += [x._replace(value=substitutes.get(id(x.value), x.value)) for x in self._fixed]
        with contextlib.ExitStack() as stack:
            for owner, name, value in (*attributes, *self._modes):
                stack.callback(owner.__setitem__, name, owner.get(name))
                owner[name] = value
            yield

    def __call__(self, pieces: Sequence[Tensor]) -> Tensor:
        """Inside `installed`. It takes a piece of each input."""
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
    return all(own in (1, size) for own, size in zip(x.shape, leading, strict=False))
