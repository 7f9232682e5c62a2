"""Run Triton's compiled NVIDIA or AMD kernels on the CPU. See docs/simulator.md."""

from .driver import dry, install, launch_count, record
from .figures import Launch
from .machine import DeviceFault

__all__ = ["DeviceFault", "Launch", "dry", "install", "launch_count", "record"]
