"""Compiles kernels on other threads, before they are needed.

Triton lets go of the GIL in its compiler's passes, and runs its assembler as a process. Its front
end is Python, which the caller waits for. That costs little, since it holds the GIL anyway, and in
Python 3.11.7 two threads that parse source at once can raise `SystemError`.

These threads touch neither a device nor autograd, so a call may wait for them on any thread. That
call may hold the recorder's lock, so these threads must never take it.
"""

import atexit
import concurrent.futures
import gc
import os
import threading
from concurrent.futures import Future

from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from .. import progress
from ..compat.threads import start_bare_thread
from ..compiler.codegen.variant import Variant
from .compiler import compile_variant
from .forking import at_fork

THREADS_PER_CORE = 3
MOST_THREADS = 16
UNCLAIMED_LIMIT = 64  # a kernel that nothing has asked for by then was a wrong guess

_started: dict[tuple[Variant, GPUTarget], Future[CompiledKernel]] = {}


class _CollectorPause:
    """Keeps Python's cycle collector off while any of these threads has work.

    It runs on whichever thread allocates. Freeing a deferred tensor there takes the recorder's
    lock, which the thread that waits for the kernel may hold.
    """

    def __init__(self) -> None:
        self.lock, self.jobs, self.was_enabled = threading.RLock(), 0, False

    def try_to_begin(self) -> bool:
        """It never waits, since a thread that has just turned the collector on may be in it."""
        if not self.lock.acquire(blocking=False):
            return False
        try:
            if not self.jobs:
                self.was_enabled = gc.isenabled()
            self.jobs += 1
            gc.disable()
        finally:
            self.lock.release()
        return True

    def end(self) -> None:
        with self.lock:
            self.jobs -= 1
            if not self.jobs and self.was_enabled:
                gc.enable()

    def forget_jobs(self) -> None:
        if self.jobs and self.was_enabled:
            gc.enable()
        self.lock, self.jobs = threading.RLock(), 0


_collector_pause = _CollectorPause()


def _thread_count() -> int:
    """The ranks on a machine share its cores.

    There are more threads than cores, because `start` skips a kernel when all are busy.
    """
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(THREADS_PER_CORE * max(len(os.sched_getaffinity(0)) // ranks, 1), MOST_THREADS)


def _forget_threads() -> None:
    _started.clear()
    _collector_pause.forget_jobs()


def wait_for_all() -> None:
    """Before a fork or an exit, since a compiler that is halfway holds locks."""
    concurrent.futures.wait(list(_started.values()))


at_fork(before=wait_for_all, after_in_child=_forget_threads)
atexit.register(wait_for_all)


def start(variant: Variant, target: GPUTarget) -> None:
    """It does nothing if all threads are busy."""
    running = sum(not future.done() for future in list(_started.values()))
    if (variant, target) in _started or running >= _thread_count():
        return
    for key, older in list(_started.items())[:-UNCLAIMED_LIMIT]:
        if older.done():
            _started.pop(key, None)
    parsed, future, has_thread = threading.Event(), Future[CompiledKernel](), False
    if not _collector_pause.try_to_begin():
        return
    try:
        # A pool's thread, or a `Thread`, would go on to take locks that this one needs too.
        start_bare_thread(_compile, variant, target, parsed, future)
        has_thread = True
    except RuntimeError:  # the interpreter is shutting down, or can start no more threads
        return
    finally:
        if not has_thread:
            _collector_pause.end()
    _started[variant, target] = future
    with progress.waiting():
        parsed.wait()


def _compile(
    variant: Variant, target: GPUTarget, parsed: threading.Event, future: Future[CompiledKernel]
) -> None:
    """A thread's whole life. It turns the collector on last, when nobody waits for it any more."""
    try:
        future.set_result(compile_variant(variant, target, parsed.set))
    except BaseException as error:
        future.set_exception(error)
    parsed.set()
    _collector_pause.end()


def compiled(variant: Variant, target: GPUTarget) -> CompiledKernel:
    """If no other thread has begun it, or that one failed, this one compiles it and may raise."""
    with progress.waiting():
        if (future := _started.get((variant, target))) is not None:
            while concurrent.futures.wait([future], timeout=1).not_done:
                progress.still_waiting()
            _started.pop((variant, target), None)  # only now, so that a fork waits for it
            if future.exception() is None:
                return future.result()
        return compile_variant(variant, target)
