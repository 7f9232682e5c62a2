"""Reductions in `fuse`: each schedule, the awkward values, and the bytes that they move."""

import math
import random

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F

from tests.support import (
    DEVICE,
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
    widened,
)
from tritonops import fuse, simulator
from tritonops.runtime.device import sizes_of

bf16, f64, inf, nan = torch.bfloat16, torch.float64, math.inf, math.nan


def rms_norm(x, weight, eps=1e-6):
    h = x if x.dtype == f64 else x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def softmax(x):
    return x.softmax(-1)


def both_ways(function, *shapes):
    args = leaves(*shapes, dtype=bf16)
    with simulator.record() as recorded:
        (result := fuse(function)(*args)).backward(torch.ones_like(result))
    return args[0].nbytes, recorded


@pytest.mark.simulator
@pytest.mark.parametrize(
    "function, shapes, most, count",
    [
        (rms_norm, [(4096, 512), (512,)], 5.14, 3),
        (rms_norm, [(32768, 128), (128,)], 5.05, 3),
        (layer_norm, [(4096, 768), (768,), (768,)], 5.27, 3),
        (torch.mul, [(4096, 512), (512,)], 5.13, 3),
        (softmax, [(16, 2048)], 5.05, 2),
    ],
)
@pytest.mark.sweep(every=4)
def test_one_pass_each_way(function, shapes, most, count):
    size, recorded = both_ways(function, *shapes)
    # Beyond five passes there is a partial row for each multiprocessor, of which an H100 has 132.
    most = 5 + (most - 5) * sizes_of(torch.device(DEVICE)).multiprocessors / 132
    assert len(recorded) == count and sum(launch.dram_bytes for launch in recorded) <= most * size
    assert all(launch.coalescing >= 0.9 for launch in recorded if launch.dram_bytes > size)


@pytest.mark.simulator
@pytest.mark.nvidia
@pytest.mark.parametrize("width", [50257, 768, 4096, 8192, 16384, 128256, 262144])
@pytest.mark.parametrize("function", [softmax, rms_norm, layer_norm])
@pytest.mark.sweep(every=21)
def test_wide_rows_spill_nothing(function, width):
    weights = [(width,)] * [softmax, rms_norm, layer_norm].index(function)
    size, recorded = both_ways(function, (128 if weights or width > 2**17 else 4, width), *weights)
    assert not any(launch.resources["STACK"] for launch in recorded)
    if function is softmax:
        assert recorded[0].coalescing >= 0.9 and recorded[0].bytes_per_request >= 384
        assert recorded[0].requested_bytes <= (2.1 if width <= 16384 else 3.3) * size


SCHEDULES = {
    "short rows": (lambda x: x / x.abs().sum(-1, keepdim=True), [(700, 3)], 1, 1),
    "peeled": (softmax, [(3, 301)], 1, 1),
    "looped": (lambda x: x.log_softmax(-1), [(2, 8200)], 1, 1),
    "looped and peeled": (
        lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, True),
        [(1, 16391)],
        1,
        1,
    ),
    "down the columns": (lambda x: x.softmax(1), [(2, 5, 6)], 1, 1),
    "column sums": (layer_norm, [(2, 35, 12), (12,), (12,)], 1, 2),
    "column sums of long rows": (rms_norm, [(64, 8200), (8200,)], 1, None),
    "long columns": (lambda x: x - x.mean(0), [(4200, 3)], 3, 3),
    "a row among programs": (lambda x: x.square().sum(), [(131075,)], 2, 1),
    "two ways": (lambda x: x.softmax(0).softmax(1), [(6, 10)], None, None),
    "apart": (lambda x: x * x.amax((0, 2), keepdim=True), [(3, 4, 6)], 1, 1),
    "groups": (lambda x, w: F.group_norm(x, 2, w), [(2, 4, 6), (4,)], 1, None),
    "a loss": (lambda x: F.cross_entropy(x, torch.arange(5, device=DEVICE)), [(5, 300)], 2, None),
    "a result of each size": (lambda x: (x.softmax(-1), x.amax(-1), x.sum(0)), [(70, 8)], 2, 1),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.sweep(every=5)
