"""The diagonal ops that PyTorch has too, with its signatures, results and errors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.builtin import BuiltinOp, builtin
from ...refusals import require
from ...runtime.plan import Values
from . import planners, references
from .checks import integer


@builtin
def diag(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.diag`: a vector's diagonal matrix, or a matrix's diagonal."""
    return _DIAG(_values(input, out), (integer("diag", "diagonal", diagonal),))


@builtin
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """As `torch.diag_embed`, in one pass over the result."""
    return _DIAG_EMBED((input,), _diagonal("diag_embed", offset, dim1, dim2))


@builtin
def diagonal_copy(
    input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1, *, out: Tensor | None = None
) -> Tensor:
    """As `torch.diagonal_copy`."""
    return _DIAGONAL_COPY(_values(input, out), _diagonal("diagonal_copy", offset, dim1, dim2))


@builtin
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """As `torch.diagonal_scatter`, in one pass."""
    return _DIAGONAL_SCATTER((input, src), _diagonal("diagonal_scatter", offset, dim1, dim2))


@builtin
def fill_diagonal_(input: Tensor, fill_value: complex, wrap: bool = False) -> Tensor:
    """As `Tensor.fill_diagonal_`, but `wrap` stays inside a view."""
    return _FILL_DIAGONAL_((input, fill_value), (wrap,))


@builtin
def tril(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.tril`. What becomes zero is not loaded."""
    return _TRIL(_values(input, out), (integer("tril", "diagonal", diagonal),))


@builtin
def triu(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """As `torch.triu`. What becomes zero is not loaded."""
    return _TRIU(_values(input, out), (integer("triu", "diagonal", diagonal),))


@builtin
def tril_(input: Tensor, diagonal: int = 0) -> Tensor:
    """As `Tensor.tril_`. It loads nothing, and writes only the zeros."""
    return _TRIL_((input,), (integer("tril_", "diagonal", diagonal),))


@builtin
def triu_(input: Tensor, diagonal: int = 0) -> Tensor:
    """As `Tensor.triu_`. It loads nothing, and writes only the zeros."""
    return _TRIU_((input,), (integer("triu_", "diagonal", diagonal),))


@builtin
def eye(
    n: int,
    m: int | None = None,
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    device: torch.device | str | int | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
) -> Tensor:
    """As `torch.eye`, in one pass."""
    shape = integer("eye", "n", n), integer("eye", "m", n if m is None else m)
    options: dict[str, Any] = {
        "dtype": dtype,
        "layout": layout,
        "device": device,
        "pin_memory": pin_memory,
    }
    if out is not None:
        options["out"] = out
    if (
        torch.compiler.is_compiling()
        or min(shape) < 0
        or layout != torch.strided
        or (requires_grad and out is not None)
    ):
        return torch.eye(*shape, **options, requires_grad=requires_grad)
    is_ready = out is not None and out.shape == shape and dtype in (None, out.dtype)
    result = _EYE((out if is_ready else torch.empty(shape, **options),))
    return result.requires_grad_() if requires_grad else result


def _values(input: Tensor, out: Tensor | None) -> tuple[Tensor, ...]:
    return (input,) if out is None else (input, out)


def _diagonal(name: str, offset: int, dim1: int, dim2: int) -> tuple[int, int, int]:
    return integer(name, "offset", offset), integer(name, "dim1", dim1), integer(name, "dim2", dim2)


def _taking_out(function: Callable[..., Tensor], options: int) -> Callable[..., Tensor]:
    def reference(input: Tensor, *rest: Any) -> Tensor:
        return (
            function(input, *rest)
            if len(rest) == options
            else function(input, *rest[1:], out=rest[0])
        )

    return reference


def _split_scatter(x: Tensor, src: Tensor, *dims: int) -> tuple[Values, Values]:
    # Functionalization counts on ATen's op to copy all of a view's storage.
    require(x.untyped_storage().nbytes() == x.nbytes, "a view of a larger storage")
    return (x, src), dims


def _split_eye(n: int, m: int, *, out: Tensor) -> tuple[Values, Values]:
    require(min(n, m) >= 0)
    return (out if out.shape == (n, m) else out.resize_(n, m),), ()


def _triangle(name: str, reference: Callable[..., Tensor]) -> BuiltinOp:
    planner = functools.partial(planners.triangle, is_upper="u" in name, in_place="_" in name)
    op = BuiltinOp(name, planner, reference)
    op.covers(name, lambda x, diagonal: ((x,), (diagonal,)))
    return op


_DIAG = BuiltinOp("diag", planners.diag, _taking_out(torch.diag, 1))
_DIAG_EMBED = BuiltinOp("diag_embed", planners.diag_embed, torch.diag_embed)
_DIAGONAL_COPY = BuiltinOp(
    "diagonal_copy", planners.diagonal_copy, _taking_out(torch.diagonal_copy, 3)
)
_DIAGONAL_SCATTER = BuiltinOp("diagonal_scatter", planners.diagonal_scatter, torch.diagonal_scatter)
_FILL_DIAGONAL_ = BuiltinOp("fill_diagonal_", planners.fill_diagonal_, references.fill_diagonal_)
_EYE = BuiltinOp("eye", planners.eye, lambda out: torch.eye(*out.shape, out=out))
_TRIL = _triangle("tril", _taking_out(torch.tril, 1))
_TRIU = _triangle("triu", _taking_out(torch.triu, 1))
_TRIL_ = _triangle("tril_", lambda x, diagonal: x.tril_(diagonal))
_TRIU_ = _triangle("triu_", lambda x, diagonal: x.triu_(diagonal))

_DIAG_EMBED.covers("diag_embed", lambda x, *dims: ((x,), dims))
_DIAGONAL_COPY.covers("diagonal_copy", lambda x, *dims: ((x,), dims))
_DIAGONAL_SCATTER.covers("diagonal_scatter", _split_scatter)
_EYE.covers("eye", _split_eye, overloads=["m_out"])
