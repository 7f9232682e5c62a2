"""Fake tensors, on the calling thread: any other might be the one that waits for this call."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...compat.autograd import hide_saved_tensor_hooks
from ...compat.dispatcher import OpOverload, popping_dispatch_modes
from ...compat.tracers import FakeTensorMode
from ...runtime.torch_state import is_asking, thread_cache, unobserved
from .real_strides import real_strides


class _Fakes(FakeTensorMode):
    # The devices are real. Told otherwise, torch 2.11 keeps a pointer into a thread that may end.
    avoid_device_init = False

    def dispatch(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """PyTorch's dispatch, with the strides that `real_strides` corrects."""
        keywords = kwargs or {}
        plain_dispatch = super().dispatch

        def with_real_strides(result: object) -> object:
            if not isinstance(result, Tensor):
                return result  # such as the list of views that `split` gives
            strides = real_strides(func, args, keywords, result)
            if strides is None or strides == result.stride():
                return result
            as_strided_args = result, result.shape, strides
            return plain_dispatch(torch.ops.aten.as_strided.default, types, as_strided_args, {})

        returned = plain_dispatch(func, types, args, keywords)
        if isinstance(returned, tuple):
            return tuple(map(with_real_strides, returned))
        return with_real_strides(returned)


def _threads_mode() -> FakeTensorMode:
    """One for each thread, since a mode has state."""
    if not isinstance(mode := thread_cache().get("fakes"), _Fakes):
        mode = thread_cache()["fakes"] = _Fakes(allow_non_fake_inputs=True)
        mode.cache_enabled = False  # its keys are made of SymPy's expressions
    return mode


# An op that fails on fakes is an answer here, and no news for the user.
logging.getLogger(FakeTensorMode.__module__).addFilter(lambda _: not is_asking())


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """New tensors are fake in a block, which the caller's modes and hooks do not reach."""
    mode = _threads_mode()
    with popping_dispatch_modes(), unobserved(hides_modes=False), torch.inference_mode(False):
        were_hidden = hide_saved_tensor_hooks(True)
        try:
            # Or a backward pass would be queued for the device's thread, which may be this one.
            with torch.autograd.set_multithreading_enabled(False), mode:
                yield
        finally:
            hide_saved_tensor_hooks(were_hidden)
