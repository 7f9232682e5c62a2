"""Tensors and modules."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

has_storage = torch._C._has_storage
materialise = has_storage  # the cheapest question that makes a lazy tensor compute itself
is_functional = torch._is_functional_tensor
storage_of: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
foreach_add_ = torch._foreach_add_
assert_on_device = torch._assert_async
suggest_memory_format = torch._prims_common.suggest_memory_format

REPLICATE = "_replicate_for_data_parallel"  # the method by which `nn.DataParallel` copies a module


def replica_of(module: nn.Module) -> nn.Module:
    return type(module)._replicate_for_data_parallel(module)  # type: ignore[no-any-return]


def with_own_children(module: nn.Module) -> nn.Module:
    module._modules = dict(module._modules)
    return module


def version_of(tensor: Tensor) -> int:
    """How often it has been written. An inference tensor does not count."""
    return 0 if tensor.is_inference() else tensor._version
