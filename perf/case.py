"""A thing to measure, and the makers of its inputs."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_REHEARSAL = "CUDA_STAND_IN" in os.environ  # of a run on a GPU, which gives no times worth having


@dataclass(frozen=True)
class Case:
    """`make(n)` gives the arguments. n is `full` on a GPU and `small` on the simulator."""

    name: str
    kind: str
    ours: Callable
    eager: Callable
    make: Callable
    full: int
    small: int
    least_bytes: Callable | None = None  # of the arguments, if not all that is read and written
    peers: dict[str, Callable] = field(default_factory=dict)
    has_backward: bool = False  # then the last argument is the result's gradient

    def timed_arguments(self):
        least = 2 if self.kind == "rows" else self.small  # whose counts need thousands
        return self.make(least if IS_REHEARSAL else self.full)

    def label(self, args):
        """Its name with the size of these arguments. A size in the name itself is the small one."""
        name = re.sub(r", (\d+ x \d+|rows of \d+|\d+ classes)$", "", self.name)
        if isinstance(members := args[0], list):
            return f"{name}, {len(members)} tensors of {sum(map(torch.numel, members)):,} in all"
        largest = max((x for x in args if isinstance(x, torch.Tensor)), key=torch.numel)
        return f"{name}, {' x '.join(map(str, largest.shape))}"

    def calling(self, function):
        def both_ways(*args):
            inputs = [
                arg.detach().requires_grad_(arg.shape[0] > 1 and arg.is_floating_point())
                for arg in args[:-1]
            ]
            result = function(*inputs)
            return torch.autograd.grad(result, [x for x in inputs if x.requires_grad], args[-1])

        return both_ways if self.has_backward else function

    def bytes_moved(self, args, result):
        return self.least_bytes(*args) if self.least_bytes else distinct_bytes([args, result])


def distinct_bytes(value):
    if isinstance(value, list | tuple):
        return sum(map(distinct_bytes, value))
    if not isinstance(value, torch.Tensor):
        return 0
    sizes = (size for size, stride in zip(value.shape, value.stride(), strict=True) if stride)
    return math.prod(sizes) * value.itemsize


def rand(dtype, *shape):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, device=DEVICE)
    return torch.randint(2 if dtype == torch.bool else 100, shape, dtype=dtype, device=DEVICE)


def nhwc(dtype, n, c, h, w):
    return rand(dtype, n, h, w, c).permute(0, 3, 1, 2)


def bshd(n):
    return rand(torch.bfloat16, 8, n, 9, 64).transpose(1, 2)
