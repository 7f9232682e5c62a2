"""The fast path gives what the Python path gives, and leaves it what needs a closer look."""

import contextlib
import gc
import math
import os
import random
import resource
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

import tritonops
from tests.kinds import KINDS, shifted
from tests.support import ROOT, assert_same, launches, rand, run_python
from tritonops.compiler.ir.tensors import TensorSpec
from tritonops.dispatch.foreach import ListOp
from tritonops.dispatch.op import Op
from tritonops.ops.publish import op_of
from tritonops.runtime.native import fast_path
from tritonops.runtime.plan import Plan, SingleLaunch

SCALE = 2.0


@pytest.fixture(autouse=True)
def built():
    if os.environ.get("TRITONOPS_ROUTER") == "python":
        pytest.skip("the fast path is turned off")
    assert fast_path.native_module(waits=True), fast_path.description()


@contextlib.contextmanager
def natively(count):
    """That many launches, with no look at a plan from Python."""
    before = fast_path.launch_count()
    with mock.patch.object(Op, "find", side_effect=AssertionError), launches(count):
        yield
    assert fast_path.launch_count() - before == count


def warmed_up(call):
    """The results of the first call, which takes the Python path."""
    fast_path.native_module().invalidate_plans()
    with mock.patch.object(fast_path, "has_native_launch", lambda: False):  # for fused functions
        before, first = fast_path.launch_count(), call()
    assert fast_path.launch_count() == before
    fast_path.native_module().invalidate_plans()
    call(), call(), call()
    return first


