"""Python's low-level threads."""

import _thread
from collections.abc import Callable


def start_bare_thread(function: Callable[..., object], *args: object) -> None:
    """It runs the function and nothing else. A `Thread` also takes `threading`'s own locks."""
    _thread.start_new_thread(function, args)
