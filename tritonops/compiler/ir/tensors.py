"""Tensors and scalars as the compiler knows them: by dtype and layout, and never by their data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
import triton.language as tl

from ...strides import broadcast_strides, span
from .formats import BITS, FORMATS, Format
from .tiles import INT32_MAX, VECTOR_BYTES, Stream, TileWalk


class TensorSpec(NamedTuple):
    """All of a tensor but its memory."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct_bytes(self) -> int:
        """What is broadcast counts once."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.dtype.itemsize * math.prod(size for size, stride in pairs if stride)

    def detached(self) -> "TensorSpec":
        return self._replace(requires_grad=False)

    def empty(self, requires_grad: bool = False) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return tensor.requires_grad_() if requires_grad else tensor


class Parameter(NamedTuple):
    """What the compiler may assume of one operand."""

    type: str | tuple[str, ...]  # in Triton's notation, such as "*fp32"
    alignment: int = 0  # of a pointer, in bytes
    is_small: bool = False  # all accesses lie within 2 GiB, so AMD may use buffer instructions


class TensorKind(NamedTuple):
    """All of a tensor that the dtypes and gradients of later results can depend on."""

    dtype: torch.dtype
    device: torch.device
    is_scalar: bool
    requires_grad: bool

    @classmethod
    def of(cls, spec: TensorSpec) -> "TensorKind":
        return cls(spec.dtype, spec.device, not spec.shape, spec.requires_grad)


class ByteLayout(NamedTuple):
    """A view as one of bytes, whose last dimension runs through an element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the tensor's address


class Access(NamedTuple):
    """Bytes of one of the caller's tensors that a launch touches."""

    value: int
    elements: ByteLayout
    begin: int
    end: int
    is_written: bool
    member: int = 0  # of a list


@dataclass(frozen=True)
class Scalar:
    """A Python number, or a 0-dim CPU tensor beside GPU tensors. Either is passed by value."""

    value_index: int  # among the call's values
    dtype: torch.dtype
    is_tensor: bool = False
    shape: ClassVar[tuple[int, ...]] = ()
    strides: ClassVar[tuple[int, ...]] = ()


@dataclass(frozen=True)
class Constant:
    """An argument that is compiled in."""

    value: object


@dataclass(frozen=True)
class LinearIndex:
    """An int64 that is worked out as a view's offset is."""

    start: int
    strides: tuple[int, ...]

    def stream(self) -> Stream:
        return Stream(self.strides, self.start, is_position=True)


@dataclass(frozen=True)
class View:
    """Elements of one of a call's tensors, from `start` elements past its data pointer."""

    value_index: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0
    alignment: int = VECTOR_BYTES  # of the pointer, in bytes
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, value_index: int, tensor: torch.Tensor) -> Self:
        alignment = math.gcd(tensor.data_ptr(), VECTOR_BYTES)
        layout = (tuple(tensor.shape), tensor.stride(), 0, alignment)
        return cls(value_index, tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg())

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def end(self) -> int:
        """Bytes from the data pointer to just past the last element."""
        onwards = [max(stride, 0) for stride in self.strides]
        return (self.start + span(self.shape, onwards)) * self.dtype.itemsize

    @property
    def reach(self) -> int:
        """The same, in the units of a kernel's offsets."""
        return self.end // self.dtype.itemsize * self.format.parts

    def expand(self, shape: Sequence[int]) -> Self:
        strides = broadcast_strides(self.shape, self.strides, shape)
        return replace(self, shape=tuple(shape), strides=strides)

    def permute(self, dims: Sequence[int]) -> Self:
        shape, strides = (tuple(old[dim] for dim in dims) for old in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def unsqueeze(self, dim: int) -> Self:
        stride = self.shape[dim] * self.strides[dim] if dim < len(self.shape) else 1
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(dim, 1)
        strides.insert(dim, stride)
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def as_bits(self) -> Self:
        return replace(self, dtype=BITS[self.dtype.itemsize], conjugated=False, negated=False)

    def coarse(self) -> Self:
        """Aligned or not, with no grades between: in a list, each would be another launch."""
        is_aligned = self.alignment == VECTOR_BYTES
        return self if is_aligned else replace(self, alignment=self.dtype.itemsize)

    def walks_like(self, other: "View") -> bool:
        """Whether from one pointer, both would have the same bytes for each element."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        is_alike = (self.dtype.itemsize, self.start) == (other.dtype.itemsize, other.start)
        return is_alike and all(size == 1 or mine == theirs for size, mine, theirs in steps)

    def is_stored_like(self, other: "View") -> bool:
        """Whether equal bits mean equal values in both."""
        mine, theirs = ((view.dtype, view.conjugated, view.negated) for view in (self, other))
        return mine == theirs

    def access(self, value: int, is_written: bool, shift: int = 0, member: int = 0) -> Access:
        size = self.dtype.itemsize
        back = sum(min(s, 0) * (n - 1) for n, s in zip(self.shape, self.strides, strict=True))
        strides = (*(abs(stride) * size for stride in self.strides), 1)
        begin = shift + (self.start + back) * size
        elements = ByteLayout((*self.shape, size), strides, begin)
        return Access(value, elements, begin, shift + self.end, is_written, member)

    def stream(self) -> Stream:
        size = self.dtype.itemsize
        return Stream(self.strides, self.start, size, max(self.alignment, size), self.format.parts)

    def operand(self, walk: TileWalk | None) -> tuple[int, Parameter]:
        return self.pointer(1 if walk is None or walk.repeats else walk.width)

    def pointer(self, width: int) -> tuple[int, Parameter]:
        """It is promised only the alignment that accesses of this width need."""
        alignment = min(self.alignment, width * self.dtype.itemsize)
        pointer = f"*{type_name(self.format.storage)}"
        return self.value_index, Parameter(pointer, alignment, self.end <= INT32_MAX)


def type_name(dtype: tl.dtype) -> str:
    """A type as kernel signatures spell it."""
    return str(dtype.name).replace("uint", "u").replace("int", "i")


Input = View | Scalar | Constant


@dataclass(frozen=True)
class Argument:
    """What is compiled in about one of a kernel's inputs or outputs."""

    operand: int  # its place among the kernel's operands, or -1 for a position
    format: Format | None = None  # None for a scalar, or with a walk for a position
    walk: int | None = None  # None for a single element
    conjugated: bool = False
    negated: bool = False
    rounded_to: Format | None = None  # on its way out, before it is cast to `format`

    @classmethod
    def of(
        cls, view: View, operand: int, walk: int | None, rounded_to: Format | None = None
    ) -> Self:
        return cls(operand, view.format, walk, view.conjugated, view.negated, rounded_to)
