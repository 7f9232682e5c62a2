"""Gradients and batching for users' functions."""

from collections.abc import Sequence
from typing import Any

import torch

from . import custom_op
from .cache import Refusal
from .call import NeedsTracing
from .context import in_forward_mode, in_transform, is_recording, requires_grad
from .plan import Values
from .user_function import Backward, UserFunction, Wanted


def compute(user: UserFunction, args: Values, wanted: Wanted = ()) -> Values:
    """New results, by whichever route keeps their gradients."""
    if requires_grad(args) and not wanted:
        _backward_of(user)
    if torch.compiler.is_compiling() or is_recording():
        return custom_op.call(user, args, wanted)
    if in_transform():
        return _Transformable.apply(user, wanted, *args)  # type: ignore[no-any-return]
    if requires_grad(args) or in_forward_mode():
        return _Differentiable.apply(user, wanted, *args)  # type: ignore[no-any-return]
    return _compute_untracked(user, args, wanted)


def _compute_untracked(user: UserFunction, args: Values, wanted: Wanted) -> Values:
    results = custom_op.launch(user, args, wanted)
    if not isinstance(results, Refusal):
        return results
    if results.kind is NeedsTracing or any(getattr(arg, "is_meta", False) for arg in args):
        return custom_op.call(user, args, wanted)
    raise custom_op.refuse(user, args, results)


def _backward_of(user: UserFunction) -> Backward:
    if user.backward is None:
        raise RuntimeError(
            f"{user.name}: an input requires grad, but the op has no derivative. "
            "Give it one with elementwise(backward=...), or use torch.no_grad()"
        )
    return user.backward


def _save(ctx: Any, user: UserFunction, wanted: Sequence[int], args: Values) -> None:
    ctx.user, ctx.is_second_order = user, bool(wanted)
    ctx.numbers = {n: arg for n, arg in enumerate(args) if not isinstance(arg, torch.Tensor)}
    ctx.needed = [n for n, arg in enumerate(args) if getattr(arg, "requires_grad", False)]
    ctx.arity = len(args)
    ctx.save_for_backward(*(arg for arg in args if isinstance(arg, torch.Tensor)))


def _gradients(ctx: Any, grads: Sequence[torch.Tensor], needed: Sequence[int]) -> list[Any]:
    """A gradient or None for each argument."""
    if ctx.is_second_order:
        raise RuntimeError(
            f"{ctx.user.name}: backward= is first-order, so double backward is not possible"
        )
    backward, saved = _backward_of(ctx.user), iter(ctx.saved_tensors)
    args = tuple(ctx.numbers[n] if n in ctx.numbers else next(saved) for n in range(ctx.arity))
    wanted = tuple(n for n in needed if n in backward.differentiable)
    full = dict(
        zip(wanted, compute(backward, (*grads, *args), wanted) if wanted else (), strict=True)
    )
    return [
        full[n].sum_to_size(arg.shape).to(arg.device, arg.dtype) if n in full else None
        for n, arg in enumerate(args)
    ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, user: UserFunction, wanted: Wanted, *args: Any) -> Values:
        _save(ctx, user, wanted, args)
        return _compute_untracked(user, args, wanted)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Values:
        needed = [n for n, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        return None, None, *_gradients(ctx, grads, needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(f"{ctx.user.name}: a user's op has no forward-mode derivative")


class _Transformable(_Differentiable):
    """The form that torch.func needs. It takes three times as long to call."""

    @staticmethod
    def forward(user: UserFunction, wanted: Wanted, *args: Any) -> Values:  # type: ignore[override]
        return _compute_untracked(user, args, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Any) -> None:
        _save(ctx, inputs[0], inputs[1], inputs[2:])

    @staticmethod
    def vmap(info: Any, dims: Any, user: UserFunction, wanted: Wanted, *args: Any) -> Any:
        return compute(user, _batch_first(user, args, dims[2:]), wanted), 0


def _setup_traced(ctx: Any, inputs: Values, output: Any) -> None:
    key, wanted, *lists = inputs
    _save(ctx, custom_op.forward_of(key), wanted, custom_op.arguments(*lists))


def _backward_traced(ctx: Any, grads: list[torch.Tensor]) -> Values:
    every = _gradients(ctx, grads, ctx.needed)
    of_tensors = [gradient for n, gradient in enumerate(every) if n not in ctx.numbers]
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
    common = user.common_dtype(custom_op.facts(user, members))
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
    return list(custom_op.call(user, args, tuple(wanted))), 0


custom_op.elementwise.register_autograd(_backward_traced, setup_context=_setup_traced)
custom_op.elementwise.register_vmap(_vmap_traced)
