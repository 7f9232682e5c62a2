"""Gives a function that fused code checkpoints a scope of its own, in both of its runs.

A checkpoint changes the thread's state, so the scope around it records nothing there. Without this,
each module that the function calls would be fused alone, and the calls between them not at all.
"""

import functools
from collections.abc import Callable

import torch

from ..compat.checkpoint import Steps, wrap_steps
from .native import Site, native


def install() -> None:
    wrap_steps(_steps_of)


def _steps_of(
    pytorchs: Callable[..., Steps],
    function: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> Steps:
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    site = native().current_site() if is_recorded else None
    if site is None:
        return pytorchs(function, *args, **kwargs)
    recomputed = functools.partial(_call_in_scope, site, function)
    return _around_forward(site, pytorchs(recomputed, *args, **kwargs))


def _call_in_scope(
    site: Site, function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    return site.module_caller()(function, args, kwargs)


def _around_forward(site: Site, steps: Steps) -> Steps:
    """The scope opens after the checkpoint's hook and contexts, and closes before them."""
    next(steps)
    try:
        with native().Block(site, None, False):
            yield
    except BaseException as error:
        steps.throw(error)
        raise
    next(steps, None)
