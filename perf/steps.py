"""usage: python -m perf.steps MODEL WAY

Prints the bytes and the peak memory of a training step, as JSON. Liger Kernel patches transformers
for good, so each needs a process to itself.
"""

import json
import sys

import torch
import transformers

import tritonops
from tritonops import simulator

from .hollow import Hollow, as_on_a_gpu
from .memory import peak_bytes

BATCH = 4, 2048
WAYS = ["eager", "Liger", "fuse_model"]


def decoder(kind, layers, width, inner, heads, key_heads, head, words):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head}
    return {"model_type": kind, "vocab_size": words, "tie_word_embeddings": True, **sizes}


# The CPU's dropout is three ops and the GPU's one, so none is counted.
NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
MODELS = {
    "Llama 3.2 1B": decoder("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "Qwen3 0.6B": decoder("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "Gemma 2B": decoder("gemma", 18, 2048, 16384, 8, 1, 256, 256000),
    "GPT-2": {"model_type": "gpt2", "n_positions": 2048, **NO_DROPOUT},
}


def build(settings, way, device):
    """None if Liger Kernel has no patch for it."""
    config = transformers.AutoConfig.for_model(**settings, use_cache=False)
    if way == "Liger":
        from .liger import patch

        if not patch(config.model_type):
            return None
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if way == "fuse_model":
        tritonops.fuse_model(model)
    return model.train()


def figures(name, way):
    if (model := build(MODELS[name], way, "meta")) is None:
        return None
    model.to_empty(device="cpu").tie_weights()
    tokens, hollow = torch.randint(50000, BATCH), Hollow()

    def step():
        model(input_ids=tokens, labels=tokens).loss.backward()

    with as_on_a_gpu(), hollow:
        with hollow.sampling():
            step()
        moved = hollow.bytes
        with simulator.dry():
            return {"bytes": moved, "peak": peak_bytes(step)}  # the gradients exist by now


if __name__ == "__main__":
    simulator.install()
    print(json.dumps(figures(*sys.argv[1:])))
