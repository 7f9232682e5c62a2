"""Host time of fused code over the same code's plain, at real depth and tiny widths.

Our launches are counted and not run. PyTorch's kernels do run, on a few dozen elements.
"""

import copy
import inspect
import itertools
import random
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import tritonops
from tritonops import simulator
from tritonops.fusion.chunks import executor

from .case import DEVICE
from .cases import gelu
from .counts import moves_bytes
from .families import FAMILIES
from .timing import host_ratio

pytestmark = pytest.mark.benchmark(group="host time of fused code")

WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 96}
DECODER = WIDTHS | {"num_key_value_heads": 1, "head_dim": 16}
CONFIGS = {
    "Llama": ("llama", DECODER | {"num_hidden_layers": 16}),
    "Qwen3": ("qwen3", DECODER | {"num_hidden_layers": 28}),
    "GPT-2": ("gpt2", {"n_embd": 32, "n_head": 2, "vocab_size": 96}),
    "BERT": ("bert", WIDTHS),
    "ViT": ("vit", WIDTHS | {"image_size": 16, "patch_size": 4}),
    "Mixtral": ("mixtral", DECODER | {"num_hidden_layers": 16}),
}
BUILDERS = {"BERT": "AutoModelForMaskedLM", "ViT": "AutoModelForImageClassification"}


def pair(name, change=lambda model: model):
    """The model fused, and plain."""
    torch.manual_seed(0)
    kind, settings = CONFIGS[name]
    builder = getattr(transformers, BUILDERS.get(name, "AutoModelForCausalLM"))
    plain = builder.from_config(transformers.AutoConfig.for_model(kind, **settings))
    plain = change(plain.to(DEVICE).train())
    fused = copy.deepcopy(plain)
    tritonops.fuse_model(fused)
    return fused, plain


