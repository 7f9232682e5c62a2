"""Gated activations, rotary embedding and the LSTM cell."""

import torch
from torch import Tensor
from torch.nn import functional

from ..frontend.fuse import fuse


@fuse
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return functional.silu(gate) * up


@fuse
def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`."""
    return functional.gelu(gate, approximate=approximate) * up


@fuse
def bias_gelu(x: Tensor, bias: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(x + bias)`."""
    return functional.gelu(x + bias, approximate=approximate)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + rotate_half(x) * sin`, where rotating (a, b) gives (-b, a).

    All three end in one even size, and broadcast in the other dimensions.
    """
    ends = [tensor.shape[-1] if tensor.ndim else 1 for tensor in (x, cos, sin)]
    if ends[0] % 2 or ends[0] != ends[1] or ends[0] != ends[2]:
        raise RuntimeError(f"rope: x, cos and sin must end in one even size, got {ends}")
    return _rope(x, cos, sin)  # type: ignore[no-any-return]


def lstm_cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The new (h, c). `gates` ends in the input, forget, cell and output gates, as in `nn.LSTM`."""
    if not gates.ndim or not c.ndim or gates.shape[-1] != 4 * c.shape[-1]:
        shapes = f"{tuple(gates.shape)} and {tuple(c.shape)}"
        raise RuntimeError(f"lstm_cell: gates must end in four times c's size, got {shapes}")
    return _lstm_cell(gates, c)  # type: ignore[no-any-return]


@fuse
def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


@fuse
def _lstm_cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, -1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c
