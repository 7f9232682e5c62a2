"""The ways to compile a kernel that give the same bits, and which of them a tuner found fastest.

A device's winners are one JSON file in Triton's cache. It maps a kernel's key to a candidate's
name, and so can choose nothing that is not a candidate.
"""

import contextlib
import functools
import hashlib
import json
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.runtime.cache import CacheManager, get_cache_manager

from ..compiler.codegen.pointwise import Pointwise
from ..compiler.codegen.rows import Rows
from ..compiler.codegen.variant import Variant
from .device import name_of, target_of

FILE = "tritonops-winners.json"


def candidates(variant: Variant, device: torch.device) -> dict[str, Variant]:
    """Besides itself. Other warps would change the order of a reduction's sums."""
    target = target_of(device)
    if isinstance(variant.code, Pointwise):
        counts = (
            n for n in (variant.warps // 2, variant.warps * 2) if 0 < n * target.warp_size <= 1024
        )
        return {f"{n} warps": replace(variant, warps=n) for n in counts}
    if isinstance(variant.code, Rows) and target.backend == "cuda":
        return {f"{n} registers": replace(variant, registers=n) for n in (40, 64, 80)}
    return {}


def winner_for(variant: Variant, device: torch.device) -> Variant:
    if not (winners := winners_on(device)):
        return variant
    return candidates(variant, device).get(str(winners.get(key_of(variant))), variant)


def key_of(variant: Variant) -> str:
    text = f"{variant.function().text} {variant.operands} {variant.geometry} {variant.warps}"
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _folder(device: torch.device) -> CacheManager:
    text = f"{FILE} {name_of(device)} {target_of(device)} {triton.__version__}"
    return get_cache_manager(hashlib.sha256(text.encode()).hexdigest())


@functools.cache
def winners_on(device: torch.device) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        winners = (path := _folder(device).get_file(FILE)) and json.loads(Path(path).read_bytes())
        return winners if isinstance(winners, dict) else {}
    return {}


def keep_winners(device: torch.device, new: dict[str, str]) -> str:
    """Beside those that it had. Triton writes the file whole or not at all, and gives its path."""
    winners_on.cache_clear()
    path = _folder(device).put(json.dumps(winners_on(device) | new, indent=1), FILE, binary=False)
    winners_on.cache_clear()
    return str(path)
