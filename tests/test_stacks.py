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

import tritonops
from tests import models
from tests.cuda_stand_in import SEEDS, seeded
from tests.support import ROOT, assert_same, launches

pytestmark = pytest.mark.gpu
plain_and_fused = pytest.mark.parametrize("is_fused", [False, True], ids=["plain", "fused"])
llama = functools.partial(models.llama, torch.float32)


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
    return models.train(make, functools.partial(torch.optim.SGD, lr=0.1), 2, wrap)()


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
@pytest.mark.parametrize("make", [llama, models.handwritten], ids=["llama", "handwritten"])
def test_autocast(make, dtype):
    def autocast(is_fused, model):
        return called_in(torch.autocast("cuda", dtype), fuse_if(is_fused, model))

    # All runs are judged together, since the error of one run's loss is largely chance.
    found, expected, exact = [], [], []
    for seed in SEEDS:
        make_same = with_new_weights(make)
        with seeded(seed), launches():
            found += history(make_same, functools.partial(autocast, True))
        expected += history(make_same, functools.partial(autocast, False))
        exact += history(models.in_float64(make_same))
    models.assert_same_history(found, expected, exact)


def graph(module):
    """Its `forward` then replays a graph, and so does its backward."""
    sample = torch.randn(2, 16, 32, device="cuda", requires_grad=True)
    torch.cuda.make_graphed_callables(module, (sample,))


@plain_and_fused
def test_a_graphed_submodule_inside_the_model(is_fused):
    def stack(model):
        graph(model.blocks[0].mlp)
        return fuse_if(is_fused, model)

    assert_trains_as_without(stack, models.handwritten, is_fused)


@plain_and_fused
def test_a_module_that_is_itself_graphed(is_fused):
    def stack(model):
        graph(fuse_if(is_fused, model.blocks))
        return model

    assert_trains_as_without(stack, models.handwritten, is_fused)


@plain_and_fused
@pytest.mark.parametrize("is_reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_transformers_checkpoints_with_offloading(is_reentrant, is_fused):
    def stack(model):
        model.activation_checkpointing_enable({"use_reentrant": is_reentrant}, offload=True)
        return fuse_if(is_fused, model)

    before = pinned_allocations()
    assert_trains_as_without(stack, llama, is_fused)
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

        def call(**inputs):
            with offloading:
                outputs = model(**inputs)
            is_offloaded = [entry[1] for entry in offloading.tracker.values()]
            assert sum(is_offloaded) > offloading.max_fwd_stash_size  # so some leave the device
            return outputs

        return call

    assert_trains_as_without(stack, llama, is_fused)


def diffusion_transformer():
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    return model.eval()


def diffusion_inputs():
    shapes = {
        "hidden_states": (1, 16, 8),
        "encoder_hidden_states": (1, 16, 32),
        "pooled_projections": (1, 32),
        "timestep": (1,),
        "img_ids": (16, 3),
        "txt_ids": (16, 3),
    }
    return {name: torch.rand(shape).cuda() for name, shape in shapes.items()}


@plain_and_fused
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@torch.no_grad()  # it moves the weights away after forward, so it is for inference
def test_diffusers_group_offloading(level, is_fused):
    options = {"num_blocks_per_group": 1} if level == "block_level" else {}
    for seed in SEEDS:
        model = with_new_weights(diffusion_transformer)()
        reference = copy.deepcopy(model)
        # The first call learns the order of the layers, and later ones prefetch.
        calls = [diffusion_inputs() for _ in range(3)]
        model.enable_group_offload("cuda", offload_type=level, use_stream=True, **options)
        fuse_if(is_fused, model)
        with seeded(seed), our_launches(is_fused):
            found = [model(**inputs).sample for inputs in calls]
        assert model.transformer_blocks[0].attn.to_q.weight.is_cpu
        for result, inputs in zip(found, calls, strict=True):
            assert_same(result, reference.cuda()(**inputs).sample, exact=False)


def test_fsdp2(tmp_path):
    command = [sys.executable, "-m", "tests.fsdp_worker", tmp_path / "store"]
    workers = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
