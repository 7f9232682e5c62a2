"""Users' ops under torch.func and the tracers: their gradients and batching there."""

from collections.abc import Sequence
from typing import Any

import torch

from ...compat.dispatcher import in_transform
from ...dispatch.gradients import Differentiated, gradients_of, save
from ...refusals import NeedsTracing
from ...runtime import torch_state
from ...runtime.plan import Values
from ...runtime.torch_state import requires_grad
from . import custom_op
from .planner import UserFunction


def as_tracers_need(user: UserFunction, args: Values, options: Values) -> Any:
    """What stands in for a reference, which a user's function lacks."""
    if requires_grad(args) and not options[0]:
        user.require_backward()
    if in_transform() and not torch.compiler.is_compiling():
        return _Transformable.apply(user.op, options, *args)
    if not torch.compiler.is_compiling() and not torch_state.is_in_fused_function():
        refusal: Any = user.op.find(args, options, False)
        if refusal.kind is not NeedsTracing and not any(getattr(x, "is_meta", False) for x in args):
            raise custom_op.refuse(user, args, refusal)
    results = custom_op.traced(user, args, options[0])
    return results if len(results) > 1 else results[0]


class _Transformable(Differentiated):
    """The form that torch.func needs. It takes three times as long to call."""

    @staticmethod
    def forward(op: Any, options: Values, *args: Any) -> Any:  # type: ignore[override]
        return op.untracked(args, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Any) -> None:
        save(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def vmap(info: Any, dims: Any, op: Any, options: Values, *args: Any) -> Any:
        return op(_batch_first(op.derivative.user, args, dims[2:]), options), 0


def _setup_traced(ctx: Any, inputs: Values, output: Any) -> None:
    key, wanted, *lists = inputs
    user, args = custom_op.function_of(key, wanted), custom_op.arguments(*lists)
    ctx.needs = [getattr(arg, "requires_grad", False) for arg in args]
    save(ctx, user.op, (), args, output)


def _backward_traced(ctx: Any, grads: list[torch.Tensor]) -> Values:
    every = zip(gradients_of(ctx, tuple(grads), ctx.needs), ctx.kept, strict=True)
    of_tensors = [gradient for gradient, kept in every if kept is ...]
    # PyTorch takes an empty list for one of tensors, and wants a list of gradients for it.
    nothing: list[Any] = [[] if needs == [] else None for needs in ctx.needs_input_grad]
    return *nothing[:3], of_tensors, *nothing[4:]


def _batch_first(user: UserFunction, args: Values, dims: Sequence[int | None]) -> Values:
    """Arguments under vmap, as ordinary ones that broadcast with the batch in front."""
    pairs = list(zip(args, dims, strict=True))
    members = [
        arg if dim is None else arg.new_empty(arg.shape[:dim] + arg.shape[dim + 1 :], device="meta")
        for arg, dim in pairs
    ]
    common = user.common_dtype(custom_op.guards(user, members))
    rank = max(getattr(member, "ndim", 0) for member in members)

    def align(tensor: torch.Tensor, dim: int) -> torch.Tensor:
        if tensor.ndim == 1:
            tensor = tensor.to(common)  # its members are 0-dim, and weak in promotion
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.ndim))]

    return tuple(arg if dim is None else align(arg, dim) for arg, dim in pairs)


def _vmap_traced(info: Any, dims: Any, key: str, wanted: list[int], kinds: str, *lists: Any) -> Any:
    user, tensor_dims = custom_op.function_of(key, wanted), iter(dims[3])
    dims = [next(tensor_dims) if kind == "t" else None for kind in kinds]
    args = _batch_first(user, custom_op.arguments(kinds, *lists), dims)
    return list(custom_op.traced(user, args, tuple(wanted))), 0


custom_op.elementwise.register_autograd(_backward_traced, setup_context=_setup_traced)
custom_op.elementwise.register_vmap(_vmap_traced)
