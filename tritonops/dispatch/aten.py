"""Which ATen overloads our ops stand in for, and the way to have them do so below autograd."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..compat.dispatcher import OpOverload, including_key
from ..runtime.torch_state import SUBSTITUTE, SUBSTITUTE_NAME, is_composite, overloads_of
from .override import Binder, Override


class Cover(NamedTuple):
    op: str  # the public name of the op that stands in
    binder_of: Callable[[OpOverload], Binder | None]  # None if no kernel covers that overload


covered: dict[str, Cover] = {}  # by ATen's name


def binders(ops: Iterable[str]) -> dict[OpOverload, Binder]:
    """What may be overridden for these ops. A composite op may not: its gradient would vanish."""
    ops = frozenset(ops)
    return {
        overload: binder
        for name, cover in covered.items()
        if cover.op in ops
        for overload in overloads_of(name)
        if not is_composite(overload) and (binder := cover.binder_of(overload))
    }


@functools.cache
def _substitutes() -> tuple[Any, list[Override]]:
    """On a dispatch key that no tensor has, so that they reach only the thread that asks for it."""
    rest = torch.library.Library("_", "IMPL")
    rest.fallback(torch.library.fallthrough_kernel, SUBSTITUTE_NAME)
    every = binders({cover.op for cover in covered.values()})
    return rest, [Override(overload, binder, SUBSTITUTE_NAME) for overload, binder in every.items()]


_lock = threading.Lock()


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """In a block, PyTorch's ops keep their derivatives and run on our kernels."""
    with _lock:
        overrides = _substitutes()[1]
        if overrides[-1].could_be_native():
            for override in overrides:
                override.make_native()
    with including_key(SUBSTITUTE):
        yield
