"""The IR: what it prints, what its verifier refuses, and its nodes that are more than formulas."""

import dataclasses
import random
import re

import pytest
import torch
from torch.nn import functional as F

from tests.support import (
    DEVICE,
    Ops,
    assert_as_exact_as,
    assert_matches_eager,
    assert_same,
    check,
    compilations,
    launches,
    leaves,
    rand,
    saved_tensors,
    scattered,
)
from tritonops import fuse
from tritonops.compiler.ir.graph import Graph, Load, Reduced, Result
from tritonops.compiler.ir.index import Index
from tritonops.compiler.ir.kernel import Kernel, Read, Store
from tritonops.compiler.ir.tensors import View
from tritonops.compiler.ir.verifier import Malformed, verify_graph, verify_kernel

bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64


def rms_norm(x, weight):
    return weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def test_explain_prints_bytes_ir_and_source_and_runs_nothing():
    with launches(0), compilations() as new:
        report = fuse(rms_norm).explain(*leaves((128, 256), (256,), dtype=bf16))
    places, text = list(dict.fromkeys(place for place, _ in report.fused)), str(report)
    assert not new and len(places) == 3 and report.kernel_calls["partial sum"] == 1
    assert places[0] == "forward 1, which reads 66,048 and writes 66,048 bytes"
    assert re.search(r"%\d+ = sum\(%\d+, \[1\]\)", text)
    assert "for i0 < 128, i1 < 256 along the row:" in text and text.count("@triton.jit") == 3
    assert "left to PyTorch" in str(fuse(rms_norm).explain(*(rand(3).to("meta") for _ in "xw")))


def test_the_printed_kernel_is_the_one_that_runs_and_is_flat():
    def function(x, weight):
        return F.silu(rms_norm(x, weight)) * 1.25

    args = rand(6, 48), rand(48)
    with compilations() as new, launches(1):
        fuse(function)(*args)
    source = new[0].function()
    assert source.text in str(fuse(function).explain(*args))
    assert source.scope.keys() == {"tl", "libdevice", "plus"}  # which `tl.reduce` is given


def test_the_verifier_refuses_a_wrong_graph():
    x = View(0, f32, (1, 1), (1, 1))
    total = Result(dataclasses.replace(x, value_index=1), torch.device("cpu"))
    verify_graph(Graph((Load(0), Reduced(x, "sum", (1,))), (total,)))
    for nodes, rule in [
        ((Reduced(x, "sum", (1,)), Load(0)), "must come first"),
        ((Load(0), Reduced(x, "sum", (2,))), "no such dimension"),
        ((Load(0), Reduced(x, "argmax", (1,))), "neighbours"),
        ((Load(0), Reduced(dataclasses.replace(x, dtype=f64), "sum", (1,))), "not torch.float32"),
    ]:
        with pytest.raises(Malformed, match=rule):
            verify_graph(Graph(nodes, (total,)))


def test_the_verifier_refuses_a_wrong_kernel():
    def verify_copy(read, stored):
        kernel = Kernel((2, 3))
        kernel.stores.append(Store(1, stored, kernel.add(Read(0, read)), f32))
        verify_kernel(kernel, {n: View(n, f32, (6,), (1,)) for n in (0, 1)})

    verify_copy(whole := Index(0, (3, 1)), whole)
    with pytest.raises(Malformed, match="out of bounds"):
        verify_copy(Index(1, (3, 1)), whole)
    with pytest.raises(Malformed, match="twice"):
        verify_copy(whole, Index(0, (1, 1)))


# Indices with a division, a remainder or a mask


def test_a_roll_is_one_kernel_each_way():
    check(lambda x: x.roll((2, -3), (0, -1)).sin(), *leaves((5, 3, 7)))
    check(lambda x: x.roll(4).softmax(-1), *leaves((5, 7)), backward=None)


def test_a_reshape_that_no_split_makes_linear_is_one_kernel():
    check(lambda x: (x.T.reshape(5, 7) * 2).sum(-1) + 1, rand(5, 7))
    check(lambda x: x.flip(1).T.reshape(9, 14).flip(1).exp(), rand(6, 21))


