"""The state of a thread that a call must be made in, if it is made later than it was asked for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from ..compat.autograd import (
    forward_grad_enabled,
    forward_level,
    is_forward_grad_enabled,
    is_profiling,
    let_profiler_see_ops,
    saved_tensor_hooks,
)
from ..compat.dispatcher import (
    DeviceContext,
    excluded_keys,
    forcing_keys,
    function_modes,
    included_keys,
    temporarily_clear_interpreter_stack,
)
from ..compat.tensors import current_stream_handle
from ..compat.tracers import dynamo_callback


def present_state() -> tuple[Any, ...]:
    """Autocast aside, two calls that are made in equal states mean the same."""
    return (
        torch.is_grad_enabled(),
        is_forward_grad_enabled(),
        saved_tensor_hooks(False),
        current_stream_handle(),
        included_keys().raw_repr(),
        forward_level(),
        dynamo_callback(),
    )


def has_users_mode() -> bool:
    """Whether a mode is on that would miss the calls that are deferred."""
    modes = function_modes()
    return any(type(mode) is not DeviceContext for mode in modes)


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """The profiler refers weakly to each op's inputs, and such a tensor cannot be swapped."""
    if not is_profiling():
        yield
        return
    let_profiler_see_ops(False)
    try:
        yield
    finally:
        let_profiler_see_ops(True)


class Surroundings:
    def __init__(self) -> None:
        self.state = present_state()
        self.is_grad_enabled, self.is_outside_function, self.hooks = self.state[:3]
        self.excluded_keys = excluded_keys()
        self.is_inference = torch.is_inference_mode_enabled()
        self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(temporarily_clear_interpreter_stack())
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(forcing_keys(included_keys(), self.excluded_keys))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            stack.enter_context(forward_grad_enabled(self.is_outside_function))
            if saved_tensor_hooks(False) != self.hooks:
                plain = torch.Tensor.detach, lambda tensor: tensor
                stack.enter_context(saved_tensors_hooks(*self.hooks or plain))
            if self.stream and (now := torch.cuda.current_stream()) != self.stream:
                stack.callback(now.wait_stream, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            yield
