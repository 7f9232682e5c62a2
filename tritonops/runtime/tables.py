"""Tables of addresses, on the device."""

import torch

from .device import drivers, index_of, selected

# A graph repeats its copy from the host and its launch whenever it is replayed, for all we know.
_captured: list[tuple[torch.Tensor, torch.Tensor]] = []


class TableCache:
    """Keeps the last table, which an equal one on the same stream may use again.

    A table is never overwritten. PyTorch's allocators free both copies in stream order.
    """

    def __init__(self, device: torch.device, fixed: bytes) -> None:
        self.device, self.index, self.fixed = device, index_of(device), fixed
        self.last: tuple[bytes, int, torch.Tensor] | None = None

    def get(self, changing: bytes) -> torch.Tensor:
        """`changing` and then the fixed bytes, as int64."""
        stream, last = drivers.active.get_current_stream(self.index), self.last
        is_cuda = self.device.type == "cuda"
        with selected(self.index):
            is_captured = is_cuda and torch.cuda.is_current_stream_capturing()
            if last and last[:2] == (changing, stream) and not is_captured:
                return last[2]
            host = torch.frombuffer(bytearray(changing + self.fixed), dtype=torch.int64)
            host = host.pin_memory() if is_cuda else host
            table = host.to(self.device, non_blocking=True, copy=True)
        if is_captured:
            _captured.append((host, table))
        else:
            self.last = changing, stream, table
        return table
