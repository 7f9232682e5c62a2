"""The figures that the simulator reports for a launch."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import triton

from .machine import Traffic


@dataclass(frozen=True)
class Launch:
    """What one launch did. These are counts, never GPU time."""

    name: str
    grid: tuple[int, int, int]
    threads: int
    loads: Traffic
    stores: Traffic
    instructions: int
    divisions: int
    cubin: Path

    @property
    def dram_bytes(self) -> int:
        """Bytes of the distinct 32-byte sectors loaded, plus those stored."""
        return 32 * int(self.loads.launch_sectors + self.stores.launch_sectors)

    @property
    def coalescing(self) -> float:
        """Distinct bytes that warps asked for, over the bytes of the sectors they touched."""
        moved = 32 * (self.loads.request_sectors + self.stores.request_sectors)
        return float((self.loads.distinct_bytes + self.stores.distinct_bytes) / max(moved, 1))

    @property
    def bytes_per_request(self) -> float:
        """Bytes per warp-wide load or store: 512 when each thread moves 16."""
        requests = self.loads.requests + self.stores.requests
        return float((self.loads.bytes + self.stores.bytes) / max(requests, 1))

    @property
    def resources(self) -> dict[str, int]:
        """Registers (`REG`) and stack bytes (`STACK`, where spills go) of a thread."""
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(self.cubin)]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", usage)}
