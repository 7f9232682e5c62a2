"""Opens a scope around a checkpointed function, in forward and in its recomputation.

A checkpoint changes the thread's state, so the scope around it records nothing there. Without this,
each module that the function calls would be fused alone, and the calls between them not at all.
"""

import functools
from collections.abc import Callable

import torch

from ..compat.checkpoint import CheckpointGenerator, wrap_generator
from .native import Site, native


def install() -> None:
    wrap_generator(_generator_with_scope)


def _generator_with_scope(
    original: Callable[..., CheckpointGenerator],
    function: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> CheckpointGenerator:
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    site = native().current_site() if is_recorded else None
    if site is None:
        return original(function, *args, **kwargs)
    recomputed = functools.partial(_call_in_scope, site, function)
    return _around_forward(site, original(recomputed, *args, **kwargs))


def _call_in_scope(
    site: Site, function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    return site.module_caller()(function, args, kwargs)


def _around_forward(site: Site, generator: CheckpointGenerator) -> CheckpointGenerator:
    """The scope opens after the checkpoint's hook and contexts, and closes before them."""
    in_any_state = False  # the scope checks the hooks and modes for itself
    next(generator)
    try:
        with native().Block(site, None, in_any_state):
            yield
    except BaseException as error:
        generator.throw(error)
        raise
    next(generator, None)
