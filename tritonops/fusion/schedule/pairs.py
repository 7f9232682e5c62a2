"""Interleaved elements, read and stored two at a time, so that their accesses are wide."""

from dataclasses import replace
from typing import Any

from ...kernels.casts import half_of, pair_of
from ...planning.formats import BITS
from ...planning.operands import Constant, View
from ...planning.pointwise import Arithmetic
from ...planning.scalar_function import ScalarFunction
from ..compiler.program import Apply
from .indices import Linear
from .sizing import Sized
from .tasks import Call, Node, Read, Store, Task

_HALF_OF, _PAIR_OF = ScalarFunction(half_of), ScalarFunction(pair_of)
_WIDE = 1 << 40  # added to a memory's index, it names the same memory as pairs


def in_pairs(sized: Sized, task: Task, memories: dict[int, View]) -> Task:
    """A pointwise task. `memories` gains the pairs that it uses."""

    def pair(access: Any, others: set[tuple[int, Linear]]) -> Linear | None:
        view, (start, strides, _) = memories[access.memory], access.offset
        size = view.dtype.itemsize
        is_paired = 2 in strides and not any(stride % 2 for stride in strides)
        is_paired &= (access.memory, Linear(start ^ 1, strides)) in others
        if not is_paired or size > 4 or view.alignment < 2 * size or view.negated:
            return None
        memories[access.memory + _WIDE] = replace(view, dtype=BITS[2 * size])
        return Linear(start // 2, (*[stride // 2 for stride in strides],))

    def call(function: ScalarFunction, dtype: Any, nodes: list[Any], *constants: Any) -> int:
        inputs: Any = (*(View(-1, own, (), ()) for _, own in nodes), *map(Constant, constants))
        step = Apply(function, inputs, Arithmetic(dtype, promotes=False), dtype)
        return found.add(Call(sized.intern(step), (*[node for node, _ in nodes],)))

    def widened(node: Node) -> int | None:
        if not isinstance(node, Read) or (offset := pair(node, reads)) is None:
            return None
        view, wide = memories[node.memory], node.memory + _WIDE
        both = found.add(Read(wide, offset)), memories[wide].dtype
        return call(_HALF_OF, view.dtype, [both], node.offset.start % 2, view.format)

    found, reads = Task(task.sizes), {(read.memory, read.offset) for read in task.reads}
    found.take(task, lambda offset: offset, widened)
    stores = {(s.memory, s.offset): s for s in found.stores if s.dtype == memories[s.memory].dtype}
    for low in [store for store in stores.values() if not store.offset.start % 2]:
        if (offset := pair(low, {*stores})) is not None:
            high = stores[low.memory, low.offset._replace(start=low.offset.start + 1)]
            wide, halves = (
                memories[low.memory + _WIDE],
                [(low.node, low.dtype), (high.node, low.dtype)],
            )
            node = call(_PAIR_OF, wide.dtype, halves, memories[low.memory].format, wide.format)
            found.stores[found.stores.index(low)] = Store(
                low.memory + _WIDE, offset, node, wide.dtype
            )
            found.stores.remove(high)
    return found
