"""Autograd's state on this thread, and the backward pass that is running."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

_engine = torch._C._autograd

backward_pass_id = torch._C._current_graph_task_id
retains_graph = _engine._get_current_graph_task_keep_graph
at_end_of_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)

saved_tensor_hooks = _engine._top_saved_tensors_default_hooks
hide_saved_tensor_hooks = _engine._saved_tensors_hooks_set_tracing  # and says if they were hidden

# An `autograd.Function` turns this off while its forward runs.
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
forward_grad_enabled = forward_ad._set_fwd_grad_enabled

is_profiling = _engine._profiler_enabled
let_profiler_see_ops = _engine._enable_record_function


def forward_level() -> int:
    """-1 outside forward mode."""
    return forward_ad._current_level
