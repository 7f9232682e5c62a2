"""A row reduction in two halves: one reduces each row of a chunk, and one combines all the rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...capture.operation import Operation, tensors_of
from ...capture.recorded import RecordedCall
from .cross_entropy import fused_count, token_losses, widened
from .executor import IgnoredRows
from .rows import SUMS, Role

_NONE, _MEAN, _SUM = range(3)  # ATen's values of `reduction`


def per_row(call: RecordedCall, role: Role) -> Operation:
    """The first half. It takes the call's own arguments, with a chunk for each that has rows."""
    operation, name = call.operation, call.operation.name
    if role is Role.ROW:
        return operation.with_constant("dim", -1)
    is_mean = _total_of(call, role) == _MEAN

    def reduce_rows(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if name in SUMS and x.is_floating_point():
            x = widened(x)
        return getattr(x, {"max": "amax", "min": "amin"}.get(name, name))(-1)  # type: ignore[no-any-return]

    def unreduced_loss(*args: object, **kwargs: object) -> Tensor:
        (terms,) = map(widened, tensors_of(operation.function(*args, **kwargs)))
        if role is Role.CLASS_LOSS:
            return terms
        return terms.mean(-1) if is_mean else terms.sum(-1)

    if role is Role.REDUCTION:
        return replace(operation, function=reduce_rows)
    function = _cross_entropies if name == "cross_entropy_loss" else unreduced_loss
    return replace(operation.with_constant("reduction", _NONE), function=function)


def _cross_entropies(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    return token_losses(widened(x), target, weight, ignored, smoothing)


def _total_of(call: RecordedCall, role: Role) -> object:
    """`_MEAN` or `_SUM` if the call's result is that of its rows' values. Or else `_NONE`."""
    if role is Role.ROW or call.metadata.results[0].rank:
        return _NONE
    if role is Role.REDUCTION:
        return {"mean": _MEAN, "sum": _SUM}.get(call.operation.name, _NONE)
    return call.operation.constants("reduction")[0]


class Combination(NamedTuple):
    """The second half, for one run."""

    call: RecordedCall
    role: Role
    rows: tuple[int, ...]  # the shape of its input's leading dimensions
    others: Sequence[Tensor]  # its inputs that do not come from a head, such as the targets
    scalars: Sequence[float]

    @property
    def is_tracked(self) -> bool:
        return any(result.requires_grad for result in self.call.metadata.results)

    @property
    def ignored_rows(self) -> IgnoredRows | None:
        if self.role is not Role.CLASS_LOSS or self.call.metadata.kinds[1].dtype.is_floating_point:
            return None
        return IgnoredRows(self.others[0], int(self.scalars[0]))

    def divisor(self, device: torch.device) -> Tensor | None:
        """The result is the sum of the rows' values over this. None if it is no such total."""
        total = _total_of(self.call, self.role)
        if total == _NONE:
            return None
        if total == _MEAN and (ignored := self.ignored_rows):
            weight = self.others[1] if len(self.others) > 1 else None
            return fused_count(ignored.target, weight, ignored.ignore_index)  # type: ignore[no-any-return]
        count = math.prod(self.rows) if total == _MEAN else 1
        return torch.full((), count, dtype=torch.float64, device=device)

    def combine(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        """The call's results from those of each row, but for their shapes and dtypes."""
        if self.role is Role.REDUCTION:
            return tensors_of(self.call.operation([values[0].reshape(*self.rows, 1)], self.scalars))
        divisor = self.divisor(values[0].device)
        return values if divisor is None else [values[0].sum() / divisor]
