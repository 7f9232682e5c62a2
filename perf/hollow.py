"""Run a step of real size with no GPU: large tensors are allocated, and hardly any is computed."""

import contextlib
import re
from collections import Counter, defaultdict
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonops import fuse_under
from tritonops.fusion.chunks import weight_sum as sums
from tritonops.simulator.arguments import flatten
from tritonops.simulator.driver import Launcher
from tritonops.simulator.gpus import GPUS
from tritonops.simulator.limits import limits_of

from .case import distinct_bytes
from .counts import moves_bytes

LARGE = 2**18  # elements
LONGEST_CACHED_ROW = 2**15  # of which an H100's cache holds one for each program in flight
PRODUCTS = "mm", "attention", "convolution"


@fuse_under
class Hollow(TorchDispatchMode):
    """`bytes` are moved outside matmuls, convolutions and attention, or are a matmul's addend.

    Those are the bytes that get past the cache. For a Triton kernel, the simulator counts them for
    a sample of its programs. For ATen, they are the size of each op's tensors, and of those that
    its CUDA kernels read again. Matmuls that have `classes` among their sizes or strides are the
    head's, and all that they move is in `head_bytes`. `products` counts the multiplications of the
    other matmuls. `launches` has the limits of each Triton launch, and `by_size` has them by
    `size_class`.
    """

    def __init__(self, classes=None):
        super().__init__()
        # Rows may be padded, and the last few classes may have a matmul of their own.
        self.classes = range(classes // 8 * 8, classes + 64) if classes else ()
        self.known = {}  # the limits of each launch, by its key
        self.start_again()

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
            self.count(name, args[0].nbytes * args[-1][2])
        elif moves_bytes(func) and not any(word in func.name() for word in PRODUCTS):
            is_fill = any(word in func.name() for word in ("zero", "fill_", "copy_"))
            read = tensors[1:] if is_fill else tensors
            if func is torch.ops.aten.embedding.default:
                read = result  # a row of the table for each token
            again = read_again(name, args)
            self.count(name, distinct_bytes([read, again, tree_leaves(result)]))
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
        if any(n in self.classes for n in (*a.shape, *b.shape, *a.stride(), *result.stride())):
            self.head_bytes += a.nbytes + b.nbytes + result.nbytes + added
            self.head_products += a.numel() * b.shape[1]
        else:
            self.count("addmm", added)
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
        gpu = GPUS[triton.runtime.driver.active.name]

        def run(launcher, grid, arguments, memory, find_more):
            key = launch_key(launcher, grid, arguments, memory)
            is_whole = may_make_indices(launcher, memory)
            if key not in self.known or is_whole:
                self.known[key] = limits_of(
                    launcher, gpu, grid, arguments, memory, find_more, is_whole
                )
            self.launches.append(self.known[key])
            self.count(self.known[key].name, round(self.known[key].bytes))
            self.by_size[size_class(launcher, arguments, memory)].append(self.known[key])

        with mock.patch.object(Launcher, "run", run):
            yield

    def count(self, name, size):
        self.by_name[name] += size

    @property
    def bytes(self):
        return self.by_name.total()

    def start_again(self):
        self.by_name, self.launches, self.by_size = Counter(), [], defaultdict(list)
        self.head_bytes = self.head_products = self.products = 0


def read_again(name, args):
    """The tensors of an ATen op that a GPU takes two passes over, and has no room to keep."""
    if "batch_norm" in name or "group_norm" in name:  # statistics, and then each element
        return args[: 2 if "backward" in name else 1]
    if name == "native_layer_norm_backward":  # the weight's gradient has a kernel of its own
        return args[:2]
    is_long_softmax = "softmax" in name and args[0].shape[-1] > LONGEST_CACHED_ROW
    return args[:1] if is_long_softmax else []


def launch_key(launcher, grid, arguments, memory):
    """Launches that share it do the same work, at other addresses."""
    types = (type_ for type_, _ in flatten(launcher.types, launcher.types))
    words = zip(types, memoryview(arguments).cast("q"), strict=False)
    sizes = (word for type_, word in words if type_.startswith("i"))
    return launcher, grid, *sizes, *sorted(size for _, size in memory)


def size_class(launcher, arguments, memory):
    """The pass that a launch is in, and the number of elements in its largest tensor.

    Two compilers cut a step into different kernels, so they are compared class by class.
    """
    types = (type_ for type_, _ in flatten(launcher.types, launcher.types))
    words = zip(types, memoryview(arguments).cast("Q"), strict=False)
    counts = [
        size // max(int(re.search(r"\d+", type_)[0]) // 8, 1)
        for type_, address in words
        if type_.startswith("*")
        for start, size in memory
        if start <= address < start + size
    ]
    is_backward = torch._C._current_graph_task_id() != -1
    return f"{'backward' if is_backward else 'forward'} {max(counts, default=0)}"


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
