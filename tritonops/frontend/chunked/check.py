"""Tries a module on a sample of its input, to see that chunks would give what the whole does.

An `autograd.Function` or a kernel of its own can do anything, so only the values can tell.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import get_device_states

from ...capture.operation import tensors_of
from ...compat.tensors import version_of
from ...fusion.stretches.sizes import RowRange
from .call import ModuleCall, NotRowByRow

SAMPLE_ROWS = 1024  # along the last of the leading dimensions. The others have 2
# These two are shares of a result's norm.
REVERSED_TOLERANCE = 0.002
HALF_TOLERANCE = 0.05  # fewer rows may take other kernels, and give 8-bit layers other outliers


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        is_dropout = func in (functional.dropout, torch.dropout)
        return args[0] if is_dropout else func(*args, **kwargs or {})


def require_row_by_row(module: nn.Module, call: ModuleCall, inputs: Sequence[Tensor]) -> None:
    """It leaves the module's attributes, its buffers and the random state as they were."""
    device = inputs[0].device
    with (
        torch.no_grad(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        call.as_at_the_call(),
        call.reading(inputs),
        _WithoutDropout(),
    ):
        for each in module.modules():
            for name, buffer in list(each.named_buffers(recurse=False)):
                setattr(each, name, buffer.clone())
        try:
            reason = _Trial(module, call, inputs).reason_to_refuse()
        except (torch.OutOfMemoryError, NotRowByRow):
            raise
        except Exception as error:
            raise NotRowByRow(call.name, f"it fails on a part of its rows: {error!r}") from error
    if reason:
        raise NotRowByRow(call.name, reason)


class _Trial:
    def __init__(self, module: nn.Module, call: ModuleCall, inputs: Sequence[Tensor]) -> None:
        self.module, self.call, self.inputs = module, call, inputs
        self.length = min(call.leading[-1], SAMPLE_ROWS)
        self.middle = self.length // 2

    def reason_to_refuse(self) -> str | None:
        given, random_state = self._sample(), self._random_state()
        expected = self.call(given)
        if any(version_of(given[n]) for n in self.call.by_row):
            return "it overwrites its input"
        if not all(map(torch.equal, random_state, self._random_state())):
            return "it draws random numbers other than dropout's, which may be one for each sample"

        before = self._held_tensors()  # only now, since the first call may fill a cache
        second_half = self.call(self._sample(start=self.middle))
        if not _are_same(before, self._held_tensors()):
            return "it updates a buffer or keeps a tensor, which would then be of one chunk only"
        matches_when_reversed = self._matches_when_reversed(expected)
        if self._spreads_nan(expected):
            return "it mixes rows: a row of its result depends on other rows of its input"
        matches_on_second_half = _is_close(
            second_half, expected[..., self.middle :, :], HALF_TOLERANCE
        )
        if not (matches_when_reversed and matches_on_second_half):
            return "a row's result depends on its position, or on the other rows"
        return None

    def _sample(self, start: int = 0) -> list[Tensor]:
        samples = (slice(0, 2) for _ in self.call.leading[:-1])
        rows = RowRange((*samples, slice(start, self.length)), first=0)
        pieces = enumerate(self.call.pieces(self.inputs, rows))
        return [x.clone() if n in self.call.by_row else x for n, x in pieces]

    def _matches_when_reversed(self, expected: Tensor) -> bool:
        """With the rows in reverse, the kernels are the same, and so is nearly every bit."""
        dims, by_row = tuple(range(len(self.call.leading))), self.call.by_row
        given = [x.flip(dims) if n in by_row else x for n, x in enumerate(self._sample())]
        return _is_close(self.call(given).flip(dims), expected, REVERSED_TOLERANCE)

    def _spreads_nan(self, expected: Tensor) -> bool:
        """However weakly another row depends on one row's values, a NaN there shows it."""
        given = self._sample()
        row = (0,) * (len(self.call.leading) - 1) + (self.middle,)
        if given[0].is_floating_point():
            given[0][row] = math.nan
        has_become_nan = self.call(given).isnan() & ~expected.isnan()
        has_become_nan[row] = False
        return bool(has_become_nan.any())

    def _random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *get_device_states(self.inputs[0])[1]]

    def _held_tensors(self) -> list[tuple[Tensor, int]]:
        """Those among the attributes, in containers too, each with its version."""
        tensors = tensors_of([vars(each) for each in self.module.modules()])
        return [(x, version_of(x)) for x in tensors]


def _are_same(before: Sequence[tuple[Tensor, int]], after: Sequence[tuple[Tensor, int]]) -> bool:
    return [(id(x), version) for x, version in before] == [(id(x), version) for x, version in after]


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """A NaN in the data refuses nothing."""
    is_far = (found.float() - expected.float()).norm() > tolerance * expected.float().norm()
    return not is_far
