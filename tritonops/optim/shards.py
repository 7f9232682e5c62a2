"""The plain real tensors behind a parameter, its gradient and its state."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# These give each process's optimiser a part of the parameters, as plain tensors.
_SHARDING_OPTIMISERS = {
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
    "deepspeed.runtime.zero": "DeepSpeed's ZeRO",
    "deepspeed.runtime.bf16_optimizer": "DeepSpeed's ZeRO",
    "fairscale.optim.oss": "FairScale's OSS",
}


def require_whole(name: str, params: Sequence[Tensor]) -> None:
    """Refuse to clip where this process has only some gradients, and no DTensor says so."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
    sharders = [
        sharder
        for module, sharder in _SHARDING_OPTIMISERS.items()
        if any(caller.startswith(module) for caller in callers)
    ]
    if any(getattr(param, "_fsdp_flattened", False) for param in params):
        sharders.append("FullyShardedDataParallel")
    if sharders and distributed.get_world_size() > 1:
        raise RuntimeError(
            f"{name}: max_grad_norm needs the norm of all gradients, and {sharders[0]} gives this "
            "process only a part. Leave it None, and clip before the step as that library says"
        )


def is_part(param: Any) -> bool:
    """Whether other processes have the rest of it, or it is several parameters in one."""
    is_cut = hasattr(param, "device_mesh") and not all(x.is_replicate() for x in param.placements)
    return is_cut or getattr(param, "_fsdp_flattened", False)


def local(tensor: Any) -> Tensor:
    """This process's part of a DTensor, and a complex tensor's two parts."""
    own: Tensor = tensor.to_local() if hasattr(tensor, "device_mesh") else tensor
    return torch.view_as_real(own) if own.is_complex() else own


def placed_like(grad: Any, param: Any) -> Any:
    """A gradient that is still a sum over processes is summed."""
    is_alike = not hasattr(grad, "device_mesh") or grad.placements == param.placements
    return grad if is_alike else grad.redistribute(placements=param.placements)


def sharding_of(tensor: Any) -> Any:
    return (tensor.device_mesh, tensor.placements) if hasattr(tensor, "device_mesh") else None


def summed_over_shards(total: Tensor, sharding: Any) -> Tensor:
    if sharding is None:
        return total
    from torch.distributed.tensor import DTensor, Partial

    mesh, placements = sharding
    terms = [each if each.is_replicate() else Partial() for each in placements]
    return DTensor.from_local(total, mesh, terms).full_tensor()
