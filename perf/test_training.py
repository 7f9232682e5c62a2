"""Whole training steps, and a head with its loss, on a GPU. Host time is included."""

import contextlib
import math
import statistics
import timeit

import pytest
import torch

import tritonops
from tests.support import launches

from . import training
from .memory import peak_bytes

# Slow, since torch.compile may take longer over a model than the watchdog allows.
pytestmark = [pytest.mark.gpu, pytest.mark.slow]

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


def measure(run, who):
    """`run` gives a loss, and reading that waits for the device."""
    losses = []

    def once():
        losses.append(run().item())

    times = timeit.repeat(once, number=1, repeat=10)[3:]
    figures = {"seconds": statistics.median(times), "losses": [losses[0], losses[-1]]}
    with contextlib.nullcontext() if who in PEERS else launches():
        figures["peak"] = peak_bytes(once)
    assert all(map(math.isfinite, losses)), losses
    return figures


@pytest.mark.parametrize("name", training.MODELS)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_step(name, way, save):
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

    with tritonops.enabled() if way == "enable()" else contextlib.nullcontext():
        figures = measure(step, way)
    sequences, length = training.BATCH
    size = f"{model.config.num_hidden_layers} layers, {sequences} x {length} tokens"
    save("training", f"{name}, {size}: {way}", tokens=sequences * length, **figures)


@pytest.mark.parametrize("who", ["tritonops", "eager", "Liger", "torch.compile"])
def test_head(who, save):
    if who == "Liger":
        pytest.importorskip("liger_kernel")
    tokens, width, classes = training.HEAD
    figures = measure(training.head_and_loss(who), who)
    save("head", f"{tokens} x {width}, {classes} classes: {who}", tokens=tokens, **figures)
