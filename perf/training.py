"""What a GPU times whole, host time included: a training step, and a head with its loss."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tritonops
from tritonops.frontend.backend import compile_graph

from . import steps
from .case import DEVICE, IS_REHEARSAL

# Those whose counts are published, at the same sizes.
MODELS = {name: steps.MODELS[name] for name in (steps.LLAMA, "GPT-2")}
BATCH = (1, 8) if IS_REHEARSAL else steps.BATCH
HEAD = (8, 16, 64) if IS_REHEARSAL else (8192, 2048, 128256)  # tokens, width and classes
TINY = {"hidden_size": 48, "intermediate_size": 64, "head_dim": 4, "vocab_size": 64}
TINY |= {"num_attention_heads": 12, "num_key_value_heads": 12, "num_hidden_layers": 1}


def build(name: str, way: str, **changes: int) -> nn.Module | None:
    """None if Liger Kernel has no patch for it."""
    torch.manual_seed(0)
    settings = MODELS[name] | changes | (TINY if IS_REHEARSAL else {})
    model = steps.build(settings, way if way in ("fuse_model", "Liger") else "eager", DEVICE)
    if way == "torch.compile":
        model.compile(dynamic=False)
    if way == 'backend="tritonops"':
        model.compile(backend=compile_graph, dynamic=False)
    return model


def forward_and_backward(model: nn.Module) -> Callable[[], Tensor]:
    """A function that gives the loss, on tokens that are the same for every way."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, BATCH, generator=generator).to(DEVICE)

    def run() -> Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    return run


def plain_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def chunked_by_pytorch(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.linear_cross_entropy(x, weight, target, options=torch.nn.LinearCrossEntropyOptions())


def ligers(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from .liger import linear_cross_entropy

    return linear_cross_entropy(x, weight, target)


LOSSES = {"eager": plain_loss, "torch.compile": torch.compile(plain_loss)}
LOSSES |= {"PyTorch's chunks": chunked_by_pytorch} if hasattr(F, "linear_cross_entropy") else {}
LOSSES |= {"Liger": ligers} if find_spec("liger_kernel") else {}
LOSSES |= {"tritonops": tritonops.fused.linear_cross_entropy}


def head_and_loss(who: str) -> Callable[[], Tensor]:
    """A function that goes forward and backward, and gives the loss."""
    torch.manual_seed(0)
    tokens, width, classes = HEAD
    options = {"device": DEVICE, "dtype": torch.bfloat16}
    x = torch.randn(tokens, width, **options).requires_grad_()
    weight = torch.randn(classes, width, **options).mul_(width**-0.5).requires_grad_()
    target = torch.randint(classes, (tokens,), device=DEVICE)

    def run() -> Tensor:
        loss = LOSSES[who](x, weight, target)
        torch.autograd.grad(loss, (x, weight))
        return loss.detach()

    return run


def compile_step(name: str, way: str) -> None:
    """Only torch.compile depends on the depth. Fewer layers leave memory for other processes."""
    changes = {} if way == "torch.compile" else {"num_hidden_layers": 2}
    if model := build(name, way, **changes):
        forward_and_backward(model)()


def compile_head(who: str) -> None:
    head_and_loss(who)()
