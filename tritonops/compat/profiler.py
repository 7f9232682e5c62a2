"""The profiler's events, and the state of autograd that ties them to a model."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import torch
from torch._C._autograd import DeviceType, _KinetoEvent, _ProfilerResult
from torch._C._profiler import RecordScope, _RecordFunctionFast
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
    """In order of time. It is empty if another profiler started meanwhile, which ends this one."""
    results = profiler.kineto_results
    events = results.events() if results else []
    if not results or not any(event.name() == f"{_MARK}0" for event in events):
        return []
    threads = {event.device_resource_id(): event.start_thread_id() for event in events}
    trace = [*_other_events(events), *_memory_events(results, device, threads)]
    return sorted(trace, key=lambda event: event.time)


def _memory_events(
    results: _ProfilerResult, device: torch.device, threads: Mapping[int, int]
) -> Iterator[TraceEvent]:
    # Only the exported trace will do. `events()` has no addresses, and `experimental_event_tree()`
    # lacks the frees of a GPU's memory that happen outside any op.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        results.save(str(path))
        exported = json.loads(path.read_text(), parse_float=Decimal)  # a float loses nanoseconds
    wanted = (
        getattr(DeviceType, device.type.upper()).value,
        -1 if device.index is None else device.index,
    )
    for event in (x for x in exported["traceEvents"] if x["name"] == "[memory]"):
        fields = event["args"]
        if (fields["Device Type"], fields["Device Id"]) == wanted:
            time = exported["baseTimeNanoseconds"] + int(1000 * event["ts"])
            yield TraceEvent(
                time, threads[event["tid"]], MemoryEvent(fields["Addr"], fields["Bytes"])
            )


def _other_events(events: Iterable[_KinetoEvent]) -> Iterator[TraceEvent]:
    for event in events:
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
