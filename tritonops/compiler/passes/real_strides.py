"""The strides that PyTorch's real kernels give a result, where its fake kernels give others.

Most differences are in the stride of a dimension of size 1. That addresses nothing. But it decides
whether a convolution takes an image for channels last, and so whether `view` accepts the result.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...compat.dispatcher import OpOverload, schema_of
from ...strides import contiguous_strides, is_contiguous, is_dense, result_strides

aten = torch.ops.aten
_Strides = tuple[int, ...]
_Layout = tuple[tuple[int, ...], _Strides]  # a shape and its strides

# Ops that look pointwise, but allocate their own result and do not leave that to TensorIterator.
_ALWAYS_CONTIGUOUS = {aten.masked_fill, aten.tril, aten.triu}
_LIKE_THEIR_INPUT = {aten.deg2rad, aten.rad2deg, aten.hardtanh, aten.nan_to_num}
_LIKE_THEIR_INPUT |= {aten.flip, aten._prelu_kernel}
_POINTWISE_WITHOUT_THE_TAG = {aten.rsub, aten.floor_divide, aten.hardswish}
# Parts of the names of ops that choose a layout, and whose fake kernels choose the same one.
_CHOOSE_A_LAYOUT = ("::cat", "pad", "pool", "convolution", "shuffle", "strided", "permuted")


def real_strides(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], fake: Tensor
) -> _Strides | None:
    """For one result of the call. None if the strides of the `fake` one stand."""
    if op.namespace != "aten" or schema_of(op).is_mutable:
        return None
    operands = _operand_layouts(op, args)
    if op in (aten.view.default, aten._unsafe_view.default):
        return _view_strides(operands[0], fake)
    if op.is_view or any(part in op.name() for part in _CHOOSE_A_LAYOUT):
        return None
    if op.overloadpacket in _ALWAYS_CONTIGUOUS or op is aten.pow.Scalar:
        return contiguous_strides(fake.shape)
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        return None
    if operands and (op.overloadpacket in _LIKE_THEIR_INPUT or _takes_a_memory_format(op)):
        shape, strides = operands[0]
        return strides if is_dense(shape, strides) else result_strides(operands[0])
    if torch.Tag.pointwise in op.tags or op.overloadpacket in _POINTWISE_WITHOUT_THE_TAG:
        return result_strides(*operands)
    # Most other kernels allocate a contiguous result. For the rest, `view` accepts more if they do.
    if 1 in fake.shape and is_contiguous(fake.shape, fake.stride()):
        return contiguous_strides(fake.shape)
    return None


def _takes_a_memory_format(op: OpOverload) -> bool:
    """As `clone` and `zeros_like` do. By default they keep their input's."""
    return any(declared.name == "memory_format" for declared in schema_of(op).arguments)


def _operand_layouts(op: OpOverload, args: Sequence[object]) -> list[_Layout]:
    """The 2 in `x * 2` is an operand with no dimensions, and that in `x.clamp(max=2)` is none."""
    layouts = list[_Layout]()
    for declared, value in zip(schema_of(op).arguments, args, strict=False):
        if isinstance(value, Tensor):
            layouts.append((value.shape, value.stride()))
        elif declared.name in ("self", "other"):
            layouts.append(((), ()))
    return layouts


def _view_strides(source: _Layout, fake: Tensor) -> _Strides | None:
    """A dimension of size 1 continues the one after it, as in PyTorch's `computeStride`."""
    _, source_strides = source
    if not source_strides or 0 in fake.shape:
        return None
    strides, step = list(fake.stride()), source_strides[-1]
    for dim in reversed(range(fake.ndim)):
        if fake.shape[dim] == 1:
            strides[dim] = step
        step = fake.shape[dim] * strides[dim]
    return tuple(strides)
