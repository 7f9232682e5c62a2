"""Our ops' ATen counterparts, and how our kernels are substituted for theirs below autograd."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from ..compat.dispatcher import OpOverload, including_key
from ..runtime.torch_state import SUBSTITUTE, SUBSTITUTE_NAME, is_composite, overloads_of
from .override import Binder, Override


class Cover(NamedTuple):
    op: str  # the public name of the op that stands in
    binder_of: Callable[[OpOverload], Binder | None]  # None if no kernel covers that overload


covered: dict[str, Cover] = {}  # by ATen's name


def binders(ops: Iterable[str]) -> dict[OpOverload, Binder]:
    """The overloads that these ops can override. A composite one would lose its gradient."""
    ops = frozenset(ops)
    return {
        overload: binder
        for name, cover in covered.items()
        if cover.op in ops
        for overload in overloads_of(name)
        if not is_composite(overload) and (binder := cover.binder_of(overload))
    }


@functools.cache
def _substitutes() -> tuple[torch.library.Library, list[Override]]:
    """Register our kernels on a dispatch key that no tensor has, and that a thread can turn on.

    Every other op falls through that key, for as long as the returned library lives.
    """
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, SUBSTITUTE_NAME)
    every = binders({cover.op for cover in covered.values()})
    overrides = [Override(overload, binder, SUBSTITUTE_NAME) for overload, binder in every.items()]
    return library, overrides


_lock = threading.Lock()


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """In a block, PyTorch's ops keep their derivatives and run on our kernels."""
    with _lock:
        _, overrides = _substitutes()
        if overrides[-1].could_be_native():
            for override in overrides:
                override.make_native()
    with including_key(SUBSTITUTE):
        yield
