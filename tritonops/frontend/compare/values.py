"""Takes the fingerprints of one step: its inputs, its results and its gradients."""

import functools
from collections import Counter
from collections.abc import Iterator, Set

import torch
from torch import Tensor, nn

from ...compat.tensors import version_of
from ...runtime.native.module import extension
from ...runtime.torch_state import unobserved
from .fingerprint import fingerprint_of, named_tensors
from .models import KnownModels
from .record import Fingerprints, ModulePoint, StepRecord

MOST_CALLS = 32  # of one module in a step, that are read. Generation makes thousands
INPUT_GRADIENT = "gradient of input"
_BITS = {
    torch.float64: torch.int64,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.RNNBase  # cuDNN's


class StepReader:
    """Unless it watches modules, it reads nothing that is lazy, so the same calls fuse."""

    def __init__(self, known: KnownModels, formats: set[str], watches_modules: bool) -> None:
        self.record = StepRecord()
        self.watches_modules = watches_modules
        self._known = known
        self._formats = formats
        self._calls = Counter[str]()
        self._unread: dict[str, tuple[Tensor, int]] = {}  # lazy results, with their versions

    @property
    def has_gradients(self) -> bool:
        return bool(self.record.gradients)

    def read_weights(self, model: nn.Module) -> None:
        for name, weight in model.named_parameters(self._known.name_of(model) or ""):
            self._read(self.record.weights, name, weight)
            self._note_format(weight.dtype)
        if any(weight.is_cuda for weight in model.parameters()):
            has_cudnn = any(isinstance(module, _CONVOLUTIONS) for module in model.modules())
            if has_cudnn and torch.backends.cudnn.conv.fp32_precision == "tf32":  # type: ignore[attr-defined]
                self._formats.add("tf32")
            if torch.backends.cuda.matmul.fp32_precision == "tf32":
                self._formats.add("tf32")

    def read_inputs(self, args: object, kwargs: object) -> None:
        for name, tensor in (*named_tensors("args", args), *named_tensors("kwargs", kwargs)):
            if not _is_deferred(tensor):
                self._read(self.record.inputs, name, tensor)

    def read_result(self, source: str, result: object) -> None:
        self._calls[source] += 1
        count = self._calls[source]
        if count > MOST_CALLS:
            return
        # Only the last call's are kept, since each would hold its memory once it is computed.
        self._unread = {k: v for k, v in self._unread.items() if not k.startswith(source)}
        suffix = f" (call {count})" if count > 1 else ""
        for name, tensor in _inexact_tensors(source, result):
            self._note_format(tensor.dtype)
            if _is_deferred(tensor):
                self._unread[name + suffix] = tensor, version_of(tensor)
            else:
                self._read(self.record.results, name + suffix, tensor)
        for name, tensor in named_tensors(source, result):
            if not (tensor.is_floating_point() or tensor.is_complex() or _is_deferred(tensor)):
                self._read(self.record.integers, name + suffix, tensor)

    def read_lazy_results(self) -> None:
        """Once the step is done with them, so that its own loss could still run by chunks."""
        for name, (tensor, version) in self._unread.items():
            if version_of(tensor) == version:
                self._read(self.record.results, name, tensor)
        self._unread.clear()

    def forget_lazy_results(self) -> None:
        """The loss and the gradients stand for logits that training never stores."""
        self._unread.clear()

    def read_gradients(self, only: Set[Tensor] | None = None) -> None:
        for name, parameter in self._known.parameters():
            if parameter.grad is not None and (only is None or parameter in only):
                self._read(self.record.gradients, name, parameter.grad)

    def note_autocast(self) -> None:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self._note_format(torch.get_autocast_dtype(device))

    def read_module(self, module: nn.Module, inputs: object, output: object) -> None:
        name = self._known.name_of(module)
        if name is None:
            return
        self._calls[f"module {name}"] += 1
        call = self._calls[f"module {name}"]
        if call > MOST_CALLS:
            return
        kind = type(module).__name__
        for what, tensor in _inexact_tensors("output", output):
            self._read_point(ModulePoint(name, kind, what, call), tensor)
        for n, (_, tensor) in enumerate(_inexact_tensors("", inputs)):
            if tensor.grad_fn is not None:  # a hook on a leaf would outlive the step
                point = ModulePoint(name, kind, f"{INPUT_GRADIENT} {n}", call)
                tensor.register_hook(functools.partial(self._read_point, point))

    def _read_point(self, point: ModulePoint, tensor: Tensor | None) -> None:
        if tensor is not None and (fingerprint := fingerprint_of(tensor)):
            self.record.modules[point] = fingerprint

    def _read(self, fingerprints: Fingerprints, name: str, tensor: Tensor) -> None:
        if fingerprint := fingerprint_of(tensor):
            fingerprints[name] = fingerprint

    def _note_format(self, dtype: torch.dtype) -> None:
        if dtype.is_floating_point:
            self._formats.add(str(dtype).removeprefix("torch."))


def flip_last_bits(result: object) -> None:
    """As another rounding would, but in every element. Autograd does not see the write."""
    if type(result) is not Tensor or result.dtype not in _BITS or result.layout != torch.strided:
        return
    if 0 in result.stride():  # it is expanded, and cannot be written
        return
    with unobserved():
        is_ordinary = result.isfinite() & (result != 0)
        result.data.view(_BITS[result.dtype]).bitwise_xor_(is_ordinary)


def _inexact_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Rounding may change an index, such as an `argmax`, by any amount."""
    for path, tensor in named_tensors(name, value):
        if tensor.is_floating_point() or tensor.is_complex():
            yield path, tensor


def _is_deferred(tensor: Tensor) -> bool:
    return bool(extension.module and extension.module.is_lazy(tensor))
