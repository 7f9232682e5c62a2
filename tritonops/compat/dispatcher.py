"""PyTorch's dispatcher: its ops, keys and modes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet, FunctionSchema, _TorchDispatchModeKey
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DispatchKey", "DispatchKeySet", "OpOverload", "OpOverloadPacket"]
__all__ += ["TorchDispatchMode", "pytree"]

parse_key = torch._C._dispatch_key_parse
included_keys = torch._C._dispatch_tls_local_include_set
is_key_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
including_key = torch._C._IncludeDispatchKeyGuard
excluding_key = torch._C._SetExcludeDispatchKeyGuard

dispatch_mode_count = torch._C._len_torch_dispatch_stack
dispatch_modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
in_transform = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
is_autocasting = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms

no_dispatch_modes = torch._C._DisableTorchDispatch
popping_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
no_torch_function = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast

_TRACER_MODES = [
    _TorchDispatchModeKey.FAKE,
    _TorchDispatchModeKey.PROXY,
    _TorchDispatchModeKey.FUNCTIONAL,
]


def has_tracer_mode() -> bool:
    return any(map(torch._C._get_dispatch_mode, _TRACER_MODES))


def op_named(name: str, overload: str) -> OpOverload:
    """As a schema names it, such as "aten::add" and "Tensor"."""
    namespace, _, packet = name.partition("::")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return op


def schema_of(overload: OpOverload) -> FunctionSchema:
    return overload._schema


def is_dispatched(overload: OpOverload) -> bool:
    """False of the overloads that only TorchScript has."""
    return torch._C._dispatch_has_kernel(overload.name())


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def note_dispatch_modes(has_any: bool) -> None:
    """Python keeps flags beside the stack of modes, which an interrupt can leave set."""
    flags = vars(torch.utils._python_dispatch)
    flags.update({name: has_any for name in flags if name.startswith("_is_in_")})
    torch._C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals(has_any)


def holds_sizes(kind: Any) -> bool:
    """Whether a schema's type is `SymInt`, or a list or an optional of those."""
    return kind.kind() == "SymIntType" or any(map(holds_sizes, kind.containedTypes()))


def hide_key_from_higher_order_ops(key: DispatchKey) -> None:
    """Make higher-order ops, such as `torch.cond`, skip `key`.

    They dispatch in Python, and raise an error for a key that they have no kernel for.
    """
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)  # for later ones
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)


@contextlib.contextmanager
def popping_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield
