"""Fine-tune a pretrained model with and without `fuse_model`, and generate from both."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonops

TEXT = "A kernel that is bound by memory gets faster only by moving fewer bytes."


def tuned(model, tokenizer):
    """Each step's loss, and what it then writes."""
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)
    optimiser, losses = torch.optim.AdamW(model.parameters(), 5e-5), []
    for _ in range(4):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimiser.step(), optimiser.zero_grad(), losses.append(loss.item())
    prompt, options = tokens[:, :5], {"max_new_tokens": 12, "do_sample": False}
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return losses, tokenizer.decode(written[0])


def main(device, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    report = tritonops.fuse_model(model := copy.deepcopy(plain))
    before, after = tuned(plain, tokenizer), tuned(model, tokenizer)
    for label, (losses, text) in (("plain", before), ("fused", after)):
        print(label, *(f"{loss:.5f}" for loss in losses), repr(text))
    print(report)
    torch.testing.assert_close(after[0], before[0], rtol=1e-3, atol=0)
    assert after[1] == before[1]


if __name__ == "__main__":
    if not torch.cuda.is_available():
        tritonops.simulator.install()
    main("cuda" if torch.cuda.is_available() else "cpu")
