"""The family in plain PyTorch, for other devices and for tracers."""

from typing import Any

import torch
from torch import Tensor

from ...compiler.ir.promotion import common_dtype, require_castable
from ...compiler.ir.tensors import View
from ...runtime.scalars import as_scalar
from . import checks
from .triangle_layout import Triangle


def _clamped(x: Tensor, offset: int) -> int:
    """PyTorch's own arithmetic overflows on a huge offset."""
    return max(-x.shape[-2], min(offset, x.shape[-1]))


def _diagonal(x: Tensor, offset: int) -> Tensor:
    return x.diagonal(_clamped(x, offset), -2, -1)


def _plain(values: Any) -> Any:
    return (
        values
        if isinstance(values, (Tensor, int, float, torch.SymInt, torch.SymFloat))
        else as_scalar(values)
    )


def _cast(values: Any, x: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.to(x.device, x.dtype)
    return torch.full((), _plain(values), dtype=x.dtype, device=x.device)


def _is_float8(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype.itemsize == 1


def _sum(diagonal: Tensor, values: Any) -> Tensor:
    """`diagonal + values`, for float8 too, which PyTorch can neither add nor promote."""
    if not _is_float8(diagonal) and not _is_float8(values):
        return diagonal + values  # type: ignore[no-any-return]
    wide = [x.float() if _is_float8(x) else x for x in (diagonal, values)]
    total: Tensor = wide[0] + wide[1]
    if not isinstance(values, Tensor):
        return total if total.is_complex() else total.to(diagonal.dtype)
    operands = [View(0, x.dtype, x.shape, x.stride()) for x in (diagonal, values)]
    return total.to(common_dtype(operands, "default"))


def _with_diagonal(x: Tensor, shape: tuple[int, ...], diagonal: Tensor, offset: int) -> Tensor:
    x = x if shape == tuple(x.shape) else x.expand(shape)
    # Given a view, diagonal_scatter would copy the whole storage and keep its gaps.
    diagonal = diagonal.expand(_diagonal(x, offset).shape)
    return x.clone().diagonal_scatter(diagonal, _clamped(x, offset), -2, -1)


def diag_fill(x: Tensor, values: Any, offset: int) -> Tensor:
    shape = checks.updated_shape("diag_fill", x, values, offset)
    return _with_diagonal(x, shape, _cast(values, x), offset)


def diag_fill_(x: Tensor, values: Any, offset: int) -> Tensor:
    checks.update_in_place("diag_fill_", x, values, offset)
    if isinstance(values, Tensor):
        _diagonal(x, offset).copy_(values)
    else:
        _diagonal(x, offset).fill_(_plain(values))
    return x


def diag_add(x: Tensor, values: Any, offset: int) -> Tensor:
    shape = checks.updated_shape("diag_add", x, values, offset)
    total = _sum(_diagonal(x, offset), _plain(values))
    return _with_diagonal(x.to(total.dtype), shape, total, offset)


def diag_add_(x: Tensor, values: Any, offset: int) -> Tensor:
    checks.update_in_place("diag_add_", x, values, offset)
    diagonal, addend = _diagonal(x, offset), _plain(values)
    if _is_float8(x) or _is_float8(addend):
        total = _sum(diagonal, addend)
        require_castable("diag_add_", total.dtype, x.dtype)
        diagonal.copy_(total)
    else:
        diagonal.add_(addend)
    return x


def band_row_count(m: int, n: int, num_lower: int, num_upper: int) -> int:
    """How many rows, from the first, `diag_fill_band` changes."""
    if num_upper >= 0:
        return checks.diagonal_length(m, n, num_upper)
    return 0 if n == 0 else m if num_lower < 0 else min(m, n + num_lower)


def band_cells(x: Tensor, num_lower: int, num_upper: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and columns that `diag_fill_band` sets, and the index in `scale` of each."""
    m, n = x.shape[-2:]
    rows = torch.arange(band_row_count(m, n, num_lower, num_upper), device=x.device)
    cols = rows + min(num_upper, n) if num_upper >= 0 else torch.full_like(rows, n - 1)
    return rows, cols, (rows * n + cols) % max(m, 1)


def diag_fill_band(x: Tensor, scale: Tensor, num_lower: int, num_upper: int) -> Tensor:
    checks.band_scale("diag_fill_band", x, scale)
    rows, cols, picks = band_cells(x, num_lower, num_upper)
    values = _cast(scale, x).expand(x.shape[:-1]).index_select(-1, picks).movedim(-1, 0)
    return x.movedim((-2, -1), (0, 1)).index_put((rows, cols), values).movedim((0, 1), (-2, -1))


def batch_diag(x: Tensor, offset: int) -> Tensor:
    checks.matrices("batch_diag", x)
    return torch.diagonal_copy(x, _clamped(x, offset), -2, -1)


def band_part(x: Tensor, num_lower: int, num_upper: int) -> Tensor:
    checks.matrices("band_part", x)
    m, n = x.shape[-2:]
    distance = torch.arange(n, device=x.device) - torch.arange(m, device=x.device)[:, None]
    lowest, highest = (
        -m if num_lower < 0 else -min(num_lower, m),
        n if num_upper < 0 else min(num_upper, n),
    )
    return torch.where(
        (distance >= lowest) & (distance <= highest), x, x.new_zeros(())
    ).contiguous()


def embed_triangle(packed: Tensor, rows: int, cols: int, offset: int, is_upper: bool) -> Tensor:
    triangle = Triangle(rows, cols, offset, is_upper)
    if triangle.length == 0:  # there is nothing to pick, but the result must keep its gradient
        packed = torch.cat([packed, packed.new_zeros((*packed.shape[:-1], 1))], -1)
    places, is_inside = triangle.packed_indices(packed.device)
    picked = packed.index_select(-1, places.clamp(0, packed.shape[-1] - 1).flatten())
    matrices = picked.view(*packed.shape[:-1], rows, cols)
    return torch.where(is_inside, matrices, packed.new_zeros(()))


def pack_triangle(x: Tensor, offset: int, is_upper: bool) -> Tensor:
    triangle = Triangle(x.shape[-2], x.shape[-1], offset, is_upper)
    flat = x.reshape(*x.shape[:-2], triangle.rows * triangle.cols)  # batched gradients lack flatten
    return flat.index_select(-1, triangle.matrix_indices(x.device))


def trace(x: Tensor) -> Tensor:
    checks.matrices("trace", x)
    is_plain = x.ndim == 2 and x.dtype in (torch.float32, torch.float64)
    return torch.trace(x) if is_plain else x.diagonal(0, -2, -1).sum(-1)


def fill_diagonal_(x: Tensor, value: Any, wrap: bool) -> Tensor:
    if wrap is not True or not isinstance(x, Tensor) or x.ndim != 2 or x.shape[0] <= x.shape[1] + 1:
        return x.fill_diagonal_(value, wrap)
    # PyTorch's wrap takes the matrix for contiguous, and writes outside any other view.
    m, n = x.shape
    steps = torch.arange(m - m // (n + 1), device=x.device)
    return x.index_put_((steps + steps // n, steps % n), _cast(value, x)) if n else x
