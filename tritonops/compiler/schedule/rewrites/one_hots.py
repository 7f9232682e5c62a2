"""The gradient of a pick from each row, in one pass."""

from collections.abc import Sequence

import torch

from ...codegen import scalars
from ...ir.index import along
from ...ir.kernel import (
    Compute,
    Count,
    Fold,
    Given,
    Immediate,
    Instruction,
    Kernel,
    name_of,
    operands_of,
)
from ...ir.operations import Cast, operation
from ...ir.scalar_function import ScalarFunction
from ...ir.tiles import INT32_MAX

_PLACE_OF, _IS_AT, _IS_PLACE = map(
    ScalarFunction, (scalars.place_of, scalars.is_at, scalars.is_place)
)


def with_plain_one_hots(kernel: Kernel) -> Kernel:
    """A pick's gradient is `where(column == index, value, 0)`, whose sum needs no pass."""
    if kernel.cols is None or len(kernel.cols) != 1 or not kernel.has(Fold):
        return kernel
    steps, by_col, (axis,) = list(kernel.instructions), kernel.variation()[1], kernel.cols
    columns, length = along([axis], kernel.sizes), kernel.sizes[axis]
    if length > INT32_MAX or not any(store.offset.strides[axis] for store in kernel.stores):
        return kernel

    def is_one_hot(step: Instruction) -> bool:
        if name_of(step) != "eq" or by_col[operands_of(step)[1]]:
            return False
        assert isinstance(step, Compute)
        column = steps[step.operands[0]]
        if isinstance(column, Compute) and name_of(column) == "identity":
            column = steps[column.operands[0]] if column.operation.dtype == torch.int64 else column
        is_exact = all(cast.dtype == torch.int64 for cast in step.operation.casts)
        return is_exact and isinstance(column, Count) and column.offset == columns

    def plain(step: Instruction, new: Kernel, operands: tuple[int, ...]) -> int | None:
        def call(
            function: ScalarFunction, given: torch.dtype, dtype: torch.dtype, *own: int
        ) -> int:
            return new.add(Compute(operation(function, [Cast.to(given)] * len(own), dtype), own))

        if is_one_hot(step):  # in 32 bits
            count = new.add(Given(None, length, -1))
            place = call(_PLACE_OF, torch.int64, torch.int32, operands[1], count)
            return call(_IS_AT, torch.int32, torch.bool, new.add(Count(columns, length - 1)), place)
        if not isinstance(step, Fold) or step.op != "sum":
            return None
        if name_of(choice := steps[step.operands[0]]) != "where":
            return None
        condition, value, other = operands_of(choice)
        if not is_one_hot(steps[condition]) or by_col[value] or not _is_zero(steps, other):
            return None
        made = list(new.instructions)
        chosen = made[operands[0]]
        if not isinstance(chosen, Compute) or chosen.operation.dtype != step.dtypes[0]:
            return None
        place = operands_of(made[chosen.operands[0]])[1]
        is_inside = call(_IS_PLACE, torch.int32, torch.bool, place)
        return new.add(Compute(chosen.operation, (is_inside, *chosen.operands[1:])))

    return kernel.rewritten(plain) if any(map(is_one_hot, steps)) else kernel


def _is_zero(steps: Sequence[Instruction], n: int) -> bool:
    if name_of(step := steps[n]) == "identity":
        return _is_zero(steps, operands_of(step)[0])
    return isinstance(step, Immediate | Given) and type(step.value) is int and step.value == 0
