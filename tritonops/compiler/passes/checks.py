"""The assertions that PyTorch's kernels make on the device, as an op that ours can hold."""

import torch
from torch import Tensor

from ...compat.tensors import assert_on_device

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
