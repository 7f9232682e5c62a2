"""Keys for random ops, from PyTorch's generator of the device."""

import functools
import hashlib
import threading

import torch

from .device import selected
from .torch_state import unobserved

KEYS = 2**52, 2**53  # a call's guards tell no two of these apart
_lock = threading.Lock()


@functools.cache
def _zero(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(0, device=device)


def draw(device: torch.device, on_device: bool) -> torch.Tensor | int:
    """One of a key's two terms, of which the other is 0.

    The number costs no launch. But a CUDA graph would replay it, so there the device draws.
    """
    with unobserved():
        if device.type != "cuda":
            return _zero(device) if on_device else int(torch.randint(*KEYS, (), device=device))
        with selected(device.index):
            if torch.cuda.is_current_stream_capturing():
                return torch.randint(*KEYS, (), device=device) if on_device else 0
        if on_device:
            return _zero(device)
        generator = torch.cuda.default_generators[device.index]
        with _lock:
            state = generator.initial_seed(), generator.get_offset()
            generator.set_offset(state[1] + 4)
    return KEYS[0] + int.from_bytes(hashlib.blake2b(repr(state).encode()).digest()) % KEYS[0]
