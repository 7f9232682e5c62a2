"""The table from which a kernel reads the members of a list.

In int64, it holds each member's operands, then each member's first program, tile count and
geometry, and last, as int32, each program's member. Only the operands change between calls.
"""

import struct
from array import array
from collections.abc import Sequence

import torch

from .device import drivers, selected
from .plan import ListLaunch
from .torch_state import unobserved

# A graph repeats its copy from the host and its launch whenever it is replayed, for all we know.
_captured: list[tuple[torch.Tensor, torch.Tensor]] = []


def fixed_part(launch: ListLaunch) -> tuple[bytes, int]:
    """All of the table but the operands, and the number of programs."""
    geometries, owners = array("q"), array("i")
    for n, member in enumerate(launch.members):
        geometries.extend((len(owners), member.programs, *member.geometry))
        owners.extend(array("i", [n]) * -(-member.programs // launch.tiles))
    return geometries.tobytes() + owners.tobytes() + bytes(len(owners) % 2 * 4), len(owners)


class TableLauncher:
    """Keeps the last table, which an equal one on the same stream may use again.

    A table is never overwritten. PyTorch's allocators free both copies in stream order.
    """

    def __init__(self, launch: ListLaunch) -> None:
        self.kernel, self.members = launch.kernel, launch.members
        self.fixed, self.programs = fixed_part(launch)
        codes = "".join("d" if type_.startswith("fp") else "q" for type_ in launch.types)
        self.pack = struct.Struct(codes * len(self.members)).pack
        self.indices = [index for member in self.members for index in member.operands]
        self.shifts = [
            (n * len(codes) + operand, shift)
            for n, member in enumerate(self.members)
            for operand, shift in enumerate(member.shifts)
            if shift
        ]
        self.last: tuple[bytes, int, torch.Tensor] | None = None

    def __call__(self, cells: Sequence[int]) -> None:
        """`cells` are the call's values, with addresses in place of tensors."""
        operands = list(map(cells.__getitem__, self.indices))
        for place, shift in self.shifts:
            operands[place] += shift
        self.kernel.launch(self.programs, (self._table(self.pack(*operands)), len(self.members)))

    def _table(self, changing: bytes) -> torch.Tensor:
        device, index = self.kernel.device, self.kernel.index
        stream, last, is_cuda = (
            drivers.active.get_current_stream(index),
            self.last,
            device.type == "cuda",
        )
        with selected(index), unobserved():
            is_captured = is_cuda and torch.cuda.is_current_stream_capturing()
            if last and last[:2] == (changing, stream) and not is_captured:
                return last[2]
            host = torch.frombuffer(bytearray(changing + self.fixed), dtype=torch.int64)
            host = host.pin_memory() if is_cuda else host
            table = host.to(device, non_blocking=True, copy=True)
        if is_captured:
            _captured.append((host, table))
        else:
            self.last = changing, stream, table
        return table
