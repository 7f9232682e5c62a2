"""Real models at small sizes: each maker gives a model and a function for its loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import DEVICE, assert_as_exact_as

TOKENS = {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}


def _language_model(model):
    tokens = torch.randint(96, (2, 16)).to(DEVICE)
    return model.to(DEVICE), lambda model: model(input_ids=tokens, labels=tokens).loss


def gpt2(width=32):
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(n_embd=width, n_layer=2, n_head=2, n_positions=16, **no_dropout, **TOKENS)
    return _language_model(GPT2LMHeadModel(config))


def llama(dtype=torch.bfloat16):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes, **TOKENS)
    return _language_model(LlamaForCausalLM(config).to(dtype))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = T5Config(decoder_start_token_id=0, **sizes, **TOKENS)
    return _language_model(T5ForConditionalGeneration(config))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    no_dropout = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    config = BertConfig(
        num_attention_heads=2, max_position_embeddings=16, **sizes, **no_dropout, **TOKENS
    )
    return _language_model(BertForMaskedLM(config))


def mixture_of_experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = MixtralConfig(num_attention_heads=2, num_key_value_heads=1, **sizes, **TOKENS)
    config.output_router_logits = True
    return _language_model(MixtralForCausalLM(config))


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = ViTConfig(num_attention_heads=2, image_size=16, patch_size=4, **sizes)
    images, labels = torch.randn(2, 3, 16, 16).to(DEVICE), torch.arange(2, device=DEVICE)
    model = ViTForImageClassification(config).to(DEVICE)
    return model, lambda model: model(images, labels=labels).loss


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.qkv = nn.LayerNorm(32), nn.LayerNorm(32), nn.Linear(32, 96)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.register_buffer("mask", torch.ones(16, 16).tril())

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).split(32, dim=2)
        q, k, v = (part.view(*x.shape[:2], 2, 16).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1) * 0.25).masked_fill(self.mask == 0, float("-inf"))
        x = x + (F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view(x.shape)
        x += self.mlp(self.norm2(x * 1))
        return x


class _SmallGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(96, 32), nn.Sequential(_Block(), _Block())
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 96, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, targets):
        logits = self.head(self.norm(self.blocks(self.embed(tokens))))
        return logits, F.cross_entropy(logits.view(-1, 96), targets.view(-1), ignore_index=-1)


def handwritten():
    """In nanoGPT's style."""
    tokens, targets = (torch.randint(least, 96, (2, 16)).to(DEVICE) for least in (0, -1))
    return _SmallGPT().to(DEVICE), lambda model: model(tokens, targets)[1]


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=4)
    model = ResNetForImageClassification(config).to(DEVICE, memory_format=torch.channels_last)
    images = torch.randn(4, 3, 32, 32).to(DEVICE, memory_format=torch.channels_last)
    return model, lambda model: model(images, labels=torch.arange(4, device=DEVICE)).loss


def lstm():
    sequence = torch.randn(6, 2, 8).to(DEVICE)
    model = nn.LSTM(8, 8, num_layers=2).to(DEVICE)
    return model, lambda model: F.mse_loss(model(sequence[:-1])[0].tanh(), sequence[1:])


def train(make, optimiser, steps=3, wrap=lambda model: model):
    """A function that gives each step's loss and, by name, its gradients before clipping."""
    torch.manual_seed(0)
    model, loss_of = make()
    optimiser, wrapped, history = optimiser(model.parameters()), wrap(model), []

    def run():
        for _ in range(steps):
            optimiser.zero_grad()
            loss = loss_of(wrapped)
            loss.backward()
            grads = {name: p.grad.clone() for name, p in model.named_parameters()}
            history.append({"loss": loss.detach(), **grads})
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimiser.step()
        return history

    return run


def in_float64(make):
    """The same weights and inputs, for what a narrower model is judged against."""

    def wide():
        model, loss_of = make()
        return model.double(), loss_of

    return wide


def differing_gradients(found, expected, bound):
    """Each by its own norm. One that is zero but for rounding goes by the largest's last place."""
    norms = [x.norm() for name, x in expected.items() if name != "loss"]
    finite = [norm for norm in norms if norm.isfinite()]  # a clamp's bound may be inf
    noise = 2**-23 * max(finite, default=0)
    return [
        name
        for name, reference in expected.items()
        if not torch.equal(found[name], reference)
        and not (found[name] - reference).norm() <= bound * reference.norm() + noise
    ]


def assert_same_history(found, expected, exact=None):
    """16-bit arithmetic needs the `exact` history too, of `in_float64`."""
    if exact is None:
        for step, reference in zip(found, expected, strict=True):
            assert all(x.itemsize >= 4 for x in step.values())
            assert not (names := differing_gradients(step, reference, 2e-5)), names
        return
    # Over all steps, since one small tensor's error in one step is largely chance.
    names = [*exact[0]]
    joined = (
        [torch.stack([step[n] for step in h]) for n in names] for h in (found, expected, exact)
    )
    assert_as_exact_as(*joined, names)


class Untrainable(Exception):
    """No small model of a family trains in plain PyTorch, so there is nothing to compare."""


def outcome_or_skip(families, name):
    """It skips only the families that are listed as untrainable, and only if they still are."""
    if name not in families.UNTRAINABLE:
        return families.outcome(name)
    with pytest.raises(Untrainable) as raised:
        families.outcome(name)
    pytest.skip(f"untrainable in plain PyTorch: {raised.value}")
