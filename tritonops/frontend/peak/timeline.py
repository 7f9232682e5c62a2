"""A trace, replayed: who allocated each piece of memory, what it was, and when it was freed."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...compat.profiler import (
    Mark,
    MemoryEvent,
    NodeStart,
    OutOfMemory,
    RangeEnd,
    StepStart,
    TraceEvent,
)

FORWARD, BACKWARD, RECOMPUTATION = "forward", "backward", "backward's recomputation"
STEP, OUTSIDE = "the optimiser's step", "code outside the model"
WEIGHTS, GRADIENTS, STATE = "weights", "gradients", "optimiser state"
ACTIVATIONS, RECOMPUTED = "activations", "recomputed activations"
TEMPORARIES, OTHER = "temporaries", "other memory from before"


class ModuleStart(NamedTuple):
    module: str
    sequence_number: int  # of the thread's next autograd node
    is_checkpointed: bool


class ModuleEnd(NamedTuple):
    module: str
    sequence_number: int


class KnownTensor(NamedTuple):
    address: int
    size: int
    module: str | None
    kind: str
    is_8_bit: bool


Note = ModuleStart | ModuleEnd | list[KnownTensor]  # what a `Mark` stands for


class Activity(NamedTuple):
    """What a thread is doing."""

    phase: str = OUTSIDE
    module: str | None = None
    checkpoint: ModuleStart | None = None  # the outermost module under it


_NOTHING = Activity()


@dataclass
class Allocation:
    size: int
    made_in: Activity = _NOTHING
    module: str | None = None  # that it is counted for
    kind: str = OTHER
    start: int = -1  # a position in the trace, or -1 if it was there before
    end: float = math.inf
    is_8_bit: bool = False


class Moment(NamedTuple):
    position: int
    activity: Activity


class Timeline:
    def __init__(self, trace: Sequence[TraceEvent], notes: Sequence[Note]) -> None:
        self.allocations: list[Allocation] = []
        self.peak = Moment(-1, Activity())
        self.failure: Moment | None = None
        self._live: dict[int, Allocation] = {}  # by address
        self._growth = self._most_growth = 0
        self._last_node = -1  # its position
        self._stacks = defaultdict[int, list[Activity]](lambda: [Activity()])  # by thread
        # By thread: the sequence numbers from which on each module made the autograd nodes.
        self._makers = defaultdict[int, list[tuple[int, str | None]]](lambda: [(0, None)])
        for position, (_, thread, what) in enumerate(trace):
            now = Moment(position, self._stacks[thread][-1])
            if isinstance(what, MemoryEvent):
                self._count(what, now)
            elif isinstance(what, OutOfMemory):
                self.failure = now
            else:
                self._follow(notes[what.number] if isinstance(what, Mark) else what, thread, now)
        running = self.failure.activity.checkpoint if self.failure else None
        for allocation in self._live.values():
            # Backward may not have come. A checkpoint that was cut short would have freed its own.
            if running is None or allocation.made_in.checkpoint is not running:
                _count_as_kept(allocation)

    def alive_at(self, moment: Moment) -> list[Allocation]:
        return [x for x in self.allocations if x.start <= moment.position < x.end]

    def _add(self, address: int, allocation: Allocation) -> None:
        self._live[address] = allocation
        self.allocations.append(allocation)

    def _count(self, event: MemoryEvent, now: Moment) -> None:
        self._growth += event.size
        if self._growth > self._most_growth:
            self._most_growth, self.peak = self._growth, now
        if event.size < 0:
            self._free(event, now)
            return
        position, activity = now
        kind = RECOMPUTED if activity.phase == RECOMPUTATION else TEMPORARIES
        self._add(event.address, Allocation(event.size, activity, activity.module, kind, position))

    def _free(self, event: MemoryEvent, now: Moment) -> None:
        if event.address not in self._live:
            self._add(event.address, Allocation(-event.size))
        freed = self._live.pop(event.address)
        freed.size = -event.size  # as the allocator rounded it, which a `KnownTensor` does not say
        freed.end = now.position
        if freed.start < self._last_node:
            _count_as_kept(freed)
        # A lazy tensor may be allocated in any later module, but the module that saved it frees it.
        is_saved = freed.kind == RECOMPUTED or (
            freed.kind == ACTIVATIONS and not freed.made_in.checkpoint
        )
        if is_saved and now.activity.phase == BACKWARD and now.activity.module is not None:
            freed.module = now.activity.module

    def _follow(
        self, event: Note | NodeStart | StepStart | RangeEnd, thread: int, now: Moment
    ) -> None:
        stack, outer = self._stacks[thread], now.activity
        match event:
            case ModuleStart():
                phase = RECOMPUTATION if outer.phase in (BACKWARD, RECOMPUTATION) else FORWARD
                checkpoint = outer.checkpoint or (event if event.is_checkpointed else None)
                stack.append(Activity(phase, event.module, checkpoint))
                self._makers[thread].append((event.sequence_number, event.module))
            case ModuleEnd() if event.module == outer.module:  # unless an earlier pre-hook raised
                stack.pop()
                self._makers[thread].append((event.sequence_number, stack[-1].module))
            case NodeStart():
                self._last_node = now.position
                stack.append(Activity(BACKWARD, self._maker_of(event)))
            case StepStart():
                stack.append(Activity(STEP))
            case RangeEnd():
                stack.pop()
            case list():
                for tensor in event:
                    self._identify(tensor)

    def _maker_of(self, node: NodeStart) -> str | None:
        makers = self._makers[node.forward_thread]
        after = bisect.bisect(makers, node.sequence_number, key=lambda maker: maker[0])
        return makers[after - 1][1] if after else None

    def _identify(self, tensor: KnownTensor) -> None:
        if tensor.address not in self._live:
            self._add(tensor.address, Allocation(tensor.size))
        allocation = self._live[tensor.address]
        if allocation.kind not in (WEIGHTS, GRADIENTS, STATE):
            allocation.kind = tensor.kind
            allocation.module = tensor.module
            allocation.is_8_bit = tensor.is_8_bit


def _count_as_kept(allocation: Allocation) -> None:
    """What forward allocates and backward still finds alive was saved for it."""
    if allocation.kind == TEMPORARIES and allocation.made_in.phase in (FORWARD, OUTSIDE):
        allocation.kind = ACTIVATIONS
