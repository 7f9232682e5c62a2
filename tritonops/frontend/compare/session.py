"""One run: it follows the calls of models and the backward passes, and gives each step one job."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...capture.operation import tensors_of
from ...compat.autograd import backward_pass
from ...runtime import loading
from ...runtime.device import name_of, runs_on
from ...runtime.native import fast_path
from ...runtime.torch_state import unobserved
from .costs import counting_launches, measuring_memory, timing
from .models import KnownModels
from .patches import Function, dropout_off, intercepted
from .record import RunRecord, RunRequest
from .state import random_checksum
from .values import StepReader, flip_last_bits

TIMED_STEPS = 5
MOST_SKIPPED_STEPS = 16  # a `GradScaler` starts at 2**16, and halves that at each
StepJob = contextlib.AbstractContextManager[None]


class Session:
    """A subclass says what a step is, by running each inside the next of `jobs()`."""

    def __init__(self, request: RunRequest) -> None:
        self.request = request
        self.record = RunRecord()
        self.known = KnownModels()
        self.reader: StepReader | None = None  # in a step whose values are compared
        self.called: list[nn.Module] = []  # the models that this step has called
        self.has_backward = False  # in this step
        self.is_inside = False  # a model's call, or a backward pass
        self._loss: Tensor | None = None
        self._step_count = 0

    @property
    def has_work(self) -> bool:
        return bool(self.called) or self.has_backward

    def on_new_model(self, model: nn.Module) -> None:
        """Before its first call."""

    def before_model(self, model: nn.Module) -> None:
        """Before each outermost call."""

    def after_backward(self) -> None:
        """After each outermost pass."""

    def before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if is_dynamo_compiling():
            return
        self.known.add_optimizer(optimizer)
        # One that steps during backward may clear its gradients before the pass ends.
        if self.reader and backward_pass() >= 0:
            own = {x for group in optimizer.param_groups for x in group["params"]}
            self.reader.read_gradients(only=own)
        # Gradients from `autograd.grad`, or that the optimiser alone knows of.
        if self.reader and self.has_work and not self.is_inside and not self.reader.has_gradients:
            self.reader.read_gradients()

    def step_scaler(
        self,
        original: Function,
        scaler: torch.GradScaler,
        optimizer: Optimizer,
        *args: object,
        **kwargs: object,
    ) -> object:
        if self.reader:
            self.reader.record.has_scaler |= scaler.is_enabled()
        return original(scaler, optimizer, *args, **kwargs)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # A hook would come too late to fuse a model's first call, and would stop `chunk=`.
        with (
            intercepted(nn.Module, "__call__", self._call_module),
            intercepted(torch.autograd, "backward", self._run_backward),
            intercepted(torch.GradScaler, "step", self.step_scaler),
            register_optimizer_step_pre_hook(self.before_optimizer),
        ):
            yield

    def jobs(self) -> Iterator[StepJob]:
        steps, watched = self.record.steps, self.request.watched_step
        if watched is not None:
            for number in range(1, watched + 1):
                yield self._step(self._comparing(watches_modules=number == watched))
            return
        skipped = 0
        while len(steps) < self.request.steps + min(skipped, MOST_SKIPPED_STEPS):
            yield self._step(self._comparing(watches_modules=False))
            skipped += steps[-1].is_skipped
        if self.request.is_rerun:
            return
        # These two also compile the kernels that have dropout, before anything is timed.
        yield self._step(counting_launches(self.known, self.record))
        yield self._step(measuring_memory(self.known, self.record))
        for _ in range(TIMED_STEPS if self.record.gpu else 0):
            yield self._step(timing(self.known, self.record))

    @contextlib.contextmanager
    def _step(self, job: StepJob) -> Iterator[None]:
        self.called = []
        self.has_backward = False
        self._loss = None
        self._step_count += 1
        with job:
            yield
        loss = self._read_loss()  # only now, since it waits for the GPU
        if len(self.record.steps) == self._step_count:
            self.record.steps[-1].loss = loss
        elif loss is not None and not math.isfinite(loss):
            self.record.bad_loss_step = self.record.bad_loss_step or self._step_count

    def _read_loss(self) -> float | None:
        with unobserved():
            return None if self._loss is None else float(self._loss)

    @contextlib.contextmanager
    def _comparing(self, watches_modules: bool) -> Iterator[None]:
        reader = self.reader = StepReader(self.known, self.record.formats, watches_modules)
        before = fast_path.launch_count(), len(loading.loaded)
        try:
            with dropout_off():
                yield
        finally:
            self.reader = None
        reader.read_lazy_results()
        device = self.known.device
        reader.record.random_state = random_checksum(device)
        self.record.steps.append(reader.record)
        self.record.gpu = name_of(device) if device.type == "cuda" else None
        self.record.has_driver = runs_on(device)
        self.record.has_launched |= before != (fast_path.launch_count(), len(loading.loaded))

    def add_model(self, model: nn.Module) -> None:
        self.known.add(model)
        if self.reader:
            self.reader.read_weights(model)
        self.on_new_model(model)

    def _call_module(
        self, original: Function, module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        if self.is_inside and not self.reader:  # as in a timed step, which must stay quick
            return original(module, *args, **kwargs)
        if backward_pass() >= 0:  # a checkpoint's recomputation
            return original(module, *args, **kwargs)
        if self.is_inside:
            return self._call_inner(original, module, args, kwargs)
        if self.known.name_of(module) is None and next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)  # a loss, a metric or a transform of the data
        return self._call_model(original, module, args, kwargs)

    def _call_model(
        self,
        original: Function,
        model: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        self.before_model(model)
        if self.known.name_of(model) is None:
            self.add_model(model)
        if self.reader and not self.called:
            self.reader.read_inputs(args, kwargs)
        self.called.append(model)
        result = self._inside(lambda: self._call_inner(original, model, args, kwargs))
        if self.reader:
            name = self.known.name_of(model)
            self.reader.read_result(f"{name}: output" if name else "output", result)
        return result

    def _call_inner(
        self,
        original: Function,
        module: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        result = original(module, *args, **kwargs)
        if self.reader:
            self.reader.note_autocast()
            if self.request.is_control and next(module.parameters(False), None) is not None:
                flip_last_bits(result)
            if self.reader.watches_modules:
                self.reader.read_module(module, (args, kwargs), result)
        return result

    def _run_backward(
        self, original: Function, tensors: object, *args: object, **kwargs: object
    ) -> object:
        if self.is_inside or backward_pass() >= 0:
            return original(tensors, *args, **kwargs)
        if self.reader:
            self.reader.forget_lazy_results()
        result = self._inside(lambda: original(tensors, *args, **kwargs))
        self.has_backward = True
        losses = [x for x in tensors_of(tensors) if x.numel() == 1 and x.is_floating_point()]
        if losses:
            with unobserved():
                self._loss = losses[0].detach()
        if self.reader:
            self.reader.read_result("loss", losses[0] if len(losses) == 1 else losses)
            self.reader.read_gradients()  # before clipping can rescale them, or spread a NaN
        self.after_backward()
        return result

    def _inside(self, call: Callable[[], object]) -> object:
        self.is_inside = True
        try:
            return call()
        finally:
            self.is_inside = False
