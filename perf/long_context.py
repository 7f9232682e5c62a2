"""usage: python -m perf.long_context MODEL TRAINING WAY [TOKENS...] [OPTIONS]

Prints the peak memory and the matmul work of a checkpointed step, as JSON, for each number of
tokens. Liger Kernel patches transformers for good, so each way needs a process.
"""

import argparse
import contextlib
import json
from unittest import mock

import torch
from torch.autograd.graph import saved_tensors_hooks

import tritonops
from tritonops import simulator

from . import steps
from .hollow import Hollow
from .memory import peak_bytes

LLAMA_8B, MAMBA = "Llama 3.1 8B", "Mamba 130M"
MODELS = steps.MODELS | {
    LLAMA_8B: steps.decoder("llama", 32, 4096, 14336, 32, 8, 128, 128256)
    | {"tie_word_embeddings": False},
    MAMBA: {"model_type": "mamba", "hidden_size": 768, "vocab_size": 50280},
}
TRAININGS = ["full", "LoRA", "QLoRA"]
TILED = "Liger, tiled"
NO_OPTION = "fuse_model, no `chunk`"
WAYS = ["eager", "Liger", TILED, NO_OPTION, "fuse_model"]
RANK = 32


def build(settings, training, way, offloads=False):
    model = steps.build(settings, "Liger" if "Liger" in way else "eager", "meta")
    if way == TILED:
        from .liger import tile_mlps

        tile_mlps(model)
    if training == "QLoRA":
        from .quantised import quantise

        quantise(model)
    model.activation_checkpointing_enable({"use_reentrant": False}, offload=offloads)
    if training != "full":
        import peft

        config = peft.LoraConfig(r=RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    if training == "QLoRA":  # as TRL has its adapters
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter.data = parameter.data.bfloat16()
        if way == "fuse_model":
            tritonops.fuse_model(model, chunk="mlp")
            return model.train()
    return steps.wrapped(model, "fuse_model" if way == NO_OPTION else way)


def forgetting(**_):
    """In place of `save_on_cpu`, whose copies would count here, where all memory is the host's."""

    def pack(x):
        return x.shape, x.dtype

    def unpack(packed):
        return torch.empty(packed[0], dtype=packed[1])

    return saved_tensors_hooks(tritonops.fuse_under(pack), unpack)


@contextlib.contextmanager
def as_on_a_card():
    with (
        mock.patch("transformers.modeling_utils.save_on_cpu", forgetting),
        mock.patch("tritonops.frontend.chunked.module.require_row_by_row"),  # it needs values
    ):
        yield


def resident_bytes(model, training):
    """The weights, and for those that train, a gradient and AdamW's two moments."""
    total = sum(x.nbytes * (4 if x.requires_grad else 1) for x in model.parameters())
    if training == "QLoRA":
        from .quantised import scale_bytes

        total += scale_bytes(model)
    return total


def figures(model, shape, is_first):
    """The peak leaves out the gradients that an earlier step made, as with accumulation."""
    tokens, hollow = torch.randint(50000, shape), Hollow(model.config.vocab_size)

    def step():
        model(input_ids=tokens, labels=tokens).loss.backward()

    with hollow.as_on_a_gpu(), simulator.dry():
        if is_first:
            step()
        hollow.products = 0
        return {"peak": peak_bytes(step), "products": hollow.products}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("training", choices=TRAININGS)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("tokens", type=int, nargs="*")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--offload", action="store_true")
    given = parser.parse_args()

    simulator.install()
    settings = dict(MODELS[given.model])
    if given.layers:
        settings["num_hidden_layers"] = given.layers
    with as_on_a_card():
        model = build(settings, given.training, given.way, given.offload)
        found = {"resident": resident_bytes(model, given.training)}
        for number, count in enumerate(given.tokens):
            shape = given.sequences, count // given.sequences
            found[count] = figures(model, shape, is_first=number == 0)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
