"""The mode that sees a fused model's PyTorch calls. It defers some, and makes the rest safe."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..compat.dispatcher import no_subclass_function, no_torch_function, pytree
from ..compat.tensors import has_storage, storage_of
from ..runtime.plan import Values
from .batches import Batch
from .deferred import Deferred, real
from .making.saving import keep_from_write, saved
from .roles import Role, role
from .surroundings import present_state


class Watcher(TorchFunctionMode):
    """One for each outermost forward. `forward` is that of the innermost module that is running."""

    def __init__(self) -> None:
        super().__init__()
        self.batches: list[Batch] = []
        self.forward: Any = None

    def run(self, forward: Any, args: Values, kwargs: dict[str, Any]) -> Any:
        """A module that is called in a new state, as under a checkpoint, gets its own batch."""
        outer, self.forward = self.forward, forward
        is_new = not self.batches or present_state() != self.batches[-1].surroundings.state
        if is_new or forward.reason:
            args, kwargs = tuple(map(real, args)), {k: real(x) for k, x in kwargs.items()}
        if is_new:
            self.batches.append(Batch(forward.tally))
        try:
            result = forward.plain(*args, **kwargs)
            if is_new:
                self.batches[-1].close()
            return result
        finally:
            self.forward = outer
            if is_new:
                self.batches.pop()
            if not self.batches:
                saved.aliases.clear()

    def run_all(self) -> None:
        for group in [group for batch in self.batches for group in batch.groups]:
            group.run()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        kind, has_deferred = role(func), Deferred in types
        if kind is Role.QUESTION or (kind is Role.VIEW and not has_deferred):
            with no_subclass_function() if has_deferred else _NOTHING:
                return func(*args, **kwargs)
        if kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None):
            kind = Role.EXPOSURE
        is_candidate = kind is Role.CANDIDATE or kind is Role.VIEW or self._is_head(func, args)
        if is_candidate and self._is_deferring():
            result = self.batches[-1].note(func, args, kwargs, self.forward.name)
            if result is not NotImplemented:
                return result
        given = args
        if has_deferred:
            args = tuple(map(_with_real, args))
            kwargs = {name: _with_real(value) for name, value in kwargs.items()}
        if kind is Role.MATMUL or kind is Role.VIEW:
            return func(*args, **kwargs)
        touched = args[0] if kind is Role.WRITE and args else (args, kwargs)
        self._run_readers(touched)
        if saved.aliases and (kind is Role.WRITE or kind is Role.EXPOSURE):
            keep_from_write(_storages(touched))
        result = func(*args, **kwargs)
        return given[0] if args and result is args[0] else result

    def _is_deferring(self) -> bool:
        batch = self.batches[-1]
        is_on = batch.may_defer and not self.forward.reason
        return is_on and present_state() == batch.surroundings.state

    def _is_head(self, func: Any, args: Values) -> bool:
        """Whether this call makes logits, in training."""
        if func is not functional.linear or len(args) < 2 or not torch.is_grad_enabled():
            return False
        return bool(args[1].ndim == 2 and args[1].shape[0] in self.forward.vocabularies)

    def _run_readers(self, values: Any) -> None:
        """Make the deferred calls that read memory which is about to be exposed or changed."""
        if groups := [group for batch in self.batches for group in batch.groups]:
            storages = _storages(values)
            for group in groups:
                if any(storage_of(x) in storages for call in group.calls for x in call.tensors):
                    group.run()


_NOTHING = contextlib.nullcontext()


def _with_real(value: Any) -> Any:
    is_sequence = type(value) is tuple or type(value) is list
    return type(value)(map(_with_real, value)) if is_sequence else real(value)


def _storages(values: Any) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(values) if isinstance(x, Tensor))
    with no_torch_function():
        return {storage_of(x) for x in tensors if has_storage(x)}
