"""Autograd's state on this thread, and what it knows of views."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

_engine = torch._C._autograd

retains_graph = _engine._get_current_graph_task_keep_graph
backward_pass = torch._C._current_graph_task_id  # a number for each, or -1
hide_saved_tensor_hooks = _engine._saved_tensors_hooks_set_tracing  # and says if they were hidden


def before_each_backward_pass(notify: Callable[[Sequence[object]], None]) -> None:
    """It is given the tensors or edges that `backward` or `autograd.grad` begins at."""
    run = vars(torch.autograd)["_engine_run_backward"]

    @functools.wraps(run)
    def notify_and_run(roots: Sequence[object], *args: object, **kwargs: object) -> object:
        notify(roots)
        return run(roots, *args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = notify_and_run


def creation_of(tensor: Tensor) -> int | None:
    """The `CreationMeta` of a view that autograd follows, which says who may write it."""
    return int(_engine._get_creation_meta(tensor).value) if tensor._is_view() else None


def gradient_hooks(tensor: Tensor) -> list[Callable[..., object]] | None:
    """None if it has never had one."""
    hooks = tensor._backward_hooks
    return None if hooks is None else list(hooks.values())


def forward_level() -> int:
    """-1 outside forward mode."""
    return forward_ad._current_level


def function_nodes(tensors: Iterable[Tensor], first: int) -> list[BackwardCFunction]:
    """Those of `autograd.Function`s behind some tensors, from the thread's `first` node on."""
    seen, pending = set[object](), [x.grad_fn for x in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first:
            seen.add(node)
            pending += [below for below, _ in node.next_functions]
    return [node for node in seen if isinstance(node, BackwardCFunction)]


def wrap_backward(node: BackwardCFunction, caller: Callable[..., object]) -> None:
    """Autograd looks up a node's `apply` on each call. This changes no class, and no other node."""
    own, apply = weakref.ref(node), type(node).apply
    vars(node).setdefault("apply", lambda *grads: caller(apply, (own(), *grads), {}))
