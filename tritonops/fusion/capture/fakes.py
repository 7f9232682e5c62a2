"""Fake tensors, on the calling thread: any other might be the one that waits for this call."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from ...runtime.torch_state import is_asking, unobserved


class Example(NamedTuple):
    """Stands for a tensor."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Example":
        return cls(tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride())

    def empty(self, requires_grad: bool = False) -> Tensor:
        options: Any = {"dtype": self.dtype, "device": self.device, "requires_grad": requires_grad}
        return torch.empty_strided(self.shape, self.strides, **options)


class _Fakes(FakeTensorMode):
    # The devices are real. Told otherwise, torch 2.11 keeps a pointer into a thread that may end.
    avoid_device_init = False


class _Thread(threading.local):
    @property
    def mode(self) -> FakeTensorMode:
        """One for each thread, since a mode has state."""
        if "own" not in vars(self):
            self.own = _Fakes(allow_non_fake_inputs=True)
        return self.own


_thread = _Thread()
# An op that fails on fakes is an answer here, and no news for the user.
logging.getLogger(FakeTensorMode.__module__).addFilter(lambda _: not is_asking())


@contextlib.contextmanager
def faking(environment: Any = None) -> Iterator[None]:
    """New tensors are fake in a block, which the caller's modes and hooks do not reach.

    Their sizes may be the symbols of a shape `environment`.
    """
    mode = (
        _Fakes(allow_non_fake_inputs=True, shape_env=environment) if environment else _thread.mode
    )
    with _disable_current_modes(), unobserved(hides_modes=False), torch.inference_mode(False):
        were_hidden = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
        try:
            # Or a backward pass would be queued for the device's thread, which may be this one.
            with torch.autograd.set_multithreading_enabled(False), mode:
                yield
        finally:
            torch._C._autograd._saved_tensors_hooks_set_tracing(were_hidden)
