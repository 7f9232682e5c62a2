"""A large bfloat16 weight's gradient needs no float32 sum, as long as there are few chunks."""

import pytest
import torch
from torch.nn import functional as F

from perf.hollow import Hollow
from perf.memory import peak_bytes
from tests.support import DEVICE, assert_as_exact_as, assert_same, launches, leaves, rand
from tritonops import fused, simulator
from tritonops.fusion.chunks import executor
from tritonops.fusion.chunks.weight_sum import scaled


@pytest.mark.parametrize("chunks", [6, 48])
def test_the_gradient_is_as_exact_as_eagers(chunks, monkeypatch):
    def gradient(loss_of, x, weight):
        return torch.autograd.grad(loss_of(x, weight, target), weight)

    def ours(*args):
        return fused.linear_cross_entropy(*args, chunk_bytes=96 // chunks * 64 * 2)

    def eager(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).double(), target)

    monkeypatch.setattr(executor, "CHUNK_BYTES", 1)  # so that the weight is large
    torch.manual_seed(0)
    x, weight = leaves((96, 32), (64, 32), dtype=torch.bfloat16)
    x, target = x / 32, torch.randint(64, (96,), device=DEVICE)  # small logits hide no error
    with launches():
        found = gradient(ours, x, weight)
    exact = gradient(eager, x.double(), weight.double())
    assert_as_exact_as(found, gradient(eager, x, weight), exact)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "tokens, rows, copies", [(1024, 1024, 1), (6144, 1024, 1), (9216, 1536, 1), (16384, 1024, 2)]
)
def test_the_peak_is_the_gradients_and_one_chunk(tokens, rows, copies):
    classes, width = 32768, 2048
    x = torch.empty(tokens, width, dtype=torch.bfloat16)
    weight = torch.empty(classes, width, dtype=torch.bfloat16, requires_grad=True)
    target = torch.zeros(tokens, dtype=torch.long)
    with simulator.dry(), Hollow().as_on_a_gpu():
        peak = peak_bytes(lambda: fused.linear_cross_entropy(x, weight, target).backward())
    assert peak == pytest.approx(copies * weight.nbytes + rows * classes * 2, rel=0.01)


@pytest.mark.simulator
def test_a_gradient_is_scaled_by_the_exact_factor_and_not_at_all_by_one():
    x = rand(4096, dtype=torch.bfloat16)
    third = torch.tensor(1 / 3, device=DEVICE)
    assert_same(scaled(x.clone(), third, x.dtype), (x.float() * third).bfloat16())
    with launches(1), simulator.record() as recorded:
        assert_same(scaled(x.clone(), torch.ones_like(third), x.dtype), x)
    assert recorded[0].dram_bytes < 100
