"""Finds the rows that a loss counts, so that the others cost no matmul.

A matmul's size must be known on the host, so the host has to wait for the count. If it waited with
nothing else on the stream, the GPU would idle until the next launch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..native import native
from .loop import LogitsBuffer, Projection

MIN_IGNORED_FRACTION = 1 / 16  # of the rows. Fewer would not pay for gathering the rest


class IgnoredRows(NamedTuple):
    """The function has one result, which is zero in the rows where the target is `ignore_index`."""

    target: Tensor
    ignore_index: int


def find_counted_rows(
    ignored: IgnoredRows, projections: Sequence[Projection], buffers: Sequence[LogitsBuffer]
) -> Tensor | None:
    """Their indices, or None if all rows are to be computed.

    Either way, it fills the buffers with the logits of the first rows to compute. The device picks
    those rows, so their matmul is queued before the host knows the count, and runs while it waits.
    """
    target, ignore_index = ignored
    row_count = target.numel()
    min_ignored = math.ceil(row_count * MIN_IGNORED_FRACTION)
    is_ignored = target.reshape(-1).long() == ignore_index
    ignored_count = is_ignored.sum()
    on_host = ignored_count.to("cpu", non_blocking=target.is_cuda)  # which is then pinned
    copied = torch.cuda.current_stream(target.device).record_event() if target.is_cuda else None

    # If all rows are skipped, or none, the sort leaves them in their order.
    is_skipped = is_ignored & (ignored_count >= min_ignored)
    order = is_skipped.view(torch.uint8).argsort(stable=True)
    for projection, buffer in zip(projections, buffers, strict=True):
        first_rows = order[: buffer.logits.shape[0]]
        native().compute_logits(buffer, projection.input.detach().index_select(0, first_rows))

    if copied is not None:
        copied.synchronize()
    skipped = int(on_host)
    return order[: row_count - skipped] if min_ignored <= skipped < row_count else None
