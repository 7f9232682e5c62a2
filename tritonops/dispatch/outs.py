"""`out=`, where no plan takes it."""

from collections.abc import Sequence
from typing import Any

import torch

from ..compiler.ir.promotion import require_castable
from ..runtime.plan import Values
from ..runtime.torch_state import requires_grad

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


def copy_out(name: str, results: Any, outs: Values) -> Any:
    """`out=` for calls that PyTorch has to see, such as traced ones."""
    each = (results,) if isinstance(results, torch.Tensor) else results
    as_outs(name, outs, len(each))
    for n, result in enumerate(each):
        require_castable(name, result.dtype, outs[n].dtype)
        shape = outs[n].shape if outs[n].numel() else result.shape  # an empty one is resized
        given = outs[n].layout, outs[n].device, tuple(shape)
        if given != (needed := (result.layout, result.device, tuple(result.shape))):
            raise RuntimeError(f"{name}: out is a {given} tensor, but must be a {needed} one")
    for n, result in enumerate(each):
        (outs[n] if outs[n].shape == result.shape else outs[n].resize_(result.shape)).copy_(result)
    return outs[0] if each is not results else outs
