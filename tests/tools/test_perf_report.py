"""The published figures, and the comparison of two runs."""

import copy
import dataclasses
import json

import pytest

from perf import compare, limits, report
from perf.cases import ROWS
from tests.support import ROOT

PUBLISHED_FILE = ROOT / "perf/results/simulator.json"
PUBLISHED = json.loads(PUBLISHED_FILE.read_text())
LLAMA = "Llama 3.2 1B"
NORM = "RMSNorm, 32768 x 2048"


def test_the_page_has_at_most_60_table_rows():
    lines = (ROOT / "docs/performance.md").read_text().splitlines()
    tables = sum(line.startswith("| ---") for line in lines)
    rows = sum(line.startswith("|") for line in lines) - 2 * tables  # less headers and rules
    assert 0 < rows <= 60


def test_every_chosen_kernel_was_timed():
    timed = json.loads((ROOT / "perf/results/h100.json").read_text())
    assert len(report.selection(timed)["kernels"]) == len(report.SUMMARY["kernels"])


def test_every_chosen_row_is_published():
    absent = [
        (table, name)
        for table, names in report.SUMMARY.items()
        for name in names
        if table != "kernels" and name not in PUBLISHED[table]
    ]
    assert absent == []


@pytest.mark.simulator
def test_a_row_of_limits_is_labelled_with_the_size_that_was_counted(monkeypatch):
    case = dataclasses.replace(ROWS[-1], full=8)
    ours = {"tritonops": (case.calling(case.ours), None)}
    monkeypatch.setattr(limits, "implementations", lambda _: ours)  # which would import the peers
    label, _ = limits.of_case(case, "sm_90")
    assert (case.name, label) == ("x * w, 4096 x 2048", "x * w, 8 x 2048")


@pytest.mark.parametrize("absent", [("sm_90", "fuse_model", "fused"), ("torch.compile", "plain")])
def test_a_partial_run_has_a_report(absent):
    results = copy.deepcopy(PUBLISHED)
    for table in ("counts", "steps", "families", "peaks"):
        for name, row in results[table].items():
            results[table][name] = {who: row[who] for who in row if who not in absent}
    line = next(line for line in report.text(results).splitlines() if "| Qwen3 0.6B" in line)
    assert [cell.strip() for cell in line.split("|")].count("-") == 1


def compared(tmp_path, capsys, path, change):
    """The exit status, and the number of lines under each heading, after one figure has changed."""
    results = copy.deepcopy(PUBLISHED)
    row = results
    for key in path[:-1]:
        row = row[key]
    row[path[-1]] = change(row[path[-1]])
    (tmp_path / "new.json").write_text(json.dumps(results))
    status = compare.main([str(PUBLISHED_FILE), str(tmp_path / "new.json")])
    headings = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    return status, [int(line.rpartition(": ")[2]) for line in headings]


SAME, WORSE, MOVED, MISSING = (0, [0, 0, 0]), (1, [1, 0, 0]), (0, [0, 1, 0]), (1, [0, 0, 1])
# A figure, the factor that it changes by, and what the comparison makes of that.
CHANGES = [
    (["steps", LLAMA, "fuse_model", "peak"], 1.021, WORSE),
    (["steps", LLAMA, "fuse_model", "peak"], 1.019, SAME),
    (["steps", LLAMA, "fuse_model", "peak"], 0.5, SAME),
    (["counts", "gpt2 mul f32", "gfx942", "coalescing"], 0.9, WORSE),
    (["counts", "gpt2 mul f32", "gfx942", "request"], 1.1, SAME),
    (["limits", NORM, "sm_90", "kernels", -1, "resident"], 0, WORSE),
    (["linear loss", "tritonops", "errors", 2], 2, WORSE),
    (["recorder", "launches of a decoded token: Llama", "ratio"], 1.05, WORSE),
    (["recorder", "a training step: Llama", "ratio"], 1.05, SAME),
    (["recorder", "a training step: Llama", "ratio"], 1.2, MOVED),
    (["recorder", "a training step: Llama", "seconds"], 2, SAME),
    (["families", "DiT", "host"], 0.8, MOVED),
    (["first call", "a fused GELU", "seconds", "cold"], 1.5, MOVED),
]


@pytest.mark.parametrize(("path", "factor", "expected"), CHANGES)
def test_a_comparison_lists_worse_counts_and_moved_times(path, factor, expected, tmp_path, capsys):
    assert compared(tmp_path, capsys, path, lambda value: value * factor) == expected


def test_a_comparison_fails_if_a_row_was_not_measured(tmp_path, capsys):
    assert compared(tmp_path, capsys, ["steps", LLAMA], lambda row: {}) == MISSING
