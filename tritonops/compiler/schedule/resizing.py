"""An elementwise plan for dense operands of one shape, made over for another shape.

That is the commonest new shape, and takes a fraction of the time of planning it afresh.
"""

import math
from collections.abc import Hashable

from torch import Tensor

from ...runtime.plan import Hazard, Launch, Member, Plan, Values
from ...strides import TensorMeta, contiguous_strides
from ..codegen.pointwise import Pointwise
from ..ir.tensors import Access, TensorSpec
from ..ir.tiles import INT32_MAX, VECTOR_BYTES
from .tiles.tiling import flat_grid

Dense = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


def dense_layout(values: Values, guards: Values) -> tuple[Dense, Hashable] | None:
    """The layout that all tensors share if it is contiguous, and their other guards."""
    layouts = {
        guard[1:3] for value, guard in zip(values, guards, strict=True) if isinstance(value, Tensor)
    }
    if len(layouts) != 1 or len(layout := layouts.pop()) != 2:  # a subclass or a sparse one
        return None
    shape, strides = layout
    # Beyond that size, offsets and pointers are compiled differently.
    if not 1 < math.prod(shape) < INT32_MAX // VECTOR_BYTES or strides != contiguous_strides(shape):
        return None
    pairs = zip(values, guards, strict=True)
    rest = [
        (guard[0], *guard[3:]) if isinstance(value, Tensor) else guard for value, guard in pairs
    ]
    return (tuple(shape), strides), (len(shape), *rest)


def resized(plan: Plan, shape: tuple[int, ...], strides: tuple[int, ...]) -> Plan:
    (launch,), count = plan.launches, math.prod(shape)
    assert isinstance(launch, Launch)
    code = launch.kernel.variant.code
    assert isinstance(code, Pointwise)

    def access(old: Access) -> Access:
        size = old.elements.shape[-1]
        in_bytes = (*shape, size), (*[stride * size for stride in strides], 1)
        return old._replace(elements=TensorMeta(old.elements.dtype, *in_bytes), end=count * size)

    extras = [
        extra._replace(shape=shape, strides=strides) if type(extra) is TensorSpec else extra
        for extra in plan.extras
    ]
    hazards = [Hazard(access(a), access(b), may_coincide) for a, b, may_coincide in plan.hazards]
    member = Member(launch.member.operands, *flat_grid(code.tiling, count))
    parts = (
        tuple(extras),
        plan.written,
        (Launch(launch.kernel, member),),
        plan.result,
        tuple(hazards),
    )
    return Plan(plan.name, plan.count, *parts)
