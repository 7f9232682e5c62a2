"""Compiled kernels, loaded on a device, and launched with as little work as Triton allows."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from ..compat.jit import INTERPRETED, bypasses_its_cache, kernel_in_cache, load_on_device
from ..compiler.codegen.variant import Variant
from . import ahead
from .device import drivers, index_of, selected, target_of
from .forking import at_fork
from .winners import winner_for

# Never evicted: Triton unloads a kernel that it drops, and a CUDA graph may still launch it.
loaded: dict[tuple[Variant, object, torch.device], "LoadedKernel"] = {}
_by_name: dict[tuple["KernelName", object], CompiledKernel] = {}  # for each driver
_loading = threading.Lock()
at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)
_knobs = triton.knobs.runtime

# It is given the kernel, the number of programs and the arguments, just before each launch.
Sampler = Callable[["LoadedKernel", int, Sequence[object]], None]
_sampler: Sampler | None = None


@contextlib.contextmanager
def sampling(sampler: Sampler) -> Iterator[None]:
    """For the tuner: show it every launch in a block, and load new kernels untuned."""
    global _sampler
    with _knobs.scope():
        # While Triton has a launch hook, C++ leaves every launch to `LoadedKernel.launch`.
        _knobs.launch_enter_hook = lambda metadata: None
        _sampler = sampler
        try:
            yield
        finally:
            _sampler = None


def launch_hooks() -> list[object]:
    """Each a list of what profilers have added, a function that was assigned instead, or None."""
    enter, exit = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return [getattr(enter, "calls", enter), getattr(exit, "calls", exit)]


class KernelName(NamedTuple):
    """By which another process finds a kernel in Triton's cache, without writing its source."""

    hash: str
    name: str
    argument_types: tuple[str | tuple[str, ...], ...]
    device_index: int


@dataclass(frozen=True)
class LoadedKernel:
    variant: Variant
    device: torch.device
    index: int = field(compare=False)
    compiled: CompiledKernel = field(compare=False)  # under the interpreter, the function

    def __str__(self) -> str:
        return f"{self.variant.code.name} on {self.device}"

    @property
    def name(self) -> KernelName:
        compiled = self.compiled
        return KernelName(compiled.hash, compiled.name, self.variant.argument_types, self.index)

    def launch(self, programs: int, arguments: Sequence[object]) -> None:
        """In the device's current stream."""
        compiled = self.compiled
        if INTERPRETED:
            compiled[(programs,)](*arguments)
        elif (driver := drivers.active).get_current_device() != self.index:
            with selected(self.index):
                self.launch(programs, arguments)
        elif any(launch_hooks()):
            if _sampler:
                _sampler(self, programs, arguments)
            compiled[programs, 1, 1](*arguments)
        else:
            stream = driver.get_current_stream(self.index)
            handles = stream, compiled.function, compiled.packed_metadata, None, None, None
            compiled.run(programs, 1, 1, *handles, *arguments)


def fit_to_grid(variant: Variant, programs: int, target: GPUTarget) -> Variant:
    """HIP counts a launch's threads in 32 bits, so on a huge grid each thread does more."""
    most_warps = (2**32 - 1) // (programs * target.warp_size) if target.backend == "hip" else 32
    if programs >= 2**31 or not most_warps:
        raise RuntimeError(f"tritonops: a launch of {programs:,} programs is over the GPU's limit")
    return replace(variant, warps=int(min(variant.warps, 1 << (most_warps.bit_length() - 1))))


def load(variant: Variant, device: torch.device, programs: int) -> LoadedKernel:
    if INTERPRETED:
        return LoadedKernel(variant, device, -1, variant.function().jitted())
    programs = max(programs, 1)
    variant = fit_to_grid(variant, programs, target_of(device))
    key = variant, drivers.active, device
    with _loading:  # what holds this waits for no thread but a compiler's
        if (kernel := loaded.get(key)) is None:
            with selected(index := index_of(device)):
                tuned = _tuned(variant, device, programs)
                kernel = loaded[key] = load_as_it_is(tuned, device, index)
    return kernel


def compile_ahead(variant: Variant, device: torch.device, programs: int) -> None:
    """Have another thread compile what `load` will need."""
    if INTERPRETED:
        return
    programs, target = max(programs, 1), target_of(device)
    variant = fit_to_grid(variant, programs, target)
    if (variant, drivers.active, device) not in loaded:
        ahead.start(_tuned(variant, device, programs), target)


def _tuned(variant: Variant, device: torch.device, programs: int) -> Variant:
    winner = variant if _sampler else winner_for(variant, device)
    return fit_to_grid(winner, programs, target_of(device))


def load_as_it_is(variant: Variant, device: torch.device, index: int) -> LoadedKernel:
    compiled = ahead.compiled(variant, target_of(device))
    load_on_device(compiled)
    kernel = LoadedKernel(variant, device, index, compiled)
    _by_name.setdefault((kernel.name, drivers.active), compiled)
    return kernel


def load_by_name(name: KernelName) -> CompiledKernel | None:
    """None if Triton's cache no longer has it."""
    key = name, drivers.active
    with _loading:
        if key not in _by_name:
            compiled = kernel_in_cache(name.hash, name.name, name.argument_types)
            if compiled is None:
                return None
            with selected(name.device_index):
                load_on_device(compiled)
            _by_name[key] = compiled
        return _by_name[key]


def may_load_by_name() -> bool:
    """Not while the tuner, or one of Triton's settings, wants other kernels than the usual ones."""
    return _sampler is None and not bypasses_its_cache()
