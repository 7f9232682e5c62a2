"""Check `out=` arguments, and fill them for a call that has no plan."""

from collections.abc import Sequence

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


def as_out_lists(name: str, out: Sequence[object], count: int) -> Values:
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


def copy_out(
    name: str, results: torch.Tensor | Sequence[torch.Tensor], outs: tuple[torch.Tensor, ...]
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """`out=` for a call that PyTorch made. All is checked before anything is written."""
    each = (results,) if isinstance(results, torch.Tensor) else results
    as_outs(name, outs, len(each))
    for result, out in zip(each, outs, strict=True):
        require_castable(name, result.dtype, out.dtype)
        shape = out.shape if out.numel() else result.shape  # an empty one is resized
        given = out.layout, out.device, tuple(shape)
        needed = result.layout, result.device, tuple(result.shape)
        if given != needed:
            raise RuntimeError(f"{name}: out is a {given} tensor, but must be a {needed} one")
    for result, out in zip(each, outs, strict=True):
        if out.shape != result.shape:
            out.resize_(result.shape)
        out.copy_(result)
    return outs[0] if isinstance(results, torch.Tensor) else outs
