"""Matmuls on symbolic sizes, for versions of PyTorch whose `matmul` takes those only in 2-D.

Without this, a region that has a linear layer would be traced again for each length.
"""

import functools
import math

import torch
from torch import Tensor

from ....compat.dispatcher import OpOverload
from .table import restates

aten = torch.ops.aten


def _with_batch_folded(op: OpOverload, x: Tensor, matrix: Tensor, *bias: Tensor | None) -> Tensor:
    """A contiguous batch becomes the rows of one matrix, as it does in PyTorch's `matmul`."""
    is_symbolic = any(isinstance(size, torch.SymInt) for size in x.shape)
    has_bias = any(each is not None for each in bias)  # then `linear` folds it, symbols and all
    if not is_symbolic or has_bias or x.ndim < 3 or matrix.ndim != 2 or not x.is_contiguous():
        return op(x, matrix, *bias)
    *batch, width = x.shape
    rows = op(x.view(math.prod(batch), width), matrix)
    return aten._unsafe_view(rows, [*batch, rows.shape[1]])


if torch.__version__ < "2.14":
    for _op in (aten.linear.default, aten.matmul.default):
        restates(_op)(functools.partial(_with_batch_folded, _op))
