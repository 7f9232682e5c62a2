"""What PyTorch is doing around a call. All use of its private state is here."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import torch
from torch._C import DispatchKey, _TorchDispatchModeKey
from torch.autograd import forward_ad

from .device import chosen_driver, device_type


class _Thread(threading.local):
    is_asking = False
    is_recording = False


_thread = _Thread()
# Below autograd, and used by nothing in PyTorch but its tests of custom random generators.
SUBSTITUTE_NAME = "CustomRNGKeyId"
SUBSTITUTE = torch._C._dispatch_key_parse(SUBSTITUTE_NAME)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_jit_tracing = torch._C._is_tracing
in_transform = torch._C._are_functorch_transforms_active
_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype
_included_keys = torch._C._dispatch_tls_local_include_set
_is_autocasting = torch._C._is_any_autocast_enabled
_TRACER_MODES = [
    _TorchDispatchModeKey.FAKE,
    _TorchDispatchModeKey.PROXY,
    _TorchDispatchModeKey.FUNCTIONAL,
]


def _mask(*names: str) -> int:
    keys = (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)) for name in names)
    return sum(key.raw_repr() for key in keys)


_TRACING = _mask("FuncTorchDynamicLayerFrontMode", "Tracer", "PreDispatch", "Functionalize")
_ANY_MODE = _mask("Python")


def eager_state() -> tuple[object, ...] | None:
    """All outside its arguments that a plan depends on, or None under a tracer or transform."""
    may_be_traced = _dispatch_modes() or _has_function_mode() or in_transform() or _is_jit_tracing()
    if may_be_traced and _is_traced():  # the exact test costs twice those four
        return None
    level = forward_ad._current_level
    return _is_grad_enabled(), level, _is_autocasting(), _default_dtype(), chosen_driver()


def _is_traced() -> bool:
    keys = _included_keys().raw_repr()
    has_tracer_mode = keys & _ANY_MODE and any(map(torch._C._get_dispatch_mode, _TRACER_MODES))
    return bool(keys & _TRACING or has_tracer_mode or _thread.is_recording)


@contextlib.contextmanager
def unobserved(hides_modes: bool = True) -> Iterator[None]:
    """Ask PyTorch something while planning, unseen by modes, autograd and autocast."""
    before, _thread.is_asking = is_asking(), True
    try:
        with (
            torch._C._DisableTorchDispatch() if hides_modes else contextlib.nullcontext(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast() if hides_modes else contextlib.nullcontext(),
            torch._C._SetExcludeDispatchKeyGuard(SUBSTITUTE, True),
            torch.no_grad(),
        ):
            yield
    finally:
        _thread.is_asking = before


def is_asking() -> bool:
    return _thread.is_asking


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Our own ops give way to PyTorch's in a block, as they do for any tracer."""
    _thread.is_recording, had_forward_mode = True, torch._C._is_fwd_grad_enabled()
    torch._C._set_fwd_grad_enabled(True)  # so that it shows when an `autograd.Function` runs
    try:
        with torch._C._SetExcludeDispatchKeyGuard(SUBSTITUTE, True):  # which the native router sees
            yield
    finally:
        _thread.is_recording = False
        torch._C._set_fwd_grad_enabled(had_forward_mode)


def is_recording() -> bool:
    return _thread.is_recording


def has_memory(tensor: torch.Tensor) -> bool:
    """False of the stand-ins that transforms make, and of autograd's efficient zeros."""
    is_wrapper = not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor)
    return not is_wrapper and bool(tensor.data_ptr() or not tensor.numel())


def requires_grad(values: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad for value in values
    )


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # 2.11's Dynamo takes `is_exporting()` for True


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_composite(overload: torch._ops.OpOverload) -> bool:
    """Whether PyTorch writes this op in terms of others, and differentiates it through them."""
    has_kernel = overload.has_kernel_for_dispatch_key
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)


def overloads_of(name: str) -> list[torch._ops.OpOverload]:
    """An ATen op's overloads, less those that only TorchScript has."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [overload for overload in overloads if torch._C._dispatch_has_kernel(overload.name())]


def autocast_dtype() -> torch.dtype | None:
    """That of the driver's device type, if autocast is on there."""
    if _is_autocasting() and (device := device_type()) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def may_autocast(name: str) -> bool:
    """Whether autocast is on and may change the dtypes of the ATen op of this name."""
    keys = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)
    return _is_autocasting() and any(
        is_composite(overload) or any(map(overload.has_kernel_for_dispatch_key, keys))
        for overload in overloads_of(name)
    )
