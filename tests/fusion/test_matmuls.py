"""Matmuls are steps of a region, so that what they read need not be saved."""

import copy
import math
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from perf.memory import peak_bytes
from tests.fusion.test_whole_gradients import assert_alike, each_look
from tests.support import (
    DEVICE,
    Calls,
    Ops,
    assert_as_exact_as,
    launches,
    leaves,
    rand,
    saved_tensors,
)
from tritonops import simulator

ROWS, WIDTH = (2, 4), 8
X, W = (*ROWS, WIDTH), (WIDTH, WIDTH)


def gated(gate, up, weight):
    return (F.linear(F.silu(gate) * up, weight),)


def projections(x, residual, scale, a, b):
    total = x + residual
    normed = F.rms_norm(total, [WIDTH], scale)
    return total, normed, F.linear(normed, a).view(8, -1), F.linear(normed, b, scale)


def unbiased(x, residual, scale, a, b):
    normed = F.rms_norm(x + residual, [WIDTH], scale)
    return F.linear(normed, a), F.linear(normed, b)


def adapted(gate, extra, weight):
    return (F.gelu(gate + extra * 0.5) @ weight,)


def by_addmm(x, bias, weight):
    return (torch.addmm(bias, F.layer_norm(x, [WIDTH]).view(-1, WIDTH), weight),)


def mlp(x, a, bias, b):
    return (F.linear(F.gelu(F.linear(F.layer_norm(x, [WIDTH]), a, bias)), b),)


# With its inputs' shapes, and how many tensors like the first it saves.
CASES = {
    gated: ([X, X, W], 2),
    projections: ([X, X, (WIDTH,), W, W], 1),
    unbiased: ([X, X, (WIDTH,), W, W], 1),
    adapted: ([X, X, W], 1),
    mlp: ([X, W, (WIDTH,), W], 2),
    by_addmm: ([X, (WIDTH,), W], 1),
}


def fused(function):
    tritonops.fuse_model(module := Calls(function))
    return module


def outcome(function, args):
    results = function(*args)
    return results, torch.autograd.grad(results, args, [x.detach().cos() for x in results])


def saved_by(function, args):
    saved = {}

    def note(x):
        return saved.setdefault(x.untyped_storage().data_ptr(), x), x

    with torch.autograd.graph.saved_tensors_hooks(tritonops.fuse_under(note), lambda pair: pair[1]):
        found = outcome(function, args)
    weights = {x.untyped_storage().data_ptr() for x in args if x.shape[:2] != ROWS}
    is_large = {place: x.numel() >= math.prod(X) for place, x in saved.items()}
    return found, [saved[place] for place in saved.keys() - weights if is_large[place]]


@pytest.mark.parametrize("function", CASES)
def test_a_matmuls_input_is_not_saved_and_no_matmul_is_repeated(function):
    args = leaves(*CASES[function][0])
    with launches(), Ops() as ours:
        found, saved = saved_by(fused(function), args)
    with Ops() as eagers:
        torch.testing.assert_close(found, outcome(function, args))
    assert len(saved) == CASES[function][1]
    assert ours.products == eagers.products


@pytest.mark.simulator
def test_one_kernel_sums_the_gradients_and_writes_the_input_again():
    args = leaves((4, 256), (4, 256), (256, 256), (256, 256), dtype=torch.float32)

    def block(x, residual, a, b):
        normed = F.rms_norm(x + residual, [256])
        return F.linear(normed, a), F.linear(normed, b)

    results = fused(block)(*args)
    with simulator.record() as recorded, Ops() as ops:
        torch.autograd.grad(results, args, results)
    (launch,) = recorded
    assert launch.stores.bytes == 2 * args[0].nbytes and "add" not in ops.names


def mlp_with_drop_path(x, a, bias, b):
    (y,) = mlp(x, a, bias, b)
    return (y * x.new_ones(len(x), 1).div_(0.9),)


