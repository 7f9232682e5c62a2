"""The autograd node of a fused region, and what it saves."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.plan import Values
from ..surroundings import storage_of


class _Saved(threading.local):
    """What this forward pass has saved, by storage."""

    def __init__(self) -> None:
        self.aliases: dict[int, list[weakref.ref[Tensor]]] = {}


saved = _Saved()


def keep_from_write(storages: Iterable[int]) -> None:
    """A region saves its inputs. PyTorch may not have, so the model is free to overwrite them."""
    for storage in storages:
        for reference in saved.aliases.pop(storage, ()):
            if (alias := reference()) is not None:
                alias.data = alias.clone()
                del alias.saved_version  # type: ignore[attr-defined]


def saving(outer: Any) -> Any:
    """Hooks that save an alias, which `keep_from_write` can move. They go inside `outer` ones."""

    def pack(tensor: Tensor) -> Any:
        alias: Any = tensor.detach()
        alias.saved_version = alias._version
        saved.aliases.setdefault(storage_of(alias), []).append(weakref.ref(alias))
        return outer[0](alias) if outer else alias

    def unpack(packed: Any) -> Tensor:
        alias: Tensor = outer[1](packed) if outer else packed
        if getattr(alias, "saved_version", alias._version) != alias._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {alias.dtype} tensor of shape {[*alias.shape]}, which "
                "fuse_model saved"
            )
        return alias

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class _Adopted(torch.autograd.Function):
    """Gives results that are already computed a history. It saves only what backward reads."""

    @staticmethod
    def forward(ctx: Any, piece: Any, results: Sequence[Tensor], kept: Values, *inputs: Any) -> Any:
        ctx.piece, ctx.kept = piece, [... if isinstance(x, Tensor) else x for x in kept]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            *[inputs[n] for n in piece.saved], *[x for x in kept if isinstance(x, Tensor)]
        )
        if not all(differentiable := piece.op.tape.differentiable):
            pairs = zip(results, differentiable, strict=True)
            ctx.mark_non_differentiable(*[result for result, is_kept in pairs if not is_kept])
        return (*results,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        piece, tensors, needs = ctx.piece, iter(ctx.saved_tensors), ctx.needs_input_grad[3:]
        if all(grad is None for grad in grads):
            return (None,) * (3 + len(needs))
        inputs = [
            next(tensors) if n in piece.saved else example.empty(needs[n])  # for its layout alone
            for n, example in enumerate(piece.examples)
        ]
        values = *inputs, *piece.numbers, *[next(tensors) if x is ... else x for x in ctx.kept]
        return None, None, None, *piece.op.backward(values, (), grads, needs)


adopt = _Adopted.apply
