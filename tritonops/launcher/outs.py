"""`out=` of users' ops."""

from collections.abc import Sequence
from typing import Any

import torch

from .context import requires_grad
from .plan import Values
from .pointwise import require_castable

Out = torch.Tensor | Sequence[torch.Tensor] | None


def as_outs(name: str, out: Out, count: int | None = None) -> Values:
    outs = tuple(out) if isinstance(out, (tuple, list)) else (out,)
    count = count or max(len(outs), 1)
    if len(outs) != count or not all(isinstance(each, torch.Tensor) for each in outs):
        wanted = "a tensor" if count == 1 else f"a tuple of {count} tensors"
        got = ", ".join(type(each).__name__ for each in outs)
        raise TypeError(f"{name}: out must be {wanted}, got ({got})")
    return outs


def as_out_lists(name: str, out: Any, count: int) -> Values:
    outs = (out,) if count == 1 else tuple(out)
    if len(outs) != count or not all(isinstance(each, (list, tuple)) for each in outs):
        wanted = "a list" if count == 1 else f"a tuple of {count} lists"
        raise TypeError(f"{name}: out must be {wanted} of tensors")
    return outs


def require_no_gradient(name: str, args: Values, outs: Values) -> None:
    if outs and requires_grad(args + outs):
        raise RuntimeError(
            f"{name}: out= does not support automatic differentiation, but an argument "
            "requires grad. Leave out= away, or use torch.no_grad()"
        )


def copy_out(name: str, results: Sequence[torch.Tensor], outs: Values) -> Values:
    """`out=` for calls that PyTorch has to see, such as traced ones."""
    as_outs(name, outs, len(results))
    for n, result in enumerate(results):
        require_castable(name, result.dtype, outs[n].dtype)
        found, needed = ((t.layout, t.device, tuple(t.shape)) for t in (outs[n], result))
        if found != needed:
            raise RuntimeError(f"{name}: out is a {found} tensor, but must be a {needed} one")
    return tuple(out.copy_(results[n]) for n, out in enumerate(outs))
