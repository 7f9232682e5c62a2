"""What `fuse_model`, the losses over a linear layer and the optimisers cost and save."""

import functools
import json
import random
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

import tritonops
from tritonops import simulator

from . import limits, steps
from .case import DEVICE
from .families import FAMILIES
from .hollow import Hollow
from .list_cases import gpt2
from .memory import peak_bytes
from .timing import host_ratio
from .training import LOSSES


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("way", steps.WAYS)
@pytest.mark.parametrize("name", steps.STEPS)
def test_step(name, way, save):
    if way == "Liger":
        pytest.importorskip("liger_kernel")
    printed = subprocess.check_output([sys.executable, "-m", "perf.steps", name, way], text=True)
    if figures := json.loads(printed.splitlines()[-1]):
        save("steps", name, **{way: figures})


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "torch.compile", "fuse_model"])
@pytest.mark.parametrize("name", FAMILIES)
def test_step_of_another_family(name, way, save):
    printed = subprocess.check_output([sys.executable, "-m", "perf.steps", name, way], text=True)
    save("families", name, **{way: json.loads(printed.splitlines()[-1])})


@pytest.mark.simulator
@pytest.mark.parametrize("who", LOSSES)
def test_linear_cross_entropy(who, save):
    def arguments(tokens, width, words, dtype=torch.bfloat16):
        torch.manual_seed(0)
        x, weight = torch.randn(tokens, width), torch.randn(words, width) * width**-0.5
        leaves = [t.bfloat16().to(DEVICE, dtype).requires_grad_() for t in (x, weight)]
        return *leaves, torch.randint(words, (tokens,), device=DEVICE)

    def loss_and_gradients(loss, *args):
        value = loss(*args)
        return value, *torch.autograd.grad(value, args[:2])

    def peak(tokens):
        x, weight, _ = args = arguments(tokens, 256, 16384)
        # The CPU's bfloat16 product has a float32 buffer of its own.
        with simulator.dry(), Hollow().as_on_a_gpu():
            loss_and_gradients(LOSSES[who], *args)
            found = peak_bytes(lambda: loss_and_gradients(LOSSES[who], *args))
        return (found - x.nbytes - 3 * weight.nbytes) / (8192 * 16384 * 2)

    figures = {"peak": peak(8192)} | ({"tenfold": peak(81920)} if who == "tritonops" else {})
    exact = loss_and_gradients(plain_loss_in_double, *arguments(512, 64, 1024, torch.float64))
    rounded = loss_and_gradients(LOSSES[who], *arguments(512, 64, 1024))
    pairs = zip(rounded, exact, strict=True)
    errors = [((a - b).norm() / b.norm()).item() for a, b in pairs]
    save("linear loss", who, **figures, errors=errors)


def plain_loss_in_double(x, weight, target):
    return F.cross_entropy(F.linear(x, weight), target)


def adamw(module, shapes, **options):
    params = [torch.nn.Parameter(torch.zeros(shape, device=DEVICE)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    return module.AdamW(params, **options)


@pytest.mark.benchmark(group="host time of AdamW")
def test_host_time_of_adamw(benchmark, save):
    """On GPT-2's list, shrunk so that PyTorch's kernel takes no time on the CPU."""
    shapes = [[4] * param.ndim for param in gpt2(96)]
    ours, theirs = adamw(tritonops.optim, shapes), adamw(torch.optim, shapes, fused=True)
    save("host", "AdamW's step", **host_ratio(benchmark, ours.step, theirs.step, 5))


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.benchmark(group="host time of AdamW")
def test_host_time_of_adamw_with_other_gradients_each_step(benchmark, clips, save):
    def stepper(optimiser, clip):
        params, rng = optimiser.param_groups[0]["params"], random.Random(0)
        grads = [param.grad for param in params]

        def step():
            for param, grad in zip(params, grads, strict=True):
                param.grad = None if rng.random() < 0.1 else grad
            clip(params)
            optimiser.step()

        return step

    shapes = [[4] * param.ndim for param in gpt2(96)]
    ours = stepper(adamw(tritonops.optim, shapes, max_grad_norm=1.0 if clips else None), len)
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, max_norm=1.0) if clips else len
    theirs = stepper(adamw(torch.optim, shapes, fused=True), clip)
    name = "AdamW's step, another tenth of the gradients None" + ", clipped" * clips
    save("recorder", name, **host_ratio(benchmark, ours, theirs, 2, warm_ups=1))


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("who", ["sm_90", "gfx942", *limits.PEERS])
def test_limits(who, save):
    save_limits(who, "", save)


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("name", steps.MODELS)
def test_limits_of_a_step_on_amd(name, save):
    save_limits("gfx942", name, save)


def save_limits(who, pattern, save):
    lines = subprocess.check_output([sys.executable, "-m", "perf.limits", who, pattern], text=True)
    for case, figures in map(json.loads, lines.splitlines()):
        save("limits", case, **{who: figures})
