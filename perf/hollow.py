"""Run a step of real size with no GPU: large tensors are allocated, and hardly any is computed."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonops.fused import chunks
from tritonops.simulator.driver import Launcher

from .case import distinct_bytes
from .counts import moves_bytes
from .sample import sampled

LARGE = 2**18  # elements
PRODUCTS = "mm", "attention"


class Hollow(TorchDispatchMode):
    """`bytes` are moved outside matmuls and attention.

    For ATen, that is the size of each op's tensors. For a Triton kernel, it is the simulator's
    count for its first programs, scaled to the grid.
    """

    def __init__(self):
        super().__init__()
        self.bytes, self.launches = 0, {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "torch_nn":  # PyTorch's chunked loss, which is written in Python
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_large = any(x.numel() >= LARGE and x.is_floating_point() for x in tensors)
        if not is_large or not moves_bytes(func):
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            metas = tree_map_only(torch.Tensor, lambda x: like(x, "meta"), (args, kwargs))
            options = {"device": "meta"} if "device" in kwargs else {}
            result = tree_map_only(torch.Tensor, like, func(*metas[0], **metas[1] | options))
        if moves_bytes(func) and not any(word in func.name() for word in PRODUCTS):
            is_fill = any(word in func.name() for word in ("zero", "fill_", "copy_"))
            read = tensors[1:] if is_fill else tensors
            if func is torch.ops.aten.embedding.default:
                read = result  # a row of the table for each token
            self.bytes += distinct_bytes([read, tree_leaves(result)])
        return result

    @contextlib.contextmanager
    def sampling(self):
        def run(launcher, grid, *rest):
            key = launcher, grid, *sorted(size for _, size in rest[1])
            if key not in self.launches:
                done, scale = sampled(launcher, grid, *rest)
                self.launches[key] = round(32 * scale * sum(x.launch_sectors for x in done))
            self.bytes += self.launches[key]

        with mock.patch.object(Launcher, "run", run):
            yield


def like(tensor, device="cpu"):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def as_on_a_gpu():
    """There a product adds to a wider sum by itself, where the CPU must widen its operands."""
    return mock.patch.object(chunks, "add_matmul", lambda *_, **__: None)
