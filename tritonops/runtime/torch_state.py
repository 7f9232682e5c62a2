"""What PyTorch is doing around a call."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator

import torch

from ..compat import dispatcher
from ..compat.autograd import forward_level
from ..compat.dispatcher import (
    DispatchKey,
    OpOverload,
    dispatch_mode_count,
    has_function_mode,
    in_transform,
    is_autocasting,
    is_deterministic,
    is_jit_tracing,
)
from ..compat.jit import chosen_driver
from ..compat.tensors import has_storage, is_functional
from .device import device_type


class _Thread(threading.local):
    is_asking = False


_thread = _Thread()
# Below autograd, and used by nothing in PyTorch but its tests of custom random generators.
SUBSTITUTE_NAME = "CustomRNGKeyId"
SUBSTITUTE = dispatcher.parse_key(SUBSTITUTE_NAME)
RECORDER = dispatcher.parse_key("DeferredInit")  # above autograd, and as unused
# Excluded inside `paused()`. As a key, that flag follows a backward pass to autograd's threads.
# It is a phone's backend, and below the keys that a dispatch mode's handler excludes.
PAUSED = dispatcher.parse_key("Metal")
IS_DISABLED = os.environ.get("TRITONOPS_DISABLE", "0") not in ("", "0")
# Our own ops give way to PyTorch's there, as for any tracer. The C++ module replaces this.
is_in_fused_function: Callable[[], bool] = bool
_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype


def _mask(*names: str) -> int:
    return sum(dispatcher.DispatchKeySet(dispatcher.parse_key(name)).raw_repr() for name in names)


_TRACING = _mask("FuncTorchDynamicLayerFrontMode", "Tracer", "PreDispatch", "Functionalize")
_ANY_MODE = _mask("Python")


def is_paused() -> bool:
    return IS_DISABLED or dispatcher.is_key_excluded(PAUSED)


def eager_state(has_definition: bool = True) -> tuple[object, ...] | None:
    """All outside its arguments that a plan depends on, or None if PyTorch is to take the call.

    That is under a tracer or transform, and while we are paused if the op has a PyTorch definition.
    """
    if has_definition and is_paused():
        return None
    may_be_traced = (
        dispatch_mode_count() or has_function_mode() or in_transform() or is_jit_tracing()
    )
    # The exact test costs twice those four.
    if (may_be_traced and is_traced()) or is_in_fused_function():
        return None
    return (
        _is_grad_enabled(),
        forward_level(),
        is_autocasting(),
        is_deterministic(),
        _default_dtype(),
        chosen_driver(),
    )


def is_traced() -> bool:
    keys = dispatcher.included_keys().raw_repr()
    has_tracer_mode = keys & _ANY_MODE and dispatcher.has_tracer_mode()
    return bool(keys & _TRACING or has_tracer_mode)


@contextlib.contextmanager
def unobserved(hides_modes: bool = True) -> Iterator[None]:
    """Ask PyTorch something while planning, unseen by modes, autograd and autocast."""
    before, _thread.is_asking = is_asking(), True
    try:
        with (
            dispatcher.no_dispatch_modes() if hides_modes else contextlib.nullcontext(),
            dispatcher.no_torch_function(),
            dispatcher.no_autocast() if hides_modes else contextlib.nullcontext(),
            dispatcher.excluding_key(SUBSTITUTE, True),
            dispatcher.excluding_key(RECORDER, True),
            torch.no_grad(),
        ):
            yield
    finally:
        _thread.is_asking = before


def is_asking() -> bool:
    return _thread.is_asking


def thread_cache() -> dict[str, object]:
    """For what has state, and cannot be trusted after an interrupt."""
    return vars(_thread)


def reset_thread() -> None:
    vars(_thread).clear()


def has_memory(tensor: torch.Tensor) -> bool:
    """False of the stand-ins that transforms make, and of autograd's efficient zeros."""
    is_wrapper = not has_storage(tensor) or is_functional(tensor)
    return not is_wrapper and bool(tensor.data_ptr() or not tensor.numel())


def requires_grad(values: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad for value in values
    )


def in_forward_mode() -> bool:
    return forward_level() >= 0


def is_composite(overload: OpOverload) -> bool:
    """Whether PyTorch writes this op in terms of others, and differentiates it through them."""
    has_kernel = overload.has_kernel_for_dispatch_key
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)


def overloads_of(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return list(filter(dispatcher.is_dispatched, overloads))


def autocast_dtype() -> torch.dtype | None:
    """That of the driver's device type, if autocast is on there."""
    if is_autocasting() and (device := device_type()) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def may_autocast(name: str) -> bool:
    """Whether autocast is on and may change the dtypes of the ATen op of this name."""
    keys = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)
    return is_autocasting() and any(
        is_composite(overload) or any(map(overload.has_kernel_for_dispatch_key, keys))
        for overload in overloads_of(name)
    )
