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


def hoisted(
    steps: Sequence[KernelOrMatmul], sized: SizedGraph, kept: Container[int]
) -> list[KernelOrMatmul]:
    """The `kept` memories are stored even if no step reads them any more."""
    steps = list(steps)
    for n, step in enumerate(steps):
        if not isinstance(step, Kernel) or step.cols is not None:
            continue
        for read in step.reads:
            if read not in step.instructions or (first := _maker(read, step, steps, sized)) is None:
                continue
            maker = steps[first]
            assert isinstance(maker, Kernel)
            too_late = {x for later in steps[first:n] for x in memories_written(later)}
            steps[n] = step = _Hoist(maker, step, read, too_late, sized).rest()
            is_read = any(read.memory in memories_read(each) for each in steps)
            if not is_read and read.memory not in kept:
                maker.stores = [store for store in maker.stores if store.memory != read.memory]
    return steps


def _maker(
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
    first, *others = (n for n, step in enumerate(steps) if read.memory in memories_written(step))
    maker = steps[first]
    if others or not isinstance(maker, Kernel) or not maker.has(Fold):
        return None
    own = [store for store in maker.stores if store.memory == read.memory]
    return first if len(own) == 1 and own[0].is_linear else None


class _Hoist:
    """Adds to `maker` what `reader` computes for each element of the buffer that `read` takes.

    The memories in `too_late` are written by the maker or after it.
    """

    def __init__(
        self, maker: Kernel, reader: Kernel, read: Read, too_late: Container[int], sized: SizedGraph
    ) -> None:
        self.maker, self.reader, self.read, self.sized = maker, reader, read, sized
        (self.store,) = (store for store in maker.stores if store.memory == read.memory)
        self.steps, self.too_late = list(reader.instructions), too_late
        self.movable, self.from_memory = set[int](), set[int]()
        for n, step in enumerate(self.steps):
            if self._can_move(step):
                self.movable.add(n)
                if isinstance(step, Read) or not self.from_memory.isdisjoint(operands_of(step)):
                    self.from_memory.add(n)
        self.places: dict[int, int] = {}  # in the maker, of the reader's instructions

    def rest(self) -> Kernel:
        """The reader, with reads of new buffers in place of what has moved."""
        staying = (step for n, step in enumerate(self.steps) if n not in self.movable)
        used = {n for step in staying for n in operands_of(step)}
        used.update(n for store in self.reader.stores for n in store.operands)
        reads = dict[Instruction, Read]()
        for n in sorted(used & self.from_memory):
            if isinstance(step := self.steps[n], Compute):
                reads[step] = self._stored(n, step.operation.dtype)
        return self.reader.rewritten(lambda x, new, _: new.add(reads[x]) if x in reads else None)

    def _can_move(self, step: Instruction) -> bool:
        if isinstance(step, Compute):  # a kernel that reduces has no complex numbers
            dtypes = step.operation.dtype, *(cast.dtype for cast in step.operation.casts)
            return self.movable.issuperset(step.operands) and not any(x.is_complex for x in dtypes)
        if not isinstance(step, Read):
            return isinstance(step, Given | Immediate)
        strides = step.offset.strides
        if not step.is_linear or (any(strides) and strides != self.read.offset.strides):
            return False
        return step.memory not in self.too_late or self._made_value(step) is not None

    def _offset_in_maker(self, read: Read) -> Index:
        own, is_varied = self.store.offset, any(read.offset.strides)
        if is_varied:
            return own.shifted(read.offset.start)
        return Index(read.offset.start, (0,) * len(own.strides))

    def _made_value(self, read: Read) -> int | None:
        """The maker's instruction whose value this would read, if its store rounds nothing."""
        for store in self.maker.stores:
            is_same = (store.memory, store.offset) == (read.memory, self._offset_in_maker(read))
            if is_same and store.is_linear and read.memory in self.sized.buffers:
                return None if is_narrow(store.dtype) else store.value
        return None

    def _moved(self, n: int) -> int:
        if n not in self.places:
            step = self.steps[n]
            if isinstance(step, Read) and (made := self._made_value(step)) is not None:
                return made
            if isinstance(step, Read):
                step = Read(step.memory, self._offset_in_maker(step))
            elif isinstance(step, Compute):
                step = Compute(step.operation, tuple(map(self._moved, step.operands)))
            self.places[n] = self.maker.add(step)
        return self.places[n]

    def _stored(self, n: int, dtype: torch.dtype) -> Read:
        dtype = torch.float32 if is_narrow(dtype) else dtype  # as it is within a kernel
        memory = self.sized.buffer_like(self.read.memory, dtype).value_index
        self.maker.stores.append(Store(memory, self.store.offset, self._moved(n), dtype))
        return Read(memory, self.read.offset)
