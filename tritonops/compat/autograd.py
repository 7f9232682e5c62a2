"""Autograd's state on this thread, and what it knows of views."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

_engine = torch._C._autograd

retains_graph = _engine._get_current_graph_task_keep_graph
hide_saved_tensor_hooks = _engine._saved_tensors_hooks_set_tracing  # and says if they were hidden


def creation_of(tensor: Tensor) -> int:
    """The `CreationMeta` of a view that autograd follows, which says who may write it. Or -1."""
    return int(_engine._get_creation_meta(tensor).value) if tensor._is_view() else -1


def gradient_hooks(tensor: Tensor) -> list[Callable[..., object]] | None:
    """None if it has never had one."""
    hooks = tensor._backward_hooks
    return None if hooks is None else list(hooks.values())


def forward_level() -> int:
    """-1 outside forward mode."""
    return forward_ad._current_level
