"""Goes through two runs step by step, and decides whether they agree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .differences import Difference, first_unlike, gradient_differences, largest, result_differences
from .record import RunRecord, StepRecord

AGREE, DIFFER, NOT_COMPARED = 0, 1, 2  # as exit statuses
_OPENINGS = "The results agree", "The runs differ", "The runs could not be compared"
CONTROL_MARGIN = 3  # times the difference that a control run shows
MOST_UPDATES = 2  # after more, any two roundings of one training run may be far apart


class StepComparison(NamedTuple):
    number: int
    plain_loss: float | None
    fused_loss: float | None
    results: Difference | None  # the largest
    gradients: Difference | None
    allowed: float  # in results
    allowed_in_gradients: float
    is_too_sensitive: bool = False  # a control run allows any difference at all

    @property
    def excess(self) -> Difference | None:
        """A difference that rounding does not explain. A result's comes before a gradient's."""
        bounded = (self.results, self.allowed), (self.gradients, self.allowed_in_gradients)
        return next((x for x, most in bounded if x and (x.fault or x.relative > most)), None)


@dataclass
class Judgement:
    status: int = AGREE
    verdict: str = "The results agree."
    steps: list[StepComparison] = field(default_factory=list)
    differing_step: StepComparison | None = None
    notes: list[str] = field(default_factory=list)


def judge(
    plain: RunRecord, fused: RunRecord, tolerance: float, control: RunRecord | None = None
) -> Judgement:
    judgement = Judgement()
    obstacle = _compare_steps(judgement, plain, fused, tolerance, control.steps if control else [])
    judgement.notes += [f"{obstacle} The comparison stops there."] if obstacle else []
    status, verdict = _conclusion(judgement, plain, fused)
    if status == NOT_COMPARED and obstacle and not judgement.steps:
        verdict = obstacle
        judgement.notes.pop()
    if status == AGREE and obstacle:
        verdict = f"Only up to step {len(judgement.steps)} could they be compared. {verdict}"
    judgement.status = status
    judgement.verdict = f"{_OPENINGS[status]}. {verdict}".strip()
    return judgement


def verdict_if_plain_runs_differ(
    judgement: Judgement, plain: RunRecord, again: RunRecord
) -> Judgement | None:
    """The verdict, if a second plain run differs from the first. Then nothing can be concluded."""
    for step, first, second in zip(judgement.steps, plain.steps, again.steps, strict=False):
        gradients = None if first.is_skipped else largest(gradient_differences(first, second))
        results = largest(result_differences(first, second))
        if excess := step._replace(results=results, gradients=gradients).excess:
            verdict = (
                f"{_OPENINGS[NOT_COMPARED]}. Two plain runs differ too: in step {step.number}, "
                f"{excess}. Labels, noise or a loss's weight may come from a source with no seed."
            )
            return Judgement(NOT_COMPARED, verdict, judgement.steps, None, judgement.notes)
    return None


def _compare_steps(
    judgement: Judgement,
    plain: RunRecord,
    fused: RunRecord,
    tolerance: float,
    controls: Sequence[StepRecord],
) -> str | None:
    """Gives the reason why it went no further, if there is one."""
    updates = 0
    for number, (fused_step, plain_step) in enumerate(
        zip(fused.steps, plain.steps, strict=False), 1
    ):
        allowed = _allowed(tolerance, updates)
        if obstacle := _unlike_starts(number, plain_step, fused_step, allowed):
            return obstacle
        gradients = (
            None if plain_step.is_skipped else largest(gradient_differences(plain_step, fused_step))
        )
        results = largest(result_differences(plain_step, fused_step))
        step = StepComparison(
            number, plain_step.loss, fused_step.loss, results, gradients, allowed, allowed
        )
        if number <= len(controls):
            step = _with_control(step, plain_step, controls[number - 1])
        if (
            step.excess
            and not step.excess.fault
            and fused_step.random_state != plain_step.random_state
        ):
            return f"In step {number}, the two runs drew different random numbers."
        judgement.steps.append(step)
        if name := first_unlike(plain_step.integers, fused_step.integers):
            judgement.notes.append(
                f"In step {number}, the integers of {name} differ. That does not count, since "
                "rounding can change an index or a token."
            )
        if plain_step.is_skipped and not fused_step.is_skipped:
            return f"In step {number}, gradients overflowed for GradScaler in the plain run only."
        updates += bool(plain_step.gradients) and not plain_step.is_skipped
    return None


def _with_control(step: StepComparison, plain: StepRecord, control: StepRecord) -> StepComparison:
    """Some models amplify rounding: in float32, a ResNet-50's gradients can be 2% off."""
    if _unlike_starts(step.number, plain, control, step.allowed):
        return step

    def allowed(differences: list[Difference]) -> float:
        moved = max((x.relative for x in differences if not x.fault), default=0.0)
        return max(step.allowed, CONTROL_MARGIN * moved)

    in_results = allowed(result_differences(plain, control))
    in_gradients = allowed(gradient_differences(plain, control))
    is_too_sensitive = step.excess is not None and max(in_results, in_gradients) >= 1
    return step._replace(
        allowed=in_results, allowed_in_gradients=in_gradients, is_too_sensitive=is_too_sensitive
    )


