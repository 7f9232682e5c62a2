"""The plain real tensors behind a parameter, its gradient and its state."""

from typing import Any

import torch
from torch import Tensor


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