def test_each_schedule(name):
    function, shapes, forward, backward = SCHEDULES[name]
    check(function, *leaves(*shapes), forward=forward, backward=backward)


def statistics(x, weight, bias):
    each_row = x.var(-1), (x + bias).amax(-1), (x * weight).square().mean(-1)
    return torch.stack(each_row).sum(0)[:, None] + (x * x).sum(0)


def normed_twice(x, weight, bias):
    return softmax(rms_norm(x, weight) + bias)


@pytest.mark.parametrize("dtype", [torch.float32, bf16], ids=str)
@pytest.mark.parametrize("width, pieces", [(96, 3), (160, 5), (768, 3), (1280, 5), (6144, 3)])
@pytest.mark.parametrize("function", [layer_norm, normed_twice, statistics])
@pytest.mark.sweep(every=10)
def test_a_row_of_several_pieces(function, width, pieces, dtype):
    args, grad = leaves((71, width), (width,), (width,), dtype=dtype), rand(71, width, dtype=dtype)

    def outcome(function, *args):
        return (y := function(*args)), *torch.autograd.grad(y, args, grad.to(y.dtype))

    with launches():
        found = outcome(op := fuse(function), *args)
    assert_as_exact_as(found, outcome(function, *args), outcome(function, *map(widened, args)))
    block = width // pieces
    assert f"_offsets + {width - block}, " in str(op.explain(*args))  # the last piece


def test_positions_in_a_row_of_several_pieces():
    x = rand(9, 768).round()  # with ties
    x[1, 700], x[2, 300], x[3, 767] = 99, nan, -99
    with launches(1):
        found = fuse(extremes)(x)
    torch.testing.assert_close(found, extremes(x), equal_nan=True)


def test_a_norms_result_is_rounded_only_where_that_can_be_seen():
    def function(x):
        y = F.layer_norm(x, x.shape[-1:])
        return y, y - 0.5, y > 0.5

    x = rand(64, 256, dtype=bf16)
    with launches(1):
        y, shifted, is_above = fuse(function)(x)
    assert_same(is_above, y > 0.5)
    torch.testing.assert_close(shifted, function(x.double())[1].to(bf16), rtol=2**-7, atol=1e-6)


def mixed_experts(rows, weights, residual, scale):
    mixed = (rows * (weights / weights.sum(-1, keepdim=True))[..., None]).sum(1)
    return (summed := residual + mixed), rms_norm(summed, scale)


@pytest.mark.simulator
def test_a_short_sum_shares_the_kernel_of_the_norm_that_it_feeds():
    args = leaves((256, 2, 512), (256, 2), (256, 512), (512,), dtype=torch.float32)
    args[1].data.abs_().add_(1)
    grads = rand(256, 512), rand(256, 512)
    with simulator.record() as forward:
        results = fuse(mixed_experts)(*args)
    with simulator.record() as backward:
        found = torch.autograd.grad(results, args, grads)
    expected = mixed_experts(*args)
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected, args, grads), atol=1e-4, rtol=0)
    passes = [sum(x.dram_bytes for x in way) / args[2].nbytes for way in (forward, backward)]
    assert len(forward) == 1 and passes[0] < 5.1 and passes[1] < 11.3, passes


SHORT = {
    "sum": lambda x: x.sum(1),
    "two dimensions": lambda x: x.view(-1, 2, 2, 24).amin((1, 2)),
    "variance": lambda x: x.var(1),
    "product": lambda x: x[:, :3].prod(1),
    "position": lambda x: x.round().argmax(1) * x[:, 0],
    "softmax": lambda x: x.softmax(1),
    "padded": lambda x: F.pad(x.mean(1), (3, 2)),
    "looked up": lambda x: x.sum(1)[torch.tensor([4, 0, 4], device=x.device)],
    "innermost": lambda x: x.view(-1, 32, 3).logsumexp(-1),
}


