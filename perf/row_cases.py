"""Norms, softmaxes and losses, forward and backward, as people write them."""

import torch
from torch import bfloat16 as bf16
from torch.nn import functional as F

import tritonops as ops

from .case import DEVICE, Case, rand


def rms_norm(x, weight):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def gated_norm(x, weight):
    """A user's own formula, which no library has a kernel for."""
    h = rms_norm(x * F.silu(x + 1), weight)
    return h / h.abs().amax(-1, keepdim=True).clamp(min=1e-6)


def softmax(x):
    return x.softmax(-1)


def cross_entropy(logits, target):
    return F.cross_entropy(logits.float(), target)


def loss_arguments(n):
    return rand(bf16, n, 50257), rand(torch.int64, n), torch.ones((), device=DEVICE)


def attention_weights(x):
    is_future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return F.dropout((x * 0.125).masked_fill(is_future, -torch.inf).softmax(-1), 0.1)


def case(name, function, width, weights, full, small, *leading):
    def make(n):
        x, grad = (rand(bf16, n, *leading, width) for _ in range(2))
        return x, *(rand(bf16, width) for _ in range(weights)), grad

    return Case(name, "rows", ops.fuse(function), function, make, full, small, lambda x, *_: 5 * x.nbytes, has_backward=True)  # fmt: skip


ROWS = [
    case("RMSNorm, 4096 x 2048", rms_norm, 2048, 1, 32768, 4096),
    case("RMSNorm, 32768 x 128", rms_norm, 128, 1, 524288, 32768),
    case("LayerNorm, 4096 x 768", layer_norm, 768, 2, 65536, 4096),
    case("gated norm, 4096 x 1536", gated_norm, 1536, 1, 32768, 4096),
    case("softmax, rows of 2048", softmax, 2048, 0, 32768, 128),
    case("softmax, rows of 50257", softmax, 50257, 0, 2048, 16),
    case("causal softmax with dropout", attention_weights, 512, 0, 256, 2, 512),
    Case("cross_entropy, 50257 classes", "rows", ops.fuse(cross_entropy), cross_entropy, loss_arguments, 2048, 16, lambda x, *_: 3 * x.nbytes, has_backward=True),
    case("x * w, 4096 x 2048", torch.mul, 2048, 1, 32768, 4096),
]  # fmt: skip
