"""What a fused region saves, kept safe from the model's later writes."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...compat.tensors import storage_of, version_of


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
        alias.saved_version = version_of(alias)
        saved.aliases.setdefault(storage_of(alias), []).append(weakref.ref(alias))
        return outer[0](alias) if outer else alias

    def unpack(packed: Any) -> Tensor:
        alias: Tensor = outer[1](packed) if outer else packed
        if getattr(alias, "saved_version", version_of(alias)) != version_of(alias):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {alias.dtype} tensor of shape {list(alias.shape)}, which "
                "fuse_model saved"
            )
        return alias

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
