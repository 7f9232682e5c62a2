"""The thread states in which calls are deferred. In any other, PyTorch makes them.

These are listed: autocast, `no_grad`, `inference_mode`, function modes, the profiler, PyTorch's
checkpoints, the offloading hooks below, and whatever the user allows with `fuse_under`.
C++ asks here about any state that has more than the first five.
"""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar, overload

import torch

from ...compat.autograd import backward_pass
from ...compat.checkpoint import SELECTIVE_MODES, Pack, saving_hooks, stack_of_saving_hooks
from ...compat.dispatcher import TorchDispatchMode, dispatch_modes
from ...report import label_of
from ...runtime.native.module import extension, warn_of_running_plain
from ...runtime.torch_state import in_forward_mode, is_paused, is_traced
from . import checkpoints

TRACED = "it is being traced or transformed"
PAUSED_REASON = "tritonops is paused"
PLAIN_FORWARD = "it is recomputed for a checkpoint whose forward pass was plain"
UNSEEN_BARRIERS = "PyTorch's GPU trace does not report events to tritonops, or another tool has it"
# Each keeps what it is handed, and gives that back. By module, and the start of the hook's name.
_OFFLOADING_HOOKS = {
    ("torch.autograd.graph", "save_on_cpu"),
    ("trl.models.activation_offloading", "OffloadActivations"),
    ("trl.models.activation_offloading", "NoOpManager"),
}
_FUSES_UNDER = "tritonops_fuses_under_it"  # an attribute of a pack hook
_watching_modes = weakref.WeakSet[type[TorchDispatchMode]]()
_Mode = TypeVar("_Mode", bound=type[TorchDispatchMode])
_Pack = TypeVar("_Pack", bound=Callable[..., object])


class ModeKind(enum.IntEnum):
    UNKNOWN = 0
    WATCHING = 1
    SELECTIVE_CHECKPOINT = 2


@overload
def fuse_under(observer: _Mode) -> _Mode: ...
@overload
def fuse_under(observer: _Pack) -> _Pack: ...
def fuse_under(observer: Callable[..., object]) -> Callable[..., object]:
    """Let code fuse under a pack hook or a class of dispatch modes, where it would run plain.

    The hook must store the tensor or a copy, and not recompute it. Use the hook that this returns.
    The mode must only watch. It sees the calls that PyTorch makes, and not those that are fused.
    """
    if isinstance(observer, type) and issubclass(observer, TorchDispatchMode):
        _watching_modes.add(observer)
        if extension.module:
            extension.module.forget_modes()
        return observer
    if isinstance(observer, type) or not callable(observer):
        raise TypeError(
            f"fuse_under: needs a pack hook or a subclass of TorchDispatchMode, got {observer!r}"
        )

    @functools.wraps(observer)
    def pack(*args: object) -> object:
        return observer(*args)

    vars(pack)[_FUSES_UNDER] = True
    return pack


def kind_of_mode(mode: type[TorchDispatchMode]) -> ModeKind:
    if mode in SELECTIVE_MODES:
        return ModeKind.SELECTIVE_CHECKPOINT
    return ModeKind.WATCHING if mode in _watching_modes else ModeKind.UNKNOWN


class ScopeState(NamedTuple):
    """What the thread's state allows a scope. C++ reads these fields by name."""

    refusal: int  # the report's label for why the scope defers nothing, or 0
    checkpoint: checkpoints.Run | None = None  # the run that receives the saved tensors
    is_selective: bool = False  # it hides the calls that we could defer from a selective checkpoint
    is_only_checkpoint: bool = False  # no other will recompute these calls


def check_state(has_unknown_keys: bool, sees_barriers: bool) -> ScopeState:
    """For a scope that opens now. A checkpoint is told of its calls even if it defers none."""
    refusal = refusal_label(has_unknown_keys, sees_barriers)
    if is_traced():
        return ScopeState(refusal)
    context = checkpoints.present_context()
    if context.is_plain:
        return ScopeState(label_of("forward", PLAIN_FORWARD))
    is_selective = any(type(mode) in SELECTIVE_MODES for mode in dispatch_modes())
    return ScopeState(refusal, context.run, is_selective, _is_only_checkpoint(context.run))


def _is_only_checkpoint(run: checkpoints.Run | None) -> bool:
    """A backward pass may be recomputing for a reentrant one, and any unlisted hook may be one."""
    if run is None or backward_pass() >= 0:
        return False
    return all(_is_listed(pack) for pack, _ in stack_of_saving_hooks()[:-1])


def refusal_label(has_unknown_keys: bool, sees_barriers: bool) -> int:
    """The report's label for why nothing is deferred in this state, or 0."""
    reason = _refusal(has_unknown_keys, sees_barriers)
    return label_of("forward", reason) if reason else 0


def _refusal(has_unknown_keys: bool, sees_barriers: bool) -> str | None:
    if is_paused():
        return PAUSED_REASON
    if is_traced():
        return TRACED
    if not sees_barriers:
        warn_of_running_plain(UNSEEN_BARRIERS)
        return UNSEEN_BARRIERS
    for mode in dispatch_modes():
        if kind_of_mode(type(mode)) is ModeKind.UNKNOWN:
            return f"the dispatch mode {type(mode).__name__} is on"
    if has_unknown_keys:
        return "the thread has a dispatch key that tritonops does not know"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    if in_forward_mode():
        return "forward-mode differentiation is on"
    hooks = saving_hooks()
    if hooks and not checkpoints.present_context().run and not _is_listed(hooks[0]):
        name = getattr(hooks[0], "__qualname__", type(hooks[0]).__name__)
        return f"the saved-tensor hook {name} is on"
    return None


def _is_listed(pack: Pack) -> bool:
    owner = getattr(pack, "__qualname__", "").partition(".")[0]
    is_offloading = (getattr(pack, "__module__", ""), owner) in _OFFLOADING_HOOKS
    return is_offloading or hasattr(pack, _FUSES_UNDER)
