"""A row reduction in two halves: one reduces each row of a chunk, and one combines all the rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...capture.operation import Operation, tensors_of
from ...capture.recorded import RecordedCall
from .cross_entropy import fused_count, token_losses, widened
from .ignored_rows import IgnoredRows
from .rows import SUMS, Role

Tensors = Mapping[int, Tensor]
Scalars = Mapping[int, float]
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


class Combination:
    """The second half. Its methods take the chunk's other inputs and the scalars, by number."""

    def __init__(self, call: RecordedCall, role: Role, others: Sequence[int]) -> None:
        """`others` are the call's inputs that do not come from a head, such as the targets."""
        self.call, self.role, self.others = call, role, others
        self.total = _total_of(call, role)
        self.is_tracked = any(result.requires_grad for result in call.metadata.results)
        is_class_loss = role is Role.CLASS_LOSS
        self.has_indices = is_class_loss and not call.metadata.kinds[1].dtype.is_floating_point

    def ignored_rows(self, others: Tensors, scalars: Scalars) -> IgnoredRows | None:
        if not self.has_indices:
            return None
        return IgnoredRows(others[self.others[0]], int(scalars[self.call.scalars[0]]))

    def divisor(
        self, others: Tensors, scalars: Scalars, rows: tuple[int, ...], device: torch.device
    ) -> Tensor | None:
        """The result is the sum of the rows' values over this. None if it is no such total.

        `rows` is the shape of the input's leading dimensions.
        """
        if self.total == _NONE:
            return None
        if self.total == _MEAN and (ignored := self.ignored_rows(others, scalars)):
            weight = others[self.others[1]] if len(self.others) > 1 else None
            return fused_count(ignored.target, weight, ignored.ignore_index)  # type: ignore[no-any-return]
        count = math.prod(rows) if self.total == _MEAN else 1
        return torch.full((), count, dtype=torch.float64, device=device)

    def combine(
        self, values: Sequence[Tensor], others: Tensors, scalars: Scalars, rows: tuple[int, ...]
    ) -> Sequence[Tensor]:
        """The call's results from those of each row, but for their shapes and dtypes."""
        if self.role is Role.REDUCTION:
            own_scalars = [scalars[n] for n in self.call.scalars]
            return tensors_of(self.call.operation([values[0].reshape(*rows, 1)], own_scalars))
        divisor = self.divisor(others, scalars, rows, values[0].device)
        return values if divisor is None else [values[0].sum() / divisor]