def _allowed(tolerance: float, updates: int) -> float:
    """Adam's first update is each gradient's sign.

    An error of `e` flips about that share of the signs, which changes the update by `sqrt(e)`.
    """
    if updates > MOST_UPDATES:
        return math.inf
    return max(tolerance, math.sqrt(tolerance)) if updates else tolerance


def _unlike_starts(number: int, plain: StepRecord, fused: StepRecord, allowed: float) -> str | None:
    if number == 1 and (name := first_unlike(plain.weights, fused.weights)):
        cause = "The second may have resumed from a checkpoint that the first wrote."
        return f"The two runs began with different values of {name}. {cause}"
    if name := first_unlike(plain.inputs, fused.inputs, allowed):
        cause = "Its data may come from a source that has no seed, or from an earlier result."
        return f"In step {number}, the model got different values of {name}. {cause}"
    return None


def _conclusion(judgement: Judgement, plain: RunRecord, fused: RunRecord) -> tuple[int, str]:
    for name, run in (("plain", plain), ("fused", fused)):
        judgement.notes += [f"The {name} run failed: {run.error}"] if run.error else []
    if differing := [step for step in judgement.steps if step.excess]:
        # A NaN is what the user is looking for, even if a smaller difference comes before it.
        non_finite = (x for x in differing if x.excess and x.excess.is_non_finite)
        step = judgement.differing_step = next(non_finite, differing[0])
        return DIFFER, f"In step {step.number}, {step.excess}."
    if unbounded := next((step for step in judgement.steps if step.is_too_sensitive), None):
        return NOT_COMPARED, (
            f"In step {unbounded.number}, rounding alone changes the model's values beyond "
            "recognition. Compare it in a wider format."
        )
    if fused.error and not plain.error:
        return DIFFER, "Only the fused run failed."
    if plain.error:
        return NOT_COMPARED, "Both failed." if fused.error else "Only the plain run failed."
    if not plain.steps or not fused.steps:
        return NOT_COMPARED, "The script called no model, and ran no backward pass."
    if not any(step.results or step.gradients for step in judgement.steps):
        return NOT_COMPARED, "They have no floating-point result or gradient in common."
    if not fused.has_launched and not _has_more_triton_launches(plain, fused):
        return NOT_COMPARED, _why_nothing_fused(fused)
    return _conclusion_on_nan(judgement, plain, fused)


def _has_more_triton_launches(plain: RunRecord, fused: RunRecord) -> bool:
    return bool(plain.launches and fused.launches and fused.launches.triton > plain.launches.triton)


def _why_nothing_fused(fused: RunRecord) -> str:
    if fused.has_driver:
        return "No kernel of tritonops ran. The report of fuse_model says why."
    remedy = "A model on the CPU needs --simulator, or tritonops.simulator.install()."
    return f"No kernel of tritonops ran. {remedy}"


def _conclusion_on_nan(judgement: Judgement, plain: RunRecord, fused: RunRecord) -> tuple[int, str]:
    for step, record in zip(judgement.steps, plain.steps, strict=False):
        gradients = {} if record.is_skipped else record.gradients
        has_nan = any(x.nans for x in (*record.results.values(), *gradients.values()))
        if has_nan or not math.isfinite(record.loss or 0.0):
            return AGREE, f"Step {step.number} has NaN or inf in the plain run too."
    have_all_steps = plain.peak is not None and fused.peak is not None
    if have_all_steps and bool(plain.bad_loss_step) != bool(fused.bad_loss_step):
        name = "fused" if fused.bad_loss_step else "plain"
        number = fused.bad_loss_step or plain.bad_loss_step
        return DIFFER, f"In step {number}, with dropout on, only the {name} loss is NaN or inf."
    return AGREE, ""
