"""The strides that PyTorch's real kernels give a result, where its fake kernels give others.

Most differences are in the stride of a dimension of size 1. That addresses nothing. But it decides
whether a convolution takes an image for channels last, and so whether `view` accepts the result.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compat.dispatcher import OpOverload, schema_of
from ...strides import contiguous_strides, is_dense, result_strides

aten = torch.ops.aten
_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides

# Pointwise ops that allocate their own result, and do not leave that to TensorIterator.
_ALWAYS_CONTIGUOUS = {aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.pow.Scalar}
_LIKE_THEIR_INPUT = {aten.deg2rad.default, aten.rad2deg.default}
_LIKE_THEIR_INPUT |= {aten.hardtanh.default, aten.nan_to_num.default}


def real_strides(op: OpOverload, args: Sequence[object], fake: Tensor) -> tuple[int, ...] | None:
    """None if those of the `fake` result stand."""
    if op in _ALWAYS_CONTIGUOUS:
        return contiguous_strides(fake.shape)
    if not _is_pointwise(op):
        return None
    operands = _operand_layouts(op, args)
    if op in _LIKE_THEIR_INPUT and is_dense(*operands[0]):
        return operands[0][1]
    return result_strides(*operands)


def _is_pointwise(op: OpOverload) -> bool:
    """`clone` has the tag too, but follows its `memory_format`."""
    has_tag = op.namespace == "aten" and torch.Tag.pointwise in op.tags
    return has_tag and not schema_of(op).is_mutable and op is not aten.clone.default


def _operand_layouts(op: OpOverload, args: Sequence[object]) -> list[_Layout]:
    """The 2 in `x * 2` is an operand with no dimensions, and that in `x.clamp(max=2)` is none."""
    layouts = list[_Layout]()
    for declared, value in zip(schema_of(op).arguments, args, strict=False):
        if isinstance(value, Tensor):
            layouts.append((value.shape, value.stride()))
        elif declared.name in ("self", "other"):
            layouts.append(((), ()))
    return layouts
