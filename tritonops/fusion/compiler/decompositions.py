"""ATen's ops in terms of the few that lower: sum, amax, amin, views, cat, gather and arange.

Sizes may be symbols here. A function gives `NotImplemented` for a call that it leaves as it is.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table, get_decompositions

from . import randomness
from .checks import checked_index, required

aten = torch.ops.aten
SCATTER_LIMIT = 16  # indices a row. Each is compared with every position
# PyTorch's own decompositions serve for these.
_PYTORCHS = """log_sigmoid_forward glu glu_backward logsumexp linalg_vector_norm norm nansum aminmax
count_nonzero trace stack _safe_softmax _log_softmax _softmax_backward_data
_log_softmax_backward_data native_layer_norm_backward native_group_norm_backward _fused_rms_norm
_fused_rms_norm_backward mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss
smooth_l1_loss_backward binary_cross_entropy_backward soft_margin_loss
soft_margin_loss_backward binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward"""
_OWN: dict[Any, Callable[..., Any]] = {}


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found: Any = get_decompositions([getattr(aten, name) for name in _PYTORCHS.split()])
    functional = {op: each for op, each in found.items() if not op._schema.is_mutable}
    return functional | _OWN | randomness.DECOMPOSITIONS


def _decomposes(*overloads: Any, **fixed: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _OWN.update(dict.fromkeys(overloads, functools.partial(function, **fixed)))
        return function

    return register


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _dims(x: Tensor, dim: Any) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [each % x.ndim for each in named] if x.ndim else []


def _count(x: Tensor, dim: Any) -> Any:
    return math.prod(x.shape[each] for each in _dims(x, dim))


def _positions(x: Tensor, dim: int) -> Tensor:
    """Along one dimension, to be broadcast."""
    line = torch.arange(x.shape[dim], device=x.device)
    return line.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


# Reductions


@_decomposes(aten.mean.default, aten.mean.dim)
def mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    x = x.to(dtype or x.dtype)
    return x.sum(dim, keepdim) / _count(x, dim)


@_decomposes(aten.var.correction)
@_decomposes(aten.std.correction, is_root=True)
@_decomposes(aten.var_mean.correction, with_mean=True)
@_decomposes(aten.std_mean.correction, is_root=True, with_mean=True)
def variance(
    x: Tensor,
    dim: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
    is_root: bool = False,
    with_mean: bool = False,
) -> Any:
    """In two passes, which is stable however large the mean is.

    The second also finds the error of the first's mean, so that equal values have no variance.
    """
    if not x.is_floating_point():
        return NotImplemented
    count, rough = _count(x, dim), _wide(x).mean(dim, True)
    deviation = _wide(x) - rough
    error = deviation.mean(dim, True)
    excess = (error * error * count).clamp(max=torch.finfo(error.dtype).max)
    squares = ((deviation * deviation).sum(dim, True) - excess).clamp(min=0)
    freedom = count - (1 if correction is None else correction)
    spread = squares / (freedom if freedom > 0 else 0)
    centre = torch.where(rough.isfinite(), rough + error, rough)
    results = [spread.sqrt() if is_root else spread, *[centre] * with_mean]
    results = [(t if keepdim else t.squeeze(_dims(x, dim))).to(x.dtype) for t in results]
    return tuple(results) if with_mean else results[0]


@_decomposes(aten.argmax.default, extreme=torch.amax)
@_decomposes(aten.argmin.default, extreme=torch.amin)
def place_of_extreme(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    torch._check(x.dtype != torch.bool)  # which PyTorch refuses, but not for fake tensors
    return first_extreme(x, *args, **kwargs)


def first_extreme(x: Tensor, dim: Any = None, keepdim: bool = False, *, extreme: Any) -> Tensor:
    if dim is None or not x.ndim:
        found = first_extreme(x.reshape(-1), 0, extreme=extreme)
        return found.view([1] * x.ndim) if keepdim else found
    is_extreme = (x == extreme(x, dim, True)) | (x != x)
    places = _positions(x, dim).to(torch.int32 if x.shape[dim] < 2**31 else torch.int64)
    return torch.where(is_extreme, places, x.shape[dim]).amin(dim, keepdim).long()


@_decomposes(aten.max.default, aten.max.dim, extreme=torch.amax)
@_decomposes(aten.min.default, aten.min.dim, extreme=torch.amin)
def extremum(x: Tensor, dim: Any = None, keepdim: bool = False, *, extreme: Any) -> Any:
    if dim is None:
        return extreme(x)
    return extreme(x, dim, keepdim), first_extreme(x, dim, keepdim, extreme=extreme)


@_decomposes(aten.any.default, aten.any.dim, aten.any.dims, is_all=False)
@_decomposes(aten.all.default, aten.all.dim, aten.all.dims, is_all=True)
def truth(x: Tensor, dim: Any = None, keepdim: bool = False, *, is_all: bool) -> Tensor:
    found = x == 0 if is_all else x != 0
    found = found if dim == [] else found.sum(dim, keepdim, dtype=torch.bool)
    return (~found if is_all else found).to(x.dtype if x.dtype == torch.uint8 else torch.bool)


@_decomposes(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    wide = _wide(x)
    powers = (wide - wide.amax(dim, True) if x.numel() else wide).exp()
    found = powers * powers.sum(dim, True).reciprocal()  # one division a row
    return found.to(wide.dtype if half_to_float else x.dtype).contiguous()


def _normalised(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    spread, centre = torch.var_mean(wide := _wide(x), dims, correction=0, keepdim=True)
    scale = (spread + eps).rsqrt()
    return (wide - centre) * scale, centre, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@_decomposes(aten.native_layer_norm.default)
def layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    found, centre, scale = _normalised(x, [*range(x.ndim - len(shape), x.ndim)], eps)
    return _affine(found, weight, bias).to(x.dtype).contiguous(), centre, scale


@_decomposes(aten.native_group_norm.default)
def group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, area, groups, eps = sizes
    found, centre, scale = _normalised(
        x.reshape(batch, groups, channels // groups, area), [2, 3], eps
    )
    weight, bias = (t if t is None else t.view(groups, -1, 1) for t in (weight, bias))
    found = _affine(found, weight, bias).to(x.dtype).reshape(x.shape)
    return aten.copy(x, found), centre.view(batch, groups), scale.view(batch, groups)


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Tensor:
    reduction, ignored, total_weight = rest
    dim, target = min(x.ndim - 1, 1), target.long()
    is_counted = target != ignored
    share = grad / total_weight if reduction == 1 else grad
    share = share if weight is None else share * aten.index(weight, [target * is_counted])
    share = torch.where(is_counted, -share, 0)
    target, share = (t.unsqueeze(dim) if x.ndim > 1 else t for t in (target, share))
    return torch.where(_positions(x, dim) == target, share, 0)


@_decomposes(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any) -> Any:
    are_chances = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    x = required(x, are_chances, "input and target must be between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *rest)


# Views, and the gradients of views


@_decomposes(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    bounds = [*itertools.accumulate(sizes, initial=0)]
    if bounds[-1] != x.shape[dim]:
        return NotImplemented
    return [aten.slice(x, dim, *pair) for pair in itertools.pairwise(bounds)]


@_decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, dim: int = 0) -> Any:
    if size <= 0:
        return NotImplemented
    count = max(1, int((x.shape[dim] + size - 1) // size))
    return split_with_sizes(x, [*[size] * (count - 1), x.shape[dim] - size * (count - 1)], dim)


@_decomposes(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, n) for n in range(x.shape[dim])]


@_decomposes(aten.repeat.default)
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = [*zip(counts, [*[1] * (len(counts) - x.ndim), *x.shape], strict=True)]
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    spread = spread.expand([n for pair in pairs for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([a * b for a, b in pairs])


@_decomposes(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims or not x.numel():
        return roll(x.reshape(-1), shifts, [0]).view(x.shape) if x.numel() else x.clone()
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([aten.slice(x, dim, cut), aten.slice(x, dim, 0, cut)], dim)
    return x


@_decomposes(aten.constant_pad_nd.default)
def pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for n in range(len(widths) // 2):
        dim, ends = x.ndim - 1 - n, widths[2 * n : 2 * n + 2]
        before, after = (
            x.new_full((*x.shape[:dim], end if end > 0 else 0, *x.shape[dim + 1 :]), value)
            for end in ends
        )
        first, last = (-end if end < 0 else 0 for end in ends)
        x = torch.cat([before, aten.slice(x, dim, first, x.shape[dim] - last), after], dim)
    return x


def _bounds(length: int, start: Any, end: Any) -> tuple[int, int]:
    def clamped(bound: int) -> int:
        bound = bound + length if bound < 0 else bound
        return 0 if bound < 0 else length if bound > length else bound

    first, last = clamped(start or 0), length if end is None else clamped(end)
    return first, first if last < first else last


@_decomposes(aten.slice_scatter.default)
def slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    dim, (first, last) = dim % x.ndim, _bounds(x.shape[dim], start, end)
    if step != 1 and x.shape[dim] == step * part.shape[dim] and first < step:
        lanes = x.unflatten(dim, (part.shape[dim], step))
        return select_scatter(lanes, part, dim + 1, first).flatten(dim, dim + 1)
    if step != 1 and part.shape[dim]:
        offsets = _positions(x, dim) - first
        is_inside = (offsets >= 0) & (offsets < last - first) & (offsets % step == 0)
        places = (offsets.view(-1) // step).clamp(0, part.shape[dim] - 1)
        return torch.where(is_inside, part.index_select(dim, places), x)
    return torch.cat(
        [aten.slice(x, dim, 0, first), part.to(x.dtype), aten.slice(x, dim, last)], dim
    )


@_decomposes(aten.select_scatter.default)
def select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    index = index + x.shape[dim] if index < 0 else index
    return slice_scatter(x, part.unsqueeze(dim % x.ndim), dim, index, index + 1)


@_decomposes(aten.slice_backward.default, scatter=slice_scatter)
@_decomposes(aten.select_backward.default, scatter=select_scatter)
@_decomposes(aten.diagonal_backward.default, scatter=torch.diagonal_scatter)
def among_zeros(grad: Tensor, sizes: Sequence[int], *where: Any, scatter: Any) -> Any:
    return scatter(grad.new_zeros(sizes), grad, *where)


@_decomposes(aten.view.dtype)
def reinterpreted(x: Tensor, dtype: torch.dtype) -> Any:
    """Between widths. The lowest bits come first, on every GPU."""
    if x.itemsize == dtype.itemsize or x.is_complex() or dtype.is_complex:
        return NotImplemented
    if not x.ndim or x.stride(-1) != 1 or x.shape[-1] * x.itemsize % dtype.itemsize:
        return NotImplemented
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits, wanted = x.view(integers[x.itemsize]), integers[dtype.itemsize]
    if x.itemsize > dtype.itemsize:
        parts = [(bits >> 8 * n).to(wanted) for n in range(0, x.itemsize, dtype.itemsize)]
        return torch.stack(parts, -1).flatten(-2).view(dtype)
    count, width = dtype.itemsize // x.itemsize, 8 * x.itemsize
    parts = [(bits[..., n::count].to(wanted) & 2**width - 1) << width * n for n in range(count)]
    return functools.reduce(torch.bitwise_or, parts).view(dtype)


# Positions


@_decomposes(aten.arange.start, aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    is_whole = not any(isinstance(x, float | torch.SymFloat) for x in (start, end, step))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    places = aten.arange.default(count, **options)
    found = (places if is_whole else places.double()) * step + start
    return found.to(dtype or (torch.int64 if is_whole else torch.get_default_dtype()))


@_decomposes(aten.arange.default)
def arange_to(end: Any, **options: Any) -> Any:
    return arange(0, end, **options) if isinstance(end, float) else NotImplemented


@_decomposes(aten.eye.default, aten.eye.m)
def eye(*sizes: int, dtype: Any = None, **options: Any) -> Tensor:
    rows, cols = (torch.arange(size, **options) for size in (sizes[0], sizes[-1]))
    return (rows[:, None] == cols).to(dtype or torch.get_default_dtype())


@_decomposes(aten.tril.default, keeps=torch.le)
@_decomposes(aten.triu.default, keeps=torch.ge)
def triangle(x: Tensor, diagonal: int = 0, *, keeps: Any) -> Tensor:
    is_kept = keeps(_positions(x, -1) - _positions(x, -2), diagonal)
    return torch.where(is_kept, x, x.new_zeros(())).contiguous()


@_decomposes(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, part: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    if part.shape != x.diagonal(offset, dim1, dim2).shape:
        return NotImplemented
    moved = x.movedim((dim1, dim2), (-2, -1))
    line = part.to(x.dtype)
    if line.shape[-1] != moved.shape[-2 if offset >= 0 else -1]:
        places = torch.arange(moved.shape[-2 if offset >= 0 else -1], device=x.device)
        line = line[..., places.clamp(max=line.shape[-1] - 1)]
    is_on = _positions(moved, -1) - _positions(moved, -2) == offset
    found = torch.where(is_on, line.unsqueeze(-1 if offset >= 0 else -2), moved)
    return aten.copy(x, found.movedim((-2, -1), (dim1, dim2)))


@_decomposes(aten.diagonal_copy.default)
def diagonal_copy(x: Tensor, *where: int) -> Tensor:
    return x.diagonal(*where).clone(memory_format=torch.contiguous_format)


@_decomposes(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    shape, rank = [*x.shape[:-1]], x.ndim + 1
    for dim in sorted((dim1 % rank, dim2 % rank)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return diagonal_scatter(x.new_zeros(shape), x, offset, dim1, dim2)


@_decomposes(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if not index.numel():
        return x.new_zeros(index.shape)
    if x.ndim and index.ndim:
        return NotImplemented
    return x.view(-1).gather(0, index.view(-1)).view(index.shape)


@_decomposes(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        return x.gather(0, index.long().view(()))
    shape = [*x.shape]
    shape[dim] = index.numel()
    spread = index.long().view(index.numel(), *[1] * (x.ndim - 1 - dim % x.ndim))
    return x.gather(dim, spread.expand(shape))


@_decomposes(aten.embedding.default)
def embedding(table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return table.index_select(0, index.reshape(-1)).view(*index.shape, *table.shape[1:])


@_decomposes(aten.index.Tensor)
def indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """With integer tensors for dimensions that lie side by side."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    is_plain = all(i.dtype in (torch.int32, torch.int64) for i in given.values())
    if (
        not is_plain
        or len(given) <= last - first
        or {i.device for i in given.values()} != {x.device}
    ):
        return NotImplemented
    flat: Any = None
    for dim, index in given.items():
        index, size = index.long(), x.shape[dim]
        index = torch.where((index < 0) & (index >= -size), index + size, index)
        index = checked_index(index, size) if len(given) > 1 else index  # or the gather checks it
        flat = index if flat is None else flat * size + index
    found = x.flatten(first, last).index_select(first, flat.reshape(-1))
    return found.view((*x.shape[:first], *flat.shape, *x.shape[last + 1 :]))


@_decomposes(aten.scatter.src, aten.scatter.value, adds=False)
@_decomposes(aten.scatter_add.default, adds=True)
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, adds: bool) -> Any:
    """The gradient of a gather along the row."""
    if not x.ndim:
        return scatter(x.view(1), 0, index.view(1), source, adds=adds).view(())
    others = (index.shape[n] == x.shape[n] for n in range(x.ndim) if n != dim % x.ndim)
    if index.ndim != x.ndim or not all(others) or not 0 < index.shape[dim] <= SCATTER_LIMIT:
        return NotImplemented
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    source = source.reshape(source.shape or (1,))[(*map(slice, index.shape),)]
    index = checked_index(index.long(), x.shape[dim])
    for places, values in zip(index.split(1, dim), source.split(1, dim), strict=True):
        x = torch.where(_positions(x, dim) == places, x + values if adds else values, x)
    return x


for _op in (
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.tril.default,
    aten.triu.default,
):
    _writing = getattr(aten, _op.overloadpacket.__name__ + "_")
    _OWN[getattr(_writing, _op._overloadname)] = randomness.in_place(_OWN[_op])