def test_a_reduction_over_a_cat_is_one_kernel():
    def function(a, b, c):
        inner = torch.cat([b.exp(), c.flip(-1)], -1)
        return torch.cat([a, inner], -1).softmax(-1)

    check(function, rand(6, 5), rand(6, 9), rand(6, 3))


def test_an_index_is_asserted_only_where_its_part_of_a_cat_is():
    def function(x, index, other):
        return torch.cat([x.gather(1, index - 1), other], -1).sum(-1)

    check(function, rand(4, 9), torch.randint(1, 10, (4, 3), device=DEVICE), rand(4, 6))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sweep(every=60)
def test_random_chains_of_indexing(seed):
    rng = random.Random(seed)
    a, b = rng.choice([(6, 35), (10, 21), (14, 15)]), rng.choice([(5, 42), (7, 30), (15, 14)])
    moves = [
        lambda x: x.roll(3, 1),
        lambda x: x.roll((1, -2), (0, 1)),
        lambda x: x.T.reshape(b),
        lambda x: x.reshape(a).flip(0),
        lambda x: torch.cat([x[:, 3:] * 2, x[:, :3]], 1),
        lambda x: torch.cat([x[2:], x[:2].neg()], 0),
        lambda x: x.cumsum(1),
        lambda x: x.cumsum(0),
        lambda x: x - x.amax(1, keepdim=True),
        lambda x: x + x.argmin(0),
    ]
    chain = rng.choices(moves, k=4)

    def function(x):
        for move in chain:
            x = move(x)
        return x * 1

    check(function, scattered(rng, a, f64).requires_grad_(), forward=None, backward=None)


# A reduction with two accumulators


@pytest.mark.parametrize(
    "shape, dim, count",
    [((7, 40), 1, 1), ((3, 5001), 1, 1), ((40, 24), 0, 1), ((700, 8), 0, 2), ((2**17 + 9,), 0, 2)],
)
@pytest.mark.sweep(every=2, always=[(3, 5001)])
def test_an_extreme_and_its_position_take_one_pass(shape, dim, count):
    x = torch.randint(-3, 4, shape, device=DEVICE).float()  # with many ties
    op = fuse(lambda x: (*x.max(dim), x.argmin(dim)))
    for nans in (0, 3):
        x.view(-1)[torch.randint(x.numel(), (nans,))] = torch.nan
        with launches(count):
            found = op(x)
        for ours, theirs in zip(found, (*x.cpu().max(dim), x.cpu().argmin(dim)), strict=True):
            assert_same(ours, theirs)
    assert "max" not in op.explain(x).kernel_calls


def test_positions_among_infinities_and_rounded_values():
    x = torch.full((2, 5), -torch.inf, device=DEVICE)
    check(lambda x: (x.argmax(1), (-x).argmin(), x[:, :1].argmax(1)), x, forward=None)
    close = torch.tensor([1.0, 1.0], dtype=bf16, device=DEVICE)
    check(lambda x, y: (x + y).argmax(), close, torch.tensor([0, 1e-3], dtype=bf16, device=DEVICE))


# Scans


@pytest.mark.parametrize(
    "shape, dim", [((5, 33), 1), ((2, 9001), 1), ((2, 17001), 1), ((300, 8), 0), ((3, 4, 5), 1)]
)
@pytest.mark.sweep(every=8)
def test_a_scan_joins_the_ops_around_it(shape, dim):
    def function(x):
        sums = x.exp().cumsum(dim)
        return sums / sums.amax(dim, keepdim=True)

    check(function, *leaves(shape), backward=None)


def test_a_scan_of_integers_and_of_narrow_floats():
    op = fuse(lambda mask: mask.cumsum(-1) - 1, strict=True)
    assert_matches_eager(op, op.__wrapped__, rand(3, 9001, dtype=torch.bool))
    x = rand(3, 600, dtype=bf16).abs()
    with launches(1):
        found = fuse(lambda x: x.cumsum(-1))(x)
    assert_as_exact_as([found], [x.float().cumsum(-1).to(bf16)], [x.double().cumsum(-1)])


