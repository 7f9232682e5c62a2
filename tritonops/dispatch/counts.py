"""How many of ATen's calls ran on our kernels, and how many did not and why, in this process."""

import ctypes
import threading
from collections import Counter

Outcome = tuple[str, str | None]  # an op, and why it was left to PyTorch if it was

_lock = threading.Lock()
_by_python: Counter[Outcome] = Counter()
_by_fast_path: dict[Outcome, ctypes.c_int64] = {}


def count(outcome: Outcome) -> None:
    with _lock:
        _by_python[outcome] += 1


def counter_address(outcome: Outcome) -> int:
    """Where the fast path is to count."""
    with _lock:
        return ctypes.addressof(_by_fast_path.setdefault(outcome, ctypes.c_int64()))


def totals() -> Counter[Outcome]:
    with _lock:
        return _by_python + Counter({outcome: n.value for outcome, n in _by_fast_path.items()})
