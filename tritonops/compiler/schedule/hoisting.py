"""Move arithmetic on a reduction's results into the kernel that makes them.

A channels-last batch norm has one kernel that finishes its sums, and a pointwise one that reads
them. Each thread of the second would work out `rsqrt(variance + eps) * weight` for each of its
elements. The first can do that once for each channel, with no further launch.
"""

import math
from collections.abc import Container, Sequence

import torch

from ...strides import is_dense
from ..ir.index import Index
from ..ir.kernel import (
    Compute,
    Fold,
    Given,
    Immediate,
    Instruction,
    Kernel,
    Read,
    Store,
    memories_read,
    memories_written,
    operands_of,
)
from ..ir.promotion import is_narrow
from .sizing import SizedGraph
from .turns import KernelOrMatmul


def hoist(steps: list[KernelOrMatmul], sized: SizedGraph, kept: Container[int]) -> None:
    """In place. The `kept` memories are stored even if no step reads them any more."""
    for n, reader in enumerate(steps):
        if not isinstance(reader, Kernel) or reader.cols is not None:
            continue
        for read in reader.reads:
            if read not in reader.instructions:  # an earlier move has taken it along
                continue
            position = _producer_position(read, reader, steps, sized)
            if position is None:
                continue
            producer = steps[position]
            assert isinstance(producer, Kernel)
            written_since = {x for step in steps[position:n] for x in memories_written(step)}
            steps[n] = reader = _Move(producer, reader, read, written_since, sized).apply()
            is_read = any(read.memory in memories_read(step) for step in steps)
            if not is_read and read.memory not in kept:
                producer.stores = [x for x in producer.stores if x.memory != read.memory]


def _producer_position(
    read: Read, reader: Kernel, steps: Sequence[KernelOrMatmul], sized: SizedGraph
) -> int | None:
    """The step whose reduction fills a buffer, if `read` broadcasts the whole of that buffer."""
    if read.memory not in sized.buffers or not read.is_linear or all(read.offset.strides):
        return None
    strides = read.offset.strides
    sizes = [size if stride else 1 for size, stride in zip(reader.sizes, strides, strict=True)]
    count = math.prod(sized.buffers[read.memory].view.shape)
    if read.offset.start or math.prod(sizes) != count or not is_dense(sizes, strides):
        return None
    position, *others = (n for n, step in enumerate(steps) if read.memory in memories_written(step))
    producer = steps[position]
    if others or not isinstance(producer, Kernel) or not producer.has(Fold):
        return None
    own = [store for store in producer.stores if store.memory == read.memory]
    return position if len(own) == 1 and own[0].is_linear else None


class _Move:
    """Adds to `producer` what `reader` computes for each element of the buffer that `read` takes.

    The memories in `written_since` are written by the producer or after it.
    """

    def __init__(
        self,
        producer: Kernel,
        reader: Kernel,
        read: Read,
        written_since: Container[int],
        sized: SizedGraph,
    ) -> None:
        self.producer, self.reader, self.read, self.sized = producer, reader, read, sized
        (self.store,) = (store for store in producer.stores if store.memory == read.memory)
        self.instructions, self.written_since = list(reader.instructions), written_since
        self.movable, self.depend_on_reads = set[int](), set[int]()
        for n, x in enumerate(self.instructions):
            if self._can_move(x):
                self.movable.add(n)
                if isinstance(x, Read) or not self.depend_on_reads.isdisjoint(operands_of(x)):
                    self.depend_on_reads.add(n)
        self.places: dict[int, int] = {}  # in the producer, of the reader's instructions

    def apply(self) -> Kernel:
        """Adds to the producer, and gives the reader with reads in place of what has moved."""
        staying = (x for n, x in enumerate(self.instructions) if n not in self.movable)
        used = {n for x in staying for n in operands_of(x)}
        used.update(n for store in self.reader.stores for n in store.operands)
        reads = dict[Instruction, Read]()
        for n in sorted(used & self.depend_on_reads):
            if isinstance(moved := self.instructions[n], Compute):
                reads[moved] = self._stored(n, moved.operation.dtype)
        return self.reader.rewritten(lambda x, new, _: new.add(reads[x]) if x in reads else None)

    def _can_move(self, x: Instruction) -> bool:
        if isinstance(x, Compute):  # a kernel that reduces has no complex numbers
            dtypes = x.operation.dtype, *(cast.dtype for cast in x.operation.casts)
            is_complex = any(dtype.is_complex for dtype in dtypes)
            return self.movable.issuperset(x.operands) and not is_complex
        if not isinstance(x, Read):
            return isinstance(x, Given | Immediate)
        strides = x.offset.strides
        if not x.is_linear or (any(strides) and strides != self.read.offset.strides):
            return False
        return x.memory not in self.written_since or self._made_value(x) is not None

    def _offset_in_producer(self, read: Read) -> Index:
        own, is_varied = self.store.offset, any(read.offset.strides)
        if is_varied:
            return own.shifted(read.offset.start)
        return Index(read.offset.start, (0,) * len(own.strides))

    def _made_value(self, read: Read) -> int | None:
        """The producer's instruction whose value this would read, if its store rounds nothing."""
        for store in self.producer.stores:
            is_same = (store.memory, store.offset) == (read.memory, self._offset_in_producer(read))
            if is_same and store.is_linear and read.memory in self.sized.buffers:
                return None if is_narrow(store.dtype) else store.value
        return None

    def _moved(self, n: int) -> int:
        if n not in self.places:
            x = self.instructions[n]
            if isinstance(x, Read) and (made := self._made_value(x)) is not None:
                return made
            if isinstance(x, Read):
                x = Read(x.memory, self._offset_in_producer(x))
            elif isinstance(x, Compute):
                x = Compute(x.operation, tuple(map(self._moved, x.operands)))
            self.places[n] = self.producer.add(x)
        return self.places[n]

    def _stored(self, n: int, dtype: torch.dtype) -> Read:
        dtype = torch.float32 if is_narrow(dtype) else dtype  # as it is within a kernel
        memory = self.sized.buffer_like(self.read.memory, dtype).value_index
        self.producer.stores.append(Store(memory, self.store.offset, self._moved(n), dtype))
        return Read(memory, self.read.offset)
