"""Real quantised layers with adapters, whose MLPs run by chunks through `chunk`."""

import peft
import pytest
import torch
import transformers
from torch import nn

import tritonops
from tests.support import DEVICE, launches
from tritonops.frontend.chunked.module import BY_CHUNKS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_stretches")]


def four_bit(linear):
    bnb = pytest.importorskip("bitsandbytes")
    sizes = linear.in_features, linear.out_features
    layer = bnb.nn.Linear4bit(*sizes, False, torch.float32, quant_type="nf4")
    layer.load_state_dict(linear.state_dict())
    return layer.to(DEVICE)


def eight_bit(linear):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(linear.in_features, linear.out_features, False, False)
    layer.load_state_dict(linear.state_dict())
    return layer.to(DEVICE)


def torchaos(linear):
    nf4 = pytest.importorskip("torchao.quantization")

    class Linear(nn.Linear):
        def forward(self, x):
            return torchao_nf4.linear_nf4(x, self.weight)

    torchao_nf4 = __import__(nf4.to_nf4.__module__, fromlist=["linear_nf4"])
    layer = Linear(linear.in_features, linear.out_features, False)
    layer.weight = nn.Parameter(nf4.to_nf4(linear.weight.to(DEVICE), 64, 16), requires_grad=False)
    return layer


def adapted(quantised, flag):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
    config = transformers.LlamaConfig(num_attention_heads=2, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for layer in model.model.layers:
        for name in ("gate_proj", "up_proj", "down_proj"):
            setattr(layer.mlp, name, quantised(getattr(layer.mlp, name)))
    setattr(model, flag, True)
    model.to(DEVICE).activation_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize(
    ("quantised", "flag"),
    [(four_bit, "is_loaded_in_4bit"), (eight_bit, "is_loaded_in_8bit"), (torchaos, "is_nf4")],
)
def test_gradients_follow_the_plain_models(quantised, flag):
    def step(model):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss, *(x.grad for x in model.parameters() if x.requires_grad)

    plain, fused = (adapted(quantised, flag) for _ in range(2))
    tokens = torch.randint(96, (2, 16), device=DEVICE)
    report = tritonops.fuse_model(fused, chunk="mlp")
    with launches():
        found = step(fused)
    # An 8-bit layer rounds its input, so a last bit of that may move a whole step.
    tolerance = 1e-2 if quantised is eight_bit else 1e-5
    for ours, theirs in zip(found, step(plain), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
    assert report.kernel_calls[BY_CHUNKS] == 4  # two layers, each also in its recomputation
