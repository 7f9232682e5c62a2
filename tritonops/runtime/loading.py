"""Compiled kernels, loaded on a device, and launched with as little work as Triton allows."""

import threading
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from .compiler import Variant, compile_variant
from .device import INTERPRETED, drivers, index_of, selected, target_of
from .forking import at_fork

# Never evicted: Triton unloads a kernel that it drops, and a CUDA graph may still launch it.
loaded: dict[tuple[Variant, object, torch.device], "Kernel"] = {}
_loading = threading.Lock()
at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)
_knobs = triton.knobs.runtime


def launch_hooks() -> list[Any]:
    """Each a list of what profilers have added, a function that was assigned instead, or None."""
    return [getattr(h, "calls", h) for h in (_knobs.launch_enter_hook, _knobs.launch_exit_hook)]


@dataclass(frozen=True)
class Kernel:
    variant: Variant
    device: torch.device
    index: int = field(compare=False)
    compiled: Any = field(compare=False)  # Triton's, or None under the interpreter

    def __str__(self) -> str:
        return f"{self.variant.kernel.fn.__name__} on {self.device}"

    def launch(self, programs: int, operands: Any, geometry: tuple[int, ...]) -> None:
        """In the device's current stream."""
        compiled, constants = self.compiled, self.variant.constants
        if compiled is None:
            self.variant.kernel[(programs,)](operands, geometry, *constants)
        elif (driver := drivers.active).get_current_device() != self.index:
            with selected(self.index):
                self.launch(programs, operands, geometry)
        elif any(launch_hooks()):
            compiled[programs, 1, 1](operands, geometry, *constants)
        else:
            stream = driver.get_current_stream(self.index)
            handles = stream, compiled.function, compiled.packed_metadata, None, None, None
            compiled.run(programs, 1, 1, *handles, operands, geometry, *constants)


def fit_to_grid(variant: Variant, programs: int, target: GPUTarget) -> Variant:
    """HIP counts a launch's threads in 32 bits, so on a huge grid each thread does more."""
    most_warps = (2**32 - 1) // (programs * target.warp_size) if target.backend == "hip" else 32
    if programs >= 2**31 or not most_warps:
        raise RuntimeError(f"tritonops: a launch of {programs:,} programs is over the GPU's limit")
    return replace(variant, warps=min(variant.warps, 1 << (most_warps.bit_length() - 1)))


def load(variant: Variant, device: torch.device, programs: int) -> Kernel:
    if INTERPRETED:
        return Kernel(variant, device, -1, None)
    variant = fit_to_grid(variant, max(programs, 1), target_of(device))
    key = variant, drivers.active, device
    with _loading:  # what holds this waits for no other thread
        if (kernel := loaded.get(key)) is None:
            with selected(index := index_of(device)):
                compiled = compile_variant(variant, target_of(device))
                compiled._init_handles()
            kernel = loaded[key] = Kernel(variant, device, index, compiled)
    return kernel
