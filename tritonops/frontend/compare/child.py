"""One run of a script, in a process of its own: where its steps end, and how it is stopped."""

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from ...compat.autograd import backward_pass
from ..fuse_model import fuse_model
from ..tune import run_script
from ..wrapper import Forward, forward_of
from .patches import Function, intercepted
from .record import RunRecord, RunRequest
from .session import Session
from .state import seed_all

REQUEST_FILE = "request.pickle"
RECORD_FILE = "record.pickle"
MOST_CALLS_IN_A_STEP = 10_000


class ScriptRequest(NamedTuple):
    run: RunRequest
    script: Sequence[str]
    seed: int = 0
    waits_for_optimizer: bool = False


class _StepNotEnded(BaseException):
    """Thrown into a step's job, so that the job records nothing."""


class ScriptSession(Session):
    """Once the script has made an optimiser, a step ends with that one's step.

    Until then it ends after a backward pass, or before a model is called for a second time.
    """

    def __init__(self, request: ScriptRequest, stop: Callable[[RunRecord], NoReturn]) -> None:
        super().__init__(request.run)
        self._script = request
        self._stop = stop
        self._jobs = self.jobs()
        self._job = contextlib.ExitStack()
        self._has_optimizer = request.waits_for_optimizer
        self._patches = contextlib.ExitStack()
        self._optimizer_classes = set[type[Optimizer]]()
        self._optimizer_depth = 0
        self._has_stepped_in_backward = False
        self._is_fusing = False
        self._has_own_line = False

    def run(self) -> NoReturn:
        seed_all(self._script.seed)
        with (
            self.following(),
            intercepted(Optimizer, "__init__", self._make_optimizer),
            intercepted(Forward, "install", self._install_forward),
            self._patches,
        ):
            self._job.enter_context(next(self._jobs))
            try:
                run_script(self._script.script)
            except SystemExit as ending:
                self.record.error = f"it exited with {ending.code!r}"
            except Exception as error:
                traceback.print_exc()
                self.record.error = traceback.format_exception_only(error)[0].strip()
            else:
                self._end_last_step()
            self._finish()

    def _end_last_step(self) -> None:
        is_cut_short = self._has_optimizer and not self.reader  # and so its costs would be too low
        if self.has_work and not is_cut_short:
            self._job.close()
        self.record.notes.append("The script ran to its end, with whatever it saves there.")

    def _finish(self) -> NoReturn:
        with contextlib.suppress(_StepNotEnded), self._job:
            raise _StepNotEnded
        steps = self.record.steps
        if steps and not any(step.gradients for step in steps):
            advice = "" if self._has_optimizer else " If the script trains later, pass --training."
            self.record.notes.append(f"No gradients were computed in these steps.{advice}")
        self._stop(self.record)

    def _end_step(self) -> None:
        if not self.has_work:  # as at a second optimiser's step
            return
        self._job.close()
        job = next(self._jobs, None)
        if job is None:
            self._finish()
        self._job.enter_context(job)

    def on_new_model(self, model: nn.Module) -> None:
        if len(self.known.models) == 1 and any(map(forward_of, model.modules())):
            self._has_own_line = True  # it was fused before it was pickled
        if not self.request.is_fused:
            return
        if self._has_own_line:
            note = "The script fuses its own models, so the plain run turned that off."
        else:
            note = f"The fused run called fuse_model on {type(model).__name__}."
            self._is_fusing = True
            fuse_model(model)
            self._is_fusing = False
        if note not in self.record.notes:
            self.record.notes.append(note)

    def _install_forward(self, original: Function, forward: Forward) -> object:
        self._has_own_line |= not self._is_fusing
        return original(forward)

    def before_model(self, model: nn.Module) -> None:
        if not self._has_optimizer and model in self.called:
            self._end_step()
        elif len(self.called) >= MOST_CALLS_IN_A_STEP:
            note = f"No optimiser stepped in {MOST_CALLS_IN_A_STEP:,} calls, so the run stopped."
            self.record.notes.append(note)
            if self.reader:
                self._job.close()
            self._finish()

    def after_backward(self) -> None:
        if not self._has_optimizer or self._has_stepped_in_backward:
            self._has_stepped_in_backward = False
            self._end_step()

    def _make_optimizer(
        self, original: Function, optimizer: Optimizer, /, *args: object, **kwargs: object
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._has_optimizer = True
        # A post hook would not do: the next step's job adds hooks while PyTorch loops over them.
        if (kind := type(optimizer)) not in self._optimizer_classes:
            self._optimizer_classes.add(kind)
            self._patches.enter_context(intercepted(kind, "step", self._step_optimizer))

    def _step_optimizer(self, original: Function, /, *args: object, **kwargs: object) -> object:
        self._optimizer_depth += 1  # one optimiser may wrap another
        try:
            result = original(*args, **kwargs)
        finally:
            self._optimizer_depth -= 1
        if self.is_inside or backward_pass() >= 0:
            self._has_stepped_in_backward = True
        elif not self._optimizer_depth:
            self._end_step()
        return result

    def before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if is_dynamo_compiling():  # we cannot see its steps, so ours end after each backward pass
            self._has_optimizer = False
        super().before_optimizer(optimizer)

    def step_scaler(
        self,
        original: Function,
        scaler: torch.GradScaler,
        optimizer: Optimizer,
        *args: object,
        **kwargs: object,
    ) -> object:
        result = super().step_scaler(original, scaler, optimizer, *args, **kwargs)
        self._end_step()  # in case it skipped the optimiser's
        return result


def run_child(folder: Path) -> NoReturn:
    def stop(record: RunRecord) -> NoReturn:
        (folder / RECORD_FILE).write_bytes(pickle.dumps(record))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed
                stream.flush()
        # An exception would run the script's `finally` and `atexit`, which may save a checkpoint.
        os._exit(0)

    ScriptSession(pickle.loads((folder / REQUEST_FILE).read_bytes()), stop).run()
