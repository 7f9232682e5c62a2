"""Fine-tune a pretrained model with `fuse_model` and `tritonops.optim`.

An unfused copy trains alongside it, so that gradients and generated text can be compared. Both
models checkpoint their layers, and offload the inputs of those checkpoints to host memory.
"""

import copy

import torch
from torch.profiler import profile
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonops

TEXT = "A kernel that is bound by memory gets faster only by moving fewer bytes."


def backward(model, tokens):
    model.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.item()


def worst_gradient(model, plain):
    """The largest relative difference of any one parameter's gradient."""
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return max(((a.grad - b.grad).norm() / b.grad.norm()).item() for a, b in pairs)


def continuation(model, tokenizer, prompt):
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 12, "do_sample": False}
    return tokenizer.decode(model.eval().generate(prompt, **options)[0])


def main(device, name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=3):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
    # On a GPU, transformers would otherwise download kernels to stand in for PyTorch's.
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    plain.to(device)
    model = copy.deepcopy(plain)
    for each in (plain, model):
        each.train().activation_checkpointing_enable({"use_reentrant": False}, offload=True)

    report = tritonops.fuse_model(model)
    ours = tritonops.optim.AdamW(model.parameters(), 5e-5, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(plain.parameters(), 5e-5)

    for step in range(steps):
        with profile(record_shapes=True, profile_memory=True) as profiler:
            loss = backward(model, tokens)
            ours.step()  # which clips without changing the gradients
        plain_loss = backward(plain, tokens)
        difference = worst_gradient(model, plain)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        theirs.step()
        print(f"{step}: loss {loss:.5f}, plain {plain_loss:.5f}, gradients {difference:.1e} off")
        assert difference < 1e-3

    text = continuation(model, tokenizer, tokens[:, :5])
    assert text == continuation(plain, tokenizer, tokens[:, :5])
    print(repr(text), report, profiler.key_averages().table(row_limit=5), sep="\n")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        tritonops.simulator.install()
    main("cuda" if torch.cuda.is_available() else "cpu")
