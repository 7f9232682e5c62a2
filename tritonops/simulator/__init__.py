"""Run Triton's compiled sm_90 kernels on the CPU, over CPU tensors. See docs/simulator.md."""

from .driver import dry, install, launch_count, record
from .figures import Launch
from .machine import DeviceFault

__all__ = ["DeviceFault", "Launch", "dry", "install", "launch_count", "record"]
