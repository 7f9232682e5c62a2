"""The strides that PyTorch's real kernels give a result, where its fake kernels give others.

Most differences are in the stride of a dimension of size 1. No address depends on that stride.
But it decides whether a convolution treats an image as channels last, and so whether `view` accepts
the convolution's result.
"""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...compat.dispatcher import OpOverload, schema_of
from ...strides import clone_strides, contiguous_strides, is_contiguous, result_strides

aten = torch.ops.aten
_Strides = tuple[int, ...]
_Layout = tuple[tuple[int, ...], _Strides]  # a shape and its strides

# These allocate their own results, and do not leave that to TensorIterator.
_ALWAYS_CONTIGUOUS = {
    aten.masked_fill,
    aten.mvlgamma,
    aten.native_dropout_backward,
    aten.tril,
    aten.triu,
}
_LIKE_THEIR_INPUT = {
    aten.deg2rad,
    aten.fill,
    aten.flip,
    aten.frexp,
    aten.hardtanh,
    aten.nan_to_num,
    aten.native_dropout,
    aten._prelu_kernel,
    aten.rad2deg,
}
# These do leave it to TensorIterator, though some of their overloads lack `Tag.pointwise`.
_ALSO_POINTWISE = {aten.floor_divide, aten.hardswish, aten.leaky_relu}
# The names of ops that choose a layout, and whose fake kernels choose the same one.
_HAS_RIGHT_FAKE_STRIDES = re.compile(r"(^|_)(cat|pad|pool|convolution|shuffle|strided|permuted)")


def real_strides(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], fake: Tensor
) -> _Strides | None:
    """For one result of the call. None if the `fake` result needs no correction."""
    if op.namespace != "aten" or schema_of(op).is_mutable:
        return None
    if op in (aten.view.default, aten._unsafe_view.default):
        return _view_strides(_operand_layouts(op, args)[0], fake)
    if op.is_view or _HAS_RIGHT_FAKE_STRIDES.search(op.overloadpacket.__name__):
        return None
    if op.overloadpacket in _ALWAYS_CONTIGUOUS or op is aten.pow.Scalar:  # as in `2**x`
        return contiguous_strides(fake.shape)
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        return None
    operands = _operand_layouts(op, args)
    if operands and (op.overloadpacket in _LIKE_THEIR_INPUT or _takes_a_memory_format(op)):
        return clone_strides(*operands[0])
    if torch.Tag.pointwise in op.tags or op.overloadpacket in _ALSO_POINTWISE:
        return result_strides(*operands)
    # A guess: most other kernels allocate a contiguous result. Where it is wrong, the values are
    # the same, and a convolution's result is contiguous, which `view` always accepts.
    if 1 in fake.shape and is_contiguous(fake.shape, fake.stride()):
        return contiguous_strides(fake.shape)
    return None


def _takes_a_memory_format(op: OpOverload) -> bool:
    """As `clone` and `zeros_like` do. By default they keep their input's."""
    return any(declared.name == "memory_format" for declared in schema_of(op).arguments)


def _operand_layouts(op: OpOverload, args: Sequence[object]) -> list[_Layout]:
    """A number for `self` or `other`, as in `x * 2`, is a 0-dim operand. Other numbers are not."""
    layouts = list[_Layout]()
    for declared, value in zip(schema_of(op).arguments, args, strict=False):
        if isinstance(value, Tensor):
            layouts.append((value.shape, value.stride()))
        elif declared.name in ("self", "other"):
            layouts.append(((), ()))
    return layouts


def _view_strides(source: _Layout, fake: Tensor) -> _Strides | None:
    """As in `computeStride`, a dimension of size 1 gets the next one's size times its stride."""
    _, source_strides = source
    if not source_strides or 0 in fake.shape:
        return None
    strides = list(fake.stride())
    step = source_strides[-1]
    for dim in reversed(range(fake.ndim)):
        if fake.shape[dim] == 1:
            strides[dim] = step
        step = fake.shape[dim] * strides[dim]
    return tuple(strides)
