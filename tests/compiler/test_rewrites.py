"""Work that the scheduler moves, shares or leaves out, and that must change no result."""

import pytest
import torch
from torch.nn import functional as F

from tests.support import (
    DEVICE,
    TARGET,
    assert_as_exact_as,
    assert_same,
    check,
    compilations,
    launches,
    leaves,
    rand,
    widened,
)
from tritonops import fuse, simulator
from tritonops.compiler.schedule.tiles import rows

bf16, f32 = torch.bfloat16, torch.float32


def by_columns(x, weight):
    variance, mean = torch.var_mean(x, 0)
    return (x - mean) * (torch.rsqrt(variance + 0.25) * weight)


def test_arithmetic_on_a_reduction_is_done_once_for_each_result():
    with compilations() as new:
        check(by_columns, *leaves((5000, 24), (24,)), forward=3, backward=3)
    pointwise = [x.code.ops for x in new if x.code.name.startswith("pointwise")]
    assert len(pointwise) == 2 and not any("rsqrt" in ops for ops in pointwise), pointwise


HOISTED = {
    "part of the sums": lambda x, w: x[:, :4] / (x.sum(0)[:4] * w[20:]).exp2(),
    "a weight with a step": lambda x, w: x[:, :12] * (x[:, :12].sum(0).abs() / w[::2]),
    "a weight from further on": lambda x, w: x[:, :12] * (x[:, :12].sum(0).abs() / w[12:]),
    "two rounds": lambda x, w: (y := x / x.abs().sum(0).sqrt()) / (y.abs().amax(0) * x.sum(0) + w),
    "a condition": lambda x, w: torch.where(x.sum(0) > w, x, -x),
    "the sums are a result": lambda x, w: (x * ((sums := x.sum(0)) / w).tanh(), sums),
}


@pytest.mark.parametrize("name", HOISTED)
def test_moved_arithmetic_reads_the_same_elements(name):
    x, weight = rand(5000, 24, dtype=torch.float64) / 100, rand(24, dtype=torch.float64)
    check(HOISTED[name], x, weight, forward=None)


@pytest.mark.simulator
@pytest.mark.parametrize("skips", [False, True])
def test_a_scalar_on_the_device_turns_an_update_off(skips):
    def update(x, y, step, norm):
        x.copy_(torch.where(norm > 1, x, x - step))
        y.copy_(torch.where(norm > 1, y, y * step))

    x, y, step = (rand(5001, dtype=bf16) for _ in range(3))
    norm = torch.tensor(2.0 * skips, device=DEVICE)
    expected = x.clone(), y.clone()
    update(*expected, step, norm)
    with launches(1), simulator.record() as recorded:
        fuse(update)(x, y, step, norm)
    assert_same(x, expected[0]), assert_same(y, expected[1])
    assert (recorded[0].dram_bytes < 100) == skips


ALWAYS_RUN = {
    "another tensor is kept": lambda x, y, skip: x.copy_(torch.where(skip, y, x * 2)),
    "one store is not kept": lambda x, y, skip: (x.copy_(torch.where(skip, x, y)), y.mul_(2)),
    "it is rounded": lambda x, y, skip: x.copy_(torch.where(skip, x.bfloat16(), y.bfloat16())),
    "the condition varies": lambda x, y, skip: x.copy_(torch.where(skip & (y > 0), x, y)),
}


@pytest.mark.parametrize("name", ALWAYS_RUN)
def test_an_update_that_changes_something_is_never_turned_off(name):
    x, y, skip = rand(300), rand(300), torch.tensor(True, device=DEVICE)
    expected = x.clone(), y.clone()
    ALWAYS_RUN[name](*expected, skip)
    with launches():
        fuse(ALWAYS_RUN[name])(x, y, skip)
    assert_same(x, expected[0]), assert_same(y, expected[1])


@pytest.mark.nvidia
def test_a_rounding_before_a_reduction_has_pytorchs_bits():
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(bf16).float()
    x = torch.cat([x * (1 + 2**-8), x * (1 + 2**-9)])[:, None].expand(-1, 2).contiguous()
    with compilations() as new, launches(1):
        found = fuse(lambda x: x.bfloat16().float().amax(-1))(x)
    assert_same(found, x[:, 0].bfloat16().float())
    assert "bfloat16_rounding" in new[0].function().text


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_that_is_stored_and_used_again_is_rounded_alike(dtype):
    def bits_of(x):
        return x.nan_to_num().to(dtype).view(torch.uint8) ^ 1

    def cast(x):
        narrow = (x * 2).to(dtype)
        return narrow, narrow.float() + 1, narrow.to(torch.float8_e5m2fnuz), bits_of(x * 3)

    x = torch.arange(-(2**15), 2**15, 7, device=DEVICE).short().view(torch.half).float()
    with launches(1):
        found = fuse(cast)(x)
    for ours, theirs in zip(found, cast(x.cpu()), strict=True):
        assert_same(ours, theirs)


