"""Fake tensors, Dynamo and export. What takes seconds to import is imported on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import fx
from torch._decomp import decomposition_table, get_decompositions
from torch._subclasses import FakeTensorMode, fake_tensor
from torch.export import ExportedProgram

if TYPE_CHECKING:
    from torch._guards import Source

__all__ = ["FakeTensorMode", "decomposition_table", "get_decompositions"]

DATA_DEPENDENT = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

_Function = TypeVar("_Function", bound=Callable[..., object])


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable` for what only C++ calls, and with no cost for each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # 2.11's Dynamo takes `is_exporting()` for True


def graph_break_reasons() -> list[str]:
    from torch._dynamo.utils import counters

    return list(counters["graph_break"])


def is_checkpoint(node: fx.Node) -> bool:
    """Whether Dynamo made it of a call of `checkpoint`. Its first argument is the body's graph."""
    from torch._higher_order_ops import wrap

    return node.target in (wrap.tag_activation_checkpoint, wrap.wrap_activation_checkpoint)


def checkpoint_context_of(body: fx.GraphModule) -> Callable[[], object] | None:
    """The `context_fn` that such a call was given."""
    return body.meta.get("_checkpoint_context_fn")


def symbol_source(name: str) -> "Source":
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def count_quotients(size: int | torch.SymInt) -> int:
    """Of its factors, those that divide by a symbol. Heads and their width count as one."""
    from torch.utils._sympy.functions import FloorDiv

    if not isinstance(size, torch.SymInt) or not size.node.expr.is_Mul:
        return 0
    quotients = (
        factor
        for factor in size.node.expr.args
        if any(x.divisor.free_symbols for x in factor.atoms(FloorDiv))
    )
    return len({frozenset(x.free_symbols) for x in quotients})


def unshare_state(program: ExportedProgram) -> None:
    """From the program that it was derived from, whose tensors a move would otherwise replace."""
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
