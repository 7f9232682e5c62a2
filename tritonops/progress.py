"""Counts the work of tracing, planning and compiling, and tells of it while a user waits."""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

logger = logging.getLogger("tritonops")

QUIET_SECONDS = 2.0  # a shorter wait is not mentioned
SECONDS_BETWEEN_LINES = 10.0
REASON_LIMIT = 256  # that are remembered

Event = Literal["traces", "plans", "plans_from_disk", "kernels_compiled"]


@dataclass(frozen=True)
class Compilation:
    """What the process has traced, planned and compiled in some period."""

    seconds: float = 0.0  # for which calls waited
    traces: int = 0
    plans: int = 0
    plans_from_disk: int = 0
    kernels_compiled: int = 0  # as opposed to found in Triton's cache
    planned_again: tuple[str, ...] = ()  # what was, and why

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s, {self.kernels_compiled} kernels compiled, "
            f"{self.traces} traces, {self.plans} plans made, {self.plans_from_disk} read from disk"
        )


_counts = Counter[Event]()
_reasons = deque[tuple[float, str]](maxlen=REASON_LIMIT)  # each with its time


def count(event: Event) -> None:
    _counts[event] += 1


def note_planned_again(reason: str) -> None:
    _reasons.append((time.monotonic(), reason))
    logger.info("tritonops: planned again: %s", reason)


class Stopwatch:
    """Gives the work that has been done since it was made, by any thread."""

    def __init__(self) -> None:
        self.began, self._counts, self._seconds = time.monotonic(), _counts.copy(), _waits.seconds

    def read(self) -> Compilation:
        reasons = tuple(reason for when, reason in list(_reasons) if when >= self.began)
        counts = {str(event): number for event, number in (_counts.copy() - self._counts).items()}
        return Compilation(_waits.seconds - self._seconds, **counts, planned_again=reasons)


class _Waits:
    """A first step is hundreds of short waits, which the user sees as one: a *stall*."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.stall: Stopwatch | None = None
        self.next_line = QUIET_SECONDS  # in seconds of the stall

    def begin(self) -> None:
        """The stall is over if the user's own code has had most of its time."""
        if self.stall is not None:
            waited = self.stall.read().seconds
            if time.monotonic() - self.stall.began - waited <= waited + 1:
                return
        self.stall, self.next_line = Stopwatch(), QUIET_SECONDS

    def add(self, seconds: float, activity: str) -> None:
        self.seconds += seconds
        if self.stall is None or (work := self.stall.read()).seconds < self.next_line:
            return
        self.next_line = work.seconds + SECONDS_BETWEEN_LINES
        so_far = str(work) if work.traces or work.kernels_compiled else f"{work.seconds:.0f} s"
        if _is_first_rank():
            # Python shows a warning on stderr even if logging has not been set up.
            logger.warning("tritonops: %s. So far: %s", activity, so_far)


class _WaitingThread(threading.local):
    counted_until: float | None = None  # None unless the thread is waiting


_waits, _thread = _Waits(), _WaitingThread()
COMPILING = "tracing and compiling for code or sizes that are new to it"


@contextlib.contextmanager
def waiting(activity: str = COMPILING) -> Iterator[None]:
    """Around work that the user waits for. Blocks may be nested."""
    is_outermost = _thread.counted_until is None
    try:
        if is_outermost:
            _thread.counted_until = time.monotonic()
            _waits.begin()
        try:
            yield
        finally:
            still_waiting(activity)
    finally:
        if is_outermost:
            _thread.counted_until = None


def still_waiting(activity: str = COMPILING) -> None:
    """Call it every second or so in a long `waiting` block."""
    if (since := _thread.counted_until) is not None:
        _thread.counted_until = time.monotonic()
        _waits.add(_thread.counted_until - since, activity)


def _is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
