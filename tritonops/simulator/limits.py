"""How hard a launch presses on each of a GPU's limits. These are counts, never times."""

import ctypes
import functools
import math
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

from triton.compiler import CompiledKernel

from . import amd, translate
from .arguments import encode, flatten
from .assembly import Issued, amd_instructions, resources_of, with_costs
from .driver import Launcher
from .gpus import Gpu
from .machine import Extent, HostProgram, LaunchRequest, map_nothing

SAMPLED_RUN = 12  # neighbours, so that a row that is shared out unevenly is sampled whole
MOST_RUNS = 12  # in a sample, which otherwise has a 256th of the programs
MOST_RESIDENT = 32
Grid = tuple[int, int, int]


class Limits(NamedTuple):
    name: str
    gpu: Gpu
    least_bytes: float  # with a cache that forgets nothing
    bytes: float  # with the GPU's own, shared by the programs in flight
    issued: Issued
    registers: int
    spills: int  # bytes of a thread's stack
    resident: int  # programs on a multiprocessor
    programs: int
    prefetches: bool  # so that a program loads while it reduces

    @property
    def busy(self) -> float:
        """The share of multiprocessors at work, over all waves."""
        count = self.gpu.multiprocessors
        return self.programs / (-(-self.programs // count) * count)

    @property
    def loads(self) -> dict[str, float]:
        """Each over what the GPU could do while it moves the least bytes."""
        cycles = self.least_bytes * self.gpu.cycles_a_byte
        return {
            "memory": self.bytes / self.least_bytes,
            "instructions": self.issued.instructions / (cycles * self.gpu.lanes),
            "special functions": self.issued.special / (cycles * self.gpu.special_lanes),
        }

    @property
    def tightest(self) -> str:
        name, load = max(self.loads.items(), key=lambda pair: pair[1])
        if self.busy * load < 0.9:
            return "idle multiprocessors"
        return name if self.resident > 1 or self.prefetches else "one resident program"

    def __str__(self) -> str:
        loads = ", ".join(f"{name} {load:.2f}" for name, load in self.loads.items())
        spills = f", {self.spills} bytes of stack" if self.spills else ""
        return (
            f"tightest limit: {self.tightest}. Loads: {loads}. "
            f"{self.issued.instructions / self.bytes:.1f} instructions a byte, "
            f"{self.registers} registers{spills}, {self.resident} programs resident, "
            f"{self.busy:.0%} of multiprocessors busy"
        )


def limits_of(
    launcher: Launcher,
    gpu: Gpu,
    grid: Grid,
    arguments: bytes,
    memory: Sequence[Extent],
    find_more: Any = map_nothing,
    is_whole: bool = False,
) -> Limits:
    """It runs a sample of the launch's programs, from all over its grid, unless it `is_whole`."""
    meta, programs = launcher.metadata, math.prod(grid)
    resources, threads = _resources(launcher), meta.num_warps * gpu.target.warp_size
    by_registers = gpu.registers // (threads * -(-resources["REG"] // 8) * 8)
    resident = min(
        gpu.threads // threads, by_registers, gpu.shared // max(meta.shared, 1), MOST_RESIDENT
    )
    share = gpu.cache // min(programs, resident * gpu.multiprocessors)
    program = _counting_program(launcher)
    done, scale = sampled(program, grid, arguments, memory, find_more, is_whole, share)
    least = 32 * scale * max(done.loads.launch_sectors + done.stores.launch_sectors, 1)
    issued = Issued(scale * done.issued, scale * done.special)
    if meta.target.backend == "hip":
        ratio = scale * done.instructions / amd.steps_in(launcher.file(".llir").read_text())
        in_text = amd_instructions(launcher.file(".amdgcn").read_text(), meta.name)
        issued = Issued(*(ratio * n for n in in_text))
    moved = least, least + 32 * scale * done.forgotten_sectors
    held = resources["REG"], resources["STACK"], resident
    return Limits(meta.name, gpu, *moved, issued, *held, programs, _prefetches(launcher))


class Blank(NamedTuple):
    """An argument that points at zeros, which take no memory until they are touched."""

    size: int


def limits_on_blanks(
    kernel: CompiledKernel, gpu: Gpu, programs: int, values: Sequence[object]
) -> Limits:
    launcher = Launcher(kernel.src, kernel.metadata)
    maps = {n: mmap.mmap(-1, x.size) for n, x in enumerate(values) if isinstance(x, Blank)}
    places = {n: ctypes.addressof(ctypes.c_char.from_buffer(own)) for n, own in maps.items()}
    pairs = flatten(launcher.types, [places.get(n, x) for n, x in enumerate(values)])
    arguments = b"".join(encode(*pair) for pair in pairs) + bytes(16)
    memory = [(places[n], len(own)) for n, own in maps.items()]
    return limits_of(launcher, gpu, (programs, 1, 1), arguments, memory)


@functools.cache
def _prefetches(launcher: Launcher) -> bool:
    is_nvidia = launcher.metadata.target.backend == "cuda"
    return is_nvidia and "prefetch.global" in launcher.file(".ptx").read_text()


@functools.cache
def _resources(launcher: Launcher) -> dict[str, int]:
    return resources_of(launcher.binary)


@functools.cache
def _counting_program(launcher: Launcher) -> HostProgram:
    """For NVIDIA, it also counts the machine instructions of each PTX instruction that it runs."""
    if launcher.metadata.target.backend == "hip":
        return launcher.program
    ptx = with_costs(launcher.file(".ptx").read_text(), launcher.binary)
    return launcher.program_of(translate.code_of(ptx))


def sampled(
    program: HostProgram,
    grid: Grid,
    arguments: bytes,
    memory: Sequence[Extent],
    find_more: Any,
    is_whole: bool = False,
    cache_share: int = 0,
) -> tuple[LaunchRequest, float]:
    """The counts of some of its programs, and how many times as many the launch has."""
    programs = math.prod(grid)
    runs = min(MOST_RUNS, math.ceil(programs / (256 * SAMPLED_RUN)))
    if is_whole or runs * SAMPLED_RUN >= programs:
        runs = 0
    done = program.run(grid, arguments, memory, find_more, True, cache_share, runs, SAMPLED_RUN)
    return done, programs / (runs * SAMPLED_RUN or programs)
