"""The profiler's events, with the addresses of allocations, which its public results leave out."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch._C._autograd import _KinetoEvent, _ProfilerResult
from torch._C._profiler import RecordScope, _ExtraFields_Allocation, _RecordFunctionFast
from torch.autograd.profiler import profile

next_sequence_number = torch._C._autograd._get_sequence_nr  # of this thread's next autograd node
# Of a tensor's storage. `data_ptr` would count as a write, and so copy what lazy logits read.
address_of: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]

_NODE = "autograd::engine::evaluate_function: "
_STEP = "Optimizer.step#"
_MARK = "tritonops.mark#"


class MemoryEvent(NamedTuple):
    address: int
    size: int  # negative if it was freed


class OutOfMemory:
    """An allocation failed."""


class NodeStart(NamedTuple):
    """A backward pass began to run an autograd node."""

    forward_thread: int  # which made the node. Each thread numbers its own nodes
    sequence_number: int


class StepStart:
    """An optimiser began its step."""


class RangeEnd:
    """The thread's last node or step ended."""


class Mark(NamedTuple):
    number: int


class TraceEvent(NamedTuple):
    time: int
    thread: int
    what: MemoryEvent | OutOfMemory | NodeStart | StepStart | RangeEnd | Mark


def is_profiling() -> bool:
    """On any thread."""
    return torch.autograd.profiler._is_profiler_enabled


def is_in_autograd_function() -> bool:
    """In its forward, as under a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def mark(number: int) -> None:
    """Unlike `record_function`, this makes no call that the recorder or a dispatch mode sees."""
    with _RecordFunctionFast(f"{_MARK}{number}"):
        pass


def trace_of(profiler: profile, device: torch.device) -> list[TraceEvent]:
    """In order of time. It is empty if the profiler could not start."""
    if (results := profiler.kineto_results) is None:
        return []
    return sorted([*_memory_events(results, device), *_other_events(results)], key=lambda x: x.time)


def _memory_events(results: _ProfilerResult, device: torch.device) -> Iterator[TraceEvent]:
    pending = results.experimental_event_tree()[::-1]
    while pending:
        event = pending.pop()
        pending += reversed(event.children)
        fields = event.extra_fields
        if isinstance(fields, _ExtraFields_Allocation) and fields.device == device:
            what = MemoryEvent(fields.ptr, fields.alloc_size)
            yield TraceEvent(event.start_time_ns, event.start_tid, what)


def _other_events(results: _ProfilerResult) -> Iterator[TraceEvent]:
    for event in results.events():
        name, time, thread = event.name(), event.start_ns(), event.start_thread_id()
        if name == "[OutOfMemory]":
            yield TraceEvent(time, thread, OutOfMemory())
        elif name.startswith(_MARK):
            yield TraceEvent(time, thread, Mark(int(name.removeprefix(_MARK))))
        elif start := _range_start(event):
            yield TraceEvent(time, thread, start)
            yield TraceEvent(event.end_ns(), thread, RangeEnd())


def _range_start(event: _KinetoEvent) -> NodeStart | StepStart | None:
    # The engine's range around a node covers the freeing of what that saved. But it has no
    # sequence number if one of the node's pre-hooks makes a call, so we take the node's own too.
    if event.name().startswith(_NODE) or event.scope() == RecordScope.BACKWARD_FUNCTION.value:
        return NodeStart(event.fwd_thread_id(), event.sequence_nr())
    return StepStart() if event.name().startswith(_STEP) else None
