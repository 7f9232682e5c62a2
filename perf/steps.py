"""usage: python -m perf.steps STEP WAY

Prints the bytes, the instructions and the peak memory of a training step, as JSON. Liger Kernel
patches transformers for good, so each needs a process to itself.
"""

import json
import sys

import torch
import transformers

import tritonops
from tritonops import simulator

from .families import FAMILIES
from .hollow import Hollow
from .limits import LARGE
from .memory import peak_bytes

BATCH = 4, 2048
WAYS = ["eager", "torch.compile", "Liger", "fuse_model"]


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


LLAMA = "Llama 3.2 1B"
STEPS = {name: (name, None) for name in MODELS}
STEPS |= {f"{LLAMA}, {how}": (LLAMA, how) for how in ("LoRA", "checkpointed", "autocast")}


def build(settings, way, device, how=None):
    """None if Liger Kernel has no patch for it. From the meta device it gets empty memory."""
    config = transformers.AutoConfig.for_model(**settings, use_cache=False)
    if way == "Liger":
        from .liger import patch

        if not patch(config.model_type):
            return None
    with torch.device(device):
        dtype = torch.float32 if how == "autocast" else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if device == "meta":
        model.to_empty(device="cpu").tie_weights()
    if how == "LoRA":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    if how == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return wrapped(model, way)


def wrapped(model, way):
    if way == "fuse_model":
        tritonops.fuse_model(model)
    if way == "torch.compile":
        from . import inductor

        inductor.install()
        inductor.for_hollow_steps()
        model.compile(dynamic=False)
    return model.train()


def prepared(name, way):
    """The mode that counts, and a step to take under it. None if that way has no such step."""
    if name in FAMILIES:
        model, loss_of = FAMILIES[name](is_tiny=False)
        model = wrapped(model, way)
        hollow = Hollow()
        is_cast = True
    else:
        model_name, how = STEPS[name]
        model = build(MODELS[model_name], way, "meta", how)
        if model is None:
            return None
        tokens = torch.randint(50000, BATCH)
        hollow = Hollow(model.config.vocab_size)
        is_cast = how == "autocast"

        def loss_of(model):
            return model(input_ids=tokens, labels=tokens).loss

    def step(keeps_gradients=False):
        if not keeps_gradients:
            model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
            loss = loss_of(model)
        loss.backward()

    return hollow, step


def instructions(by_size):
    """Of a step's Triton kernels: all, each class that has a large launch, and the most a byte."""
    totals = {key: round(sum(x.issued.instructions for x in own)) for key, own in by_size.items()}
    large = {key: [x for x in own if x.bytes >= LARGE] for key, own in by_size.items()}
    rates = [x.issued.instructions / x.bytes for own in large.values() for x in own]
    if not rates:
        return {}
    return {
        "instructions": sum(totals.values()),
        "by size": {key: total for key, total in totals.items() if large[key]},
        "most a byte": round(max(rates), 1),
    }


def figures(name, way):
    if (found := prepared(name, way)) is None:
        return None
    hollow, step = found
    with hollow.as_on_a_gpu():
        with hollow.sampling():
            step()  # torch.compile tunes its kernels in the first
            hollow.start_again()
            step()
        moved = {"bytes": hollow.bytes, "head": hollow.head_bytes} | instructions(hollow.by_size)
        with simulator.dry():
            return moved | {"peak": peak_bytes(lambda: step(keeps_gradients=True))}


if __name__ == "__main__":
    simulator.install()
    print(json.dumps(figures(*sys.argv[1:])))