@pytest.mark.parametrize("name", SHORT)
@pytest.mark.sweep(every=3)
def test_each_short_reduction_before_a_long_one(name):
    check(lambda x: SHORT[name](x).softmax(-1), *leaves((5, 4, 24)), backward=None)


@pytest.mark.simulator
def test_a_reduction_that_a_scatter_needs_in_memory_is_computed_once():
    def function(x, index):
        sums = x.sum(-1)
        return sums / sums.new_zeros(8).index_add(0, index, sums)[index]

    x, index = rand(512, 256).abs(), torch.arange(512, device=DEVICE) % 8
    with simulator.record() as recorded:
        found = fuse(function, strict=True)(x, index)
    torch.testing.assert_close(found, function(x, index))
    assert x.nbytes < sum(launch.dram_bytes for launch in recorded) < 1.1 * x.nbytes


def modulated(x, scale, shift, bias):
    return F.layer_norm(x + bias, x.shape[-1:]) * (1 + scale) + shift


@pytest.mark.simulator
def test_sums_for_each_sample_are_in_the_pass_of_a_norms_gradient():
    args = leaves((3, 201, 256), (3, 1, 256), (3, 1, 256), (256,), dtype=torch.float32)
    result = fuse(modulated)(*args)
    with simulator.record() as recorded:
        found = torch.autograd.grad(result, args, result.detach().cos())
    assert [x.dram_bytes // result.nbytes for x in recorded if x.dram_bytes > result.nbytes] == [3]
    expected = torch.autograd.grad(modulated(*args), args, result.detach().cos())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sweep(every=8)
def test_reductions_of_groups_of_rows_in_any_order(seed):
    rng = random.Random(seed)
    shape = [rng.randint(2, 3), rng.choice([1, 2]), rng.choice([70, 131]), rng.choice([1, 2]), 520]

    def laid_out():
        order = [*rng.sample([0, 1], 2), *rng.sample([2, 3], 2), 4]
        order = order if rng.random() < 0.7 else [*rng.sample(range(4), 4), 4]
        memory = rand(*(shape[dim] for dim in order)).round()  # so that sums are exact
        return memory.permute([order.index(dim) for dim in range(5)])

    def function(x, y):
        z = x * y - y.amax(-1, keepdim=True) if seed % 2 else x * y
        each = [z.sum((2, 3)), z.amax((2, 3)), z.var((2, 3)), z.flatten(2, 3).argmax(2)]
        return z, each[seed // 2 % 4], (y * x).sum((0, 1, 2, 3))

    check(function, laid_out(), laid_out(), forward=None)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "function, shape", [(torch.sum, (2**22,)), (softmax, (2, 2**21)), (softmax, (2**20, 3))]
)
@pytest.mark.sweep(every=3)
def test_any_shape_fills_the_gpu(function, shape):
    with simulator.record() as recorded:
        fuse(function)(x := rand(*shape, dtype=bf16))
    assert all(launch.grid[0] >= 264 for launch in recorded if launch.dram_bytes > x.nbytes / 8)


def extremes(x):
    return x.softmax(-1), x.logsumexp(-1), x.amin(-1), x.argmax(-1), (x > 0).any(-1), x.var(-1)


@pytest.mark.parametrize("width", [5, 20001])
@pytest.mark.sweep(every=2)
def test_infinities_nan_and_ties(width):
    x = rand(7, width)
    x[0], x[1, :-1], x[2, 2], x[3, 1], x[4], x[5, 3:] = -inf, -inf, nan, inf, 2.0, nan
    with launches(1):
        torch.testing.assert_close(fuse(extremes)(x), extremes(x), equal_nan=True)


def test_ties_share_or_take_the_gradient_as_in_eager():
    x = torch.tensor([[1.0, 3, 3, 0], [2, 2, 2, 2]], device=DEVICE, requires_grad=True)
    check(lambda x: (x.amax(-1), x.max(-1).values), x)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(3, 1), (3, 0), (0, 3)])
