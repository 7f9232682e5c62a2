"""`fuse_model` under what people train with: autocast, CUDA graphs, offloading and FSDP2.

Each stack runs with the plain model too, so a failure says whose fault it is. The answer comes from
the model with no stack. That runs last, and each run has weights of its own, so that a kernel which
reads too early cannot find the right values left over in its memory.
"""

import copy
import functools
import subprocess
import sys
import zlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests import models
from tests.cuda_stand_in import SEEDS, seeded
from tests.support import ROOT, assert_same, launches

pytestmark = pytest.mark.gpu
plain_and_fused = pytest.mark.parametrize("is_fused", [False, True], ids=["plain", "fused"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        return x + self.mlp(self.norm(x)).softmax(-1) * x


class LanguageModel(nn.Module):
    """It has few distinct regions, since tracing them is most of these tests' time."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(96, 32)
        # Fixed features of each token, for a layer whose input needs no gradient.
        self.register_buffer("features", torch.randn(96, 32))
        self.adapter = nn.Linear(32, 32)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.lm_head = nn.Linear(32, 96, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.adapter(F.embedding(tokens, self.features))
        logits = self.lm_head(self.blocks(x))
        return logits, F.cross_entropy(logits, tokens)


def random_tokens():
    return torch.randint(96, (16,)).cuda()


def language_model():
    """Each step has other tokens, so that the previous step's result is a wrong one."""
    return LanguageModel().cuda(), lambda model: model(random_tokens())[1]


@pytest.fixture(autouse=True)
def own_seed(request):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


def with_new_weights(make):
    """A maker whose models equal each other, and no earlier one."""
    seed = torch.randint(1 << 30, ()).item()

    def make_seeded():
        torch.manual_seed(seed)
        return make()

    return make_seeded


def history(make, wrap=lambda model: model):
    """The losses and gradients of two steps."""
    run = models.train(make, functools.partial(torch.optim.SGD, lr=0.1), 2, wrap)
    torch.manual_seed(torch.initial_seed() + 1)  # for the batches, whatever `wrap` has drawn
    return run()


def fuse_if(is_fused, model):
    if is_fused:
        tritonops.fuse_model(model)
    return model


def our_launches(is_fused):
    return launches() if is_fused else launches(0)


def assert_trains_as_without(stack, make, is_fused):
    for seed in SEEDS:
        make_same = with_new_weights(make)
        with seeded(seed), our_launches(is_fused):
            found = history(make_same, stack)
        models.assert_same_history(found, history(make_same))


def called_in(context, model):
    def call(*args, **kwargs):
        with context:
            return model(*args, **kwargs)

    return call


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    def autocast(is_fused, model):
        return called_in(torch.autocast("cuda", dtype), fuse_if(is_fused, model))

    # All runs are judged together, since the error of one run's loss is largely chance.
    found, expected, exact = [], [], []
    for seed in SEEDS:
        make_same = with_new_weights(language_model)
        with seeded(seed), launches():
            found += history(make_same, functools.partial(autocast, True))
        expected += history(make_same, functools.partial(autocast, False))
        exact += history(models.in_float64(make_same))
    models.assert_same_history(found, expected, exact)


def hidden_states():
    return torch.randn(16, 32, device="cuda", requires_grad=True)


@plain_and_fused
def test_a_graphed_submodule_inside_the_model(is_fused):
    def stack(model):
        torch.cuda.make_graphed_callables(model.adapter, (hidden_states().detach(),))
        torch.cuda.make_graphed_callables(model.blocks[1].mlp, (hidden_states(),))
        return fuse_if(is_fused, model)

    assert_trains_as_without(stack, language_model, is_fused)


@plain_and_fused
def test_a_module_that_is_itself_graphed(is_fused):
    def stack(model):
        torch.cuda.make_graphed_callables(fuse_if(is_fused, model.blocks), (hidden_states(),))
        return model

    assert_trains_as_without(stack, language_model, is_fused)


@plain_and_fused
def test_transformers_checkpoints_with_offloading(is_fused):
    def stack(model):
        model.activation_checkpointing_enable(offload=True)
        return fuse_if(is_fused, model)

    before = pinned_allocations()
    assert_trains_as_without(stack, functools.partial(models.llama, torch.float32), is_fused)
    assert pinned_allocations() > before


def pinned_allocations():
    torch.cuda.init()
    return torch.cuda.host_memory_stats()["active_requests.allocated"]


@plain_and_fused
def test_trls_activation_offloading(is_fused):
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    def stack(model):
        fuse_if(is_fused, model)
        offloading = get_act_offloading_ctx_manager(model, use_streams=True, min_offload_size=64)

        def call(tokens):
            with offloading:
                outputs = model(tokens)
            is_offloaded = [entry[1] for entry in offloading.tracker.values()]
            assert sum(is_offloaded) > offloading.max_fwd_stash_size  # so some leave the device
            return outputs

        return call

    assert_trains_as_without(stack, language_model, is_fused)


def denoiser():
    from diffusers import ModelMixin

    class Denoiser(ModelMixin):
        def __init__(self):
            super().__init__()
            # With no weights outside its blocks, diffusers 0.44 does not wait for its own copies.
            self.project = nn.Linear(32, 32)
            self.blocks = nn.ModuleList(Block() for _ in range(4))

        def forward(self, x):
            x = self.project(x)
            for block in self.blocks:
                x = block(x)
            return x

    return Denoiser()


@plain_and_fused
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@torch.no_grad()  # it moves the weights away after forward, so it is for inference
def test_diffusers_group_offloading(level, is_fused):
    options = {"num_blocks_per_group": 1} if level == "block_level" else {}
    for seed in SEEDS:
        model = with_new_weights(denoiser)()
        reference = copy.deepcopy(model)
        # The first call learns the order of the layers, and later ones prefetch.
        inputs = [hidden_states() for _ in range(3)]
        model.enable_group_offload("cuda", offload_type=level, use_stream=True, **options)
        fuse_if(is_fused, model)
        with seeded(seed), our_launches(is_fused):
            found = [model(x) for x in inputs]
        assert model.blocks[0].norm.weight.is_cpu
        for result, x in zip(found, inputs, strict=True):
            assert_same(result, reference.cuda()(x), exact=False)


def test_fsdp2(tmp_path):
    command = [sys.executable, "-m", "tests.fsdp_worker", tmp_path / "store"]
    workers = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
