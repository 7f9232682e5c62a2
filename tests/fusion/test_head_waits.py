"""A fused step never waits for a stream to drain. With no GPU, `test_stand_in.py` runs these."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import tritonops
from tests import cuda_stand_in
from tests.cuda_stand_in import SEEDS, seeded
from tests.support import assert_as_exact_as, assert_same, launches, leaves
from tritonops import fused
from tritonops.fusion.chunks import executor, weight_sum

pytestmark = pytest.mark.gpu
inside = pytest.mark.skipif(not cuda_stand_in.IS_ACTIVE, reason="looks inside the CUDA stand-in")
if cuda_stand_in.IS_ACTIVE:
    from tests.cuda_stand_in import kernels


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(executor, "CHUNK_ROWS", 8)
    monkeypatch.setattr(executor, "CHUNK_BYTES", 1)


@contextlib.contextmanager
def waits():
    """For each wait in a block, once that has ended: whether it left the stream with no work.

    Under seed 0 the stand-in runs only the work that is waited for.
    """
    drained, synchronize = [], torch.cuda.Event.synchronize

    def wait_for_event(event):
        synchronize(event)
        drained.append(torch.cuda.current_stream().query())

    with seeded(0), mock.patch.object(torch.cuda.Event, "synchronize", wait_for_event):
        count = kernels.counter("synchronisations")
        before = count.value
        yield drained
        drained += [True] * (count.value - before - len(drained))


@pytest.fixture(scope="module")
def llamas():
    """Fused, and plain."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 48}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    plain = transformers.LlamaForCausalLM(config).cuda().train()
    model = copy.deepcopy(plain)
    tritonops.fuse_model(model)
    return model, plain


@inside
@pytest.mark.parametrize("ignored", [0, 13], ids=["no prompt", "a prompt"])
def test_a_llama_step_never_drains_the_stream(llamas, ignored):
    tokens = torch.arange(32, device="cuda").view(1, -1)
    labels = tokens.masked_fill(tokens < ignored, -100)

    def step(model):
        loss = model(tokens, labels=labels).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    model, plain = llamas
    step(model)  # which loads its kernels
    with waits() as plain_waits:
        expected = step(plain)
    with waits() as our_waits, launches():
        found = step(model)
    assert not plain_waits and our_waits == [False]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_count_is_that_of_this_step_on_any_stream(seed):
    inputs, side = leaves((32, 6), (11, 6)), torch.cuda.Stream()
    targets = [torch.arange(32, device="cuda") % 11 for _ in range(3)]
    targets[0][:20], targets[2][5:10] = -100, -100

    def with_gradients(loss):
        return loss.detach(), *torch.autograd.grad(loss, inputs)

    with seeded(seed), torch.cuda.stream(side), launches():
        side.wait_stream(torch.cuda.default_stream())
        found = [with_gradients(fused.linear_cross_entropy(*inputs, x)) for x in targets]
        side.synchronize()
    expected = [with_gradients(F.cross_entropy(F.linear(*inputs), x)) for x in targets]
    torch.testing.assert_close(found, expected)


def test_a_captured_head_follows_the_rows_that_are_ignored_at_its_replay():
    inputs, target = leaves((32, 6), (11, 6)), torch.arange(32, device="cuda") % 11
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), launches():
        found = torch.autograd.grad(fused.linear_cross_entropy(*inputs, target), inputs)
    target[:20] = -100
    graph.replay()
    expected = torch.autograd.grad(F.cross_entropy(F.linear(*inputs), target), inputs)
    for ours, eagers in zip(found, expected, strict=True):
        assert_same(ours, eagers, exact=False)


def test_python_adds_only_the_first_chunk_to_a_float32_sum():
    inputs = leaves((64, 16), (40, 16), dtype=torch.bfloat16)
    target = torch.arange(64, device="cuda") % 40

    def gradients(loss_of, *args):
        return torch.autograd.grad(loss_of(*args, target), args)

    def ours(*args):
        return fused.linear_cross_entropy(*args, chunk_bytes=8 * 40 * 2)

    def eager(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).double(), target)

    spy = mock.patch.object(weight_sum, "add_matmul", wraps=weight_sum.add_matmul)
    with spy as add_matmul, launches():
        found = gradients(ours, *inputs)
    is_refused = torch.version.hip or torch.cuda.get_device_capability() < (8, 0)
    assert add_matmul.call_count == 1 or is_refused
    exact = gradients(eager, *(x.double() for x in inputs))
    assert_as_exact_as(found, gradients(eager, *inputs), exact)
