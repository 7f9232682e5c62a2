"""Two pretend GPUs for a CUDA build of PyTorch. See docs/development.md.

PyTorch's allocators, streams, graphs and autograd threads and Triton's own driver and launcher are
the real ones. Below them, csrc/ keeps device memory on the host and a queue for each stream,
`kernels` has the simulator run Triton's kernels, and `aten` has the CPU compute for ATen's.
"""

import contextlib
import ctypes
import os

import torch

IS_ACTIVE = "CUDA_STAND_IN" in os.environ
# Between them, these put any two streams in both orders, with and without running ahead.
SEEDS = (0, 1, 2, 3)


@contextlib.contextmanager
def seeded(seed):
    """Order the streams by `seed` in a block, which starts and ends with every queue empty.

    A real GPU picks its own order.
    """
    _synchronise_all()
    earlier = _exchange_seed(seed)
    try:
        yield
    finally:
        try:
            _synchronise_all()  # after an error too, or a fault would be blamed on the next block
        finally:
            _exchange_seed(earlier)


def _exchange_seed(seed):
    return ctypes.CDLL(os.environ["CUDA_STAND_IN"]).exchange_seed(seed) if IS_ACTIVE else seed


def _synchronise_all():
    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)
