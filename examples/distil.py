"""Distil one language model into another without storing the logits of either.

The training loop is ordinary PyTorch. Each step's gradients are checked against unfused models.
"""

import copy

import torch
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import tritonops


def llama(width, device):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1}
    config = LlamaConfig(num_attention_heads=2, vocab_size=96, use_cache=False, **sizes)
    return LlamaForCausalLM(config).to(device)


def backward(student, teacher, tokens, heat=2.0):
    with torch.no_grad():
        wanted = (teacher(tokens).logits.float() / heat).softmax(-1)
    logits = student(tokens).logits.float()
    gap = F.kl_div((logits / heat).log_softmax(-1), wanted, reduction="batchmean")
    agreement = (logits.argmax(-1) == wanted.argmax(-1)).float().mean()
    student.zero_grad()
    gap.backward()
    return gap.item(), agreement.item()


def main(device, steps=2):
    torch.manual_seed(0)
    plain = llama(32, device), llama(32, device).eval()
    student, teacher = copy.deepcopy(plain)
    reports = [tritonops.fuse_model(model) for model in (student, teacher)]
    optimisers = [torch.optim.SGD(model.parameters(), 0.5) for model in (student, plain[0])]

    for step in range(steps):
        tokens = torch.randint(96, (2, 16), device=device)
        gap, agreement = backward(student, teacher, tokens)
        plain_gap, _ = backward(*plain, tokens)
        for ours, theirs in zip(student.parameters(), plain[0].parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        for optimiser in optimisers:
            optimiser.step()
        print(f"{step}: divergence {gap:.5f}, plain {plain_gap:.5f}, agreement {agreement:.2f}")

    for report in reports:
        assert report.fused["lm_head", "linear, with no logits stored"] == steps


if __name__ == "__main__":
    if not torch.cuda.is_available():
        tritonops.simulator.install()
    main("cuda" if torch.cuda.is_available() else "cpu")
