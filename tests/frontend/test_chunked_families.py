"""The MLPs of real model families run by chunks under their own checkpoints."""

import copy

import diffusers
import pytest
import torch
import transformers

import tritonops
from tests.support import DEVICE, Ops, rand
from tritonops.fusion.stretches.steps import BY_CHUNKS

pytestmark = pytest.mark.usefixtures("small_stretches")
SIZES = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 100}
NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def transformer(kind):
    options = SIZES | NO_DROPOUT.get(kind, {}) | {"use_cache": False, "pad_token_id": 0}
    inputs = {"input_ids": torch.randint(96, (2, 16), device=DEVICE)}
    if kind == "vit":
        options |= {"image_size": 8, "patch_size": 2}
        inputs = {"pixel_values": rand(2, 3, 8, 8)}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model, inputs


def dit(_):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(norm_num_groups=1, num_embeds_ada_norm=10, **sizes)
    model.enable_gradient_checkpointing()
    steps = torch.tensor([1, 2], device=DEVICE)
    return model, {"hidden_states": rand(2, 4, 8, 8), "timestep": steps, "class_labels": steps}


QUICK = ["llama", "gemma3_text"]
SLOW = ["qwen3", "phi3", "olmo2", "gpt2", "gpt_neox", "bert", "vit", "dit"]


@pytest.mark.parametrize("kind", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in SLOW])
def test_each_layers_mlp_runs_by_chunks_with_no_more_matmuls(kind):
    def step(model):
        torch.manual_seed(1)
        with Ops() as ops:
            result = model(**inputs)[0]
            result.backward(torch.ones_like(result).cumsum(-1).sin())
        return [result, *(x.grad for x in model.parameters())], ops.products

    torch.manual_seed(0)
    plain, inputs = (dit if kind == "dit" else transformer)(kind)
    fused = copy.deepcopy(plain.to(DEVICE).train())
    report = tritonops.fuse_model(fused)
    (found, ours), (expected, theirs) = step(fused), step(plain)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    layers = {digit(place) for place, op in report.fused if op == BY_CHUNKS}
    assert layers == {"0", "1"}
    assert ours <= theirs


def digit(place):
    return next(part for part in place.split(".") if part.isdigit())
