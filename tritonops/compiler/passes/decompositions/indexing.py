"""Gathers and scatters."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..checks import checked_index
from ..randomness import in_place
from .positions import positions_along
from .table import decomposes, restates

aten = torch.ops.aten
SCATTER_LIMIT = 16  # indices a row, up to which each is compared with every position
_ADDING = Tensor.scatter_add, Tensor.scatter_add_


@torch.library.custom_op("tritonops::assigned", mutates_args=())
def assigned(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`scatter`, as a store by index. PyTorch's own op is a pass over all of `x`: see below."""
    return x.scatter(dim, index, source)


@assigned.register_fake
def _(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return torch.empty_like(x)


ASSIGNED = torch.ops.tritonops.assigned.default


@decomposes(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, **_: object) -> Tensor:
    if not index.numel():
        return x.new_zeros(index.shape)
    if x.ndim and index.ndim:
        return NotImplemented
    return x.view(-1).gather(0, index.view(-1)).view(index.shape)


@decomposes(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        return x.gather(0, index.long().view(()))
    shape = list(x.shape)
    shape[dim] = index.numel()
    spread = index.long().view(index.numel(), *[1] * (x.ndim - 1 - dim % x.ndim))
    return x.gather(dim, spread.expand(shape))


@decomposes(aten.embedding.default)
def embedding(table: Tensor, index: Tensor, *_: object) -> Tensor:
    return table.index_select(0, index.reshape(-1)).view(*index.shape, *table.shape[1:])


@decomposes(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Tensor, index: Tensor, rows: int, padding: int, scales_by_count: bool
) -> Tensor:
    if scales_by_count:
        return NotImplemented
    index, grad = index.reshape(-1), grad.reshape(index.numel(), grad.shape[-1])
    terms = grad.where(index[:, None] != padding, 0)
    return grad.new_zeros(rows, grad.shape[-1]).index_add(0, index, terms)


@restates(aten.one_hot.default)
def one_hot(index: Tensor, classes: int) -> Tensor:
    """With the assertion that PyTorch leaves out when it runs on fake tensors."""
    return aten.one_hot(checked_index(index, classes), classes)


def _flat_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, int, int] | None:
    """Of integer tensors for dimensions that lie side by side, with the first and the last."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    is_plain = all(i.dtype in (torch.int32, torch.int64) for i in given.values())
    if (
        not is_plain
        or len(given) <= last - first
        or {i.device for i in given.values()} != {x.device}
    ):
        return None
    flat: Tensor | None = None
    for dim, index in given.items():
        index, size = index.long(), x.shape[dim]
        index = torch.where((index < 0) & (index >= -size), index + size, index)
        index = checked_index(index, size) if len(given) > 1 else index  # or the gather checks it
        flat = index if flat is None else flat * size + index
    assert flat is not None
    return flat, first, last


@decomposes(aten.index_put.default)
@decomposes(aten.index_put_.default, aten._index_put_impl_.default, writes=True)
def index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulates: bool = False,
    *_: bool,
    writes: bool = False,
) -> Tensor:
    """`x[index] = values`. If it accumulates, it is the gradient of `x[index]`."""
    if values.dtype != x.dtype or (values.device != x.device and values.ndim):
        return NotImplemented
    values = values.to(x.device)
    if (mask := _only_mask(x, indices)) is not None and not accumulates:
        if values.numel() != 1 or values.requires_grad:  # their gradient has the mask's count
            return NotImplemented
        result = torch.where(mask, values.view(()), x)
    elif found := _flat_index(x, indices):
        flat, first, last = found
        before, after = x.shape[:first], x.shape[last + 1 :]
        terms = values.expand(*before, *flat.shape, *after).reshape(*before, flat.numel(), *after)
        put = Tensor.index_add if accumulates else Tensor.index_copy
        result = put(x.flatten(first, last), first, flat.reshape(-1), terms)
        result = result if first == last else result.reshape(x.shape)
    else:
        return NotImplemented
    return x.copy_(result) if writes else aten.copy(x, result)


def _only_mask(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """If a mask is the only index, it is given here so that it broadcasts against `x`."""
    *whole_dims, mask = indices
    if mask is None or mask.dtype != torch.bool or any(each is not None for each in whole_dims):
        return None
    end = len(whole_dims) + mask.ndim
    if mask.device != x.device or mask.shape != x.shape[len(whole_dims) : end]:
        return None
    return mask.view((*mask.shape, *[1] * (x.ndim - end)))


@decomposes(aten.index.Tensor)
def indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if not (found := _flat_index(x, indices)):
        return NotImplemented
    flat, first, last = found
    picked = x.flatten(first, last).index_select(first, flat.reshape(-1))
    return picked.view((*x.shape[:first], *flat.shape, *x.shape[last + 1 :]))


@decomposes(aten.scatter.src, aten.scatter.value, adds=False)
@decomposes(aten.scatter_add.default, adds=True)
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, adds: bool) -> Tensor:
    """The gradient of a gather along the row."""
    if not x.ndim:
        return scatter(x.view(1), 0, index.view(1), source, adds=adds).view(())
    others = (index.shape[n] == x.shape[n] for n in range(x.ndim) if n != dim % x.ndim)
    if index.ndim != x.ndim or not all(others) or not 0 < index.shape[dim] <= SCATTER_LIMIT:
        return NotImplemented
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    source = source.reshape(source.shape or (1,))[tuple(map(slice, index.shape))]
    index = checked_index(index.long(), x.shape[dim])
    for places, values in zip(index.split(1, dim), source.split(1, dim), strict=True):
        x = torch.where(positions_along(x, dim) == places, x + values if adds else values, x)
    return x


@decomposes(aten.index_add.default, scatter=Tensor.scatter_add)
@decomposes(aten.index_add_.default, scatter=Tensor.scatter_add_)
@decomposes(aten.index_copy.default, scatter=assigned)
@decomposes(aten.index_copy_.default, scatter=in_place(assigned))
def scatter_slices(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: float = 1,
    scatter: Callable[..., Tensor],
) -> Tensor:
    if not x.ndim and not source.ndim and index.numel() == 1 and scatter in _ADDING:
        return scatter(x, dim, index.long().view(()), source if alpha == 1 else source * alpha)
    if not x.ndim:
        return NotImplemented
    others = [size for n, size in enumerate(x.shape) if n != dim % x.ndim]
    source = source if source.ndim else source.view(1)
    is_plain = x.ndim == source.ndim and index.ndim <= 1 and not index.is_floating_point()
    if not is_plain or list(source.movedim(dim, 0).shape) != [index.numel(), *others]:
        return NotImplemented
    spread = (
        index.long().view(index.numel(), *[1] * (x.ndim - 1 - dim % x.ndim)).expand(source.shape)
    )
    return scatter(x, dim, spread, source if alpha == 1 else source * alpha)


@decomposes(aten.index_fill.int_Scalar)
def index_fill(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    """The gradient of `index_copy`."""
    if not x.ndim or index.ndim > 1 or index.dtype != torch.int64:
        return NotImplemented
    indices = [*[None] * (dim % x.ndim), index]
    is_filled = x.new_ones((), dtype=torch.bool)  # `masked_fill` refuses a value that overflows
    return index_put(x, indices, x.new_zeros(()).masked_fill(is_filled, value))
