"""What stands for an ATen op on a tape, where the op itself will not do."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..compat.dispatcher import OpOverload
from ..compiler.passes import randomness
from ..compiler.passes.decompositions import RESTATED
from ..compiler.passes.log import Decomposing
from ..compiler.passes.tape import Argument

aten = torch.ops.aten
Function = Callable[..., Any]


@functools.cache
def form_of(op: OpOverload, writes: bool, draws: bool, is_traced: bool) -> Function:
    """If it is not to be traced, only its results' layouts and its errors matter."""
    function: Function = randomness.dropout if draws and op is aten.dropout.default else op
    function = RESTATED.get(op, function) if is_traced else function
    function = _on_a_copy(function) if writes else function
    return _keyed(function) if draws else function


def updated_by(op: OpOverload, arguments: Mapping[str, Argument]) -> tuple[str, ...]:
    """The names of those that a call writes, though its schema does not say so."""
    is_training = (None, True) in (arguments.get("training"), arguments.get("use_input_stats"))
    has_statistics = op in (aten.batch_norm.default, aten.instance_norm.default)
    return ("running_mean", "running_var") if is_training and has_statistics else ()


def _on_a_copy(function: Function) -> Function:
    return lambda target, *args, **kwargs: function(target.clone(), *args, **kwargs)


def _keyed(function: Function) -> Function:
    """A random op as a function of a key's two terms, which are drawn when the call is recorded."""

    def keyed(on_device: Tensor, on_host: Tensor, *args: object, **kwargs: object) -> object:
        with randomness.drawing_from(on_device + on_host), Decomposing(randomness.DECOMPOSITIONS):
            return function(*args, **kwargs)

    return keyed


def _power(x: Tensor, exponent: float) -> Tensor:
    if not x.is_floating_point():
        return x**exponent
    return x ** torch.scalar_tensor(exponent, dtype=x.dtype, device=x.device)


def _cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    dim = min(x.ndim - 1, 1)
    share = torch.scalar_tensor(
        smoothing, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device
    )
    if target.is_floating_point():
        smoothed = target * (1 - share) + share / x.shape[dim]
        return aten.cross_entropy_loss(x, smoothed, weight, reduction, ignored)  # type: ignore[no-any-return]
    logs, is_counted = x.log_softmax(dim), target.long() != ignored
    weighted = logs if weight is None else logs * weight.view(-1, *[1] * (x.ndim - 1 - dim))
    spread = torch.where(is_counted & (share > 0), -weighted.sum(dim), 0)
    spread = spread.sum() if reduction else spread
    if reduction == 1:
        counts = is_counted if weight is None else weight[target.long() * is_counted] * is_counted
        spread = spread / counts.sum()
    picked: Tensor = aten.nll_loss_nd(logs, target, weight, reduction, ignored)
    return ((1 - share) * picked + share / x.shape[dim] * spread).to(picked.dtype)


# PyTorch computes with these ops' floats itself, so that a trace would hold for one value alone.
FOR_ANY_FLOAT: dict[Function, Function] = {
    aten.pow.Tensor_Scalar: _power,
    aten.cross_entropy_loss.default: _cross_entropy,
}
