"""Whole training steps, and a head with its loss, on a GPU. Host time is included."""

import contextlib
import math

import pytest
import torch

import tritonops
from tests.support import launches

from . import training
from .memory import peak_bytes
from .timing import seconds_per_call

# Slow, since torch.compile may take longer over a model than the watchdog allows.
pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.benchmark(disable_gc=True)]

# By the names that select them. Liger Kernel comes last, since its patch stays.
WAYS = {
    "plain": "eager",
    "fused": "fuse_model",
    "inductor": "torch.compile",
    "switch": "enable()",
    "backend": 'backend="tritonops"',
    "liger": "Liger",
}
PEERS = {"eager", "torch.compile", "Liger"}


def measure(benchmark, run, who):
    """`run` gives a loss, and reading that waits for the device."""
    losses = []

    def once():
        losses.append(run().item())

    seconds = seconds_per_call(benchmark, once, warmup_rounds=3, rounds=7)
    figures = {"seconds": seconds, "losses": [losses[0], losses[-1]]}
    with contextlib.nullcontext() if who in PEERS else launches():
        figures["peak"] = peak_bytes(once)
    assert all(map(math.isfinite, losses)), losses
    benchmark.extra_info.update(figures)
    return figures


@pytest.mark.parametrize("name", training.MODELS)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_step(benchmark, name, way, save):
    if way == "Liger":
        pytest.importorskip("liger_kernel")
    if (model := training.build(name, way)) is None:
        pytest.skip(f"Liger Kernel has no patch for {name}")
    forward_and_backward = training.forward_and_backward(model)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step():
        loss = forward_and_backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    benchmark.group = f"a training step: {name}"
    with tritonops.enabled() if way == "enable()" else contextlib.nullcontext():
        figures = measure(benchmark, step, way)
    sequences, length = training.BATCH
    size = f"{model.config.num_hidden_layers} layers, {sequences} x {length} tokens"
    save("training", f"{name}, {size}: {way}", tokens=sequences * length, **figures)


@pytest.mark.parametrize("who", ["tritonops", "eager", "Liger", "torch.compile"])
def test_head(benchmark, who, save):
    if who == "Liger":
        pytest.importorskip("liger_kernel")
    tokens, width, classes = training.HEAD
    benchmark.group = "a head and its loss"
    figures = measure(benchmark, training.head_and_loss(who), who)
    save("head", f"{tokens} x {width}, {classes} classes: {who}", tokens=tokens, **figures)
