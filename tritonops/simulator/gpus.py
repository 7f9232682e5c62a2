"""The sizes and rates of a GPU that limit a memory-bound kernel."""

from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget


class Gpu(NamedTuple):
    target: GPUTarget
    multiprocessors: int
    clock: float  # in Hz, at its highest
    bandwidth: float  # of its memory, in bytes a second
    cache: int  # the bytes of its last level
    shared: int  # bytes of each multiprocessor
    threads: int = 2048  # that one holds
    registers: int = 65536
    lanes: int = 128  # thread instructions that one issues in a cycle
    special_lanes: int = 16  # of those, for `exp2`, `log2`, `rsqrt` and reciprocals

    @property
    def cycles_a_byte(self) -> float:
        """Of all its multiprocessors together."""
        return self.multiprocessors * self.clock / self.bandwidth


def _nvidia(arch: int) -> GPUTarget:
    return GPUTarget("cuda", arch, 32)


def _amd(arch: str, warp: int = 64) -> GPUTarget:
    return GPUTarget("hip", arch, warp)


MB, KB = 2**20, 2**10
# As published for H100 SXM, A100 80 GB, L4, B200, MI300X, MI210 and RX 7900 XTX.
GPUS = {
    "sm_90": Gpu(_nvidia(90), 132, 1.98e9, 3.35e12, 50 * MB, 227 * KB),
    "sm_80": Gpu(_nvidia(80), 108, 1.41e9, 2.04e12, 40 * MB, 163 * KB),
    "sm_89": Gpu(_nvidia(89), 58, 2.04e9, 0.3e12, 48 * MB, 99 * KB, 1536),
    "sm_100": Gpu(_nvidia(100), 148, 1.98e9, 7.7e12, 126 * MB, 227 * KB),
    "gfx942": Gpu(_amd("gfx942"), 304, 2.1e9, 5.3e12, 256 * MB, 64 * KB, 2048, 131072, 64),
    "gfx90a": Gpu(_amd("gfx90a"), 104, 1.7e9, 1.64e12, 8 * MB, 64 * KB, 2048, 131072, 64),
    "gfx1100": Gpu(_amd("gfx1100", 32), 48, 2.5e9, 0.96e12, 96 * MB, 64 * KB, 2048, 196608),
}


def gpu_of(device: torch.device, target: GPUTarget) -> Gpu:
    """A real device says its own sizes. The rest is as for its architecture, or its vendor's."""
    vendors = [gpu for gpu in GPUS.values() if gpu.target.backend == target.backend]
    gpu = next((gpu for gpu in vendors if gpu.target == target), vendors[0])
    if device.type == "cpu":
        return gpu
    own = torch.cuda.get_device_properties(device)
    gpu = gpu._replace(target=target, multiprocessors=own.multi_processor_count)
    if target.backend == "hip":  # which reports a cache of the level before its last
        return gpu
    return gpu._replace(
        clock=1e3 * own.clock_rate,
        bandwidth=2e3 * own.memory_clock_rate * own.memory_bus_width / 8,
        cache=own.L2_cache_size,
        shared=own.shared_memory_per_multiprocessor,
        threads=own.max_threads_per_multi_processor,
    )
