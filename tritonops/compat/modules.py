"""Where an `nn.Module` keeps its tensors and its hooks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as base
from torch.nn.utils import parametrize

FUNCTION_NAMESPACES = torch, torch._VF  # `nn.functional` looks its ops up in the second
_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"


def attribute_dicts(module: nn.Module) -> list[dict[str, Any]]:
    """Those of its parameters, its buffers and its other attributes, in that order."""
    return [module._parameters, module._buffers, vars(module)]


def hooks_of(module: nn.Module) -> list[Callable[..., object]]:
    """Forward and backward ones, its own and those for all modules."""
    own = [getattr(module, f"_{name}") for name in _HOOKS]
    shared = [getattr(base, f"_global_{name}") for name in _HOOKS]
    return [hook for hooks in own + shared for hook in hooks.values()]


@contextlib.contextmanager
def parametrizations_uncached() -> Iterator[None]:
    """Undoes `parametrize.cached()` for a block."""
    before, parametrize._cache_enabled = parametrize._cache_enabled, 0
    try:
        yield
    finally:
        parametrize._cache_enabled = before
