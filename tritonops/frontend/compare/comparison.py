"""Makes the runs that a comparison needs, and holds what they found."""

import math
from collections.abc import Callable

from .differences import first_diverging, first_unlike, gradient_differences, tolerance_for
from .judgement import (
    AGREE,
    CONTROL_MARGIN,
    NOT_COMPARED,
    Judgement,
    StepComparison,
    judge,
    verdict_if_plain_runs_differ,
)
from .record import RunRecord, RunRequest
from .text import cost_lines, median_seconds, step_lines, wrapped

Runner = Callable[[RunRequest], RunRecord]


class Comparison:
    """What `compare` found. Print it, or read its attributes. Each pair is `(plain, fused)`."""

    def __init__(self, plain: RunRecord, fused: RunRecord, tolerance: float | None) -> None:
        self._runs = plain, fused
        usual, number_format = tolerance_for(plain.formats | fused.formats)
        self._tolerance = usual if tolerance is None else tolerance
        self._reason = f"for rounding in {number_format}" if tolerance is None else "as asked"
        self._judgement: Judgement = judge(plain, fused, self._tolerance)
        self._module: str | None = None
        self._search = "not searched for"

    @property
    def status(self) -> int:
        """0 if the runs agree, 1 if they differ, and 2 if they could not be compared."""
        return self._judgement.status

    @property
    def agrees(self) -> bool:
        return self.status == AGREE

    @property
    def first_module(self) -> str | None:
        """The name of the first module that diverges. The model's own name is empty."""
        return self._module

    @property
    def result_difference(self) -> float | None:
        """The largest relative one in the first step. It is infinite for a NaN in one run only."""
        found = (step.results for step in self._judgement.steps)
        return next((x.relative for x in found if x), None)

    @property
    def gradient_difference(self) -> float | None:
        """The same, in the first step that has gradients."""
        found = (step.gradients for step in self._judgement.steps)
        return next((x.relative for x in found if x), None)

    @property
    def peak_bytes(self) -> tuple[int, int] | None:
        plain, fused = (run.peak for run in self._runs)
        return (plain.bytes, fused.bytes) if plain and fused else None

    @property
    def launches(self) -> tuple[int, int] | None:
        """In one step, PyTorch's and Triton's together."""
        plain, fused = (run.launches for run in self._runs)
        return (sum(plain), sum(fused)) if plain and fused else None

    @property
    def seconds(self) -> tuple[float, float] | None:
        """The median time of a step. None without a GPU."""
        plain, fused = map(median_seconds, self._runs)
        return (plain, fused) if plain and fused else None

    def _explain_by_reruns(self, run: Runner, may_allow_more: bool) -> None:
        """If the difference is only one of size, see whether plain runs make one as large."""
        step = self._judgement.differing_step
        if step is None or step.excess is None or step.excess.fault:
            return
        steps = sum(math.isfinite(x.allowed) for x in self._judgement.steps)
        again = run(RunRequest(is_fused=False, steps=steps, is_rerun=True))
        if self._note_failure(again):
            return
        if verdict := verdict_if_plain_runs_differ(self._judgement, self._runs[0], again):
            self._judgement = verdict
            return
        if not may_allow_more:
            return
        control = run(RunRequest(is_fused=False, steps=steps, is_control=True, is_rerun=True))
        if self._note_failure(control):
            return
        self._judgement = judge(*self._runs, self._tolerance, control)
        self._judgement.notes.append(
            "A further plain run changed the last bit of each layer's output. Results and "
            f"gradients are allowed {CONTROL_MARGIN} times the difference that this made."
        )

    def _note_failure(self, rerun: RunRecord) -> bool:
        """Whether it failed before it had the step that differs."""
        step = self._judgement.differing_step
        if step is None or len(rerun.steps) >= step.number:
            return False
        self._judgement.notes.append(
            f"A further plain run ended early: {rerun.error}. So rounding was not ruled out."
        )
        return True

    def _search_modules(self, run: Runner) -> None:
        """Reading a module's output changes what fuses, so this takes two runs of its own."""
        step = self._judgement.differing_step
        if step is None:
            return
        plain = run(RunRequest(is_fused=False, steps=step.number, watched_step=step.number))
        fused = run(RunRequest(is_fused=True, steps=step.number, watched_step=step.number))
        if min(len(plain.steps), len(fused.steps)) < step.number:
            self._search = f"unknown, since a run ended early: {plain.error or fused.error}"
        else:
            self._module, self._search = _first_module(plain, fused, step)

    def __str__(self) -> str:
        judgement = self._judgement
        paragraphs = [step_lines(judgement.steps), cost_lines(*self._runs)]
        notes = [*dict.fromkeys(self._runs[0].notes + self._runs[1].notes), *judgement.notes]
        verdict = [judgement.verdict]
        if judgement.steps:
            notes.insert(0, self._allowances())
        if self.status != NOT_COMPARED:
            module = "none" if self.agrees else self._search
            verdict.append(f"First module that diverges: {module}.")
        paragraphs += [wrapped(notes), wrapped(verdict)]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    __repr__ = __str__  # which a notebook shows

    def _allowances(self) -> str:
        return (
            f"Differences are relative to each tensor's norm. {self._tolerance:.1e} is allowed, "
            f"{self._reason}, and more once the weights have been updated. Dropout was off in the "
            "compared steps, because a fused dropout draws other masks. It was on for the costs."
        )


def _first_module(
    plain: RunRecord, fused: RunRecord, step: StepComparison
) -> tuple[str | None, str]:
    """Its name, and a description."""
    plain_step, fused_step = plain.steps[-1], fused.steps[-1]
    are_weights_unlike = first_unlike(plain.steps[0].weights, fused.steps[0].weights)
    if are_weights_unlike or first_unlike(plain_step.inputs, fused_step.inputs, step.allowed):
        return None, "unknown, since the repeated runs got different weights or data"
    allowed = step.allowed if step.excess is step.results else step.allowed_in_gradients
    if step.excess and step.excess.is_non_finite:
        allowed = math.inf
    if found := first_diverging(plain_step.modules, fused_step.modules, allowed):
        point, difference = found
        return point.module, f"{point.module or 'the model'} ({point.kind}), where {difference}"
    # The last parameter is the nearest to the loss, so backward reaches it first.
    for difference in reversed(
        [] if plain_step.is_skipped else gradient_differences(plain_step, fused_step)
    ):
        if difference.fault or difference.relative > allowed:
            module = difference.name.removesuffix(".grad").rpartition(".")[0]
            return module, f"{module or 'the model'}, where {difference}"
    return None, (
        "none while every module's output is read. Reading ends the fused regions there, so look "
        "at a region that spans modules, or at the code after the model"
    )


def check_options(steps: int, tolerance: float | None) -> None:
    if type(steps) is not int:
        raise TypeError(f"compare: steps must be an int, got {type(steps).__name__}")
    if steps < 1:
        raise ValueError(f"compare: steps must be at least 1, got {steps}")
    if not isinstance(tolerance, int | float | None):
        raise TypeError(f"compare: tolerance must be a number, got {type(tolerance).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"compare: tolerance must be at least 0, got {tolerance}")


def compare_runs(
    run: Runner, steps: int, tolerance: float | None, may_rerun: bool = True
) -> Comparison:
    plain = run(RunRequest(is_fused=False, steps=steps))
    fused = run(RunRequest(is_fused=True, steps=steps))
    comparison = Comparison(plain, fused, tolerance)
    if may_rerun:
        comparison._explain_by_reruns(run, may_allow_more=tolerance is None)
        comparison._search_modules(run)
    return comparison
