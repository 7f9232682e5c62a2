"""Where the members of a list lie in a flat buffer."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ...strides import contiguous_strides, is_contiguous, is_dense

Order = Literal["logical", "memory"]
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


def members(name: str, tensors: Iterable[Tensor], order: str = "logical") -> tuple[Tensor, ...]:
    if order not in ("logical", "memory"):
        raise ValueError(f"{name}: order must be 'logical' or 'memory', got {order!r}")
    if isinstance(tensors, Tensor):
        raise TypeError(f"{name}: needs a list of tensors, got one tensor")
    tensors = tuple(tensors)
    for n, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: member {n} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise RuntimeError(f"{name}: member {n} must be strided, got a {tensor.layout} tensor")
    return tensors


def keeps_strides(shape: Sequence[int], strides: Sequence[int], order: str) -> bool:
    """Whether a member lies in a flat buffer just as it lies in its own memory."""
    return (is_dense if order == "memory" else is_contiguous)(shape, strides)


def packed_strides(shape: Sequence[int], strides: Sequence[int], order: str) -> tuple[int, ...]:
    is_kept = order == "memory" and is_dense(shape, strides)
    return tuple(strides) if is_kept else contiguous_strides(shape)


def as_vector(tensor: Tensor, order: str) -> Tensor:
    if order == "memory" and is_dense(tensor.shape, tensor.stride()):
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def views(flat: Tensor, layouts: Sequence[Layout], order: str) -> list[Tensor]:
    if not layouts:
        return []
    sizes = [math.prod(shape) for shape, _ in layouts]
    if flat.requires_grad:
        pieces = flat.split_with_sizes(sizes)  # whose backward is one `cat`
    else:  # autograd lets nothing that has a gradient be written to the pieces of a split
        ends = itertools.accumulate(sizes)
        pieces = tuple(flat[end - size : end] for size, end in zip(sizes, ends, strict=True))
    listed = []
    for piece, (shape, strides) in zip(pieces, layouts, strict=True):
        strides = packed_strides(shape, strides, order)
        if strides == contiguous_strides(shape):
            listed.append(piece.view(shape))
        else:
            listed.append(piece.as_strided(shape, [stride * flat.stride(0) for stride in strides]))
    return listed
