"""What both runs must start from: the random state, and that of models and optimisers."""

import contextlib
import functools
import importlib.util
import random
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...runtime.torch_state import unobserved

_STATEFUL = nn.Module, Optimizer, LRScheduler, torch.GradScaler


class Snapshot:
    """Puts modules, optimisers, schedulers and scalers back as they were, in the same objects.

    Tensors are copied to the host, so that they add nothing to a GPU's peak.
    """

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # it holds each object, so no id is used again
        self._restorers: list[Callable[[], None]] = []

    def add(self, value: object, keeps_gradients: bool = True) -> None:
        """With all that its attributes and containers lead to, unless that was added before."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        inner: list[object] = []
        if isinstance(value, Tensor):
            gradient = value.grad if value.is_leaf and keeps_gradients else None
            self._add_tensor(value, gradient)
            inner = [gradient]
        elif isinstance(value, _STATEFUL):
            inner = [vars(value)]
        elif isinstance(value, dict) and type(value) in (dict, OrderedDict, defaultdict):
            self._restorers.append(functools.partial(_refill_dict, value, dict(value)))
            inner = list(value.values())
        elif isinstance(value, list | tuple):
            inner = list(value)
            if isinstance(value, list):
                self._restorers.append(functools.partial(_refill_list, value, inner))
        for item in inner:
            self.add(item, keeps_gradients)

    def _add_tensor(self, tensor: Tensor, gradient: Tensor | None) -> None:
        if tensor.is_meta or not tensor.is_leaf:
            return
        with unobserved(hides_modes=False):
            copy = tensor.detach().to("cpu", copy=True)
        layout = tensor.device, tensor.dtype, tensor.shape
        requires_grad = tensor.requires_grad

        def restore() -> None:
            # Through `data`, so that a graph from before the comparison can still go backward.
            with unobserved(hides_modes=False), torch.inference_mode(tensor.is_inference()):
                if (tensor.device, tensor.dtype, tensor.shape) != layout:
                    tensor.data = copy.to(layout[0], copy=True)
                elif tensor.layout != torch.strided:
                    tensor.detach().copy_(copy)
                else:
                    _write(tensor.data, copy)
                tensor.requires_grad_(requires_grad)
                tensor.grad = gradient

        self._restorers.append(restore)

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


def _write(target: Tensor, values: Tensor) -> None:
    """PyTorch refuses to write an expanded tensor, such as a buffer of position ids."""
    for dim, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[dim] > 1:
            target = target.narrow(dim, 0, 1)
            values = values.narrow(dim, 0, 1)
    target.copy_(values)


def _refill_dict(target: dict[object, object], items: dict[object, object]) -> None:
    target.clear()
    target.update(items)


def _refill_list(target: list[object], items: list[object]) -> None:
    target[:] = items


def _numpy_random() -> ModuleType | None:
    """The package does not need NumPy."""
    return importlib.import_module("numpy.random") if importlib.util.find_spec("numpy") else None


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def seed_all(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy_random := _numpy_random():
        numpy_random.seed(seed)


@contextlib.contextmanager
def random_state_restored() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy_random := _numpy_random():
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        stack.enter_context(torch.random.fork_rng(_gpus_in_use(), device_type="cuda"))
        yield


def random_checksum(device: torch.device) -> int:
    """Of PyTorch's generator for a device."""
    with unobserved():
        is_gpu = device.type == "cuda"
        state = torch.cuda.get_rng_state(device) if is_gpu else torch.get_rng_state()
        return zlib.crc32(bytes(state.tolist()))
