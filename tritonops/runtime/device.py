"""Which tensors Triton's active driver can launch on."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

from ..compat.jit import INTERPRETED, is_default_driver
from ..compiler.ir.tiles import GpuSizes

drivers = triton.runtime.driver


def device_type() -> str | None:
    """The type of device that kernels run on, if any."""
    if not is_default_driver():
        return str(drivers.active.get_active_torch_device().type)
    # Triton's own choice is a GPU driver. Asking it would initialise CUDA, or fail after a fork.
    return "cuda" if torch.cuda.is_available() else None


def runs_on(device: torch.device) -> bool:
    return device.type != "meta" if INTERPRETED else device.type == device_type()


def index_of(device: torch.device) -> int:
    return int(drivers.active.get_current_device() if device.index is None else device.index)


def selected(index: int) -> AbstractContextManager[Any]:
    """Make a device the current one inside a block."""
    return drivers.active.get_device_interface().device(index)  # type: ignore[no-any-return]


def sizes_of(device: torch.device) -> GpuSizes:
    return GpuSizes(32, 1) if INTERPRETED else _sizes(drivers.active, index_of(device))


@functools.cache
def _sizes(driver: DriverBase, index: int) -> GpuSizes:
    count = driver.utils.get_device_properties(index)["multiprocessor_count"]
    return GpuSizes(_target(driver, index).warp_size, count)


def target_of(device: torch.device) -> GPUTarget:
    return _target(drivers.active, index_of(device))


@functools.cache  # on ROCm, finding the target reads all of the device's properties
def _target(driver: DriverBase, index: int) -> GPUTarget:
    with selected(index):
        return driver.get_current_target()


def name_of(device: torch.device) -> str:
    is_real = device.type == "cuda"
    return torch.cuda.get_device_name(device) if is_real else type(drivers.active).__name__


def description() -> str:
    if device_type() is None:
        return "no GPU. Built-in ops use PyTorch, unless tritonops.simulator.install() is called"
    device, target = drivers.active.get_active_torch_device(), drivers.active.get_current_target()
    return f"{device}, {name_of(device)}, compiling for {target.backend} {target.arch}"
