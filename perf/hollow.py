"""Run a step of real size with no GPU: large tensors are allocated, and hardly any is computed."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonops import fuse_under
from tritonops.fusion.chunks import weight_sum as sums
from tritonops.simulator.arguments import flatten
from tritonops.simulator.driver import Launcher
from tritonops.simulator.limits import sampled

from .case import distinct_bytes
from .counts import moves_bytes

LARGE = 2**18  # elements
PRODUCTS = "mm", "attention", "convolution"


@fuse_under
class Hollow(TorchDispatchMode):
    """`bytes` are moved outside matmuls, convolutions and attention, or are a matmul's addend.

    For ATen, that is the size of each op's tensors. For a Triton kernel, it is the simulator's
    count for its first programs, scaled to the grid. Matmuls that have `classes` among their sizes
    or strides are the head's, and all that they move is in `head_bytes`. `products` counts the
    multiplications of the other matmuls.
    """

    def __init__(self, classes=None):
        super().__init__()
        self.classes = range(classes, classes + 64) if classes else ()  # rows may be padded
        self.launches = {}
        self.bytes = self.head_bytes = self.head_products = self.products = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not {*types} <= {torch.Tensor, torch.nn.Parameter}:  # what it is made of is counted
            return NotImplemented
        if func.namespace == "torch_nn":  # PyTorch's chunked loss, which is written in Python
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_large = any(x.numel() >= LARGE and x.is_floating_point() for x in tensors)
        if func.namespace == "bitsandbytes":
            return self.quantised(func, args, kwargs)
        if not is_large or not moves_bytes(func) or func is torch.ops.aten.index.Tensor:
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            metas = tree_map_only(torch.Tensor, lambda x: like(x, "meta"), (args, kwargs))
            options = {"device": "meta"} if "device" in kwargs else {}
            result = tree_map_only(torch.Tensor, like, func(*metas[0], **metas[1] | options))
            if "convolution" in func.name():
                result = in_image_format(result, tensors)
        if (name := func.overloadpacket.__name__) in ("mm", "addmm", "addmm_"):
            *addend, a, b = args[: 2 if name == "mm" else 3]
            self.count_matmul(a, b, result, addend if kwargs.get("beta", 1) else [])
        elif name == "convolution_backward":  # whose bias takes a sum of its own on a GPU
            self.bytes += args[0].nbytes * args[-1][2]
        elif moves_bytes(func) and not any(word in func.name() for word in PRODUCTS):
            is_fill = any(word in func.name() for word in ("zero", "fill_", "copy_"))
            read = tensors[1:] if is_fill else tensors
            if func is torch.ops.aten.embedding.default:
                read = result  # a row of the table for each token
            self.bytes += distinct_bytes([read, tree_leaves(result)])
        return result

    def quantised(self, func, args, kwargs):
        """For many rows, bitsandbytes' CUDA matmul dequantises the whole weight first."""
        metas = tree_map_only(torch.Tensor, lambda x: like(x, "meta"), (args, kwargs))
        result = tree_map_only(torch.Tensor, like, func(*metas[0], **metas[1]))
        if func.overloadpacket.__name__ == "gemm_4bit":
            x, _, shape = args[:3]
            self.count_matmul(x, x.new_empty(shape).T, result, [])
        return result

    def count_matmul(self, a, b, result, addend):
        added = sum(x.nbytes for x in addend if x.ndim > 1)
        if any(n in self.classes for n in (*a.shape, *b.shape, *a.stride())):
            self.head_bytes += a.nbytes + b.nbytes + result.nbytes + added
            self.head_products += a.numel() * b.shape[1]
        else:
            self.bytes += added
            self.products += a.numel() * b.shape[1]

    def add_matmul(self, total, a, b, beta=1):
        self.count_matmul(a, b, total, [total] * beta)

    @contextlib.contextmanager
    def as_on_a_gpu(self):
        """There a product adds to a wider sum by itself, where the CPU must widen its operands."""
        with mock.patch.object(sums, "add_matmul", self.add_matmul), self:
            yield

    @contextlib.contextmanager
    def sampling(self):
        def run(launcher, grid, *rest):
            key = launch_key(launcher, grid, *rest[:2])
            is_whole = may_make_indices(launcher, rest[1])
            if key not in self.launches or is_whole:
                done, scale = sampled(launcher, grid, *rest, is_whole=is_whole)
                sectors = done.loads.launch_sectors + done.stores.launch_sectors
                self.launches[key] = round(32 * scale * sectors)
            self.bytes += self.launches[key]

        with mock.patch.object(Launcher, "run", run):
            yield


def launch_key(launcher, grid, arguments, memory):
    """Launches that share it do the same work, at other addresses."""
    types = (type_ for type_, _ in flatten(launcher.types, launcher.types))
    words = zip(types, memoryview(arguments).cast("q"), strict=False)
    sizes = (word for type_, word in words if type_.startswith("i"))
    return launcher, grid, *sizes, *sorted(size for _, size in memory)


def may_make_indices(launcher, memory):
    """Such a launch runs whole, since others may need them."""
    has_integers = any(str(type_).startswith(("*i", "*u")) for type_ in launcher.types)
    return has_integers and all(size < 2**21 for _, size in memory)


def like(tensor, device="cpu"):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def in_image_format(results, operands):
    """As cuDNN's are, and those on the meta device are not."""
    if all(x.ndim != 4 or x.is_contiguous() or x.stride(1) != 1 for x in operands[:3]):
        return results
    last = {"memory_format": torch.channels_last}
    return tree_map_only(
        torch.Tensor, lambda x: torch.empty_like(x, **last) if x.ndim == 4 else x, results
    )
