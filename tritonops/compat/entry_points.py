"""The functions by which Python reaches a tensor's memory or the device, unseen by C++ hooks.

Each is an owner and an attribute's name. Some versions of PyTorch lack some of them.
"""

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage

Entry = tuple[object, str]
_GRAPHS = [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]

TENSOR_EXPORTS: list[Entry] = [
    (torch._C, "_to_dlpack"),  # which `__dlpack__` calls, as it does the next
    (torch._C, "_to_dlpack_versioned"),
    (torch.utils.dlpack, "to_dlpack"),
    (torch, "to_dlpack"),
    (Tensor, "__cuda_array_interface__"),
]
STORAGE_EXPORTS: list[Entry] = [(UntypedStorage, "_share_cuda_")]
# The first frees memory, unseen by a write hook. The others read a storage's allocator or deleter.
STORAGE_RELEASES: list[Entry] = [
    (UntypedStorage, name) for name in ("resize_", "new", "_share_fd_cpu_", "_share_filename_cpu_")
]
# By this `torch.utils.swap_tensors` makes sure that nothing else refers to a tensor.
REFERENCE_COUNTS: list[Entry] = [(Tensor, "_use_count")]
CAPTURE_BEGINNINGS: list[Entry] = [(graph, "capture_begin") for graph in _GRAPHS]
REPLAYS: list[Entry] = [(graph, "replay") for graph in _GRAPHS]
# The GPU trace reports no query and no capture. It does report an event, but afterwards, and an
# external event that a capture has recorded cannot be recorded again.
BARRIERS: list[Entry] = [(torch.cuda.Event, "record"), (torch.cuda.Stream, "query")]
BARRIERS += [(graph, name) for graph in _GRAPHS for name in ("capture_end", "capture_end_pre")]