scaled = tritonops.fuse(lambda x, y, s=1.0: (x * SCALE * s, x + y))
CALLS = {
    "numbers": (lambda x, y: [tritonops.mul(x, s) for s in (2, 0.1, True, 1e300)], 4),
    "integers": (lambda x, y: tritonops.mul(x.long(), -(2**40)), 1),
    "doubles": (lambda x, y: tritonops.add(x.double(), y.double(), alpha=1 / 3), 1),
    "complex": (lambda x, y: tritonops.mul(torch.complex(x, x).conj(), 1 - 2j), 1),
    "negated": (lambda x, y: tritonops.mul(torch.complex(x, x).conj().imag, 2), 1),
    "host scalar": (lambda x, y: tritonops.mul(x, torch.tensor(3.0)), 1),
    "two results": (lambda x, y: tritonops.frexp(x), 1),
    "out": (lambda x, y: shifted(x, y, out=torch.empty_like(x)), 1),
    "in place": (lambda x, y: tritonops.mul_(x.clone(), y), 1),
    "unaligned": (lambda x, y: tritonops.mul(x.flatten()[1:], 2), 1),
    "diagonal": (lambda x, y: tritonops.diag_fill(x, y[1:], -1), 1),
    "fused": (lambda x, y: scaled(x, y, s=0.5), 1),
    "fused, out": (lambda x, y: scaled(x, x, out=(x.clone(), x.clone())), 1),
    "cat": (lambda x, y: tritonops.cat([x, x]), 1),
    "pack": (lambda x, y: tritonops.pack([x, y, x]), 1),
    "foreach": (lambda x, y: tritonops.mul_.foreach([x.clone(), y.clone()], [2, 0.5]), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_both_paths_agree(name):
    (call, count), x, y = CALLS[name], rand(8, 8), rand(8)
    expected = warmed_up(lambda: call(x, y))
    with natively(count):
        found = call(x, y)
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def test_both_paths_agree_under_the_switch_and_count_alike():
    x, y, z = rand(8, 8), rand(8), rand(8, dtype=torch.complex64)
    ops = ["add", "mul", "sin", "cat", "tril", "foreach"]

    def program(s=2):
        (grown,) = xs = [x + 1]
        torch._foreach_mul_(xs, s)
        sums = torch.add(x, y, alpha=s), torch.add(x, y), x * s
        return *sums, grown, torch.cat([x, x]), x.tril(), z.sin(), torch._foreach_mul([x, x], s)

    expected = program(3)
    with tritonops.enabled(include=ops):
        with tritonops.enabled(include=ops) as first:
            program()
        program(), program()
        with tritonops.enabled(include=ops) as last, natively(8):
            found = program(3)
    torch.testing.assert_close(found, expected)
    assert (last.kernel_calls, last.fallbacks) == (first.kernel_calls, first.fallbacks)
    assert last.fallbacks == {("sin", "complex operand"): 1}


@pytest.mark.parametrize("kind", ["built-in", "elementwise", "fuse"])
def test_gradients_agree(kind):
    x, y = rand(8, 8, requires_grad=True), rand(8, requires_grad=True)
    op = KINDS[kind].ours
    expected = torch.autograd.grad(warmed_up(lambda: op(x, y)), (x, y), x)
    with natively(1):
        result = op(x, y)
    torch.testing.assert_close(torch.autograd.grad(result, (x, y), x), expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        result.sum().backward()
    result = op(x, y)
    with torch.no_grad():
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def test_the_native_node_keeps_detached_results_errors_and_double_backward():
    op, x = tritonops.fuse(lambda x: (x * x, x.detach() * 2)), rand(8, requires_grad=True)
    warmed_up(lambda: (op(x), shifted(x, 2.0)))
    with natively(2):
        (square, detached), line = op(x), shifted(x, 2.0)
    assert not detached.requires_grad
    (slope,) = torch.autograd.grad(square.sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [2] * 8
    (slope,) = torch.autograd.grad(line, x, x, create_graph=True)
    with pytest.raises(RuntimeError, match="first-order"):
        slope.sum().backward()


def test_versions_overlaps_and_inference_tensors():
    base, other = rand(16), rand(16)[:8]
    warmed_up(
        lambda: (tritonops.mul_(base[:8], other), tritonops.mul_.foreach([base[:8], other], 2))
    )
    version = base._version
    with natively(2):
        tritonops.mul_(base[:8], base[8:]), tritonops.mul_.foreach([base[:8], base[8:]], 2)
    assert base._version == version + 3
    expected = base.clone()
    with launches(0), pytest.raises(RuntimeError, match="partly overlaps"):
        tritonops.mul_(base[:8], base[4:12])
    expected[:8] *= 2
    expected[4:12] *= 2
    with launches(2):  # in turn
        tritonops.mul_.foreach([base[:8], base[4:12]], 2)
    assert_same(base, expected)
    with torch.inference_mode():
        frozen = rand(16)[:8]
        warmed_up(lambda: tritonops.mul_(frozen, other))
    with pytest.raises(RuntimeError, match="inference tensor"):
        tritonops.mul_(frozen, other)


def test_what_a_native_plan_depends_on(monkeypatch):
    x, small = rand(8), rand(8, dtype=torch.int8)
    warmed_up(lambda: (scaled(x, x), tritonops.fill_(small, 1), tritonops.mul(small, 0.5)))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_same(scaled(x, x)[0], 3 * x)
    with pytest.raises(RuntimeError, match="overflow"):
        tritonops.fill_(small, 300)
    try:
        torch.set_default_dtype(torch.float64)
        assert tritonops.mul(small, 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        assert_same(torch.autograd.forward_ad.unpack_dual(scaled(dual, dual)[0]).tangent, 3 * x)


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_assigned", [False, True])
def test_profilers_see_every_launch(hook, is_assigned, monkeypatch):
    x, seen, knobs = rand(8), [], triton.knobs.runtime
    with tritonops.enabled():
        warmed_up(lambda: (tritonops.mul(x, x), x * x))
        with monkeypatch.context() as patch:
            if is_assigned:
                patch.setattr(knobs, hook, seen.append)
            else:
                getattr(knobs, hook).add(seen.append)
            tritonops.mul(x, x), x * x
        getattr(knobs, hook).remove(seen.append)
        with natively(2):
            tritonops.mul(x, x), x * x
    assert len(seen) == 2


def test_a_hook_ends_with_its_scope_of_knobs():
    x, seen = rand(8), []
    warmed_up(lambda: tritonops.mul(x, x))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.launch_enter_hook = seen.append
        tritonops.mul(x, x)
    with natively(1):
        tritonops.mul(x, x)
    assert len(seen) == 1


def test_eight_threads_call_enable_and_disable_at_once():
    def work(seed):
        rng, x = random.Random(seed), rand(8 * (seed + 1))
        expected = (x * 2).tolist()
        for _ in range(300):
            action = rng.random()
            if action < 0.03:
                tritonops.enable(include=["mul"])
            elif action < 0.06:
                tritonops.disable()
            assert (x * 2).tolist() == tritonops.mul(x, 2).tolist() == expected

    before = fast_path.launch_count()
    try:
        with ThreadPoolExecutor(8) as pool:
            [*pool.map(work, range(8))]
    finally:
        tritonops.disable()
    assert fast_path.launch_count() - before > 2000


def test_native_plans_keep_no_tensor_and_no_op_alive():
    op, x = tritonops.fuse(lambda x: x * x), rand(8, requires_grad=True)
    for _ in range(4):
        op(x)
    alive = [weakref.ref(op), weakref.ref(x)]
    del op, x
    gc.collect()
    assert [each() for each in alive] == [None, None]


@pytest.mark.slow
@pytest.mark.simulator
def test_memory_stays_flat_over_a_hundred_thousand_shapes():
    """As on a GPU, tensors stay out of malloc's heap, where plans would split their free blocks."""
    run_python(
        "-c", "from tests.runtime.test_fast_path import *; shapes()", MALLOC_MMAP_THRESHOLD_="16384"
    )


def shapes():
    fast_path.native_module(waits=True)
    x, pages, before = rand(100_001), [], tritonops.simulator.launch_count()
    with tritonops.simulator.dry(), tritonops.enabled():
        for n in range(1, 100_001):
            for _ in range(3):
                tritonops.neg(view := x[:n]), view * 2
            if n % 25_000 == 0:
                gc.collect()
                pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
    assert tritonops.simulator.launch_count() - before == 600_000
    assert (pages[-1] - pages[0]) * resource.getpagesize() < 10_000 * 1024, pages


def test_a_plan_is_data_that_prints():
    op = op_of(torch.ops.aten.neg.default)
    plan = [op.find((rand(size),)).plan for size in (8, 4100)][1]
    assert isinstance(plan, Plan) and [*map(type, plan.extras + plan.launches)] == [
        TensorSpec,
        SingleLaunch,
    ]
    assert plan == op.plan((rand(4100),), (), True)[0].plan
    assert "pointwise_neg on" in str(plan) and "(v1, v0; (4100, 4100))" in str(plan)


def test_without_a_compiler_python_serves_and_says_why(tmp_path):
    options = {"CXX": "no-such-compiler", "TRITON_CACHE_DIR": str(tmp_path), "TRITONOPS_ROUTER": ""}
    printed = run_python("-m", "tritonops", **options)
    assert "fast path: Python (no-such-compiler was not found" in printed


@pytest.mark.slow
def test_several_ranks_build_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tritonops"]
    ranks = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in "abc"]
    assert all("fast path: native" in rank.communicate()[0] for rank in ranks)
    assert len([*tmp_path.rglob("tritonops*.so")]) == 1  # on a GPU, Triton builds one too


def test_a_list_whose_members_keep_changing_is_joined_from_theirs():
    op, rng = tritonops.fuse(lambda x, y, s: (x * s + y, x - y)), random.Random(0)
    pool = [rand(n, dtype=dtype) for n in (5, 64, 3000) for dtype in (torch.float32, torch.float64)]
    pool += [rand(8, 8).T, rand(9)[1:]]

    def check(xs):
        ys, before = [x + 1 for x in xs], [x.clone() for x in xs]
        sums, differences = op.foreach(xs, ys, [n + 1.5 for n in range(len(xs))])
        torch.testing.assert_close(sums, [x * (n + 2.5) + 1 for n, x in enumerate(xs)])
        torch.testing.assert_close(differences, [-torch.ones_like(x) for x in xs])
        versions = [x._version + 1 for x in xs]
        tritonops.mul_.foreach(xs, -1.0)
        torch.testing.assert_close(xs, [-x for x in before])
        assert [x._version for x in xs] == versions

    for _ in range(6):
        check(rng.sample(pool, len(pool)))
    with mock.patch.object(Op, "find", side_effect=AssertionError), launches():
        for _ in range(10):
            check(rng.sample(pool, rng.randint(2, 7)))
    expected = pool[0] * 4
    tritonops.mul_.foreach([pool[0], pool[1], pool[0]], 2.0)  # which must take turns
    assert_same(pool[0], expected)


def test_the_norm_of_gradients_that_keep_changing_is_joined_too():
    rng, shapes = random.Random(0), [(5,), (64,), (70_000,), (8, 8), (3, 3000)]
    params = [rand(*x, dtype=t) for x in shapes for t in (torch.float32, torch.bfloat16)]
    for param in params:
        param.grad = torch.randn_like(param)

    def check(some):
        # First, since a norm of NaN would spread to the gradients, and then equal theirs.
        expected = torch.cat([x.grad.flatten().double() for x in some]).norm()
        found = tritonops.optim.clip_grad_norm_(some, math.inf)
        assert_same(found, expected.to(found.dtype), exact=False)

    for _ in range(6):
        check(rng.sample(params, len(params)))
    with mock.patch.object(ListOp, "plan", side_effect=AssertionError), launches():
        for _ in range(10):
            check(rng.sample(params, rng.randint(2, 9)))
    params[0] = params[0].double()  # whose sums are wider than the others'
    params[0].grad = torch.randn_like(params[0])
    for _ in range(2):
        check(rng.sample(params, len(params)))


def test_calls_that_differ_only_in_alignment_have_plans_of_their_own():
    base = rand(1028)
    aligned, unaligned = base[:1024], base[1:1025]
    warmed_up(lambda: [tritonops.neg(aligned), tritonops.neg(unaligned)])
    with natively(2):
        found = tritonops.neg(aligned), tritonops.neg(unaligned)
    torch.testing.assert_close(found, (-aligned, -unaligned))
