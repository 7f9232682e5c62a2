"""`torch.compile(model, backend="tritonops")`, which the package's entry point leads to."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from .compiler.lowering import decompositions
from .graphs.regions import fuse_regions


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
    compiler = aot_autograd(
        fw_compiler=_fuse,
        decompositions=decompositions(),
        # Saves a chain's inputs for backward rather than its every step.
        partition_fn=min_cut_rematerialization_partition,
    )
    return compiler(module, inputs)


def _fuse(module: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
    fuse_regions(module)
    # Given a list that it may empty, a backward graph frees each saved tensor after its last use.
    module.graph.set_codegen(fx.graph._BoxedCodeGen())
    module.recompile()

    def run(args: list[Any]) -> Any:
        return module.forward(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
