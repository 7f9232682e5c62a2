"""`torch.compile(model, backend="tritonops")`, which the package's entry point leads to."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import CheckpointPolicy

from ..runtime.device import device_type
from .compiler.decompositions import decompositions
from .graphs.regions import fuse_regions
from .graphs.report import run_reported


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, and are taken so that the backend alone may change."""
    if mode or options:
        ignored = f"mode={mode!r}" if mode else f"the options {', '.join(options or ())}"
        warnings.warn(f"the tritonops backend has no settings, and ignores {ignored}", stacklevel=1)
    # Decomposed, an op that PyTorch then has to run would be slower.
    is_ours = any(isinstance(x, torch.Tensor) and x.device.type == device_type() for x in inputs)
    table = decompositions() if is_ours else {}
    return aot_autograd(fw_compiler=_fuse, decompositions=table, partition_fn=_partition)(
        module, inputs
    )


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Saves a chain's inputs for backward rather than its every step, and a key for a mask."""
    drawn: set[fx.Node] = set()
    for node in joint.graph.nodes:
        follows = node.all_input_nodes and drawn.issuperset(node.all_input_nodes)
        is_drawn = follows and torch.Tag.pointwise in getattr(node.target, "tags", ())
        if (
            is_drawn
            or node.target is torch.ops.tritonops.random_bits.default
            or (follows and node.target is torch.ops.aten._to_copy.default)
        ):
            drawn.add(node)
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def _fuse(module: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
    fused = fuse_regions(module)
    # Given a list that it may empty, a backward graph frees each saved tensor after its last use.
    module.graph.set_codegen(fx.graph._BoxedCodeGen())
    module.recompile()

    def run(args: list[Any]) -> Any:
        return run_reported(fused, module.forward, args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
