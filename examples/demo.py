"""Train a small Llama with and without `fuse_model`, and check that the losses agree."""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tritonops

if torch.cuda.is_available():
    device, place = "cuda", torch.cuda.get_device_name()
else:
    tritonops.simulator.install()
    device, place = "cpu", "the simulator (the compiled GPU kernels, run on the CPU)"


def train(model, optimiser):
    losses = []
    for _ in range(5):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimiser.step(), optimiser.zero_grad(), losses.append(loss.item())
    return losses


torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 96}
config = LlamaConfig(num_attention_heads=2, num_key_value_heads=1, use_cache=False, **sizes)
plain, tokens = LlamaForCausalLM(config).to(device), torch.randint(96, (2, 16), device=device)
model = copy.deepcopy(plain)
print(f"Training on {place}. The first step compiles the kernels.", flush=True)

report = tritonops.fuse_model(model)

before = train(plain, torch.optim.AdamW(plain.parameters(), 0.01))
after = train(model, tritonops.optim.AdamW(model.parameters(), 0.01))
torch.testing.assert_close(after, before, rtol=1e-4, atol=0)
print("losses before:", *(f"{loss:.4f}" for loss in before))
print("losses after: ", *(f"{loss:.4f}" for loss in after))
print(report)