def test_empty_and_single_rows(shape):
    function = lambda x: (x.sum(-1), x.mean(-1), x.var(-1), x.softmax(-1), (x > 0).all(-1))  # noqa: E731
    x = rand(*shape)
    with launches(any_number=True) as seen:
        torch.testing.assert_close(fuse(function)(x), function(x), equal_nan=True)
    assert bool(seen) == bool(x.numel())
    with pytest.raises((IndexError, RuntimeError), match=r"zero size|numel"):
        fuse(lambda x: x.amax(-1))(rand(3, 0))


def test_precision_and_repeatability():
    x = rand(4, 3000) + 1e4
    ones, op = torch.ones(5000, dtype=bf16, device=DEVICE), fuse(lambda x: x.var(-1))
    with launches(3):
        torch.testing.assert_close(op(x), x.double().var(-1).float(), rtol=1e-4, atol=0)
        assert fuse(torch.sum)(ones) == ones.float().sum().bfloat16()
        assert fuse(torch.sum)(ones.to(torch.int8)).item() == 5000
    assert torch.equal(op(x), op(x))


def test_backward_is_left_the_inputs_and_a_number_a_row():
    x, weight = leaves((8, 256), (256,))
    grad, op = torch.ones_like(x), fuse(rms_norm)
    before = x.clone(), grad.clone()
    for _ in range(4):  # enough for the fast path to take over
        with saved_tensors() as saved:
            y = op(x, weight)
        assert [t.numel() for t in saved] == [x.numel(), 256, 8]
        with launches(2):
            found = torch.autograd.grad(y, (x, weight), grad)
    torch.testing.assert_close(found, torch.autograd.grad(rms_norm(x, weight), (x, weight), grad))
    assert_same(x, before[0]), assert_same(grad, before[1])


def test_first_and_second_derivatives():
    args, op = leaves((2, 3), (3,)), fuse(rms_norm)
    with launches():
        assert gradcheck(op, args) and gradgradcheck(op, args)


def test_new_sizes_do_not_trace_again(traces):
    def function(x, weight):
        batch, length, _ = x.shape
        return rms_norm(x.view(batch, length, -1, 8), weight).flatten(2).softmax(1)

    op = fuse(function)
    for batch, length in [(2, 3), (4, 4), (2, 2), (3, 4)]:
        assert_matches_eager(
            op, function, *leaves((batch, length, 16), (8,)), forward=None, backward=None
        )
    assert traces.call_count == 2


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("function, takes_weight", [(softmax, False), (rms_norm, True)])
def test_200_shapes_compile_few_kernels(function, takes_weight, traces):
    """Any width forward, and one width both ways."""
    op, rng = fuse(function), random.Random(0)
    with compilations() as new, simulator.dry():
        for _ in range(200):
            unit = rng.choice([1, 8])
            width = 512 if takes_weight else -(-int(2 ** rng.uniform(1, 16)) // unit) * unit
            x = torch.empty(
                rng.randint(2, 9), rng.randint(2, 400) if takes_weight else 2, width, dtype=bf16
            )
            if takes_weight:
                op(x.requires_grad_(), *leaves((width,), dtype=bf16)).backward(x.detach())
            else:
                op(x)
    assert 0 < len(new) <= 24 and traces.call_count == 1 + takes_weight


def test_out_may_be_the_input_of_a_reduction():
    x = rand(4, 40)
    expected = x.softmax(-1)
    with launches(1):
        assert fuse(softmax)(x, out=x) is x
    torch.testing.assert_close(x, expected)
    with launches(0), pytest.raises(RuntimeError, match="memory location"):
        fuse(lambda x: x.flip(0) * 2)(x, out=x)


def test_a_module_is_fused_with_its_parameters():
    module = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.GELU()).to(DEVICE, f64)
    op, x = fuse(module), rand(3, 6, dtype=f64)
    for _ in range(2):
        module[0].weight = torch.nn.Parameter(rand(6, dtype=f64))
        with launches():
            found = torch.autograd.grad(op(x), [*module.parameters()], x)
        torch.testing.assert_close(found, torch.autograd.grad(module(x), [*module.parameters()], x))


