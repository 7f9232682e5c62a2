"""Runs a block under PyTorch's profiler, and marks in its trace what the model does."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...compat import profiler
from ...compat.checkpoint import frame_of, saving_hooks
from ...compat.tensors import has_storage
from ...report import Peak, Report, line_name
from .advice import advice_for
from .timeline import (
    GRADIENTS,
    OTHER,
    STATE,
    WEIGHTS,
    Allocation,
    KnownTensor,
    ModuleEnd,
    ModuleStart,
    Note,
    Timeline,
)


class PeakMeter:
    """It refers to its model weakly, so that a report does not keep that alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.peak: Peak | None = None

    @contextlib.contextmanager
    def measuring(
        self, report: Report, optimizer: Optimizer | None, device: torch.device | str | None
    ) -> Iterator[None]:
        if (model := self._model()) is None:
            raise ReferenceError("measuring_peak: the model of this report has been freed")
        if not isinstance(optimizer, Optimizer | None):
            got = type(optimizer).__name__
            raise TypeError(f"measuring_peak: optimizer must be an Optimizer, got {got}")
        if profiler.is_profiling():
            raise RuntimeError(
                "measuring_peak: it needs PyTorch's profiler, which is running already. "
                "End the other profiler or measuring_peak block first"
            )
        # A tensor's device has the index that "cuda" lacks.
        device = torch.empty(0, device=device).device if device else main_device(model)
        marker = _Marker(model, device, optimizer)
        allocated = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        left_before, fused_before, has_failed = report.left, report.fused, True
        self.peak = None
        session = profile(profile_memory=True, use_kineto=True)
        try:
            with session, marker.installed():
                yield
            has_failed = False
        finally:
            if trace := profiler.trace_of(session, device):
                timeline, left = Timeline(trace, marker.notes), report.left - left_before
                fused = report.fused - fused_before
                self.peak = _peak_of(timeline, marker, allocated, has_failed, fused, left)
        if self.peak is None:
            raise RuntimeError(
                "measuring_peak: another profiler started in the block, and ended ours"
            )


def is_for_measuring(hook: object) -> bool:
    """Such a hook looks at no tensor."""
    return isinstance(getattr(hook, "__self__", None), _Marker)


def main_device(model: nn.Module) -> torch.device:
    sizes = Counter[torch.device]()
    for weight in model.parameters():
        sizes[weight.device] += 0 if is_lazy(weight) else weight.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.get_default_device())


class _Marker:
    """Its hooks are global ones, since some modules take another path if they have their own."""

    def __init__(self, model: nn.Module, device: torch.device, optimizer: Optimizer | None) -> None:
        self.model, self.device = model, device
        self.names = {id(module): name for name, module in model.named_modules()}
        self.classes = {name: type(module).__name__ for name, module in model.named_modules()}
        self.owners = {id(x): name.rpartition(".")[0] for name, x in model.named_parameters()}
        self.optimizers = weakref.WeakSet[Optimizer]([optimizer] if optimizer else [])
        self.is_training = False
        self.notes: list[Note] = []
        self._lock = threading.Lock()  # each device's backward pass has a thread

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._note_all_tensors()
        try:
            with (
                register_module_forward_pre_hook(self._before_module),
                register_module_forward_hook(self._after_module, always_call=True),
                register_optimizer_step_pre_hook(self._note_optimizer),
                register_optimizer_step_post_hook(self._note_optimizer),
            ):
                yield
        finally:
            self._note_all_tensors()

    def _note(self, note: Note) -> None:
        with self._lock:
            profiler.mark(len(self.notes))
            self.notes.append(note)

    def _before_module(self, module: nn.Module, *_: object) -> None:
        if not is_dynamo_compiling() and (name := self.names.get(id(module))) is not None:
            hooks = saving_hooks()
            is_checkpointed = (
                bool(hooks and frame_of(hooks[0])) or profiler.is_in_autograd_function()
            )
            self.is_training |= torch.is_grad_enabled()
            self._note(ModuleStart(name, profiler.next_sequence_number(), is_checkpointed))

    def _after_module(self, module: nn.Module, *_: object) -> None:
        if not is_dynamo_compiling() and (name := self.names.get(id(module))) is not None:
            self._note(ModuleEnd(name, profiler.next_sequence_number()))

    def _note_all_tensors(self) -> None:
        known = list[KnownTensor]()
        for name, weight in (*self.model.named_parameters(), *self.model.named_buffers()):
            known += self._storages(weight, name.rpartition(".")[0], WEIGHTS)
        for weight in self.model.parameters():
            known += self._storages(weight.grad, self.owners.get(id(weight)), GRADIENTS)
        self._note(known)
        for optimizer in self.optimizers:
            self._note_optimizer(optimizer)

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """Its gradients too, which may be freed before the block ends."""
        if is_dynamo_compiling():
            return
        self.optimizers.add(optimizer)
        known = list[KnownTensor]()
        for weight in (x for group in optimizer.param_groups for x in group["params"]):
            owner = self.owners.get(id(weight))
            known += self._storages(weight.grad, owner, GRADIENTS)
            for value in optimizer.state.get(weight, {}).values():
                known += self._storages(value, owner, STATE)
        self._note(known)

    def _storages(self, value: object, module: str | None, kind: str) -> Iterator[KnownTensor]:
        if not isinstance(value, Tensor) or is_lazy(value):
            return
        if flatten := getattr(value, "__tensor_flatten__", None):  # a DTensor, or one of torchao's
            for name in flatten()[0]:
                yield from self._storages(getattr(value, name), module, kind)
        elif value.device == self.device and has_storage(value):
            size = value.untyped_storage().nbytes()
            yield KnownTensor(profiler.address_of(value), size, module, kind, value.itemsize == 1)


def _peak_of(
    timeline: Timeline,
    marker: _Marker,
    allocated: int,
    has_failed: bool,
    fused: Counter[tuple[str, str]],
    left: Counter[tuple[str, str, str]],
) -> Peak:
    def name_of(module: str | None) -> str:
        return (
            "" if module is None else line_name(module, marker.classes.get(module)) or "the model"
        )

    failure = timeline.failure if has_failed else None
    moment = failure or timeline.peak
    known = sum(x.size for x in timeline.allocations if x.start < 0)
    before = max(allocated, known)
    allocations = [*timeline.alive_at(moment), Allocation(before - known, kind=OTHER)]
    alive = Counter[tuple[str, str]]()
    for allocation in allocations:
        alive[name_of(allocation.module), allocation.kind] += allocation.size
    return Peak(
        device=marker.device,
        bytes_before=before,
        phase=moment.activity.phase,
        module=name_of(moment.activity.module),
        alive=+alive,
        is_out_of_memory=failure is not None,
        advice=advice_for(allocations, marker.classes, fused, left, marker.is_training),
    )
