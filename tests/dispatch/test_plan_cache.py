"""A general plan that is fitted to new sizes equals the plan that is made for them afresh."""

import math
import random
from unittest import mock

import pytest
import torch

import tritonops
from tests.support import DEVICE, rand
from tritonops import strides
from tritonops.dispatch import plan_cache
from tritonops.dispatch.plan_cache import PlanCache, SizedCall
from tritonops.ops.publish import op_of
from tritonops.runtime import loading

aten = torch.ops.aten
SIZES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 40, 64, 70, 136, 1000, 1025, 4096]
LAYOUTS = ["dense", "dense", "permuted", "padded", "broadcast"]


@tritonops.elementwise(outputs=2)
def sum_and_product(a, b):
    return a + b, a * b


# An op, a function from two tensors to its values, and its options.
CALLS = {
    "add": (op_of(aten.add.Tensor), lambda a, b: (a, b), ()),
    "add a number": (op_of(aten.add.Tensor), lambda a, b: (b, 2), ()),
    "in place": (op_of(aten.mul_.Tensor), lambda a, b: (a, b), ()),
    "out=": (op_of(aten.add.out), lambda a, b: (b, a, a), ("out",)),
    "a user's": (sum_and_product._op, lambda a, b: (b, a), ((), "")),
}


@pytest.fixture(scope="module")
def memory():
    """Over 2 GiB, none of which is touched."""
    return torch.empty(2**31 + 2**24, dtype=torch.int8, device=DEVICE)


@pytest.fixture
def checked(monkeypatch):
    """`checked(op, values, options)` compares the cached plan, and says whether it was fitted."""

    def uncompiled(variant, device, index):
        return loading.LoadedKernel(variant, device, index, None)

    def check(op, values, options):
        known = len(op.plan_cache.exact)
        with mock.patch.object(op, "build", wraps=op.build) as build:
            found = op.find(values, options)
        fresh, _ = op.plan(values, options, True)
        layouts = [(x.shape, x.stride()) for x in values if isinstance(x, torch.Tensor)]
        assert found.plan == fresh.plan, layouts
        return len(op.plan_cache.exact) > known and not build.called

    monkeypatch.setattr(loading, "loaded", {})
    monkeypatch.setattr(loading, "load_as_it_is", uncompiled)
    monkeypatch.setattr(plan_cache, "FREE_TRACES", math.inf)
    for op, _, _ in CALLS.values():
        monkeypatch.setattr(op, "plan_cache", PlanCache())
    return check


def layout_maker(rng, memory, rank, dtype, layouts):
    """A function from a shape to a tensor, which lays out all shapes in one random way."""
    layout, offset = rng.choice(layouts), rng.choice([0, 0, 0, 1, 2, 4])
    order = rng.sample(range(rank), rank) if layout == "permuted" else range(rank - 1, -1, -1)
    chosen = rng.randrange(rank)

    def make(shape):
        shape, padded = list(shape), list(shape)
        if layout == "broadcast":
            shape[chosen] = padded[chosen] = 1
        if layout == "padded":
            padded[chosen] += rng.choice([1, 8, 8, 16])
        return memory.view(dtype).as_strided(shape, strides.dense_strides(padded, order), offset)

    return make


@pytest.mark.parametrize("name", CALLS)
def test_a_fitted_plan_equals_a_fresh_one(name, memory, checked):
    op, values_of, options = CALLS[name]
    rng, fitted = random.Random(name), 0
    for _ in range(12):
        rank, dtype = rng.randint(1, 4), rng.choice([torch.float32, torch.bfloat16])
        first = layout_maker(rng, memory, rank, dtype, LAYOUTS[:-1])
        second = layout_maker(rng, memory, rank, rng.choice([dtype, torch.int8]), LAYOUTS)
        shape = [rng.choice(SIZES[1:10]) for _ in range(rank)]
        for _ in range(20):  # one size at a time, so that most guards hold and one may not
            shape[rng.randrange(rank)] = rng.choice(SIZES)
            if math.prod(size + 16 for size in shape) < 2**28:
                fitted += checked(op, values_of(first(shape), second(shape)), options)
    assert fitted >= 40


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
@pytest.mark.parametrize("layout", ["dense", "rows", "transposed"])
def test_no_plan_is_fitted_across_the_limit_of_32_bit_offsets(layout, dtype, memory, checked):
    op, flat = op_of(aten.mul_.Tensor), memory.view(dtype)
    limit = 2**31 // dtype.itemsize

    def operands(span):
        if layout == "dense":
            return flat[:span], flat[:span]
        rows = flat.as_strided((2, 48), (span - 48, 1))
        small = flat[:96].view(2, 48)
        return (rows, small) if layout == "rows" else (small.view(48, 2), rows.T)

    below = [2**20, 2**21, 2**22, limit - 2**20]
    near = [limit + distance for distance in (-4112, -4096, -4080, -16, -1, 0, 1, 16, 2**20)]
    spans = below + near + [span - 32 for span in reversed(below + near)]
    assert sum(checked(op, operands(span), ()) for span in spans) >= 8
    variants = [key[0] for key in loading.loaded]
    assert {all(x.is_small for x in variant.operands) for variant in variants} == {False, True}
    assert dtype.itemsize > 1 or {variant.geometry[0] for variant in variants} == {"i32", "i64"}


def test_an_empty_out_is_resized_after_one_that_fitted():
    for cols in (8, 9, 10):
        out = rand(0, 16)[:, :8]
        assert tritonops.neg(rand(0, cols), out=out).shape == (0, cols)


def test_a_fitted_plan_checks_overlap_at_its_own_size():
    x = rand(400)
    for n in (40, 48, 56, 200):
        tritonops.add_(x[:n], x[200 : 200 + n])
    with pytest.raises(RuntimeError, match="partly overlaps"):
        tritonops.add_(x[:204], x[196:])


def test_sizes_that_never_pass_the_guards_are_seldom_traced():
    cache, traced, tried = PlanCache(), [], []

    def trace(size):
        traced.append(size)
        return lambda sizes: tried.append(size) or ("fitted" if sizes == [size] else None)

    for size in range(1000):
        tried.clear()
        sized = SizedCall("family", [size], lambda size=size: trace(size))
        cache.add((size,), lambda: ("planned", True), sized)
    assert traced[0] == 1 and len(traced) < 70
    assert len(tried) <= plan_cache.GENERAL_PLAN_LIMIT + 1