@pytest.mark.simulator
@pytest.mark.parametrize("function", [mlp, mlp_with_drop_path])
def test_an_activations_kernel_sums_the_gradient_of_the_bias_before_it(function):
    args = leaves((2048, WIDTH), (64, WIDTH), (64,), (WIDTH, 64), dtype=torch.float32)
    results, hidden_bytes = fused(function)(*args), 2048 * 64 * 4
    with simulator.record() as recorded, Ops() as ops:
        torch.autograd.grad(results, args, results)
    assert [x.dram_bytes // hidden_bytes for x in recorded if x.dram_bytes >= hidden_bytes] == [4]
    assert "sum" not in ops.names


@pytest.mark.simulator
def test_the_input_is_written_again_over_its_own_gradient():
    args = leaves((256, 64), (256, 64), (2, 64), dtype=torch.float32)
    (result,) = fused(gated)(*args)
    peak = peak_bytes(lambda: torch.autograd.grad(result, args, result))
    assert 3 <= peak / args[0].nbytes < 3.1


@pytest.mark.simulator
def test_a_long_graph_frees_what_it_is_done_with():
    def chain(x, weight):
        for _ in range(12):
            x = (x * 2 + 1) @ weight
        return x

    x, weight = leaves((256, 64), (64, 64), dtype=torch.float32)
    module = fused(chain)
    assert peak_bytes(lambda: module(x, weight.detach())) < 3.1 * x.nbytes


@each_look
@pytest.mark.sweep(every=3)
def test_all_that_is_held_has_its_whole_gradient(look):
    assert_alike(look, fused(projections), projections, *CASES[projections][0])


def test_a_weight_may_change_while_another_matmul_goes_backward():
    args = leaves(*CASES[projections][0])
    expected = torch.autograd.grad(projections(*args)[2].sum(), args[0])
    *_, first, second = fused(projections)(*args)
    args[-1].detach().mul_(2)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), args[0], None, True), expected)
    with pytest.raises(RuntimeError, match="inplace operation"):
        second.sum().backward()


