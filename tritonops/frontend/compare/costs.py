"""A step's launches, peak memory and time. Each takes a step of its own, as each slows a step."""

import contextlib
import gc
import time
from collections.abc import Iterator, Mapping, Sequence

import torch
import triton

from ...capture.operation import tensors_of
from ...capture.safety.thread_state import fuse_under
from ...compat import profiler
from ...compat.dispatcher import OpOverload, TorchDispatchMode, dispatch_mode_count
from ...report import Report, Tally
from ..peak.measure import PeakMeter
from .models import KnownModels
from .record import LaunchCount, RunRecord

# They allocate, describe or read back a tensor. Views are known by their schemas.
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_NO_KERNEL |= {"_unsafe_view", "set_", "record_stream", "_local_scalar_dense", "is_same_size"}


@fuse_under
class _OpCounter(TorchDispatchMode):
    """The profiler would not do: it lists deferred calls as if PyTorch had run them."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.count = 0

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if not isinstance(func, OpOverload) or _has_kernel(func):
            tensors = tensors_of((result, args))
            self.count += any(x.device.type == self.device.type for x in tensors)
        return result


def _has_kernel(op: OpOverload) -> bool:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    is_bookkeeping = op.namespace in ("prim", "profiler")
    return not (is_view or is_bookkeeping or op.overloadpacket.__name__ in _NO_KERNEL)


@contextlib.contextmanager
def counting_launches(known: KnownModels, record: RunRecord) -> Iterator[None]:
    # A step begins in the middle of a script's blocks, and modes must be left in order.
    if dispatch_mode_count():
        record.notes.append("Launches were not counted, because a dispatch mode is on.")
        yield
        return
    kernels: list[object] = []
    with triton.knobs.runtime.scope(), _OpCounter(known.device) as ops:
        triton.knobs.runtime.launch_enter_hook = kernels.append
        yield
    record.launches = LaunchCount(ops.count, len(kernels))


@contextlib.contextmanager
def measuring_memory(known: KnownModels, record: RunRecord) -> Iterator[None]:
    if profiler.is_profiling():
        record.notes.append("The peak was not measured, because PyTorch's profiler is in use.")
        yield
        return
    gc.collect()  # or tensors of earlier steps, and of the other run, would count
    meter = PeakMeter(known.models)
    optimizer = known.optimizers[0] if known.optimizers else None
    has_ended = False
    try:
        with meter.measuring(Report(Tally), optimizer, known.device):
            yield
            has_ended = True
    except RuntimeError as error:
        if not has_ended:  # so it is the step's own
            raise
        record.notes.append(f"The peak was not measured: {error}.")
    record.peak = meter.peak


@contextlib.contextmanager
def timing(known: KnownModels, record: RunRecord) -> Iterator[None]:
    gpus = {x.device for _, x in known.parameters() if x.is_cuda}
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    start = time.perf_counter()
    yield
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    record.seconds.append(time.perf_counter() - start)
