"""The norm of all gradients, with no wait for the device."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from ..compiler.ir.scalar_function import ScalarFunction
from ..compiler.schedule.builder import PLAIN_TENSORS, PlanBuilder
from ..compiler.schedule.lists import plan_partial_sums
from ..dispatch.foreach import ListOp
from ..frontend.fuse import fuse
from ..ops.publish import foreaches
from ..runtime.plan import Plan, Values
from . import shards


@triton.jit
def _square(x):  # type: ignore[no-untyped-def]
    return x * x


_SQUARE = ScalarFunction(_square)


def _plan(builder: PlanBuilder) -> Plan:
    views = [builder.tensor(n, "gradient") for n in range(len(builder.values))]
    return plan_partial_sums(builder, _SQUARE, views)


def _by_pytorch(values: Values, _: Values) -> Tensor:
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in values[0])
    return torch.stack([(x.coalesce().values() if x.is_sparse else x).square().sum() for x in wide])


_partial_squares = ListOp("clip_grad_norm_", _plan, _by_pytorch)
_root_of_sum = fuse(lambda terms: terms.sum().sqrt())


def norm_of(params: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
    """The 2-norm of all the gradients, in float32 at least, and the same in every process."""
    groups: dict[tuple[torch.device, object], list[Tensor]] = {}
    for param, grad in zip(params, grads, strict=True):
        if type(grad) in PLAIN_TENSORS and not grad.is_complex():
            groups.setdefault((grad.device, None), []).append(grad)
        else:
            key = grad.device, shards.sharding_of(param)
            groups.setdefault(key, []).append(shards.local(shards.placed_like(grad, param)))
    parts = [(_partial_squares((own,)), sharding) for (_, sharding), own in groups.items()]
    if len(parts) == 1 and parts[0][1] is None:
        return _root_of_sum(parts[0][0])  # type: ignore[no-any-return]
    totals = [shards.summed_over_shards(terms.sum(), sharding) for terms, sharding in parts]
    return _root_of_sum(torch.stack([x.to(grads[0].device) for x in totals]))  # type: ignore[no-any-return]


def scale_of(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


_fused_scale_of = fuse(scale_of)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, to which it leaves other norms than the 2-norm."""
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    params = [param for param in given if param.grad is not None]
    grads: Any = [param.grad for param in params]
    if float(norm_type) != 2 or not params:
        return torch.nn.utils.clip_grad_norm_(
            params, max_norm, norm_type, error_if_nonfinite, foreach
        )
    norm = norm_of(params, grads)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"clip_grad_norm_: the gradients' norm is non-finite: {norm.item()}")
    scale, groups = _fused_scale_of(norm, float(max_norm)), dict[torch.device, list[Tensor]]()
    for grad in grads:
        groups.setdefault(grad.device, []).append(shards.local(grad))
    for device, own in groups.items():
        foreaches["mul_"]((own, scale.to(device)), ())
    dtypes = {grad.dtype for grad in grads}
    return norm.to(dtypes.pop().to_real()) if len(dtypes) == 1 else norm
