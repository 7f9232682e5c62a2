"""Interleaved elements, read and stored two at a time, so that their accesses are wide."""

from collections.abc import Container
from dataclasses import replace

from ...codegen.conversions import half_of, pair_of
from ...ir.formats import BITS
from ...ir.index import Index
from ...ir.kernel import Compute, Instruction, Kernel, Read, Store
from ...ir.operations import Cast, operation
from ...ir.scalar_function import ScalarFunction
from ...ir.tensors import Constant, View

_HALF_OF, _PAIR_OF = ScalarFunction(half_of), ScalarFunction(pair_of)
_WIDE = 1 << 40  # added to a memory's index, it names the same memory as pairs


def in_pairs(kernel: Kernel, memories: dict[int, View]) -> Kernel:
    """A pointwise kernel. `memories` gains the pairs that it uses."""
    paired, reads = Kernel(kernel.sizes), {(read.memory, read.offset) for read in kernel.reads}

    def offset_of_pair(access: Read | Store, others: Container[tuple[int, Index]]) -> Index | None:
        view, (start, strides, _) = memories[access.memory], access.offset
        size = view.dtype.itemsize
        is_paired = 2 in strides and not any(stride % 2 for stride in strides)
        is_paired &= (access.memory, Index(start + 1 - start % 2 * 2, strides)) in others
        if not is_paired or size > 4 or view.alignment < 2 * size or view.negated:
            return None
        memories[access.memory + _WIDE] = replace(view, dtype=BITS[2 * size])
        return Index(start // 2, tuple(stride // 2 for stride in strides))

    def widened(read: Instruction, _: object) -> int | None:
        if not isinstance(read, Read) or (offset := offset_of_pair(read, reads)) is None:
            return None
        view, wide = memories[read.memory], read.memory + _WIDE
        parameters = (
            Cast.to(memories[wide].dtype),
            Constant(read.offset.start % 2),
            Constant(view.format),
        )
        both = paired.add(Read(wide, offset))
        return paired.add(Compute(operation(_HALF_OF, parameters, view.dtype), (both,)))

    paired.take(kernel, lambda offset: offset, widened)
    stores = {(s.memory, s.offset): s for s in paired.stores if s.dtype == memories[s.memory].dtype}
    for low in stores.values():
        if low.offset.start % 2 or (offset := offset_of_pair(low, stores)) is None:
            continue
        high, wide = stores[low.memory, low.offset.shifted(1)], memories[low.memory + _WIDE]
        formats = Constant(memories[low.memory].format), Constant(wide.format)
        join = operation(_PAIR_OF, [Cast.to(low.dtype), Cast.to(low.dtype), *formats], wide.dtype)
        both = paired.add(Compute(join, (low.value, high.value)))
        paired.stores[paired.stores.index(low)] = Store(
            low.memory + _WIDE, offset, both, wide.dtype
        )
        paired.stores.remove(high)
    return paired