def any_dims(rng, x):
    return rng.sample(range(x.ndim), rng.randint(1, x.ndim))


def some_places(x, dim, count=1):
    return torch.arange(count * x.shape[dim], device=DEVICE) * 7 % x.shape[dim] // 2


def picked_often(rng, x, y):
    dim = rng.randrange(3)
    return (x * y).index_select(dim, some_places(x, dim, 4)).unflatten(dim, (4, -1)).mean(dim)


STEPS = [
    picked_often,
    lambda r, x, y: y.index_add(dim := r.randrange(3), some_places(x, dim), x.sin()).tanh(),
    lambda r, x, y: y * torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda r, x, y: x * y.tanh(),
    lambda r, x, y: x - y.mean(any_dims(r, y), keepdim=True),
    lambda r, x, y: x + y.amax(any_dims(r, y), keepdim=True),
    lambda r, x, y: x / (1 + y.var(any_dims(r, y), keepdim=True, correction=0)),
    lambda r, x, y: x.softmax(r.randrange(3)),
    lambda r, x, y: y + x.logsumexp(any_dims(r, x), keepdim=True),
    lambda r, x, y: F.layer_norm(x, x.shape[r.randint(1, 2) :]),
    lambda r, x, y: x.flip(any_dims(r, x)),
    lambda r, x, y: x.roll(r.randint(1, 5), r.randrange(3)),
    lambda r, x, y: x.permute(r.sample(range(3), 3)).reshape(x.shape),
    lambda r, x, y: torch.cat([-x[..., 1:], y.expand_as(x + y)[: len(x), : x.shape[1], :1]], -1),
    lambda r, x, y: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    lambda r, x, y: x.triu(r.randint(-2, 2)) + torch.arange(x.shape[-1], device=DEVICE),
    lambda r, x, y: y * x.gather(-1, x.argmin(-1, keepdim=True)),
    lambda r, x, y: x + y.select(dim := r.randrange(3), -1).unsqueeze(dim),
]


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.slow
def test_random_graphs(seed):
    def function(*values):
        rng, values = random.Random(seed), [values[0], values[0] + values[1]]
        for _ in range(rng.randint(2, 5)):
            values.append(rng.choice(STEPS)(rng, values[-1], rng.choice(values)))
        return values[-1] * values[1], values[-2].sum(any_dims(rng, values[-2]))

    rng, op = random.Random(seed), fuse(function)
    for _ in range(2):
        rows = rng.choice([(2, 140), (rng.choice([1, 2, 3, 70]), rng.choice([1, 4, 5]))])
        shape = [*rows, rng.choice([2, 6, 16, 260])]
        shapes = shape, rng.choice([shape, shape[2:], [shape[1], 1], [shape[0], 1, shape[2]]])
        args = (scattered(rng, each, f64).requires_grad_() for each in shapes)
        assert_matches_eager(op, function, *args, forward=None, backward=None)


def test_moments_of_rows_of_which_only_some_have_unaligned_ends():
    def normalised(x):
        y = F.layer_norm(x - x.mean(0, keepdim=True), x.shape[2:])
        return x.index_add(2, some_places(x, 2), y.sin()), y.sum((1, 2))

    x = rand(2, 140, 261, dtype=f64)[..., :260].requires_grad_()
    assert_matches_eager(fuse(normalised), normalised, x, forward=None, backward=None)
