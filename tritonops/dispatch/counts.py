"""How many of ATen's calls ran on our kernels, and how many did not and why, in this process."""

import ctypes
import threading
from collections import Counter

CountKey = tuple[str, str | None]  # an op's name, and why it was left to PyTorch if it was

_lock = threading.Lock()
_by_python: Counter[CountKey] = Counter()
_by_fast_path: dict[CountKey, ctypes.c_int64] = {}


def count(key: CountKey) -> None:
    with _lock:
        _by_python[key] += 1


def counter_address(key: CountKey) -> int:
    """Where the fast path is to count."""
    with _lock:
        return ctypes.addressof(_by_fast_path.setdefault(key, ctypes.c_int64()))


def totals() -> Counter[CountKey]:
    with _lock:
        return _by_python + Counter({key: n.value for key, n in _by_fast_path.items()})