def stepper(name, model, lengths=None):
    tokens, lengths = torch.randint(96, (1, 1024), device=DEVICE), lengths or itertools.repeat(8)
    images, parameters = torch.randn(1, 3, 16, 16, device=DEVICE), [*model.parameters()]

    def step():
        own = tokens[:, : next(lengths)]
        given = (images, tokens[0, :1] % 2) if name == "ViT" else (own, own)
        options = {} if name in BUILDERS else {"use_cache": False}
        model(given[0], labels=given[1], **options).loss.backward()
        for parameter in parameters:
            parameter.grad = None

    return step


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def with_checkpoints(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


STEPS = {name: (name, lambda model: model) for name in CONFIGS}
STEPS |= {
    "Llama with LoRA": ("Llama", with_lora),
    "Llama, checkpointed": ("Llama", with_checkpoints),
}


@pytest.mark.parametrize("label", STEPS)
def test_a_training_step(benchmark, label, save):
    steps = [stepper(STEPS[label][0], model) for model in pair(*STEPS[label])]
    save("recorder", f"a training step: {label}", **host_ratio(benchmark, *steps, 2))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_training_step_of_another_family(benchmark, name, save):
    def stepper(model):
        parameters = [*model.parameters()]

        def step():
            loss_of(model).backward()
            for parameter in parameters:
                parameter.grad = None

        return step

    plain, loss_of = FAMILIES[name](is_tiny=True)
    fused = copy.deepcopy(plain)
    tritonops.fuse_model(fused)
    figures = host_ratio(benchmark, stepper(fused), stepper(plain), 1)
    save("families", name, host=figures["ratio"])


def decoder(model, is_static=False):
    """Each call decodes a token, and the cache grows for as long as it is called."""
    token = torch.zeros(1, 1, dtype=torch.long, device=DEVICE)
    cache = transformers.StaticCache(model.config, 64) if is_static else transformers.DynamicCache()
    takes = inspect.signature(model.forward).parameters
    keyword = "cache" if "cache" in takes else "past_key_values"
    return torch.no_grad()(lambda: model(token, **{keyword: cache}))


@pytest.mark.parametrize("name, is_static", [("Llama", False), ("Qwen3", False), ("Llama", True)])
def test_a_decoded_token(benchmark, name, is_static, save):
    models = [model.eval() for model in pair(name)]
    with simulator.dry():
        earlier = decoder(models[0], is_static)
        for _ in range(50):  # another sequence has compiled the kernels
            earlier()
    fused, plain = (decoder(model, is_static) for model in models)
    figures = host_ratio(benchmark, fused, plain, 2, warm_ups=0)
    save("recorder", f"a decoded token: {name}" + ", with a static cache" * is_static, **figures)


@tritonops.fuse_under
class Launches(torch.utils._python_dispatch.TorchDispatchMode):
    """PyTorch's: one for each op that moves bytes."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += moves_bytes(func)
        return func(*args, **kwargs or {})


@pytest.mark.simulator
def test_launches_of_a_decoded_token(save):
    def count(token):
        token()
        token()
        before = simulator.launch_count()
        with Launches() as seen:
            token()
        return seen.count + simulator.launch_count() - before

    fused, plain = (count(decoder(model.eval())) for model in pair("Llama"))
    save("recorder", "launches of a decoded token: Llama", ratio=fused / plain)


def test_a_step_at_a_new_length(benchmark, save):
    """Other lengths have compiled its kernels."""
    fused, plain = pair("Llama")
    lengths = random.Random(0).sample(range(9, 200), 190)
    steps = [stepper("Llama", model, iter(lengths)) for model in (fused, plain)]
    with simulator.dry():
        for step in steps * 100:
            step()
    figures = host_ratio(benchmark, *steps, 1, warm_ups=0)
    save("recorder", "a step at a new length: Llama", **figures)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(12))
        self.embed, self.head = nn.Embedding(96, 32), nn.Linear(32, 96)

    def forward(self, tokens, rate=0.1, exponent=1.5, smoothing=0.1):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + F.dropout(layer(x), rate).sigmoid() ** exponent
        return F.cross_entropy(self.head(x), tokens, label_smoothing=smoothing)


@pytest.mark.parametrize("name", ["rate", "exponent", "smoothing"])
def test_a_scalar_that_changes(benchmark, name, save):
    model = Block().to(DEVICE)
    tritonops.fuse_model(model)
    tokens = torch.arange(8, device=DEVICE)
    values = (0.2 + n / 9973 for n in itertools.count())

    def changing():
        model(tokens, **{name: next(values)}).backward()

    def fixed():
        model(tokens, **{name: 0.2}).backward()

    figures = host_ratio(benchmark, changing, fixed, 3)
    save("recorder", f"a step whose {name} changes, over a fixed one", **figures)


@pytest.mark.parametrize("name", ["fuse", "a built-in op"])
def test_many_shapes(benchmark, name, save):
    function = tritonops.fuse(gelu) if name == "fuse" else tritonops.neg
    x = torch.randn(2400, 8, device=DEVICE)[:, :4]
    different = [x[:n] for n in range(100, 1300)]
    alike = different[:1] * 1200
    figures = host_ratio(
        benchmark, lambda: [*map(function, different)], lambda: [*map(function, alike)], 1
    )
    save("recorder", f"1,200 shapes, over one: {name}", **figures)


def norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


FUNCTIONS = {"GELU": lambda x, _: gelu(x), "RMSNorm": norm, "SwiGLU": lambda x, y: F.silu(x) * y}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_fused_function(benchmark, name, backward, save):
    args = [torch.randn(2, 8, device=DEVICE, requires_grad=backward) for _ in range(2)]

    def call(function):
        if not backward:
            return lambda: function(*args)
        return lambda: torch.autograd.grad(function(*args), args[0], args[1])

    calls = map(call, (tritonops.fuse(FUNCTIONS[name]), FUNCTIONS[name]))
    figures = host_ratio(benchmark, *calls, 100)
    save("recorder", f"fuse: {name}" + ", and backward" * backward, **figures)


def test_a_model_in_which_nothing_fuses(benchmark, save):
    layers = [layer for _ in range(16) for layer in (nn.Linear(32, 32), nn.ReLU())]
    plain = nn.Sequential(*layers).to(DEVICE)
    fused = copy.deepcopy(plain)
    tritonops.fuse_model(fused)
    x = torch.randn(8, 32, device=DEVICE)
    steps = (lambda model=model: model(x).sum().backward() for model in (fused, plain))
    figures = host_ratio(benchmark, *steps, 10, is_plain=True)
    save("recorder", "a step in which nothing fuses", **figures)


@pytest.mark.simulator
@pytest.mark.slow
def test_host_memory(save):
    """Resident pages, as every step has a length of its own."""
    model = nn.Sequential(nn.Embedding(4, 2), nn.LayerNorm(2), nn.SiLU())
    tritonops.fuse_model(model)
    tokens, sizes = torch.zeros(10_100, dtype=torch.long), []
    lengths = random.Random(0).sample(range(100, 10_100), 10_000)
    with simulator.dry():
        for half in (lengths[:5000], lengths[5000:]):
            for length in half:
                model(tokens[:length]).sum().backward()
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]))
    save("recorder", "host memory after 10,000 lengths, over 5,000", ratio=sizes[1] / sizes[0])


def test_a_training_step_with_a_head_of_several_chunks(benchmark, monkeypatch, save):
    chunks, rows = 8, 3
    monkeypatch.setattr(executor, "CHUNK_ROWS", rows)
    monkeypatch.setattr(executor, "CHUNK_BYTES", 1)
    # One token in a sequence has no next one. Of more than 16, that is too few to be skipped.
    lengths = itertools.repeat(chunks * rows)
    steps = [stepper("Llama", model, lengths) for model in pair("Llama")]
    label = f"a training step: Llama, with a head of {chunks} chunks"
    save("recorder", label, **host_ratio(benchmark, *steps, 2))
