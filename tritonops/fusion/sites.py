"""Starts the recorder on first need, and makes the sites through which code is recorded."""

import functools
from collections.abc import Callable, Collection, Sequence
from types import ModuleType

import torch
from torch import Tensor

from ..capture.safety import intercepts, thread_state
from ..compat.autograd import before_each_backward_pass
from ..compat.dispatcher import hide_key_from_higher_order_ops
from ..compat.tensors import materialise
from ..runtime.device import device_type
from ..runtime.native import fast_path
from ..runtime.native.module import extension, recorder, warn_of_running_plain
from ..runtime.torch_state import RECORDER, is_paused
from . import checkpoint_scopes, probes
from .native import NativePolicy, Site, native
from .policies.base import Policy


def can_record() -> bool:
    """It waits for the C++ module's build."""
    module = recorder()
    return module is not None and _is_sound(module)


@functools.cache
def _is_sound(module: ModuleType) -> bool:
    """On first need, this also connects the module to `safety`."""
    module.set_state_functions(
        thread_state.check_state, thread_state.refusal_label, thread_state.kind_of_mode
    )
    intercepts.hand_over_exports(module)
    checkpoint_scopes.install()
    before_each_backward_pass(functools.partial(_compute_lazy_roots, module.is_lazy))
    hide_key_from_higher_order_ops(RECORDER)
    if broken := probes.broken_reliance(module):
        warn_of_running_plain(f"this does not hold in torch {torch.__version__}: {broken}")
    return broken is None


def _compute_lazy_roots(is_lazy: Callable[[Tensor], bool], roots: Sequence[object]) -> None:
    """Once the pass has begun, their nodes must keep their edges, and so could not be fused."""
    for root in roots:
        if type(root) is Tensor and is_lazy(root):
            materialise(root)


def why_plain() -> str:
    """For the report, if nothing can be recorded."""
    if is_paused():
        return thread_state.PAUSED_REASON
    if extension.module:
        return "this PyTorch fails a check of the recorder"
    return "its C++ module is missing" if extension.failure else "there is no GPU"


def new_policy(policy: Policy, is_function: bool) -> NativePolicy | None:
    """A function's policy puts all calls in one graph. None if nothing can be fused here."""
    if not can_record() or (module := extension.module) is None:
        return None
    module.set_capture_test(fast_path.capture_test())
    return native().Policy(policy, is_function, device_type())


def new_site(
    policy: NativePolicy, is_excluded: bool = False, vocabularies: Collection[int] = ()
) -> Site:
    return native().Site(policy, is_excluded, sorted(vocabularies))
