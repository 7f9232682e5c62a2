"""Fake tensors, Dynamo and export. What takes seconds to import is imported on first use."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import fx
from torch._decomp import decomposition_table, get_decompositions
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode, fake_tensor
from torch.export import ExportedProgram

__all__ = ["FakeTensorMode", "decomposition_table", "get_decompositions"]

DATA_DEPENDENT = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
python_kernels = torch._C._EnablePythonDispatcher  # in a block, where an op has one
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

_Function = TypeVar("_Function", bound=Callable[..., object])
GraphCompiler = Callable[[fx.GraphModule], Callable[..., object]]


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable` for what only C++ calls, and with no cost for each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def without_dynamo(function: _Function) -> _Function:
    """As `torch.compiler.disable`, which imports Dynamo at once. This does at the first call."""
    return cast(_Function, torch._compile._disable_dynamo(function))


def with_constant_result(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # 2.11's Dynamo takes `is_exporting()` for True


def graph_break_reasons() -> list[str]:
    from torch._dynamo.utils import counters

    return list(counters["graph_break"])


def compile_ahead_of_time(
    module: fx.GraphModule,
    inputs: Sequence[object],
    compiler: GraphCompiler,
    table: dict[OpOverload, Callable[..., object]],
) -> Callable[..., Sequence[object]]:
    """The compiled graphs take one list, which they empty, so each saved tensor is freed early."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config, partitioners

    def compile_boxed(graph: fx.GraphModule, _: object) -> Callable[..., object]:
        graph.graph.set_codegen(fx.graph._BoxedCodeGen())
        function = compiler(graph)
        function._boxed_call = True  # type: ignore[attr-defined]
        return function

    partition = partitioners.min_cut_rematerialization_partition
    # Under a smaller budget, backward would repeat random ops and get other numbers.
    with config.patch(activation_memory_budget=1.0):
        backend = aot_autograd(
            fw_compiler=compile_boxed, partition_fn=partition, decompositions=table
        )
        return backend(module, inputs)


def uses_compiled_autograd() -> bool:
    from torch._dynamo import compiled_autograd, config

    return bool(config.compiled_autograd or compiled_autograd.compiled_autograd_enabled)


def is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_written_in_graph(node: fx.Node) -> bool:
    """Dynamo runs a graph's in-place ops on its example values, whose versions begin at 0."""
    return bool(getattr(node.meta.get("example_value"), "_version", 0))


def is_checkpoint(node: fx.Node) -> bool:
    """Whether Dynamo made it of a call of `checkpoint`. Its first argument is the body's graph."""
    from torch._higher_order_ops import wrap

    return node.target in (wrap.tag_activation_checkpoint, wrap.wrap_activation_checkpoint)


def checkpoint_context_of(body: fx.GraphModule) -> Callable[[], object] | None:
    """The `context_fn` that such a call was given."""
    return body.meta.get("_checkpoint_context_fn")


def unshare_state(program: ExportedProgram) -> None:
    """From the program that it was derived from, whose tensors a move would otherwise replace."""
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
