"""Pads, pools, upsampling and scans, each with the ops beside it, forward and backward."""

import re

import pytest
import torch
from torch.nn import functional as F

from tests.support import Ops, have_same_strides, launches, rand, widened
from tritonops import fuse, simulator


def resized(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


def padded(mode):
    return lambda x: F.pad(x, (2, 1, 0, 3), mode)


def rolled(x):
    """On a GPU, PyTorch's result is contiguous already. On the CPU it is laid out as x is."""
    return x.roll((-1, -2), (2, 3)).contiguous()


CASES = {
    "reflect": padded("reflect"),
    "replicate": padded("replicate"),
    "circular": padded("circular"),
    "constant": padded("constant"),
    "reflect in 1-D": lambda x: F.pad(x[0], (3, 2), "reflect"),
    "average": lambda x: F.avg_pool2d(x, 2),
    "overlapping average": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "average in 3-D": lambda x: F.avg_pool3d(x, (2, 2, 3), 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "max": lambda x: F.max_pool2d(x, 2),
    "max of ties": lambda x: F.max_pool2d(x + (x.round() - x).detach(), 3, 2, 1, ceil_mode=True),
    "dilated max": lambda x: F.max_pool2d(x, 2, 1, dilation=2),
    "nearest": resized("nearest", scale_factor=2),
    "nearest, uneven": resized("nearest", size=(9, 5)),
    "nearest-exact": resized("nearest-exact", scale_factor=1.5),
    "bilinear": resized("bilinear", scale_factor=2),
    "bilinear by corners": resized("bilinear", size=(4, 11), align_corners=True),
    "unfold": lambda x: x.unfold(3, 3, 2) * 2,
    "patches": lambda x: F.unfold(x, 2, 1, 1, 2),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "shifted windows": lambda x: rolled(x).view(2, 4, 3, 2, 7).transpose(1, 2) * 2,
    "prelu": lambda x: F.prelu(x, x[0, :, 0, 0]),
    "cdist": lambda x: torch.cdist(x[0], x[1]),
    "cumprod": lambda x: x.cumprod(2),
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
    "prod": lambda x: x.relu().prod(1),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(every=27)
def test_with_its_neighbours(name, memory_format):
    def function(x):
        return CASES[name](x * 1.5).sin()

    x = rand(2, 4, 6, 7, dtype=torch.float64).contiguous(memory_format=memory_format)
    expected = function(x.requires_grad_())
    with launches(), Ops() as forward:
        found = fuse(function)(x)
    with launches(), Ops() as backward:
        (grad,) = torch.autograd.grad(found, x, expected)
    # On the CPU, since torch 2.11's CUDA kernel is wrong for a padded average in channels last.
    (wanted,) = torch.autograd.grad(function(x.cpu()), x, expected.cpu())
    torch.testing.assert_close((found, grad), (expected, wanted))
    assert have_same_strides(found, expected)
    assert all(re.search("mm|empty|detach|alias|view", x) for x in forward.names + backward.names)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_upsampling_keeps_a_few_channels_last(mode):
    def function(x):
        return F.interpolate(x * 2, scale_factor=2, mode=mode)

    x = rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    with launches(1):
        found = fuse(function, strict=True)(x)
    torch.testing.assert_close(found, function(x), check_stride=True)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "window, passes",
    [
        (lambda x: F.max_pool2d(x, 3, 2, 1), 5.3),
        (resized("bilinear", scale_factor=2), 14.1),
        (lambda x: F.avg_pool2d(x, 5, 1, 2, count_include_pad=False), 7.1),
    ],
    ids=["max", "bilinear", "padded average"],
)
def test_the_gradient_of_overlapping_windows_takes_two_launches(window, passes):
    x = rand(2, 16, 32, 32, dtype=torch.bfloat16, requires_grad=True)
    expected = window((wide := widened(x)).relu())
    found = fuse(lambda x: window(x.relu()))(x)
    with simulator.record() as recorded:
        found.backward(grad := torch.randn_like(found))
    expected.backward(grad.double())
    torch.testing.assert_close(x.grad, wide.grad.bfloat16())
    assert len(recorded) == 2 and sum(each.dram_bytes for each in recorded) <= passes * x.nbytes


def test_a_long_formula_of_positions_is_cut_into_kernels():
    def function(x):
        places = torch.arange(len(x), device=x.device)
        for _ in range(200):
            places = (places * 3 + 1) & 1023
        return x + places

    x = rand(64)
    with launches():
        torch.testing.assert_close(fuse(function)(x), function(x))


def test_a_partition_into_windows_is_traced_once_for_all_sizes(traces):
    def windows(x, side):
        batch, height, width, depth = x.shape
        tiles = x.view(batch, height // side, side, width // side, side, depth).transpose(2, 3)
        return tiles.contiguous().view(-1, side * side, depth).softmax(1)

    op = fuse(windows)
    for x in (rand(2, 6, 9, 8), rand(5, 6, 9, 8)):
        with launches():
            torch.testing.assert_close(op(x, 3), windows(x, 3))
    assert traces.call_count == 1
