"""A weight's gradient, summed over chunks in a dtype that may be wider than the weight's."""

import re

import torch
from torch import Tensor

from ..function import FusedFunction

# PyTorch's refusals of a 16-bit matmul with a float32 result, each raised before any write: for
# bfloat16 before sm_80, with float16 accumulation or TunableOp on, and by some ROCm back ends.
_NO_WIDE_RESULT = re.compile(
    r"gemm input type at::\w+ and output type float is (not|only) supported"
    r"|Tunable GEMM is not supported for float output"
    r"|float output with half input is not enabled"
)


def add_matmul(total: Tensor, a: Tensor, b: Tensor, beta: int) -> bool:
    """`total = beta * total + a @ b`, where `total` may be the wider. True if that was one call."""
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
        return True
    if total.is_cuda and total.dtype == torch.float32 and a.dtype == b.dtype:
        try:
            torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
            return True
        except RuntimeError as error:
            if not _NO_WIDE_RESULT.search(str(error)):
                raise
    wide = b.to(total.dtype)
    for part, rows in zip(total.split(2048), a.split(2048), strict=True):
        part.addmm_(rows.to(total.dtype), wide, beta=beta)
    return False


def _times(x: Tensor, factor: Tensor | float) -> Tensor:
    """Zero stays zero, even by the infinite factor of a mean over nothing."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # or `factor` would be rounded to x's
    return torch.where(x == 0, wide, wide * factor)


_times_into = FusedFunction(_times)


@FusedFunction
def scaled(x: Tensor, factor: Tensor | float, dtype: torch.dtype) -> Tensor:
    """In place, if the dtype stays. The usual factor is 1, and the kernel then reads nothing."""
    product = _times(x, factor).to(dtype)
    if x.dtype != dtype:
        return product
    return x.copy_(torch.where(factor == 1, x, product) if isinstance(factor, Tensor) else product)


class WeightSum:
    """The sum of a 16-bit weight's first rows lies in the memory that its gradient will have.

    Otherwise the sum and the gradient would be alive together, at a training step's peak.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype, is_large: bool) -> None:
        self.dtype, self.has_begun = weight.dtype, False
        classes, width = weight.shape
        self.half = classes // 128 * 64 if is_large and dtype.itemsize == 2 * weight.itemsize else 0
        self.rest = weight.new_empty((classes - self.half, width), dtype=dtype)
        if self.half:
            self.gradient = weight.new_empty(weight.shape)
            self.first = self.gradient[: 2 * self.half].view(-1).view(dtype).view(self.half, width)

    @property
    def parts(self) -> list[Tensor]:
        """The sums of consecutive rows, for a caller that adds to them itself."""
        return [self.first, self.rest] if self.half else [self.rest]

    def add(self, a: Tensor, b: Tensor) -> None:
        if self.half:
            add_matmul(self.first, a[: self.half], b, beta=int(self.has_begun))
        add_matmul(self.rest, a[self.half :], b, beta=int(self.has_begun))
        self.has_begun = True

    def finish(self, factor: Tensor | None) -> Tensor:
        if not self.half:
            return self.rest if factor is None else scaled(self.rest, factor, self.dtype)
        by, done = 1.0 if factor is None else factor, self.half // 8
        self.gradient[:done] = scaled(self.first[:done], by, self.dtype)
        while done < self.half:  # each piece overwrites only sums that have been read
            _times_into(self.first[done : 2 * done], by, out=self.gradient[done : 2 * done])
            done *= 2
        _times_into(self.rest, by, out=self.gradient[self.half :])
        return self.gradient
