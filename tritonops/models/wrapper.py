"""What stands in for a module's `forward`."""

import functools
import inspect
import threading
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..compat.dispatcher import has_function_mode
from ..compat.jit import INTERPRETED
from ..compat.tensors import REPLICATE, replica_of
from ..compat.tracers import dynamo_callback
from ..report import Tally
from ..runtime.device import device_type
from ..runtime.plan import Values
from ..runtime.torch_state import eager_state
from .barriers import barriers
from .surroundings import has_users_mode
from .watcher import Watcher


class _Thread(threading.local):
    watcher: Watcher | None = None
    is_plain = False  # the outermost module has chosen to run as it is


_thread = _Thread()


class Forward:
    """A module with a `reason` runs as it is, though what it does to tensors is still watched.

    Pickles of fused models hold these fields: see `stored`.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        reason: str | None,
        vocabularies: Collection[int],
        tally: Tally,
    ) -> None:
        self.module, self.name, self.reason = module, name, reason
        self.vocabularies, self.tally = vocabularies, tally
        self.inner = vars(module).get("forward")  # if the module has one that its class has not

    def __reduce__(self) -> tuple[object, ...]:
        return fused_forward, (), vars(self)

    def install(self) -> None:
        vars(self.module).update({"forward": self, REPLICATE: self.replicate})

    def remove(self) -> None:
        own, self.reason = vars(self.module), "undone"  # in case another has wrapped this
        own.pop(REPLICATE, None)
        if own.get("forward") is self:
            del own["forward"]
            own.update({"forward": self.inner} if self.inner else {})

    def replicate(self) -> nn.Module:
        """For `nn.DataParallel`, whose replicas would otherwise run the first module."""
        replica = replica_of(self.module)
        if vars(replica).get("forward") is self:
            vars(replica)["forward"] = self.inner
            Forward(replica, self.name, self.reason, self.vocabularies, self.tally).install()
        return replica

    def plain(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def _bound(self) -> Any:
        return self.inner or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._bound)

    @property
    def __func__(self) -> Any:
        """For libraries that wrap the function of a method, and bind it again."""

        @functools.wraps(type(self.module).forward)
        def unbound(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            own = forward_of(module) or type(module).forward.__get__(module)
            return own(*args, **kwargs)

        return unbound

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__self__", "__globals__"):
            return getattr(self._bound, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _thread.is_plain or dynamo_callback():
            return self.plain(*args, **kwargs)
        # It is off while a backward pass that the model's own code began recomputes a checkpoint.
        if (watcher := _thread.watcher) and has_function_mode():
            return watcher.run(self, args, kwargs)
        try:
            if reason := self._stands_aside((*args, *kwargs.values())):
                self.tally.left[self.name, "forward", reason] += 1
                _thread.is_plain = True
                return self.plain(*args, **kwargs)
            _thread.watcher = Watcher()
            with barriers(_run_all), _thread.watcher:
                return _thread.watcher.run(self, args, kwargs)
        finally:
            _thread.watcher, _thread.is_plain = watcher, False

    def _stands_aside(self, values: Values) -> str | None:
        if self.reason == "undone":
            return self.reason
        if INTERPRETED or device_type() is None:
            return "there is no GPU"
        if eager_state() is None or has_users_mode():
            return "it is being traced, transformed or watched by a mode"
        first = next((x for x in values if isinstance(x, Tensor) and not x.is_nested), None)
        is_one_token = first is not None and first.ndim in (2, 3) and first.shape[1] == 1
        if is_one_token and not torch.is_grad_enabled():
            return "it decodes one token, which waits for the host and not for memory"
        return None


def fused_forward() -> Forward:
    """For pickle to fill in."""
    return Forward.__new__(Forward)


def forward_of(module: nn.Module) -> Forward | None:
    """Found by its other attribute, since something else may have wrapped `forward`."""
    owner = getattr(vars(module).get(REPLICATE), "__self__", None)
    return owner if isinstance(owner, Forward) else None


def _run_all() -> None:
    if _thread.watcher:
        _thread.watcher.run_all()
