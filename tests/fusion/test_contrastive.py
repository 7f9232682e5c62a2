"""A class loss over a matrix of similarities stores none, by rows or by columns."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.fusion.test_logits import SPARED
from tests.fusion.test_whole_gradients import asked_with_the_inputs, hooked, retained, twice
from tests.support import (
    DEVICE,
    Ops,
    assert_as_exact_as,
    is_lazy,
    launches,
    leaves,
    small_stretches,
)
from tritonops.fusion.chunks import executor

BATCH, WIDTH = 24, 6
MATMUL = BATCH * BATCH * WIDTH


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with small_stretches(), mock.patch.multiple(executor, CHUNK_ROWS=BATCH // 2, CHUNK_BYTES=1):
        yield


def embeddings(batch=BATCH, dtype=torch.float64):
    torch.manual_seed(0)
    return leaves((batch, WIDTH), (batch, WIDTH), (), dtype=dtype)


def by_rows(logits):
    return F.cross_entropy(logits, torch.arange(len(logits), device=DEVICE) % logits.shape[1])


def both_ways(logits):
    return (by_rows(logits) + by_rows(logits.T)) / 2


def clip(a, b, scale):
    return both_ways((a @ b.T) * scale)


def cosines(a, b, scale):
    return by_rows(torch.mm(F.normalize(a), F.normalize(b).transpose(0, 1)) * 20) * scale


def masked(a, b, scale):
    is_left_out = torch.ones(BATCH, BATCH, dtype=torch.bool, device=DEVICE).triu(9)
    return both_ways((a @ b.T / scale).masked_fill(is_left_out, -torch.inf))


def with_a_margin_for_each_row_and_column(a, b, scale):
    return both_ways((a @ b.T + a[:, :1]) * scale - b[:, 1] + b[None, :, 2].detach())


def transposed_twice(a, b, scale):
    logits = ((a @ b.T).T * a[:, 0]).permute(1, 0) * scale
    return by_rows(logits) + by_rows(logits.mT.contiguous())


def with_more_candidates(a, b, scale):
    logits = a @ torch.cat([b, -a]).T * scale
    return by_rows(logits) + by_rows(logits.t()[:BATCH])


LOSSES = {
    "scaled first": lambda a, b, scale: both_ways(scale.exp() * a @ b.T),
    "matmul": lambda a, b, scale: both_ways(torch.matmul(a, b.t()) * scale.exp()),
    "linear": lambda a, b, scale: both_ways(F.linear(a, b) * scale),
    "with itself": lambda a, b, scale: both_ways(a @ a.T * scale) + b.sum(),
    "plus its transpose": lambda a, b, scale: by_rows((z := a @ b.T) + z.T * scale),
    "frozen towers": lambda a, b, scale: clip(a.detach(), b.detach(), scale),
}
LOSSES |= {f.__name__: f for f in (clip, cosines, masked, transposed_twice, with_more_candidates)}
LOSSES["margins"] = with_a_margin_for_each_row_and_column


def outcome(loss, inputs):
    return loss, *torch.autograd.grad(loss, inputs, allow_unused=True)


def plain_outcome(function, inputs):
    return outcome(function(*inputs), inputs)


def fused_outcome(function, inputs):
    with launches(), tritonops.fusing() as report:
        loss = function(*inputs)
    return outcome(loss, inputs), str(report)


def assert_spared(report):
    assert SPARED in report and "were stored" not in report, report


@pytest.mark.parametrize("name", LOSSES)
def test_a_contrastive_loss(name):
    found, report = fused_outcome(LOSSES[name], inputs := embeddings())
    torch.testing.assert_close(found, plain_outcome(LOSSES[name], inputs))
    assert_spared(report)


@pytest.mark.parametrize("loss, ways", [(cosines, 1), (clip, 2)])
def test_each_way_takes_three_matmuls_and_never_waits_for_the_device(loss, ways):
    with Ops() as ops:
        fused_outcome(loss, embeddings())
    assert ops.products == 3 * ways * MATMUL and "_local_scalar_dense" not in ops.names


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_gradients_are_as_exact_as_eagers(dtype):
    def loss_of(a, b, scale):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.float32):
            return both_ways(a @ b.T * scale)

    inputs = embeddings(4 * BATCH, dtype)
    exact = plain_outcome(clip, [x.detach().double().requires_grad_() for x in inputs])
    found, report = fused_outcome(loss_of, inputs)
    assert_as_exact_as(found, plain_outcome(loss_of, inputs), exact)
    assert_spared(report)


@pytest.mark.parametrize(
    "look, place", [*itertools.product([asked_with_the_inputs, retained, hooked, twice], range(2))]
)
def test_the_similarities_have_their_whole_gradient(look, place):
    def held_and_loss(a, b, scale):
        logits = F.normalize(a) @ b.T * scale
        return logits, (transposed := logits.T), by_rows(logits) + by_rows(transposed)

    inputs, others = embeddings(), embeddings()
    with launches(), tritonops.fusing():
        *held, loss = held_and_loss(*inputs)
    assert all(map(is_lazy, held))
    *plain, plain_loss = held_and_loss(*others)
    found = look(loss, held[place], inputs)
    torch.testing.assert_close(found, look(plain_loss, plain[place], others))


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_hook_that_is_registered_before_the_loss(is_kept):
    def loss_of(a, b, scale):
        logits = a @ b.T * scale
        logits.register_hook(lambda grad: grad.tril())
        kept.append(logits if is_kept else None)
        return both_ways(logits)

    kept, inputs = [], embeddings()
    torch.testing.assert_close(fused_outcome(loss_of, inputs)[0], plain_outcome(loss_of, inputs))


STORED = {
    "a diagonal": lambda z: both_ways(z) + z.diagonal().sum(),
    "a softmax that is transposed": lambda z: by_rows(z.softmax(-1).T),
    "some rows that are transposed": lambda z: by_rows(z[2:].T),
}


@pytest.mark.parametrize("name", STORED)
def test_other_uses_store_the_matrix(name):
    def loss_of(a, b, scale):
        return STORED[name](F.normalize(a) @ b.T * scale)

    found, report = fused_outcome(loss_of, inputs := embeddings())
    torch.testing.assert_close(found, plain_outcome(loss_of, inputs))
    assert SPARED not in report


def mlp_that_is_classified_too(a, b, scale):
    hidden = F.silu(a @ b.T)
    return by_rows(hidden) + (hidden @ b).sum()


NO_HEADS = {
    "attention": lambda a, b, scale: by_rows((a @ b.T * scale).softmax(-1) @ b),
    "an MLP": mlp_that_is_classified_too,
    "a mean": lambda a, b, scale: F.silu(a @ b.T).mean(),
    "a small batch": lambda a, b, scale: clip(a[:15], b[:15], scale),
    "a checkpoint": lambda *inputs: checkpoint(in_a_block, *inputs, use_reentrant=False),
}


def in_a_block(*inputs):
    with tritonops.fusing() as report:
        loss = clip(*inputs)
    assert "logits" not in str(report)
    return loss


@pytest.mark.parametrize("name", NO_HEADS)
def test_other_matmuls_are_not_heads(name):
    found, report = fused_outcome(NO_HEADS[name], inputs := embeddings())
    torch.testing.assert_close(found, plain_outcome(NO_HEADS[name], inputs))
    assert "logits" not in report, report


def test_similarities_with_no_loss_do_not_outlive_their_block():
    a, b, _ = embeddings()
    with tritonops.fusing():
        similarities = a @ b.T
    assert not is_lazy(similarities)


def test_a_clip_model_returns_lazy_logits():
    transformers = pytest.importorskip("transformers")
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 1
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=tower | {"image_size": 2, "patch_size": 2},
        projection_dim=WIDTH,
    )
    torch.manual_seed(0)
    plain = transformers.CLIPModel(config).to(DEVICE, torch.float64)
    report = tritonops.fuse_model(model := copy.deepcopy(plain))
    tokens = torch.randint(9, (BATCH, 3), device=DEVICE)
    pixels = torch.randn(BATCH, 3, 2, 2, device=DEVICE, dtype=torch.float64)

    def trained(model):
        out = model(input_ids=tokens, pixel_values=pixels, return_loss=True)
        out.loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return out, out.logits_per_image.argmax(-1).tolist()

    (out, best), (expected, plain_best) = trained(model), trained(plain)
    assert best == plain_best and is_lazy(out.logits_per_image) and is_lazy(out.logits_per_text)
    assert_spared(str(report))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    for name in ("loss", "logits_per_image", "logits_per_text"):
        torch.testing.assert_close(out[name], expected[name])


def test_a_language_models_logits_are_transposed():
    model = nn.Sequential(nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11, bias=False))
    plain = model.to(DEVICE, torch.float64)
    report = tritonops.fuse_model(model := copy.deepcopy(plain))
    tokens = torch.arange(8, device=DEVICE)
    found, expected = (
        outcome(both_ways(each(tokens)), [*each.parameters()]) for each in (model, plain)
    )
    torch.testing.assert_close(found, expected)
    assert_spared(str(report))
