"""Where a view's elements lie in its source. A rule takes a shape and an ATen op's arguments."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

aten = torch.ops.aten
Ints = Sequence[int]


class Dim(NamedTuple):
    """One of the view's dimensions."""

    size: int
    steps: dict[int, int]  # how far each of the source's coordinates moves with it


class Mapping(NamedTuple):
    dims: list[Dim]
    starts: dict[int, int] = {}  # noqa: RUF012 - the source's first coordinates, where not 0


Rule = Callable[..., Mapping]


def _same(shape: Ints) -> list[Dim]:
    return [Dim(size, {dim: 1}) for dim, size in enumerate(shape)]


def permute(shape: Ints, dims: Ints) -> Mapping:
    return Mapping([_same(shape)[dim] for dim in dims])


def transpose(shape: Ints, a: int = 0, b: int = -1) -> Mapping:
    if dims := _same(shape):
        dims[a], dims[b] = dims[b], dims[a]
    return Mapping(dims)


def sliced(
    shape: Ints, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Mapping:
    dims, dim = _same(shape), dim % len(shape)
    first, last = bounds(shape[dim], start, end)
    dims[dim] = Dim(-((first - last) // step), {dim: step})
    return Mapping(dims, {dim: first})


def bounds(length: int, start: int | None, end: int | None) -> tuple[int, int]:
    """Of a slice. Unlike `slice.indices`, this takes symbols."""

    def clamped(bound: int) -> int:
        bound = bound + length if bound < 0 else bound
        return 0 if bound < 0 else length if bound > length else bound

    first, last = clamped(start or 0), length if end is None else clamped(end)
    return first, first if last < first else last


def select(shape: Ints, dim: int, index: int) -> Mapping:
    dims, dim = _same(shape), dim % len(shape)
    del dims[dim]
    return Mapping(dims, {dim: index % shape[dim]})


def expand(shape: Ints, sizes: Ints) -> Mapping:
    old = [Dim(1, {})] * (len(sizes) - len(shape)) + _same(shape)
    pairs = zip(old, sizes, strict=True)
    return Mapping([dim if size in (-1, dim.size) else Dim(size, {}) for dim, size in pairs])


def squeeze(shape: Ints, dims: int | Ints | None = None) -> Mapping:
    named = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    gone = {dim % len(shape) for dim in named if shape and shape[dim] == 1}
    return Mapping([dim for n, dim in enumerate(_same(shape)) if n not in gone])


def unsqueeze(shape: Ints, dim: int) -> Mapping:
    dims = _same(shape)
    dims.insert(dim % (len(shape) + 1), Dim(1, {}))
    return Mapping(dims)


def flip(shape: Ints, dims: Ints) -> Mapping:
    starts = {dim % len(shape): shape[dim] - 1 for dim in dims if shape}
    return Mapping([Dim(s, {n: -1 if n in starts else 1}) for n, s in enumerate(shape)], starts)


def unfold(shape: Ints, dim: int, size: int, step: int) -> Mapping:
    if not (dims := _same(shape)):
        return Mapping([Dim(size, {})])
    dim %= len(shape)
    dims[dim] = Dim((shape[dim] - size) // step + 1, {dim: step})
    return Mapping([*dims, Dim(size, {dim: 1})])


def diagonal(shape: Ints, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Mapping:
    starts = {dim1 % len(shape): max(-offset, 0), dim2 % len(shape): max(offset, 0)}
    length = max(0, min(shape[dim] - start for dim, start in starts.items()))
    others = [dim for n, dim in enumerate(_same(shape)) if n not in starts]
    return Mapping([*others, Dim(length, dict.fromkeys(starts, 1))], starts)


RULES: dict[object, Rule] = {
    aten.permute.default: permute,
    aten.transpose.int: transpose,
    aten.t.default: transpose,
    aten.slice.Tensor: sliced,
    aten.select.int: select,
    aten.expand.default: expand,
    aten.squeeze.default: squeeze,
    aten.squeeze.dim: squeeze,
    aten.squeeze.dims: squeeze,
    aten.unsqueeze.default: unsqueeze,
    aten.flip.default: flip,
    aten.unfold.default: unfold,
    aten.diagonal.default: diagonal,
}
