"""While a fused model runs, the two ways into PyTorch that no mode sees are given real tensors."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd import Function

from ..compat.tracers import dynamos_entry
from .deferred import real

_lock = threading.Lock()
_originals: dict[tuple[Any, str], Any] = {}
_users = 0


@contextlib.contextmanager
def barriers(before_compiled: Callable[[], None]) -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _install(before_compiled)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for (owner, name), original in () if _users else _originals.items():
                setattr(owner, name, original)


def _install(before_compiled: Callable[[], None]) -> None:
    dynamo, entry = dynamos_entry()
    apply, enter = vars(Function)["apply"], getattr(dynamo, entry)
    _originals.update({(Function, "apply"): apply, (dynamo, entry): enter})

    def apply_to_real(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return apply.__get__(None, cls)(*map(real, args), **kwargs)

    def enter_compiled(callback: Any) -> Any:
        if callback is not None:
            before_compiled()
        return enter(callback)

    Function.apply = classmethod(apply_to_real)
    setattr(dynamo, entry, enter_compiled)
