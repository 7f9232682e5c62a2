"""Our C++ module, from csrc/, once it is built: what it is told, and who waits for it."""

import contextlib
import functools
import gc
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch
import triton

from ...compat.dispatcher import note_dispatch_modes
from ...compat.jit import INTERPRETED
from ...compat.tracers import dynamo_callback, set_eval_frame
from ...compiler.ir.tensors import TensorSpec
from .. import torch_state
from ..device import device_type, drivers
from ..loading import launch_hooks
from ..scalars import SCALAR_CLASSES
from .extension import Extension

_Result = TypeVar("_Result")


class PythonFunctions(NamedTuple):
    """What C++ calls. csrc/base/python_calls.cpp reads these by name."""

    tensor_spec: Callable[..., TensorSpec]
    set_eval_frame: Callable[..., object]
    recover: Callable[[BaseException, bool], None]
    is_cuda_initialized: Callable[[], bool]
    dynamo_callback: Callable[[], object]


def _prepare(module: ModuleType) -> None:
    functions = PythonFunctions(
        TensorSpec, set_eval_frame, _recover, torch.cuda.is_initialized, dynamo_callback
    )
    module.prepare(SCALAR_CLASSES, functions)
    sys.modules[module.__name__] = module  # for the simulator, which imports nothing of ours
    torch_state.is_in_fused_function = module.is_in_fused_function
    # ATen's calls arrive without the GIL, so C++ cannot look these up for itself.
    _on_change_of_knobs(lambda: module.set_launch_hooks(launch_hooks()))
    _on_assignment(drivers, module.invalidate_plans)
    module.set_launch_hooks(launch_hooks())


def _on_change_of_knobs(notify: Callable[[], None]) -> None:
    knobs = triton.knobs.runtime
    scope = type(knobs).scope  # which restores them without an assignment

    @contextlib.contextmanager
    def scope_and_notify(self: object) -> Iterator[None]:
        try:
            with scope(self):
                yield
        finally:
            notify()

    type(knobs).scope = scope_and_notify
    _on_assignment(knobs, notify)


def _on_assignment(owner: object, notify: Callable[[], None]) -> None:
    def notifying(change: Callable[..., None]) -> Callable[..., None]:
        def change_and_notify(*args: object) -> None:
            change(*args)
            notify()

        return change_and_notify

    for name in ("__setattr__", "__delattr__"):
        setattr(type(owner), name, notifying(getattr(type(owner), name)))


def _recover(interrupt: BaseException, has_modes: bool) -> None:
    """Half-run context managers must end before C++ restores the thread's state."""
    error: BaseException | None = interrupt
    while error:
        with contextlib.suppress(RuntimeError):  # of a frame that is still running
            traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()
    torch_state.reset_thread()
    if not has_modes:
        note_dispatch_modes(False)


extension = Extension(_prepare)


def recorder() -> ModuleType | None:
    """The module, for what cannot fuse without it. None if nothing can fuse here."""
    if INTERPRETED or device_type() is None:
        return None
    if torch_state.is_paused():
        return extension.module  # a checkpoint must still be told of the calls, if it is loaded
    if (module := extension.get(waits=True)) is None:
        warn_of_running_plain(f"its C++ module is missing: {extension.failure}")
    return module


@functools.cache
def warn_of_running_plain(reason: str) -> None:
    warnings.warn(f"tritonops runs this as plain PyTorch, since {reason}", stacklevel=4)


def uninterrupted(function: Callable[[], _Result]) -> _Result:
    """A first Ctrl-C waits for it, and however it ends, PyTorch's state is as it was."""
    module = recorder()
    return module.run_uninterrupted(function) if module else function()
