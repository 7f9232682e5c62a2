"""A sink in two halves: what it makes of each row of a chunk, and what it makes of all those."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...capture.recorded import Recorded
from ...compat.dispatcher import schema_of
from ...compiler.passes.tape import Argument, Entry, tensors_of
from ...fused.linear import Ignoring
from ...fused.losses import fused_count, token_losses, widened
from .rows import EXTREMES, SUMS, Role, constant

_NONE, _MEAN = 0, 1  # of ATen's reductions


class Bound(NamedTuple):
    """A recorded call with its scalars, and perhaps with other constants."""

    call: Recorded
    entry: Entry
    scalars: Sequence[float]

    @classmethod
    def of(cls, call: Recorded, scalars: Mapping[int, float]) -> "Bound":
        return cls(call, call.metadata.entry, [scalars[n] for n in call.scalars])

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return tensors_of(self.entry(tensors, iter(self.scalars)))

    def with_constant(self, name: str, value: int) -> "Bound":
        """A list of them stays a list."""

        def changed(old: Argument) -> Argument:
            return (
                (list, (None, value))
                if isinstance(old, tuple) and old[0] is list
                else (None, value)
            )

        pairs = zip(schema_of(self.call.metadata.op).arguments, self.entry.arguments, strict=True)
        arguments = tuple(changed(given) if own.name == name else given for own, given in pairs)
        return self._replace(entry=self.entry._replace(arguments=arguments))

    def with_gradients(self) -> "Bound":
        state = self.entry.state._replace(is_grad_enabled=True)
        return self._replace(entry=self.entry._replace(state=state))


class Sink(NamedTuple):
    """`rows` is the shape of its input's, and `beside` has its other inputs, whole or by rows."""

    role: Role
    bound: Bound
    rows: tuple[int, ...]
    beside: Sequence[Tensor]

    @property
    def is_tracked(self) -> bool:
        return any(result.requires_grad for result in self.bound.call.metadata.results)

    @property
    def _reduction(self) -> object:
        """Or None, unless the sink gives the sum or the mean of its rows."""
        metadata = self.bound.call.metadata
        if self.role is Role.ROW or metadata.results[0].rank:
            return None
        if self.role is Role.REDUCTION:
            return {"mean": _MEAN, "sum": 2}.get(metadata.entry.name)
        return constant(metadata, "reduction")

    @property
    def ignoring(self) -> Ignoring | None:
        is_hard = self.role is Role.CLASS_LOSS and self.bound.call.metadata.ranks[1] == len(
            self.rows
        )
        return Ignoring(self.beside[0], int(self.bound.scalars[0])) if is_hard else None

    def divisor(self, device: torch.device) -> Tensor | None:
        """By which the sum of its rows is its result, if it is."""
        if self._reduction == _MEAN and (ignoring := self.ignoring):
            weight = self.beside[1] if len(self.beside) > 1 else None
            return fused_count(ignoring.target, weight, ignoring.index)  # type: ignore[no-any-return]
        count = math.prod(self.rows) if self._reduction == _MEAN else 1
        return (
            torch.full((), count, dtype=torch.float64, device=device) if self._reduction else None
        )

    def of_rows(self, *inputs: Tensor) -> Sequence[Tensor]:
        bound, name = self.bound, self.bound.entry.name
        if self.role is Role.ROW:
            return bound.with_constant("dim", -1)(*inputs)
        x, *others = inputs if self.is_tracked else (x.detach() for x in inputs)
        if self.role is Role.REDUCTION:
            x = widened(x) if name in SUMS and x.is_floating_point() else x
            return [getattr(x, EXTREMES.get(name, name))(-1)]
        if self.role is Role.POINTWISE_LOSS:
            terms = widened(bound.with_constant("reduction", _NONE)(x, *others)[0])
            return [terms.mean(-1) if self._reduction == _MEAN else terms.sum(-1)]
        if name != "cross_entropy_loss":
            return [widened(bound.with_constant("reduction", _NONE)(x, *others)[0])]
        target, weight = (*others, None)[:2]
        assert target is not None
        return [token_losses(widened(x), target, weight, *bound.scalars)]  # type: ignore[arg-type]

    def of_all(self, columns: Sequence[Tensor]) -> Sequence[Tensor]:
        """Its results, but for their shapes and dtypes."""
        if self.role is Role.REDUCTION:
            return self.bound(columns[0].reshape(*self.rows, 1))
        divisor = self.divisor(columns[0].device)
        return columns if divisor is None else [columns[0].sum() / divisor]
