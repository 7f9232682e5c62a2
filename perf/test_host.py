"""Host time of a call on 16 elements. The simulator counts launches without running them."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time

import pytest
import torch
import triton
import triton.language as tl

import tritonops
from tritonops import simulator

from .case import DEVICE
from .cases import gelu

x, y, matrix = (torch.randn(shape, device=DEVICE) for shape in [(16,), (16,), (4, 4)])
leaf, long = x.clone().requires_grad_(), torch.randn(1 << 16, device=DEVICE)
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
CALLS = {
    "a user's op": lambda: add(x, y),
    "a user's op, out=": lambda: add(x, y, out=y),
    "a user's op, with gradients": lambda: add(leaf, y),
    "add": lambda: tritonops.add(x, y),
    "add, with gradients": lambda: tritonops.add(leaf, y),
    "add, through the switch": lambda: x + y,
    "add, PyTorch's own": lambda: x + y,
    "add, first sight of a shape": lambda: tritonops.add(long[: next(sizes)], 1.0),
    "diag_fill": lambda: tritonops.diag_fill(matrix, 1.0),
    "batch_diag": lambda: tritonops.batch_diag(matrix),
    "fused gelu": lambda: fused_gelu(x),
    "fused gelu, with gradients": lambda: fused_gelu(leaf),
    "gelu under torch.compile": lambda: compiled_gelu(x),
    "pack of 1,000": lambda: tritonops.pack(thousand),
    "pack of 10,000": lambda: tritonops.pack(ten_thousand),
    "foreach mul_ of 1,000": lambda: tritonops.mul_.foreach(thousand, 1.0),
    "foreach mul_ of 10,000": lambda: tritonops.mul_.foreach(ten_thousand, 1.0),
}


def seconds(function, count):
    start = time.perf_counter()
    for _ in range(count):
        function()
    return (time.perf_counter() - start) / count


@pytest.mark.parametrize("name", CALLS)
def test_host_time(name, benchmark, save):
    call, count, plains = CALLS[name], 2 if ",000" in name else 200, []
    switch = tritonops.enabled() if "switch" in name else contextlib.nullcontext()
    with simulator.dry(), switch:
        call(), plain()
        # In turns, so that a busy machine slows both alike.
        setup = lambda: plains.append(seconds(plain, 200))  # noqa: E731
        benchmark.pedantic(lambda: seconds(call, count), setup=setup, rounds=25)
    ratios = (
        ours / count / base for ours, base in zip(benchmark.stats.stats.data, plains, strict=True)
    )
    save("host", "a plain Triton launch", seconds=statistics.median(plains), ratio=1)
    save(
        "host", name, seconds=benchmark.stats.stats.median / count, ratio=statistics.median(ratios)
    )


FIRST_CALL = """
import time, torch, tritonops, tritonops.simulator
from perf.cases import gelu
torch.cuda.is_available() or tritonops.simulator.install()
x = torch.randn(1024, device="{device}")
start = time.perf_counter()
with tritonops.simulator.dry():
    {wrapper}(gelu)(x)
print(time.perf_counter() - start)
"""


@pytest.mark.parametrize("wrapper", ["tritonops.fuse", "torch.compile"])
def test_first_call_with_cold_caches(wrapper, tmp_path, save):
    caches = dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path))
    command = [sys.executable, "-c", FIRST_CALL.format(device=DEVICE, wrapper=wrapper)]
    printed = subprocess.check_output(command, env=os.environ | caches, text=True)
    save("first call", wrapper, seconds=float(printed))
