"""`torch.compile(model, backend="tritonops")`, which the package's entry point leads to."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ..compat.tracers import checkpoint_context_of, is_checkpoint
from ..report import Tally
from .backend_report import run_reported
from .graphs import FusedGraph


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
    graph = FusedGraph(module, Tally())
    _restore_checkpoints(graph)
    return functools.partial(run_reported, graph)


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
