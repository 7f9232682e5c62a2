"""Stochastic rounding of float32 to bfloat16."""

import functools
import hashlib

import torch
from torch import Tensor

from ..compiler.passes.randomness import random_bits


@functools.cache
def key_of(seed: int, place: int) -> Tensor:
    """For the parameter at this place in the optimiser. Its step is added to this."""
    digest = hashlib.blake2b(f"{seed} {place}".encode(), digest_size=7).digest()
    return torch.tensor(int.from_bytes(digest), device="cpu")


def _noise(like: Tensor, key: Tensor, serial: int) -> Tensor:
    return random_bits(key.to(like.device), serial, like.shape, 32, None)  # type: ignore[no-any-return]


# As an op it is one recorded call, so its region holds for every shape.
_library = torch.library.Library("tritonops", "FRAGMENT")
_library.define("noise_like(Tensor like, Tensor key, int serial) -> Tensor")
_library.impl("noise_like", _noise, "CompositeImplicitAutograd")


def stochastically(values: list[Tensor], key: Tensor) -> list[Tensor]:
    """Each goes up with the chance that its low 16 bits give, so its mean is exact."""
    results = []
    for n, value in enumerate(values):
        words = torch.ops.tritonops.noise_like(value, key, n // 2)
        noise = (words >> 16 if n % 2 else words) & 0xFFFF
        cut = ((value.view(torch.int32) + noise) & -0x10000).view(torch.float32)
        results.append(torch.where(value.isnan(), value, cut))
    return results
