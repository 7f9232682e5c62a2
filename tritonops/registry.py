"""Ops by name: every built-in, and the ones that users add."""

import difflib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

__all__ = ["get", "names", "register"]

_Op = TypeVar("_Op", bound=Callable[..., Any])
_ops: dict[str, Callable[..., Any]] = {}
_lock = threading.Lock()


def get(name: str) -> Callable[..., Any]:
    """The op of that name, or a KeyError that suggests near ones."""
    if name in _ops:
        return _ops[name]
    near = difflib.get_close_matches(str(name), names())
    hint = f"did you mean {' or '.join(map(repr, near))}?" if near else "see registry.names()"
    raise KeyError(f"no op is named {name!r}: {hint}")


def names() -> list[str]:
    """All names, sorted."""
    return sorted(_ops)


def register(name: str, op: _Op, *, override: bool = False) -> _Op:
    """File `op` under `name` and return it. A taken name is refused unless `override` is set."""
    if not isinstance(name, str):
        raise TypeError(f"register: name must be a string, got {name!r}")
    if not name:
        raise ValueError("register: name must not be empty")
    if not callable(op):
        raise TypeError(f"register: op must be callable, got {op!r}")
    with _lock:
        if name in _ops and not override:
            raise ValueError(
                f"an op is already named {name!r}: "
                "replace it with registry.register(name, op, override=True)"
            )
        _ops[name] = op
    return op
