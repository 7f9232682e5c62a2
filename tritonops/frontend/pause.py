"""`paused`: plain PyTorch for a block."""

import contextlib
from collections.abc import Iterator

from ..compat.dispatcher import excluding_key
from ..runtime.torch_state import PAUSED


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """In a block, everything that has a PyTorch definition runs that, and nothing is built.

    Like `torch.no_grad`, it holds for this thread and for the backward passes that it starts.
    `TRITONOPS_DISABLE=1` does the same for a whole process.
    """
    with excluding_key(PAUSED, True):
        yield
