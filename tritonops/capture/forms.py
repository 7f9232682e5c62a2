"""Functions that take an ATen op's place in a graph, where the op itself will not do."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..compat.dispatcher import OpOverload, schema_of
from ..compiler.passes import randomness
from ..compiler.passes.decompositions import RESTATED
from ..compiler.passes.log import Decomposing
from .operation import Operation, TensorArgument

aten = torch.ops.aten
Function = Callable[..., object]


@dataclass(frozen=True)
class OnCopy:
    """An in-place op works on a copy. The plan of its region decides where the result goes."""

    function: Function

    def __call__(self, target: Tensor, /, *args: object, **kwargs: object) -> object:
        return self.function(target.clone(), *args, **kwargs)


def without_writes(op: OpOverload, function: Function) -> Function:
    return OnCopy(function) if schema_of(op).is_mutable else function


def for_tracing(operation: Operation, tensor_count: int, is_random: bool) -> Operation:
    """The form that kernels are made from. A random op takes two more tensors, as its key."""
    op = operation.op
    function: Function = randomness.dropout if op is aten.dropout.default else op
    function = without_writes(op, RESTATED.get(op, function))
    if not is_random:
        return replace(operation, function=function)
    keys = {
        "device_key": TensorArgument(tensor_count),
        "host_key": TensorArgument(tensor_count + 1),
    }
    arguments = (*operation.arguments, *keys.items())
    return replace(operation, function=WithRandomKey(function), arguments=arguments)


@dataclass(frozen=True)
class WithRandomKey:
    """The key is taken from PyTorch's generator at the call, so backward finds the same numbers."""

    function: Function

    def __call__(
        self,
        /,
        *args: object,
        device_key: Tensor,
        host_key: Tensor,
        first_row: Tensor | None = None,
        **kwargs: object,
    ) -> object:
        key = device_key + host_key
        with randomness.keyed_by(key, first_row), Decomposing(randomness.DECOMPOSITIONS):
            return self.function(*args, **kwargs)


def continuing(operation: Operation, tensor_count: int) -> Operation:
    """A random op on some rows of a tensor, which gives them the numbers that they have in it.

    It takes one more tensor: the number of the first of those rows.
    """
    arguments = (*operation.arguments, ("first_row", TensorArgument(tensor_count)))
    return replace(operation, arguments=arguments)


def _power(x: Tensor, exponent: float) -> Tensor:
    if not x.is_floating_point():
        return x**exponent
    return x ** torch.scalar_tensor(exponent, dtype=x.dtype, device=x.device)


def _cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    dim = min(x.ndim - 1, 1)
    wide = torch.promote_types(x.dtype, torch.float32)
    share = torch.scalar_tensor(smoothing, dtype=wide, device=x.device)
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


# PyTorch does arithmetic on these ops' last float, so their traces would hold for one value only.
FOR_ANY_FLOAT: dict[Function, Function] = {
    aten.pow.Tensor_Scalar: _power,
    aten.cross_entropy_loss.default: _cross_entropy,
}
