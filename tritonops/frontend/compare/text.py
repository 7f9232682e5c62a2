"""A comparison's tables."""

import math
import statistics
import textwrap
from collections.abc import Iterable, Sequence

from .differences import Difference
from .judgement import StepComparison
from .record import RunRecord

MOST_ROWS = 10  # of steps, apart from the first that differs
WIDTH = 100
_MISSING = "-"


def wrapped(sentences: Iterable[str]) -> list[str]:
    return [textwrap.fill(text, WIDTH, break_on_hyphens=False) for text in sentences]


def median_seconds(run: RunRecord) -> float | None:
    return statistics.median(run.seconds) if run.seconds else None


def step_lines(steps: Sequence[StepComparison]) -> list[str]:
    if not steps:
        return []
    first_differing = next((step for step in steps if step.excess), None)
    rows = [["step", "plain loss", "fused loss", "results", "gradients", "allowed", "largest in"]]
    for step in steps:
        if step.number < MOST_ROWS or step is first_differing or step is steps[-1]:
            rows.append(_step_row(step))
    return _table(rows)


def _step_row(step: StepComparison) -> list[str]:
    losses = (_MISSING if x is None else f"{x:.7g}" for x in (step.plain_loss, step.fused_loss))
    differences = map(_cell, (step.results, step.gradients))
    bounds = dict.fromkeys([step.allowed, step.allowed_in_gradients])
    allowed = ", ".join(f"{x:.1e}" if math.isfinite(x) else "any finite" for x in bounds)
    found = (x for x in (step.results, step.gradients) if x and x.relative)
    largest = max(found, key=lambda x: x.relative, default=None)
    return [str(step.number), *losses, *differences, allowed, largest.name if largest else _MISSING]


def _cell(difference: Difference | None) -> str:
    if difference is None:
        return _MISSING
    if difference.fault:
        return "NaN or inf" if difference.is_non_finite else "unlike"
    return f"{difference.relative:.1e}"


def cost_lines(plain: RunRecord, fused: RunRecord) -> list[str]:
    runs = plain, fused
    if not plain.steps and not fused.steps:
        return []
    rows = [
        ["one step", "plain", "fused", "fused / plain"],
        _cost_row("peak memory, bytes", [x.peak.bytes if x.peak else None for x in runs]),
        _cost_row("launches", [sum(run.launches) if run.launches else None for run in runs]),
        _cost_row("  PyTorch's", [x.launches.pytorch if x.launches else None for x in runs])[:3],
        _cost_row("  Triton's", [x.launches.triton if x.launches else None for x in runs])[:3],
    ]
    gpu = plain.gpu or fused.gpu
    if gpu:
        times = [seconds and 1000 * seconds for seconds in map(median_seconds, runs)]
        rows.append(_cost_row(f"time on {gpu}, ms", times))
    notes = [] if gpu else ["No time is given, because the model is not on a GPU."]
    if any(_MISSING in row[1:3] for row in rows):
        notes.append("A cost is missing where a run ended first. Each takes steps of its own.")
    return _table(rows) + notes


def _cost_row(title: str, values: Sequence[float | None]) -> list[str]:
    plain, fused = values
    cells = (
        _MISSING if x is None else f"{x:,}" if isinstance(x, int) else f"{x:,.2f}" for x in values
    )
    return [title, *cells, f"{fused / plain:.2f}" if plain and fused else _MISSING]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = range(len(rows[0]))
    widths = [max(len(row[n]) for row in rows if n < len(row)) for n in columns]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
