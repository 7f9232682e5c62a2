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

from ...compat.tensors import version_of
from ...fusion.stretches.sizes import RowRange
from .call import ModuleCall, NotRowByRow, tensor_attributes

SAMPLE_ROWS = 256  # along the last of the leading dimensions. The others have 2
# Of a result's norm. It allows for 16-bit rounding, and for 8-bit layers, which choose their
# outlying columns anew in each call.
TOLERANCE = 0.05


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
    """It leaves the module's buffers and the random state as they were."""
    device = inputs[0].device
    buffers = {id(x): x.clone() for x in module.buffers()}
    with (
        torch.no_grad(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        call.installed(inputs, buffers),
        _WithoutDropout(),
    ):
        reason = _reason_to_refuse(module, call, inputs)
    if reason:
        raise NotRowByRow(call.name, reason)


def _reason_to_refuse(module: nn.Module, call: ModuleCall, inputs: Sequence[Tensor]) -> str | None:
    *outer, length = call.leading
    samples = tuple(slice(0, 2) for _ in outer)
    length = min(length, SAMPLE_ROWS)

    def sample(start: int) -> list[Tensor]:
        pieces = call.pieces(inputs, RowRange((*samples, slice(start, length)), first=0))
        return [x.clone() if n in call.by_row else x for n, x in enumerate(pieces)]

    given = sample(start=0)
    whole = call(given)
    if any(version_of(given[n]) for n in call.by_row):
        return "it overwrites its input"
    before = _state_of(module)
    part = call(sample(start=length // 2))
    if any(a is not b or m != n for (a, m), (b, n) in zip(before, _state_of(module), strict=False)):
        return "it updates a buffer or keeps a tensor, which would then be of one chunk only"

    # However weakly another row depends on this one, it shows.
    marked, row = sample(start=0), (0,) * len(outer) + (length // 2,)
    if marked[0].is_floating_point():
        marked[0][row] = math.nan
    has_become_nan = call(marked).isnan() & ~whole.isnan()
    has_become_nan[row] = False
    if has_become_nan.any():
        return "it mixes rows: a row of its result depends on other rows of its input"

    expected = whole[..., length // 2 :, :].float()
    if (part.float() - expected).norm() > TOLERANCE * expected.norm():
        return "a row's result depends on its position, on the other rows or on random numbers"
    return None


def _state_of(module: nn.Module) -> list[tuple[Tensor, int]]:
    """Each of its tensors, with that tensor's version."""
    tensors = (item.value for item in tensor_attributes(module))
    return [(x, version_of(x)) for x in tensors]
