"""The check on a GPU: what it keeps of a long or a hung run, and what it does not call a pass."""

import contextlib
import dataclasses
import os
import sys
import time
from importlib import metadata
from unittest import mock

import pytest
import torch

from perf import report, test_kernels
from perf.cases import CASES, ROWS
from tests.support import ROOT
from tools import gpu_check
from tools.gpu_check import Part, Step
from tritonops.runtime.native.extension import Extension


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, in which pytest starts quickly."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


TESTS = """
import faulthandler, time, pytest

def test_first(): print("ran", file=open("first", "a"))
def test_hangs(): time.sleep(100)
def test_fails(): assert False
def test_skips(): pytest.skip("for a reason")
def test_outlasts_the_time(): faulthandler.cancel_dump_traceback_later(), time.sleep(100)
def test_last(): pass
"""


def test_a_run_survives_a_hung_test_stops_in_time_and_says_what_it_left(
    folder, monkeypatch, capsys
):
    (folder / "test_them.py").write_text(TESTS)
    monkeypatch.setenv("TEST_TIMEOUT", "0.5")
    deadline = time.monotonic() + 8
    assert not gpu_check.run_tests(folder / "log", "them", deadline, "-p", "tools.watchdog")
    assert capsys.readouterr().out.splitlines() == [
        "them: 1 passed, 2 failed, 1 skipped, 2 not run. Time ran out",
        "  hung: test_them.py::test_hangs",
        "  failed: test_them.py::test_fails assert False",
        "  1 skipped, for a reason",
        "  2 not run, test_them.py",
    ]
    assert (folder / "first").read_text() == "ran\n"


SPOILING = """
import os

def test_spoils(): os.environ["SPOILED"] = "1"; assert False
def test_next(): assert "SPOILED" not in os.environ
"""


def test_a_timing_that_fails_does_not_spoil_the_next(folder, capsys):
    (folder / "test_them.py").write_text(SPOILING)
    assert not gpu_check.run_tests(folder / "log", "them", time.monotonic() + 60, "-x")
    assert capsys.readouterr().out.startswith("them: 1 passed, 1 failed")


STEPS = """
import pytest, time

def test_passes(): open("ran", "w")
def test_skips(): pytest.skip("for a reason")
def test_waits(): time.sleep(100)
"""


def check(folder, monkeypatch, *steps):
    """The exit status of the default part, if it has these steps and a minute."""
    (folder / "test_them.py").write_text(STEPS)
    warm_up = [sys.executable, "-c", "import time; time.sleep(100)"]
    monkeypatch.setitem(gpu_check.PARTS, "training", Part(warm_up, 0, steps, is_timed=False))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return gpu_check.main(["--out", "out", "--minutes", "1"])


PASSING = Step("first", 1, ["-k", "passes or skips"])
# A part's steps, its exit status, and a line of its log.
OUTCOMES = {
    "all ran": ([PASSING], 0, "training: passed"),
    "not reached": ([PASSING, Step("late", 0, [])], 1, "late: not reached"),
    "cut short": ([Step("long", 0.05, [])], 1, "training: NOT PASSED: long"),
    "all skipped": ([Step("none", 1, ["-k", "skips"])], 1, "training: NOT PASSED: none"),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_a_part_passes_only_if_all_of_it_ran(name, folder, monkeypatch):
    steps, status, line = OUTCOMES[name]
    monkeypatch.setattr(gpu_check, "LOAD_MODULE", "")
    assert check(folder, monkeypatch, *steps) == status
    assert line in (folder / "out/training.log").read_text().splitlines()


def test_a_failed_build_stops_the_check_and_its_log_is_kept(folder, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(gpu_check, "extension", Extension(print))  # whose path is not yet known
    assert check(folder, monkeypatch, PASSING) == 1
    assert "the C++ module is missing" in capsys.readouterr().out
    assert "Error" in (folder / "out/build.log").read_text()
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("installed", "found"), [("5.1.0", "5.1.0"), (metadata.PackageNotFoundError, "none")]
)
def test_a_missing_or_old_pytest_benchmark_is_named_before_anything_runs(
    installed, found, folder, monkeypatch, capsys
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(metadata, "version", mock.Mock(side_effect=[installed]))
    monkeypatch.setattr(gpu_check, "run_part", mock.Mock(return_value=True))
    assert gpu_check.main(["tests", "--out", "out"]) == 0  # which times nothing
    with pytest.raises(SystemExit):
        gpu_check.main(["tests", "kernels", "--out", "out"])
    message = f"timings need pytest-benchmark 5.2 or later, and this Python has {found}."
    assert message in capsys.readouterr().err
    assert gpu_check.run_part.call_count == 1


def test_plain_pytorch_is_not_timed_under_our_name(monkeypatch):
    def replay(function, sets, moved):
        function(*sets[0])
        return mock.Mock(calls=4)

    def implementations(case):
        return {"tritonops": (case.ours, contextlib.nullcontext)}

    case = CASES[0]
    plain = dataclasses.replace(case, ours=case.eager)
    save = mock.Mock()
    benchmark = mock.Mock(disabled=False, stats={"median": 2.0}, extra_info={})
    monkeypatch.setattr(test_kernels, "Replay", replay)
    monkeypatch.setattr(test_kernels, "implementations", implementations)
    monkeypatch.setattr(test_kernels, "argument_sets", lambda case: ([case.make(1)], 1))
    with pytest.raises(AssertionError, match="0 launches"):
        test_kernels.time_on_the_device(benchmark, plain, "tritonops", save)
    save.assert_not_called()
    test_kernels.time_on_the_device(benchmark, case, "tritonops", save)
    assert save.call_args.args == ("kernels", "gpt2 mul f32, 8 x 1 x 3072")
    assert save.call_args.kwargs["seconds"] == {"tritonops": 0.5}


def test_a_summary_has_the_size_that_was_timed_and_tokens_a_second():
    case = ROWS[0]
    label = case.label(case.make(3))
    kernel = {"case": case.name, "bytes": 10**9, "seconds": {"tritonops": 0.001}}
    step = {"tokens": 8192, "seconds": 0.5, "peak": 3e9, "losses": [11, 10]}
    results = {"gpu": "A GPU", "software": "", "date": ""}
    results["copy"] = {"1 GiB": {"bytes": 2e9, "seconds": 0.001}}
    text = report.summary(results | {"kernels": {label: kernel}, "training": {"a model": step}})
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["a model", "500.0", "16,384", "3.00", "11.000", "10.000"] in rows
    assert ["RMSNorm, 3 x 2048", "1000", "1000.0", "1000", "50%"] in rows
