"""Compiles kernels on other threads, before they are needed.

Triton lets go of the GIL in its compiler's passes, and runs its assembler as a process. These
threads touch neither a device nor autograd, so a call may wait for them on any thread.
"""

import concurrent.futures
import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor

from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from .. import progress
from ..compiler.codegen.variant import Variant
from .compiler import compile_variant
from .forking import at_fork

UNCLAIMED_LIMIT = 64  # a kernel that nothing has asked for by then was a wrong guess

_started: dict[tuple[Variant, GPUTarget], Future[CompiledKernel]] = {}


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """The ranks on a machine share its cores."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // ranks, 1), "tritonops")


def _forget_threads() -> None:
    _pool.cache_clear()
    _started.clear()


def wait_for_all() -> None:
    """Before a fork, since a compiler that is halfway holds locks."""
    concurrent.futures.wait([future for future in list(_started.values()) if not future.cancel()])


at_fork(before=wait_for_all, after_in_child=_forget_threads)


def start(variant: Variant, target: GPUTarget) -> None:
    if (variant, target) in _started:
        return
    for key in list(_started)[:-UNCLAIMED_LIMIT]:
        _started.pop(key, None)
    try:
        _started[variant, target] = _pool().submit(compile_variant, variant, target)
    except RuntimeError:  # the interpreter is shutting down, or can start no more threads
        return


def compiled(variant: Variant, target: GPUTarget) -> CompiledKernel:
    """The caller compiles it if no other thread has begun to. So it does if that one has failed."""
    with progress.waiting():
        future = _started.pop((variant, target), None)
        if future is not None and not future.cancel():
            while concurrent.futures.wait([future], timeout=1).not_done:
                progress.still_waiting()
            if future.exception() is None:
                return future.result()
        return compile_variant(variant, target)
