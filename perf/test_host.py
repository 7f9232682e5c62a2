"""Host time of a call on 16 elements. The simulator counts launches without running them."""

import functools
import itertools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import tritonops
from tritonops.runtime.native import fast_path

from .case import DEVICE
from .cases import gelu
from .timing import host_ratio

pytestmark = pytest.mark.benchmark(group="host time of a call")

x, y, matrix = (torch.randn(shape, device=DEVICE) for shape in [(16,), (16,), (4, 4)])
leaf, long = x.clone().requires_grad_(), torch.randn(1 << 16, device=DEVICE)
rows, wide = long.view(-1, 4), x.to(torch.complex32)  # no kernel takes the latter
sizes = itertools.cycle(range(100, 1 << 16, 4))
thousand, ten_thousand = ([x.clone() for _ in range(count)] for count in (1000, 10_000))


@triton.jit
def add_kernel(a, b, out, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    tl.store(out + offsets, tl.load(a + offsets, mask) + tl.load(b + offsets, mask), mask)


def plain():
    out, count = torch.empty_like(x), x.numel()
    add_kernel[((count + 1023) // 1024,)](x, y, out, count, BLOCK=1024)
    return out


def add_backward(grad, a, b):
    return grad, grad


@tritonops.elementwise(backward=add_backward)
def add(a, b):
    return a + b


fused_gelu, compiled_gelu = tritonops.fuse(gelu), torch.compile(gelu)
ADD, TRACKED = (lambda: x + y), (lambda: leaf + y)
# Each call, and PyTorch's own that it is measured against.
CALLS = {
    "add, through the switch": (ADD, ADD),
    "add, through the switch, left to PyTorch": (lambda: wide + wide, lambda: wide + wide),
    "add": (lambda: tritonops.add(x, y), ADD),
    "add, out=": (lambda: tritonops.add(x, y, out=y), ADD),
    "a user's op": (lambda: add(x, y), ADD),
    "a user's op, out=": (lambda: add(x, y, out=y), ADD),
    "fused gelu": (lambda: fused_gelu(x), ADD),
    "fused gelu, out=": (lambda: fused_gelu(x, out=y), ADD),
    "gelu in eager": (lambda: gelu(x), ADD),
    "gelu under torch.compile": (lambda: compiled_gelu(x), ADD),
    "diag_fill": (lambda: tritonops.diag_fill(matrix, 1.0), ADD),
    "a plain Triton launch": (plain, ADD),
    "add, with gradients": (lambda: tritonops.add(leaf, y), TRACKED),
    "a user's op, with gradients": (lambda: add(leaf, y), TRACKED),
    "fused gelu, with gradients": (lambda: fused_gelu(leaf), TRACKED),
    "add, first sight of a dense shape": (lambda: tritonops.add(long[: next(sizes)], 1.0), ADD),
    "add, first sight of a broadcast": (
        lambda: tritonops.add(rows[: next(sizes) // 4], x[:4]),
        ADD,
    ),
}
for label, members in [("1,000", thousand), ("10,000", ten_thousand)]:
    theirs = functools.partial(torch._foreach_mul_, members, 1.0)
    CALLS[f"foreach mul_ of {label}"] = (
        functools.partial(tritonops.mul_.foreach, members, 1.0),
        theirs,
    )
    CALLS[f"pack of {label}"] = functools.partial(tritonops.pack, members), theirs
PYTORCHS = {"add, through the switch, left to PyTorch", "gelu in eager", "gelu under torch.compile"}


@pytest.mark.parametrize("name", CALLS)
def test_host_time(benchmark, name, save):
    ours, theirs = CALLS[name]
    calls = 2 if ",000" in name else 200
    switch = functools.partial(tritonops.enabled, include=["add"])
    context = switch if "switch" in name else nullcontext
    figures = host_ratio(benchmark, ours, theirs, calls, context=context, is_plain=name in PYTORCHS)
    save("host", name, **figures)


def test_host_time_without_the_fast_path(benchmark, save):
    """Against a plain Triton launch."""
    op = tritonops.elementwise(add.__wrapped__)  # for which the C++ module has no plan
    with mock.patch.object(fast_path, "native_module", lambda waits=False: None):
        figures = host_ratio(benchmark, lambda: op(x, y), plain, 200)
    save("host", "a user's op, without the C++ fast path", **figures)
