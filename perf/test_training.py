"""Whole training steps, host time included."""

import contextlib
import statistics
import timeit

import pytest
import torch

import tritonops
from tritonops.frontend.backend import compile_graph

from .case import IS_REHEARSAL

transformers = pytest.importorskip("transformers")


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return transformers.GPT2Config(n_layer=4, use_cache=False, **dropouts)


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4}
    return transformers.LlamaConfig(num_attention_heads=16, use_cache=False, **sizes)


def sized(config):
    if IS_REHEARSAL:
        sizes = {"hidden_size": 48, "intermediate_size": 64, "head_dim": 4, "vocab_size": 64}
        config.update({**sizes, "num_hidden_layers": 1})
    return config


# By the names that select them. Liger Kernel comes last, since its patch stays.
WAYS = {
    "plain": "eager",
    "fused": "fuse_model",
    "inductor": "torch.compile",
    "switch": "enable()",
    "backend": 'backend="tritonops"',
    "liger": "Liger",
}


@pytest.mark.gpu
@pytest.mark.parametrize("config", [gpt2, llama])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_training_step(config, way, save):
    if way == "Liger" and not pytest.importorskip("perf.liger").patch(config().model_type):
        pytest.skip("Liger Kernel has no patch for it")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(sized(config())).bfloat16()
        tokens = torch.randint(model.config.vocab_size, (1, 8) if IS_REHEARSAL else (16, 1024))
    optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    if way == "fuse_model":
        tritonops.fuse_model(model)
    elif way == "torch.compile" or "backend" in way:
        model = torch.compile(model, backend=compile_graph if "backend" in way else "inductor")

    def step():
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimiser.step(), optimiser.zero_grad()
        losses.append(loss.item())

    with tritonops.enabled() if way == "enable()" else contextlib.nullcontext():
        times = timeit.repeat(step, number=1, repeat=10)[3:]
    row = f"{config.__name__}, {way}"
    save("training", row, seconds=statistics.median(times), losses=[losses[0], losses[-1]])
