"""PyTorch's dispatcher: its ops, keys and modes."""

import torch
from torch._C import DispatchKey, DispatchKeySet, FunctionSchema, _TorchDispatchModeKey
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DeviceContext", "DispatchKey", "DispatchKeySet", "OpOverload", "OpOverloadPacket"]
__all__ += ["TorchDispatchMode", "pytree", "temporarily_clear_interpreter_stack"]

parse_key = torch._C._dispatch_key_parse
included_keys = torch._C._dispatch_tls_local_include_set
excluded_keys = torch._C._dispatch_tls_local_exclude_set
including_key = torch._C._IncludeDispatchKeyGuard
excluding_key = torch._C._SetExcludeDispatchKeyGuard
forcing_keys = torch._C._ForceDispatchKeyGuard

dispatch_mode_count = torch._C._len_torch_dispatch_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
function_modes = torch.overrides._get_current_function_mode_stack
factory_functions = torch.utils._device._device_constructors
in_transform = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
is_autocasting = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms

no_dispatch_modes = torch._C._DisableTorchDispatch
popping_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
no_torch_function = torch._C.DisableTorchFunction
no_subclass_function = torch._C.DisableTorchFunctionSubclass
no_autocast = torch._C._DisableAutocast

# Where the functions of `torch` and `torch.nn.functional` say that they are from.
FUNCTION_MODULES = {None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional"}
FUNCTION_MODULES |= {"torch._C._nn", "torch._C._special", "torch._C._linalg"}

_TRACER_MODES = [
    _TorchDispatchModeKey.FAKE,
    _TorchDispatchModeKey.PROXY,
    _TorchDispatchModeKey.FUNCTIONAL,
]


def has_tracer_mode() -> bool:
    return any(map(torch._C._get_dispatch_mode, _TRACER_MODES))


def schema_of(overload: OpOverload) -> FunctionSchema:
    return overload._schema


def is_dispatched(overload: OpOverload) -> bool:
    """False of the overloads that only TorchScript has."""
    return torch._C._dispatch_has_kernel(overload.name())


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()
