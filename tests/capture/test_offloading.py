"""Lazy logits keep a weight that has been written on the host, and so hold no memory on the GPU."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests import cuda_stand_in
from tests.capture.test_barriers import assert_as_plain, captured
from tests.support import is_lazy

pytestmark = pytest.mark.gpu
CLASSES, WIDTH, TOKENS = 160, 128, 136  # the weight and the head's input are both over 64 KiB


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)
        self.register_buffer("tokens", torch.arange(TOKENS))
        self.cuda()

    def forward(self):
        logits = self.head(self.embed(self.tokens))
        return logits, F.cross_entropy(logits, self.tokens)

    def update(self):
        with torch.no_grad():
            for weight in self.parameters():
                weight.sub_(weight.grad, alpha=100)
        self.zero_grad()


def fused_model():
    tritonops.fuse_model(model := Model())
    return model


def test_a_loop_that_holds_its_outputs_takes_no_more_memory():
    def peak_and_rest(holds):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            logits, loss = model()
            loss.backward()
            logits = logits if holds else None
            model.update()
        assert not holds or is_lazy(logits)
        return torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()

    model = fused_model()
    peak_and_rest(holds=False)
    assert peak_and_rest(holds=True) == peak_and_rest(holds=False)


@pytest.mark.parametrize("writer", ["the same stream", "another stream"])
def test_each_steps_logits_keep_their_values(writer):
    def program(fused):
        model, kept, main = fused(Model()), [], torch.cuda.current_stream()
        stream = main if writer == "the same stream" else torch.cuda.Stream()
        for batches in (1, 2):  # the second step's weight is copied ahead, once for both batches
            for _ in range(batches):
                logits, loss = model()
                loss.backward()
                kept.append(logits)
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                model.update()
            main.wait_stream(stream)
        return kept

    assert_as_plain(program)


def test_a_reduction_of_old_logits_leaves_their_weight_on_the_host():
    model = fused_model()
    with torch.no_grad():
        expected = model()[0].cpu().amax(-1)
        logits, _ = model()
        model.head.weight.zero_()
        before = torch.cuda.memory_allocated()
        torch.testing.assert_close(logits.amax(-1).cpu(), expected)
    assert is_lazy(logits) and torch.cuda.memory_allocated() == before


def test_old_logits_are_stored_before_a_capture_and_outlast_a_replay():
    def program(fused):
        model = fused(Model())
        weight = model.head.weight.detach()
        with torch.no_grad():
            first, _ = model()
            weight.mul_(2)
            graph, _ = captured(lambda: weight.mul_(2))
            second, _ = model()
        graph.replay()
        return first, second

    assert_as_plain(program)


@pytest.mark.skipif(not cuda_stand_in.IS_ACTIVE, reason="looks inside the CUDA stand-in")
def test_the_host_waits_for_no_transfer():
    from tests.cuda_stand_in import kernels

    model, counts = fused_model(), []
    for _ in range(3):
        counts.append(kernels.counter("synchronisations").value)
        _logits, loss = model()
        loss.backward()
        model.update()
    assert kernels.counter("synchronisations").value == counts[1]


def test_after_the_first_step_the_weight_is_sent_ahead_and_once():
    def transfers():
        return torch.cuda.host_memory_stats().get("active_requests.allocated", 0)

    model, counts = fused_model(), []
    for _ in range(2):
        before = transfers()
        for _ in range(2):
            _logits, loss = model()
            loss.backward()
        ahead = transfers()
        model.update()
        counts.append((ahead - before, transfers() - ahead))
    assert counts == [(0, 2), (1, 1)]  # the other is the head's input
