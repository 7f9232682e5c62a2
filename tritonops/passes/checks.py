"""The assertions that PyTorch's kernels make on the device, as an op that ours can hold."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..compat.tensors import assert_on_device
from .tape import Entry

OUT_OF_RANGE = "index # is out of range"


@torch.library.custom_op("tritonops::checked_index", mutates_args=())
def checked_index(index: Tensor, length: int, message: str = OUT_OF_RANGE) -> Tensor:
    """The index, which is asserted to lie in `range(length)`."""
    assert_on_device(((index >= 0) & (index < length)).all(), message)
    return index.clone()


@checked_index.register_fake
def _(index: Tensor, length: int, message: str = OUT_OF_RANGE) -> Tensor:
    return torch.empty_like(index)


def required(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """x, which now depends on an assertion. One that nothing depends on would be dropped."""
    return x.masked_fill(checked_index((~condition).long(), 1, message) != 0, 0)


def checked_call(entry: Entry) -> Entry:
    """The call, with the assertion that PyTorch leaves out when it runs on fake tensors."""
    return replace(entry, function=_one_hot) if entry.function is functional.one_hot else entry


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return functional.one_hot(checked_index(tensor, num_classes), num_classes)
