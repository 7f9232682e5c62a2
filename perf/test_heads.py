"""Peak memory of a head and its loss in a user's own loop, and of a step of TRL's trainers."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests.support import Calls
from tritonops import simulator

from . import long_context, steps
from .hollow import Hollow
from .memory import peak_bytes

pytestmark = [pytest.mark.simulator, pytest.mark.slow]
CLASSES, WIDTH = 128256, 2048  # Llama 3.2 1B's
TOKENS = torch.randint(CLASSES, steps.BATCH)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"device": "meta", "dtype": torch.bfloat16}
        self.embed = nn.Embedding(CLASSES, WIDTH, **options)
        self.head = nn.Linear(WIDTH, CLASSES, bias=False, **options)
        self.to_empty(device="cpu")
        self.hidden = nn.Parameter(torch.empty(*steps.BATCH, WIDTH, dtype=torch.bfloat16))

    def forward(self):
        return self.head(self.hidden)


def cross_entropy(model, _, target=TOKENS):
    return F.cross_entropy(model().float().view(-1, CLASSES), target.view(-1))


def log_probabilities(logits):
    return logits[:, :-1].float().log_softmax(-1).gather(-1, TOKENS[:, 1:, None]).squeeze(-1)


def dpo(model, reference):
    with torch.no_grad():
        before = log_probabilities(reference()).sum(-1)
    chosen, rejected = (log_probabilities(model()).sum(-1) - before).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def grpo(model, reference):
    with torch.no_grad():
        before = log_probabilities(reference() / 0.7)
    logs, advantages = log_probabilities(model() / 0.7), torch.ones(len(TOKENS), 1)
    ratio = (logs - logs.detach()).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return (0.04 * ((before - logs).exp() - (before - logs) - 1) - gain).mean()


def distillation(model, teacher):
    with torch.no_grad():
        wanted = (teacher().float() / 2).softmax(-1)
    return F.kl_div((model().float() / 2).log_softmax(-1), wanted, reduction="batchmean")


LOSSES = {"cross-entropy": cross_entropy, "DPO": dpo, "GRPO": grpo, "distillation": distillation}


def peak_of(step, hollow):
    with simulator.dry(), hollow.as_on_a_gpu():
        step()
        return peak_bytes(step)  # the gradients exist by now


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("way", ["plain", "fused"])
def test_a_users_own_loop(name, way, save):
    models = Head(), Head()
    if way == "fused":
        for model in models:
            tritonops.fuse_model(model)
    peak = peak_of(lambda: LOSSES[name](*models).backward(), Hollow())
    save("peaks", f"head and loss: {name}", **{way: peak})


def test_ignored_targets(save):
    def products(target):
        hollow = Hollow(CLASSES)
        with simulator.dry(), hollow.as_on_a_gpu():
            cross_entropy(model, None, target).backward()
        return hollow.head_products

    model = Head()
    tritonops.fuse_model(model)
    ratio = products(TOKENS.where(torch.arange(TOKENS.shape[1]) % 4 == 0, -100)) / products(TOKENS)
    save("ignored", "matmul work", ratio=ratio)


def clip_loss(texts, images, scale):
    logits = scale.exp() * texts @ images.T
    target = torch.arange(len(logits))
    return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2


def test_a_contrastive_loss(save):
    def peak_by(way):
        model = steps.wrapped(Calls(clip_loss), way)
        inputs = [torch.zeros(x, requires_grad=True) for x in ((8192, 512), (8192, 512), ())]
        hollow = Hollow()
        with hollow.as_on_a_gpu(), hollow.sampling():
            model(*inputs).backward()  # torch.compile tunes its kernels in the first
        return peak_of(lambda: model(*inputs).backward(), hollow)

    peaks = {way: peak_by(way) for way in ("eager", "torch.compile", "fuse_model")}
    figures = {way: {"peak": peak} for way, peak in peaks.items()}
    save("long context", "CLIP's loss, batch of 8,192", **figures)


def sampled(sequences, length):
    """What GRPO's generation would give."""
    parts = {"prompt": length // 4, "completion": length - length // 4}
    batch = {"advantages": torch.ones(sequences), "num_items_in_batch": torch.tensor(length)}
    for (part, count), name in itertools.product(parts.items(), ["ids", "mask"]):
        batch[f"{part}_{name}"] = torch.ones(sequences, count, dtype=torch.long)
    return batch


@pytest.mark.parametrize(("checkpoints", "length"), [(True, 2048), (False, 2048), (True, 8192)])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("way", ["plain", "fused"])
def test_a_step_of_trl(kind, checkpoints, length, way, tmp_path, monkeypatch, save):
    model = steps.build(steps.MODELS[steps.LLAMA], "fuse_model" if way == "fused" else way, "meta")
    if checkpoints:
        model.activation_checkpointing_enable({"use_reentrant": False})
    peak = peak_under_trl(kind, model, length, tmp_path, monkeypatch)
    name = f"TRL's {kind}" + ", checkpointed" * checkpoints
    save("peaks", name if length == 2048 else f"{name}, 4 x {length} tokens", **{way: peak})


@pytest.mark.parametrize("chunks", [False, True])
@pytest.mark.parametrize("way", ["plain", "fused"])
def test_qlora_under_trl(chunks, way, tmp_path, monkeypatch, save):
    fused = "fuse_model" if chunks else long_context.NO_OPTION
    model = long_context.build(steps.MODELS[steps.LLAMA], "QLoRA", fused if way == "fused" else way)
    with long_context.as_on_a_card():
        peak = peak_under_trl("SFT", model, 2048, tmp_path, monkeypatch)
    save("peaks", "TRL's SFT, QLoRA" + ', `chunk="mlp"`' * chunks, **{way: peak})


def peak_under_trl(kind, model, length, folder, monkeypatch):
    """With the Triton kernels that its head has on a GPU."""
    kernels = pytest.importorskip("trl.kernels.chunked_logprob")
    from tests.trainers import trainer as trainer_of

    trainer = trainer_of(kind, model, folder, 4, length)
    batch = sampled(4, length) if kind == "GRPO" else next(iter(trainer.get_train_dataloader()))
    trainer.current_gradient_accumulation_steps = 1
    hollow = Hollow()
    monkeypatch.setattr(kernels, "_addmm_fp32", hollow.add_matmul)
    for module in ("trl.kernels.chunked_logprob", "trl.trainer.utils"):
        monkeypatch.setattr(f"{module}._use_triton", lambda _: True)
    return peak_of(lambda: trainer.compute_loss(model, dict(batch)).backward(), hollow)
