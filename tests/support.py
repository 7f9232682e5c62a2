"""What the tests share: inputs, awkward layouts with guard bands, and proof that kernels ran."""

import contextlib
import functools
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tritonops import strides
from tritonops.fusion.policies import model
from tritonops.fusion.stretches import sizes
from tritonops.runtime import loading
from tritonops.runtime.native import fast_path
from tritonops.runtime.native.module import extension

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    tritonops.simulator.install()
TARGET = triton.runtime.driver.active.get_current_target()
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOAT8, *FLOATS, *COMPLEX]


@contextlib.contextmanager
def launches(expected=None, *, any_number=False):
    """Collect Triton's launches in a block: `expected` many, or else at least one."""
    launcher, seen = triton.runtime.driver.active.launcher_cls, []
    original = launcher.__call__

    def counted(self, *args):
        seen.append(args[:3])
        return original(self, *args)

    native = fast_path.launch_count()
    with mock.patch.object(launcher, "__call__", counted):
        yield seen
    seen += [None] * (fast_path.launch_count() - native)
    assert any_number or (seen if expected is None else len(seen) == expected), (
        f"{len(seen)} launches"
    )


@contextlib.contextmanager
def compilations():
    """The kernel variants that are first loaded in a block, once it has ended."""
    before, new = set(loading.loaded), []
    yield new
    new += [key[0] for key in loading.loaded if key not in before]


@tritonops.fuse_under
class Ops(TorchDispatchMode):
    """The names of the ATen calls in a block, and the three sizes of each of its matmuls."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.matmuls = []

    @property
    def products(self):
        return sum(map(math.prod, self.matmuls))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(name := func.overloadpacket.__name__)
        if name in ("mm", "addmm", "addmm_"):
            a, b = args[:2] if name == "mm" else args[1:3]
            self.matmuls.append((*a.shape, b.shape[1]))
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def saved_tensors():
    """Those that autograd saves in a block, in which code still fuses."""
    saved = []
    pack = tritonops.fuse_under(lambda x: saved.append(x) or x)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        yield saved


@contextlib.contextmanager
def small_stretches():
    """Chunks of 8 rows. C++ keeps a policy's answers, so the block has a policy of its own."""
    with (
        mock.patch.multiple(sizes, LEAST_ROWS=8, LEAST_BYTES=1),
        mock.patch.object(model, "_policy", functools.cache(model._policy.__wrapped__)),
    ):
        yield


class Calls(torch.nn.Module):
    """A function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def is_lazy(tensor):
    """Whether it is deferred, and has no memory yet."""
    return extension.module.is_lazy(tensor)


def rand(*shape, dtype=torch.float32, **options):
    if dtype.is_complex:
        values = torch.randn(shape, dtype=dtype)
    elif dtype.is_floating_point:
        values = torch.randn(shape, dtype=torch.float64).to(dtype)
    else:
        values = torch.randint(-100, 100, shape)
        values = values > 0 if dtype == torch.bool else values.to(dtype)
    return values.to(DEVICE).requires_grad_(options.get("requires_grad", False))


def scattered(rng, shape, dtype=torch.float32):
    """A random permuted, sliced and offset view, with other data all around it."""
    padded = [size * rng.choice([1, 1, 1, 1, 2]) + rng.choice([0, 0, 0, 1, 8]) for size in shape]
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.5:
        rng.shuffle(order)
    steps = strides.dense_strides([max(size, 1) for size in padded], order)
    steps = [
        s * (2 if p >= 2 * n and rng.random() < 0.5 else 1)
        for s, p, n in zip(steps, padded, shape, strict=True)
    ]
    offset = rng.choice([32, 32, 32, 33, 34])
    return rand(offset + strides.span(shape, steps) + 32, dtype=dtype).as_strided(
        shape, steps, offset
    )


def random_shape(rng, least_rank=0, most_elements=6000):
    while True:
        rank = rng.randint(least_rank, 4)
        shape = [rng.choice([1, 2, 3, 4, 5, 8, 16, 17, 24, 40, 64, 70, 136]) for _ in range(rank)]
        if torch.Size(shape).numel() <= most_elements:
            return shape


def storage_of(view):
    return torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage())


def twin_of(view):
    """The same view of a copy of its whole storage, on the CPU."""
    copy = storage_of(view).to("cpu", copy=True)
    return copy.as_strided(view.shape, view.stride(), view.storage_offset())


def on_cpu(value):
    return twin_of(value) if isinstance(value, torch.Tensor) else value


def have_same_strides(a, b):
    """Wherever a stride matters."""
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return not a.numel() or all(size == 1 or mine == theirs for size, mine, theirs in steps)


def assert_same(actual, expected, *, exact=True, strides=False):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert not strides or have_same_strides(actual, expected), (actual.stride(), expected.stride())
    actual, expected = (t.detach().cpu() for t in (actual, expected))
    if actual.dtype in FLOAT8:
        actual, expected = actual.float(), expected.float()
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_same_storage(actual, expected, **options):
    """Both what was written, and all around it."""
    assert_same(storage_of(actual), storage_of(expected), **options)


def widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def assert_as_exact_as(found, eagers, exact, names=None):
    """Each tensor's error against float64 is no more than twice eager's, or than one rounding."""
    for n, (ours, theirs, best) in enumerate(zip(found, eagers, exact, strict=True)):
        name = names[n] if names else n
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
            error, allowed = ((x.detach().double() - best.detach()).norm() for x in (ours, theirs))
            rounding = torch.finfo(ours.dtype).eps / 2 * best.detach().norm()
            assert error <= 2 * max(allowed, rounding), f"{name}: {error:.3g}, {allowed:.3g}"


def leaves(*shapes, dtype=torch.float64):
    return [rand(*shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_matches_eager(op, eager, *args, forward=1, backward=1):
    inputs = [arg for arg in args if getattr(arg, "requires_grad", False)]
    with launches(forward):
        results = op(*args)
    expected = eager(*args)
    torch.testing.assert_close(results, expected, equal_nan=True)
    if inputs:
        results, expected = (r if isinstance(r, tuple) else (r,) for r in (results, expected))
        grads = [torch.randn_like(result) for result in results]
        with launches(backward):
            found = torch.autograd.grad(results, inputs, grads, allow_unused=True)
        wanted = torch.autograd.grad(expected, inputs, grads, allow_unused=True)
        torch.testing.assert_close(found, wanted, equal_nan=True)


def check(function, *args, **counts):
    assert_matches_eager(tritonops.fuse(function), function, *args, **counts)


def run_python(*args, **environment):
    env = {**os.environ, **environment}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout
