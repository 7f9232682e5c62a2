"""Which tensors Triton's active driver can launch on."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import triton

drivers = triton.runtime.driver
INTERPRETED: bool = triton.knobs.runtime.interpret


def chosen_driver() -> object:
    """The active driver, or None. Unlike `drivers.active`, this starts no GPU runtime."""
    return drivers._active


def runs_on(device: torch.device) -> bool:
    if device.type == "meta":
        return False
    if INTERPRETED:
        return True
    # Triton's own choice is a GPU driver. Asking it would initialise CUDA, or fail after a fork.
    if device.type == "cpu" and chosen_driver() is drivers._default:
        return False
    return bool(device.type == drivers.active.get_active_torch_device().type)


def index_of(device: torch.device) -> int:
    return int(drivers.active.get_current_device() if device.index is None else device.index)


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` the current one inside a block."""
    return drivers.active.get_device_interface().device(index_of(device))  # type: ignore[no-any-return]


def warp_size(device: torch.device) -> int:
    if INTERPRETED:
        return 32
    with selected(device):
        return int(drivers.active.get_current_target().warp_size)