@pytest.mark.parametrize("costly", [torch.matmul, lambda x, w: x.sum(-1) + w.sum()])
def test_a_result_that_backward_keeps_may_be_written(costly):
    def both(x, weight):
        return (y := costly(x * 2, weight)), (y + 1).sin()

    args = leaves(W, W, dtype=torch.float32)
    with launches():
        first, second = tritonops.fuse(both)(*args)
    first.detach().mul_(3)
    found, expected = (torch.autograd.grad(y.sum(), args) for y in (second, both(*args)[1]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


KEPT_RESULTS = {
    "an MLP with biases": lambda x, w, b: F.linear(F.gelu(F.linear(x * 2, w, b)), w, b),
    "a frozen weight": lambda x, w, b: F.linear(F.gelu(F.linear(x * 2, w.detach(), b)), w, b),
    "a sum by index": lambda x, w, b: (
        (x * 2).index_add(0, torch.arange(len(w), device=DEVICE) // 2, w + b).sin() * 2
    ),
}


@pytest.mark.parametrize("name", KEPT_RESULTS)
@pytest.mark.parametrize("way", ["model", "function"])
def test_a_differentiable_gradient_through_a_result_that_forward_keeps(name, way):
    def derivatives(function):
        slopes = torch.autograd.grad(function(*args).square().sum(), args, create_graph=True)
        return slopes, torch.autograd.grad(sum(x.square().sum() for x in slopes), args)

    function, args = KEPT_RESULTS[name], leaves((24, 24), (24, 24), (24,))
    tritonops.fuse_model(module := Calls(function))
    with launches():
        found = derivatives(module if way == "model" else tritonops.fuse(function))
    torch.testing.assert_close(found, derivatives(function))


def test_a_sum_by_index_is_saved_once_and_its_base_is_not():
    def forward(x, base):
        return (base.index_add(0, index, x * 2) + 1).sin() * 2

    (x,), index = leaves((32, 8)), torch.arange(32, device=DEVICE) // 2
    tritonops.fuse_model(module := Calls(forward))
    with launches(), saved_tensors() as saved:
        module(x, base := torch.zeros_like(x))
    memories = {x.data_ptr() for x in saved if x.is_floating_point()}
    assert len(memories) == 1 and base.data_ptr() not in memories


def test_autocast_saves_no_copy_of_the_input_and_casts_a_weight_once():
    def twice(x, residual, scale, a, b):
        return projections(projections(x, residual, scale, a, b)[-1], residual, scale, a, b)

    args = leaves(*CASES[projections][0], dtype=torch.float32)
    cast = torch.autocast(DEVICE, torch.bfloat16)
    with launches(), Ops() as ops:
        found, saved = saved_by(cast(fused(twice)), args)
    exact = outcome(twice, [x.double() for x in args])
    flat = ([*a, *b] for a, b in (found, outcome(cast(twice), args), exact))
    assert_as_exact_as(*flat)
    kinds = Counter((x.dtype, x.shape) for x in saved)
    assert kinds == {(torch.float32, X): 2, (torch.bfloat16, W): 2}  # two sums, two cast weights
    assert ops.names.count("_to_copy") == 2 * 3  # two weights and a bias, each way


PRODUCTS = {
    "matmul": torch.matmul,
    "bmm": torch.bmm,
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_autocasts_casts_of_deferred_inputs_join_their_kernels(name):
    def attend(x, y):
        return (PRODUCTS[name]((x * 2).softmax(-1), y.to(torch.bfloat16) + 1),)

    args = leaves((2, WIDTH, WIDTH), (2, WIDTH, WIDTH), dtype=torch.float32)
    cast, report = (
        torch.autocast(DEVICE, torch.bfloat16),
        tritonops.fuse_model(ours := Calls(attend)),
    )
    found, eagers = outcome(cast(ours), args), outcome(cast(attend), args)
    exact = outcome(lambda x, y: (PRODUCTS[name]((x * 2).softmax(-1), y + 1),), args)
    assert_as_exact_as(*([*a, *b] for a, b in (found, eagers, exact)))
    assert report.kernel_calls["to"] == 2


def test_autocast_does_not_cast_for_a_matmul_with_out():
    x, weight, out = rand(3, *W)
    with launches(), torch.autocast(DEVICE, torch.bfloat16), tritonops.fusing():
        torch.mm((x * 2).sin(), weight, out=out)
    torch.testing.assert_close(out, (x * 2).sin() @ weight)


@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.SiLU(inplace=True)])
def test_writes_between_matmuls(activation):
    class Residual(nn.Sequential):
        def forward(self, x):
            x = x.clone()
            for layer in self:
                x += activation(layer(F.layer_norm(x * 1, [WIDTH])))
            return (x,)

    plain = Residual(*(nn.Linear(*W) for _ in range(3))).to(DEVICE, torch.float64)
    tritonops.fuse_model(model := copy.deepcopy(plain))
    args = leaves(X)
    with launches():
        found, expected = (
            outcome(lambda x, *_, m=m: m(x), [*args, *m.parameters()]) for m in (model, plain)
        )
    torch.testing.assert_close(found, expected)


def test_a_checkpoint_stops_early_under_a_dispatch_mode():
    args = leaves(*CASES[gated][0])
    module = fused(gated)
    with launches(), Ops() as ours:
        found = outcome(lambda *args: checkpoint(module, *args, use_reentrant=False), args)
    with Ops() as eagers:
        torch.testing.assert_close(found, outcome(gated, args))
    assert ours.products == eagers.products


def test_a_second_forward_saves_no_more_than_the_first():
    weights = [nn.Parameter(rand(1200, WIDTH, dtype=torch.float64)) for _ in range(2)]
    args, module = [*leaves(X, X, (WIDTH,)), *weights], fused(unbiased)
    _ = module(*args)
    assert len(saved_by(module, args)[1]) == 1


def test_a_querys_scaling_is_pulled_back_by_the_kernel_that_joins_the_gradients():
    def attention(x, weight, bias):
        qkv = F.linear(F.layer_norm(x, x.shape[-1:]), weight, bias)
        q, k, v = qkv.view(2, 5, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        q = q * 0.25
        return (q @ k.mT) @ v

    args = leaves((2, 5, 16), (48, 16), (48,))
    with tritonops.fusing() as report:
        found = attention(*args)
    expected = attention(*args)
    with launches():
        grads = torch.autograd.grad(found, args, expected.detach())
    torch.testing.assert_close(grads, torch.autograd.grad(expected, args, expected.detach()))
    assert not report.left, report
