"""Triangles of matrices to and from packed vectors. Each way is the gradient of the other."""

from collections.abc import Sequence

from torch import Tensor

from ...dispatch.builtin import BuiltinOp, builtin
from ...runtime.plan import Values
from . import checks, planners, references
from .triangle_layout import side_of


@builtin
def tril_embed(packed: Tensor, offset: int = 0) -> Tensor:
    """Square matrices with `packed` on and below the diagonal `offset`, and zeros above it.

    The last dimension holds a triangle in the order of `torch.tril_indices(n, n, offset)`, and its
    length decides n. It is n (n + 1) / 2 for offset 0, and n (n - 1) / 2 for offset -1.
    """
    return _embed("tril_embed", packed, offset, is_upper=False)


@builtin
def triu_embed(packed: Tensor, offset: int = 0) -> Tensor:
    """As `tril_embed`, on and above the diagonal, in the order of `torch.triu_indices`."""
    return _embed("triu_embed", packed, offset, is_upper=True)


@builtin
def tril_pack(x: Tensor, offset: int = 0) -> Tensor:
    """Each matrix's elements on and below the diagonal `offset`, as a vector: see `tril_embed`."""
    return _pack("tril_pack", x, offset, is_upper=False)


@builtin
def triu_pack(x: Tensor, offset: int = 0) -> Tensor:
    """Each matrix's elements on and above the diagonal `offset`, as a vector: see `triu_embed`."""
    return _pack("triu_pack", x, offset, is_upper=True)


def _embed(name: str, packed: Tensor, offset: int, is_upper: bool) -> Tensor:
    offset = checks.integer(name, "offset", offset)
    checks.strided(name, "packed", packed)
    if packed.ndim == 0:
        raise RuntimeError(f"{name}: packed needs at least 1 dimension, got shape ()")
    side = side_of(name, packed.shape[-1], offset, is_upper)
    return _EMBEDS[is_upper]((packed,), (side, side, offset, is_upper))


def _pack(name: str, x: Tensor, offset: int, is_upper: bool) -> Tensor:
    checks.matrices(name, x)
    return _PACKS[is_upper]((x,), (checks.integer(name, "offset", offset), is_upper))


def _embed_adjoint(
    grad: Tensor, _: Sequence[bool], __: Values, rows: int, cols: int, offset: int, is_upper: bool
) -> Values:
    return (_PACKS[is_upper]((grad,), (offset, is_upper)),)


def _pack_adjoint(
    grad: Tensor, _: Sequence[bool], specs: Values, offset: int, is_upper: bool
) -> Values:
    rows, cols = specs[0].shape[-2:]
    return (_EMBEDS[is_upper]((grad,), (rows, cols, offset, is_upper)),)


# By `is_upper`, so that reports give the name that was called.
_EMBEDS = {
    is_upper: BuiltinOp(name, planners.embed_triangle, references.embed_triangle, _embed_adjoint)
    for is_upper, name in ((False, "tril_embed"), (True, "triu_embed"))
}
_PACKS = {
    is_upper: BuiltinOp(name, planners.pack_triangle, references.pack_triangle, _pack_adjoint)
    for is_upper, name in ((False, "tril_pack"), (True, "triu_pack"))
}
