"""`torch.compile(model, backend="tritonops")`, which the package's entry point leads to."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ..compat.dispatcher import has_function_mode, popping_function_modes
from ..compat.tracers import (
    checkpoint_context_of,
    is_checkpoint,
    is_higher_order,
    is_written_in_graph,
    uses_compiled_autograd,
)
from ..report import Tally
from .aot import through_aot_autograd
from .backend_report import run_reported
from .graphs import FusedGraph, remove_tracer_ops


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., object]:
    """`mode` and `options` are Inductor's, and are taken so that the backend alone may change."""
    if mode or options:
        ignored = f"mode={mode!r}" if mode else f"the options {', '.join(options or ())}"
        warnings.warn(f"the tritonops backend has no settings, and ignores {ignored}", stacklevel=1)
    if _needs_aot_autograd(module):
        return through_aot_autograd(module, inputs, _recorded)
    return _recorded(module)


def _needs_aot_autograd(module: fx.GraphModule) -> bool:
    """Dynamo's higher-order ops are made to be traced, and may be wrong if they are only run.

    For example, its `autograd.Function`s do not notice a write to a saved tensor. We run only
    checkpoints ourselves, and not one that reads a tensor which the graph writes: Dynamo passes
    even a buffer as an argument, and `checkpoint` raises if an argument has changed.
    """
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if is_higher_order(node)):
        if not is_checkpoint(node) or any(map(is_written_in_graph, node.all_input_nodes)):
            return True
    return uses_compiled_autograd()  # which cannot trace our autograd nodes


def _recorded(module: fx.GraphModule) -> Callable[..., object]:
    remove_tracer_ops(module.graph)
    graph = FusedGraph(module, Tally())
    _restore_checkpoints(graph)
    return functools.partial(_run, graph)


def _run(graph: FusedGraph, *args: object) -> object:
    """Run `graph` without the active function modes, whose effects Dynamo has traced into it.

    Dynamo turns a `with` block into one call that enters it and one that leaves it. An error
    between the two skips the second, so the state that such blocks set is restored here.
    """
    state = _BlockState.current()
    try:
        with popping_function_modes() if has_function_mode() else contextlib.nullcontext():
            return run_reported(graph, *args)
    except BaseException:
        state.restore()  # since the calls that end the blocks were not reached
        raise


class _BlockState(NamedTuple):
    """What `no_grad` and `autocast` change."""

    is_grad_enabled: bool
    autocasts: list[tuple[str, bool, torch.dtype]]
    has_autocast_cache: bool
    autocast_depth: int

    @classmethod
    def current(cls) -> "_BlockState":
        autocasts = [
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
        ]
        torch.autocast_increment_nesting()  # PyTorch tells the depth only as it changes
        depth = torch.autocast_decrement_nesting()
        return cls(torch.is_grad_enabled(), autocasts, torch.is_autocast_cache_enabled(), depth)

    def restore(self) -> None:
        torch.set_grad_enabled(self.is_grad_enabled)
        torch.set_autocast_cache_enabled(self.has_autocast_cache)
        for device, is_enabled, dtype in self.autocasts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(self.current().autocast_depth - self.autocast_depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()


def _restore_checkpoints(graph: FusedGraph) -> None:
    """Dynamo makes `checkpoint` an op that only tags nodes for AOTAutograd.

    Run as it is, that op would not restore the random state, and dropout's gradient would be wrong.
    """

    def checkpointed(body: fx.GraphModule, *args: object, **options: Any) -> object:
        options |= {"use_reentrant": False, "preserve_rng_state": True}
        options["context_fn"] = checkpoint_context_of(body) or noop_context_fn
        return checkpoint(functools.partial(graph.run, body), *args, **options)

    for module in graph.module.modules():
        if isinstance(module, fx.GraphModule):
            for node in filter(is_checkpoint, module.graph.nodes):
                node.target = checkpointed
            module.recompile()
