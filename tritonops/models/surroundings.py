"""The state of a thread that a call must be made in, if it is made later than it was asked for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._device import DeviceContext

_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_included_keys = torch._C._dispatch_tls_local_include_set
is_outside_function = torch._C._is_fwd_grad_enabled  # an `autograd.Function` turns this off
storage_of = torch._C._storage_address  # type: ignore[attr-defined]
has_function_mode = torch._C._is_torch_function_mode_enabled
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def present_state() -> tuple[Any, ...]:
    """Autocast aside, two calls that are made in equal states mean the same."""
    has_streams = torch.cuda._initialized
    return (
        torch.is_grad_enabled(),
        is_outside_function(),
        _hooks(False),
        has_streams and torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()),
        _included_keys().raw_repr(),
        forward_ad._current_level,
        dynamo_callback(),
    )


def has_users_mode() -> bool:
    """Whether a mode is on that would miss the calls that are put off."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """The profiler refers weakly to each op's inputs, and such a tensor cannot be swapped."""
    if not torch._C._autograd._profiler_enabled():
        yield
        return
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


class Surroundings:
    def __init__(self) -> None:
        self.state = present_state()
        self.is_grad_enabled, self.is_outside_function, self.hooks = self.state[:3]
        self.excluded_keys = torch._C._dispatch_tls_local_exclude_set()
        self.is_inference = torch.is_inference_mode_enabled()
        self.stream = torch.cuda.current_stream() if torch.cuda._initialized else None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(temporarily_clear_interpreter_stack())
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(
                torch._C._ForceDispatchKeyGuard(_included_keys(), self.excluded_keys)
            )
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            stack.enter_context(forward_ad._set_fwd_grad_enabled(self.is_outside_function))
            if _hooks(False) != self.hooks:
                plain = torch.Tensor.detach, lambda tensor: tensor
                stack.enter_context(saved_tensors_hooks(*self.hooks or plain))
            if self.stream and (now := torch.cuda.current_stream()) != self.stream:
                stack.callback(now.wait_stream, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            yield
