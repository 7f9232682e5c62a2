"""Tensors, modules and streams."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

has_storage = torch._C._has_storage
is_functional = torch._is_functional_tensor
storage_of: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
swap_contents = torch._C._swap_tensor_impl
foreach_add_ = torch._foreach_add_
assert_on_device = torch._assert_async

REPLICATE = "_replicate_for_data_parallel"  # the method by which `nn.DataParallel` copies a module


def version_of(tensor: Tensor) -> int:
    return tensor._version


def holder_count(tensor: Tensor) -> int:
    """In C++, for which all of Python counts as one."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def with_base_replaced(tensor: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """If it is a view of `old`, the same view of `new`."""
    return tensor._view_func(new) if tensor._base is old else tensor  # type: ignore[attr-defined]


def replica_of(module: nn.Module) -> nn.Module:
    return type(module)._replicate_for_data_parallel(module)  # type: ignore[no-any-return]


def current_stream_handle() -> int | None:
    """None, and CUDA is not started, if nothing has used it yet."""
    if not torch.cuda._initialized:
        return None
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