def short_rows(x, bias):
    normalised = F.layer_norm(x, x.shape[-1:], bias)
    return (normalised + bias).softmax(-1), x.argmax(-1), x.sum(-1)


@pytest.mark.simulator
@pytest.mark.parametrize("width", [17, 49, 63, 197])
@pytest.mark.sweep(every=4, always=[49])
def test_short_rows_with_no_vectors_are_taken_in_pieces(width, monkeypatch):
    monkeypatch.setattr(rows, "MANY_ROWS", 32)
    x, bias = leaves((37, width), (width,), dtype=f32)
    with simulator.record() as recorded:
        found = fuse(lambda *args: short_rows(*args))(x, bias)
    assert recorded[0].grid[0] == (3 if width <= 64 else 10)  # of 16 rows each, or of 4
    expected = short_rows(x, bias)
    torch.testing.assert_close(found, expected)
    grads = (torch.autograd.grad(y[0], (x, bias), x.detach().cos()) for y in (found, expected))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("side", [6, 10, 7])
@pytest.mark.sweep(every=3, always=[6])
def test_a_channels_images_may_have_narrow_vectors(side):
    def norm(x):
        return F.batch_norm(x, None, None, training=True).relu()

    def both_ways(function, x):
        result = function(x)
        return result, *torch.autograd.grad(result, x, grad.to(x.dtype))

    (x,), grad = leaves((5, 3, side, side), dtype=bf16), rand(5, 3, side, side, dtype=bf16)
    with launches(2):
        found = both_ways(fuse(norm), x)
    assert_as_exact_as(found, both_ways(norm, x), both_ways(norm, widened(x)))


@pytest.mark.simulator
def test_a_scatter_shares_its_gather_with_a_reduction():
    def messages(x, weight, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight)

    x, weight = leaves((16, 64), (256, 1), dtype=f32)
    source, target = torch.randint(16, (2, 256), device=DEVICE)
    check(messages, x, weight, source, target, forward=2, backward=2)


def test_a_write_comes_after_another_that_reads_its_target():
    def clip(grad, step):
        norm = grad.norm()
        step.add_(1)
        grad.mul_(1 / norm / step)

    found = rand(140_000), torch.tensor(2.0, device=DEVICE)
    expected = [x.clone() for x in found]
    with launches():
        fuse(clip)(*found)
    clip(*expected)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [(3, 6, 4, 6), (2, 10, 16, 16), (2, 4, 96, 100), (3, 6, 2, 5)])
@pytest.mark.sweep(every=4, always=[(3, 6, 4, 6)])
def test_a_channels_weight_is_loaded_once_for_a_vector(shape):
    def norm(x, shift, weight, bias):
        return F.group_norm(x + shift, 2, weight, bias)

    args = leaves(shape, (*shape[:2], 1, 1), shape[1:2], shape[1:2], dtype=f32)
    with launches():
        found = fuse(norm)(*args)
    assert_as_exact_as([found], [norm(*args)], [norm(*map(widened, args))])
    assert "vector_starts" in str(fuse(norm).explain(*args))


def test_a_chain_whose_reads_multiply_compiles_to_short_kernels():
    def mixed(x):
        for shift in range(1, 8):
            x = x.roll(shift, -1) + x.flip(-1).roll(shift * shift, -1)
        return x

    with compilations() as new:
        check(mixed, rand(3, 50), forward=None)
    longest = max(new, key=lambda variant: len(variant.code.body.steps))
    tiling, threads = longest.code.tiling, longest.warps * TARGET.warp_size
    assert len(longest.code.body.steps) < 450
    assert tiling.rows.block * tiling.cols.block <= 4 * threads


def test_a_long_formula_over_a_whole_row_is_shared_by_more_threads():
    def normalised(x):
        for _ in range(80):
            x = x * x - 0.5
        return x - x.mean(-1, keepdim=True)

    with compilations() as new:
        check(normalised, rand(3, 1024).clamp(-1, 1))
    (variant,) = new
    assert len(variant.code.body.steps) > rows.LONG_BODY
    assert variant.code.tiling.cols.block == 1024 <= 4 * variant.warps * TARGET.warp_size
