"""`compare`: the same comparison for a function that takes a step, as in a notebook."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..fuse_model import fuse_model
from ..pause import paused
from ..wrapper import forward_of
from .comparison import Comparison, check_options, compare_runs
from .patches import Function, intercepted
from .record import RunRecord, RunRequest
from .session import Session
from .state import Snapshot, random_state_restored


def compare(
    model: nn.Module, step: Callable[[], object], *, steps: int = 3, tolerance: float | None = None
) -> Comparison:
    """Call `step()` a few times with the model plain, and again with it fused. Print the result.

    `steps` calls are compared, and `tolerance` is the relative difference to allow. Afterwards the
    model is fused or plain as it was, with the same weights, buffers and gradients. So are the
    random state, and any optimiser, scheduler or `GradScaler` that `step` uses.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare: model must be an nn.Module, got {type(model).__name__}")
    _check_step(step)
    check_options(steps, tolerance)
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("compare: the model has uninitialised parameters. Call it once first")
    snapshot = Snapshot()
    snapshot.add(model)
    return compare_runs(functools.partial(_run, model, step, snapshot), steps, tolerance)


def _check_step(step: Callable[[], object]) -> None:
    needs = "compare: step must be a function that takes no arguments"
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"{needs}, got {type(step).__name__}")
    try:
        inspect.signature(step).bind()
    except TypeError as error:
        raise TypeError(f"{needs}, but it is {error}") from None


def _run(
    model: nn.Module, step: Callable[[], object], snapshot: Snapshot, request: RunRequest
) -> RunRecord:
    session = _FunctionSession(request, snapshot)
    try:
        with (
            random_state_restored(),
            _fused(model) if request.is_fused else _plain(model),
            session.following(),
        ):
            session.run(model, step)
    except Exception as error:
        error.add_note(f"compare: raised in the {'fused' if request.is_fused else 'plain'} run")
        raise
    finally:
        snapshot.restore()
    return session.record


@contextlib.contextmanager
def _fused(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not any(map(forward_of, model.modules())):  # or the user's own selection holds
            stack.callback(fuse_model(model).undo)
        yield


@contextlib.contextmanager
def _plain(model: nn.Module) -> Iterator[None]:
    # Paused, a fused module still costs host time. The snapshot puts each `forward` back.
    for module in model.modules():
        if forward := forward_of(module):
            forward.set_aside()
    with paused():
        yield


class _FunctionSession(Session):
    """It adds to the snapshot whatever a step is about to change."""

    def __init__(self, request: RunRequest, snapshot: Snapshot) -> None:
        super().__init__(request)
        self._snapshot = snapshot

    def run(self, model: nn.Module, step: Callable[[], object]) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(intercepted(torch.GradScaler, "scale", self._keep_and_call))
            for scheduler in _with_subclasses(LRScheduler):
                if "step" in vars(scheduler):
                    stack.enter_context(intercepted(scheduler, "step", self._keep_and_call))
            for job in self.jobs():
                with job:
                    if not self.known.models:
                        self.add_model(model)
                    self._read_returned(step())

    def _read_returned(self, value: object) -> None:
        if not self.reader:
            return
        if isinstance(value, float):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        self.reader.read_result("step()", value)
        if self.has_backward:
            self.reader.forget_lazy_results()
        if not self.reader.has_gradients:
            self.reader.read_gradients()

    def _keep_and_call(
        self, original: Function, owner: object, /, *args: object, **kwargs: object
    ) -> object:
        self._snapshot.add(owner, keeps_gradients=False)
        return original(owner, *args, **kwargs)

    def on_new_model(self, model: nn.Module) -> None:
        self._snapshot.add(model)

    def before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        # A parameter that is first seen here has this step's gradient already.
        self._snapshot.add(optimizer, keeps_gradients=False)
        super().before_optimizer(optimizer)

    def step_scaler(
        self,
        original: Function,
        scaler: torch.GradScaler,
        optimizer: Optimizer,
        *args: object,
        **kwargs: object,
    ) -> object:
        # The scaler is about to give it attributes that last for one step.
        self._snapshot.add(optimizer, keeps_gradients=False)
        return super().step_scaler(original, scaler, optimizer, *args, **kwargs)


def _with_subclasses(base: type) -> set[type]:
    return {base}.union(*map(_with_subclasses, base.__subclasses__()))