def test_a_maximum_of_sums_and_its_ties_come_from_the_same_bits():
    """Or no element may equal the maximum, and its gradient is NaN."""
    op = fuse(lambda x: (x * x.sum(0)).amax(1))  # only the maxima are long enough to be saved
    (x,) = leaves((40, 300))
    ops = [op for place, op in op.explain(x).fused.elements() if place.startswith("backward")]
    assert "max" in ops
    assert_matches_eager(op, op.__wrapped__, x, forward=None, backward=None)


# Stores that add


def test_sums_by_index():
    def messages(x, source, target):
        return torch.zeros_like(x).index_add_(0, target, x[source].tanh(), alpha=2)

    edges = torch.randint(6, (2, 40), device=DEVICE)
    check(messages, rand(6, 12, dtype=f64), *edges, forward=2)

    def scaled(x, index, y):
        return x.exp().scatter_add(1, index, y * y.sum(1, keepdim=True)) * 2

    x, y = leaves((4, 9), (3, 25))
    check(scaled, x, torch.randint(9, (3, 25), device=DEVICE), y, forward=None, backward=None)


def test_each_element_adds_though_all_are_alike():
    def counted(x, place):
        return x.scatter_add(0, place.expand(20), x[:1].expand(20))

    check(counted, torch.arange(1, 5, device=DEVICE), torch.tensor(2, device=DEVICE), forward=2)


def test_narrow_floats_add_up_in_float32():
    ones, index = torch.ones(600, dtype=bf16, device=DEVICE), torch.zeros(600, device=DEVICE).long()
    with launches(3):
        assert fuse(lambda x, i: x[:1].index_add(0, i, x))(ones, index).item() == 600


def test_deterministic_mode_leaves_float_atomics_to_pytorch():
    op = fuse(lambda x, index, y: x.index_add(0, index, y))
    args = rand(3), torch.randint(3, (20,), device=DEVICE), rand(20)
    with launches(6):
        found = [op(*args) for _ in range(3)][-1]
    with launches():
        out = op(*args, out=torch.empty_like(found))  # whose plan is kept apart
    torch.use_deterministic_algorithms(True)
    try:
        with launches(0):
            torch.testing.assert_close([op(*args), op(*args, out=out)], [found, found])
    finally:
        torch.use_deterministic_algorithms(False)


# Matmuls


def test_pytorch_runs_a_matmul_between_kernels_and_backward_repeats_none():
    def block(x, scale, weight, bias):
        return F.linear(rms_norm(x, scale), weight, bias).tanh() * 2

    args = leaves((2, 3, 8), (8,), (5, 8), (5,))
    check(block, *args, forward=2, backward=None)
    with launches(), Ops() as ops:
        fuse(block)(*args).sum().backward()
    assert ops.products == 3 * (6 * 8 * 5)  # the result, and two gradients


def test_a_matmul_that_backward_does_not_read_is_not_saved():
    x, y = leaves((2, 4, 6), (2, 6, 7))
    check(lambda x, y: x[:, 1:] @ y.mT.mT + 1, x, y, backward=None)
    with launches(), saved_tensors() as saved:
        fuse(lambda x, y: x @ y + 1)(x, y)
    assert [tensor.shape for tensor in saved] == [x.shape, y.shape]


def test_a_matmul_alone_is_written_straight_to_its_result():
    x, y = rand(4, 6, dtype=bf16), rand(7, 6, dtype=bf16)
    check(lambda x, y: x @ y.T, x, y, forward=0)
    steps = fuse(lambda x, y: x @ y.T).explain(x, y).left  # a fallback would launch nothing too
    assert [(place, op) for place, op, _ in steps] == [("forward 1", "matmul")]
    out = torch.empty_like(x[:, :4])
    with launches(1):
        assert_same(fuse(lambda x: x @ x.T)(x, out=out), x @ x.T)


def test_a_matmul_over_nothing():
    check(lambda x, y: x.exp() @ y + 1, rand(3, 0), rand(0, 4))
