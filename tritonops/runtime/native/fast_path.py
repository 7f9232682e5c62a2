"""Whether launches take the fast path, on which C++ replays a plan with no Python.

Built-in ops launch from Python until the C++ module is built. `TRITONOPS_ROUTER=python` has every
launch go that way, and `TRITONOPS_ROUTER=native` waits for the build.
"""

import functools
import os
from typing import Any

from ..device import drivers
from ..torch_state import IS_DISABLED, is_paused
from .module import extension
from .plans import driver_functions


@functools.cache
def _choice() -> str:
    choice = os.environ.get("TRITONOPS_ROUTER", "")
    if choice not in ("", "python", "native"):
        raise ValueError(f"TRITONOPS_ROUTER must be 'python' or 'native', got {choice!r}")
    return choice


def native_module(waits: bool = False) -> Any:
    """The C++ module, or None if launches go through Python. The first call starts its build."""
    if _choice() == "python":
        return None
    if is_paused():
        return extension.module
    is_required = _choice() == "native"
    module = extension.get(waits or is_required)
    if is_required and module is None:
        raise RuntimeError(f"TRITONOPS_ROUTER=native, but {extension.failure}")
    return module


def has_native_launch() -> bool:
    """Whether C++ may launch kernels on Triton's active driver."""
    return _choice() != "python" and driver_functions(drivers.active) is not None


def capture_test() -> int:
    """The address of the driver's `StreamIsCapturing`, or 0."""
    functions = driver_functions(drivers.active)
    return functions.is_capturing if functions else 0


def launch_count() -> int:
    """How many kernels C++ has launched in this process."""
    return int(extension.module.launch_count()) if extension.module else 0


def description() -> str:
    if IS_DISABLED:
        return "none (TRITONOPS_DISABLE=1)"
    if native_module(waits=True):
        return f"native, {extension.library}"
    return f"Python ({extension.failure or 'TRITONOPS_ROUTER=python'})"
