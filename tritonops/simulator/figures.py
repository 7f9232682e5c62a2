"""The figures that the simulator reports for a launch."""

from dataclasses import dataclass
from pathlib import Path

from .assembly import resources_of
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
    cubin: Path  # or for AMD, the code object

    @property
    def dram_bytes(self) -> int:
        """Bytes of the distinct 32-byte sectors loaded, plus those stored."""
        return 32 * int(self.loads.launch_sectors + self.stores.launch_sectors)

    @property
    def requested_bytes(self) -> int:
        """Bytes of the sectors that each request touched, even if an earlier one did too."""
        return 32 * int(self.loads.request_sectors + self.stores.request_sectors)

    @property
    def coalescing(self) -> float:
        """Distinct bytes that warps asked for, over the bytes of the sectors they touched."""
        wanted = self.loads.distinct_bytes + self.stores.distinct_bytes
        return float(wanted / max(self.requested_bytes, 1))

    @property
    def bytes_per_request(self) -> float:
        """Bytes per warp-wide load or store: 16 a thread make 512, or 1,024 in a wave of 64."""
        requests = self.loads.requests + self.stores.requests
        return float((self.loads.bytes + self.stores.bytes) / max(requests, 1))

    @property
    def resources(self) -> dict[str, int]:
        """Registers (`REG`) and stack bytes (`STACK`, where spills go) of a thread."""
        return resources_of(self.cubin)
