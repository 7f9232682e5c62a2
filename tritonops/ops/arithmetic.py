"""Arithmetic."""

import torch

from ..launcher.scalars import plus, times
from .definition import pointwise


@pointwise(torch.add, takes_complex=True)
def add(input, other, alpha=1):
    return plus(input, times(alpha, other))


@pointwise(torch.mul, takes_complex=True)
def mul(input, other):
    return times(input, other)
