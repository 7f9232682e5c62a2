"""The diagonal ops that PyTorch lacks. Matrices are the last two dimensions; the rest is batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compiler.ir.tensors import TensorSpec
from ...dispatch.builtin import BuiltinOp, builtin
from ...dispatch.gradient_rule import GradientRule
from ...dispatch.outs import as_outs
from ...refusals import require
from ...runtime.plan import Values
from . import planners, references
from .checks import integer


@builtin
def diag_fill(
    x: Tensor, values: Tensor | complex, offset: int = 0, *, out: Tensor | None = None
) -> Tensor:
    """A copy of `x` whose diagonal `offset` holds `values`, cast to x's dtype.

    `values` is a number, or a tensor whose last dimension has the diagonal's length, or 1. Its
    other dimensions broadcast against the batch of `x`: (n, n) and (b, n) give (b, n, n).
    """
    outs = () if out is None else as_outs("diag_fill", out, 1)
    return _DIAG_FILL((x, values, *outs), (integer("diag_fill", "offset", offset),))


@builtin
def diag_fill_(x: Tensor, values: Tensor | complex, offset: int = 0) -> Tensor:
    """`diag_fill` in place. It touches only the diagonal."""
    return _DIAG_FILL_((x, values), (integer("diag_fill_", "offset", offset),))


@builtin
def diag_add(
    x: Tensor, values: Tensor | complex, offset: int = 0, *, out: Tensor | None = None
) -> Tensor:
    """A copy of `x` with `values`, as for `diag_fill`, added to its diagonal `offset`.

    The result has the dtype that `torch.add(x, values)` would have.
    """
    outs = () if out is None else as_outs("diag_add", out, 1)
    return _DIAG_ADD((x, values, *outs), (integer("diag_add", "offset", offset),))


@builtin
def diag_add_(x: Tensor, values: Tensor | complex, offset: int = 0) -> Tensor:
    """`diag_add` in place, on the diagonal alone. As `add_`, it refuses a sum of a higher kind."""
    return _DIAG_ADD_((x, values), (integer("diag_add_", "offset", offset),))


@builtin
def diag_fill_band(x: Tensor, scale: Tensor, num_lower: int, num_upper: int) -> Tensor:
    """A copy of `x` in which the last element of each row's band is taken from `scale`.

    Row r of an m x n matrix has the band from column `r - num_lower` to `c = r + num_upper`; a
    negative count extends it to that edge of the matrix. If c lies in both the band and the matrix,
    element (r, c) becomes `scale[..., (r * n + c) % m]`. `scale` has shape (m,) or (..., m).
    """
    return _DIAG_FILL_BAND((x, scale), _counts("diag_fill_band", num_lower, num_upper))


@builtin
def batch_diag(x: Tensor, offset: int = 0) -> Tensor:
    """Each matrix's diagonal `offset`, as a new contiguous tensor of shape (..., k)."""
    return _BATCH_DIAG((x,), (integer("batch_diag", "offset", offset),))


@builtin
def band_part(x: Tensor, num_lower: int, num_upper: int) -> Tensor:
    """A contiguous copy of `x`, zero outside a band. A negative count keeps that whole side."""
    return _BAND_PART((x,), _counts("band_part", num_lower, num_upper))


@builtin
def trace(input: Tensor) -> Tensor:
    """The sum of each matrix's diagonal, the same on every run. Integers sum as int64."""
    return _TRACE((input,))


def _counts(name: str, num_lower: int, num_upper: int) -> tuple[int, int]:
    return integer(name, "num_lower", num_lower), integer(name, "num_upper", num_upper)


def _fill_adjoint(grad: Tensor, needs: Sequence[bool], specs: Values, offset: int) -> Values:
    # Summing over what was broadcast comes first, so that the fill is of the smaller tensor.
    of_x = diag_fill(grad.sum_to_size(specs[0].shape), 0, offset) if needs[0] else None
    return of_x, batch_diag(grad, offset) if needs[1] else None


class _DiagAddGradient(GradientRule):
    """The dtype of the result, and so of its tangent, depends on both values."""

    saves_inputs = False

    def backward(self, values: Values, options: Values, grads: Values, wanted: Values) -> Values:
        grad = grads[0]
        found = {n: batch_diag(grad, *options) if n else grad for n in wanted}
        return tuple(x if values[n].dtype.is_complex else x.real for n, x in found.items())

    def jvp(self, values: Values, options: Values, tangents: Values) -> Tensor:
        pairs = zip(values, tangents, strict=True)
        return _DIAG_ADD(tuple(_zero_like(x) if t is None else t for x, t in pairs), options)


def _zero_like(value: TensorSpec | complex) -> Tensor | complex:
    """A zero that promotes as `value` does."""
    if isinstance(value, TensorSpec):
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    return type(value)(0)


def _fill_band_adjoint(grad: Tensor, needs: Sequence[bool], _: object, *counts: int) -> Values:
    of_x = diag_fill_band(grad, grad.new_zeros(grad.shape[-2]), *counts) if needs[0] else None
    if not needs[1]:
        return of_x, None
    rows, cols, picks = references.band_cells(grad, *counts)
    return of_x, grad.new_zeros(grad.shape[:-1]).index_add(-1, picks, grad[..., rows, cols])


def _split_trace(x: Tensor) -> tuple[Values, Values]:
    require(x.ndim == 2)
    return (x,), ()


def _embedded(values: Tensor, shape: Sequence[int], offset: int) -> Tensor:
    return references.diag_fill(values.new_zeros(shape), values, offset)


_EMBED = BuiltinOp(
    "batch_diag's backward",
    planners.embed_in,
    _embedded,
    lambda grad, _, __, shape, offset: (batch_diag(grad, offset),),
)
_DIAG_FILL = BuiltinOp(
    "diag_fill", planners.diag_fill, references.diag_fill, _fill_adjoint, inputs=2
)
_DIAG_ADD = BuiltinOp("diag_add", planners.diag_add, references.diag_add, inputs=2)
_DIAG_ADD.derivative = _DiagAddGradient()
_DIAG_FILL_ = BuiltinOp("diag_fill_", planners.diag_fill_, references.diag_fill_)
_DIAG_ADD_ = BuiltinOp("diag_add_", planners.diag_add_, references.diag_add_)
_DIAG_FILL_BAND = BuiltinOp(
    "diag_fill_band", planners.diag_fill_band, references.diag_fill_band, _fill_band_adjoint
)
_BATCH_DIAG = BuiltinOp(
    "batch_diag",
    planners.batch_diag,
    references.batch_diag,
    lambda grad, _, specs, offset: (_EMBED((grad,), (specs[0].shape, offset)),),
)
_BAND_PART = BuiltinOp(
    "band_part",
    planners.band_part,
    references.band_part,
    lambda grad, _, __, *counts: (band_part(grad, *counts),),
)
_TRACE = BuiltinOp(
    "trace",
    planners.trace,
    references.trace,
    lambda grad, _, specs: (_EMBED((grad[..., None],), (specs[0].shape, 0)),),
)
_TRACE.covers("trace", _split_trace)
