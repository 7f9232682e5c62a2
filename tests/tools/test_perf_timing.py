"""Timings go through pytest-benchmark. No test here depends on how long anything took."""

import json
import os
import statistics
import subprocess
import sys

import pytest

from tests.support import ROOT

BENCHMARKS = """
import contextlib, torch, tritonops
from perf.timing import HOST_ROUNDS, host_ratio
from tests.support import DEVICE

x = torch.ones(16, device=DEVICE)

def test_ours(benchmark, save):
    events = []

    def ours():
        events.append("ours")
        tritonops.add(x, x)

    @contextlib.contextmanager
    def context():
        events.append("enter")
        yield
        events.append("exit")

    theirs = lambda: events.append("theirs")
    save("host", "add", **host_ratio(benchmark, ours, theirs, 2, context=context, warm_ups=1))
    one_round = ["enter", "ours", "ours", "ours", "exit", "theirs", "theirs"]
    assert events == one_round * HOST_ROUNDS + ["enter", "ours", "exit"]

def test_plain(benchmark, save):
    save("host", "plain", **host_ratio(benchmark, lambda: x + x, lambda: x + x, 2))

def test_count(save):
    save("recorder", "launches", ratio=0.5)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perf")
    (folder / "test_them.py").write_text(BENCHMARKS)
    return folder


def run_benchmarks(folder, *options):
    """What pytest printed."""
    # pytest-benchmark turns itself off in what it takes for a worker of xdist's.
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_XDIST_WORKER"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, "-m", "pytest", "-p", "perf.conftest", "--results=perf.json"]
    done = subprocess.run(
        [*command, *options], cwd=folder, env=environment, capture_output=True, text=True
    )
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def first_run(folder):
    return run_benchmarks(folder, "-m", "times", "--benchmark-json=times.json")


def test_the_json_has_each_round_the_time_of_a_call_and_the_peers_ratio(folder, first_run):
    assert "1 failed, 1 passed, 1 deselected" in first_run
    ours = json.loads((folder / "times.json").read_text())["benchmarks"][0]
    extra, rounds = ours["extra_info"], ours["stats"]["data"]
    assert (ours["name"], len(rounds), extra["calls"]) == ("test_ours", 25, 2)
    assert extra["seconds"] == statistics.median(rounds) / 2
    saved = json.loads((folder / "perf.json").read_text())["host"]["add"]
    assert saved.keys() == {"seconds", "ratio"}
    assert extra.keys() == {"calls", "seconds", "ratio", "peer_seconds"}


def test_a_timing_in_which_no_kernel_launched_fails_and_is_not_saved(folder, first_run):
    assert "test_plain - AssertionError: 0 launches" in first_run
    assert "plain" not in json.loads((folder / "perf.json").read_text())["host"]


def test_a_second_run_is_compared_with_the_first_and_adds_to_its_figures(folder, first_run):
    figures = json.loads((folder / "perf.json").read_text())
    figures["host"]["earlier"] = {"seconds": 1, "ratio": 1}
    (folder / "perf.json").write_text(json.dumps(figures))
    printed = run_benchmarks(folder, "-k", "not plain", "--benchmark-compare=times.json")
    assert "test_ours (times)" in printed
    assert "test_ours (NOW)" in printed
    figures = json.loads((folder / "perf.json").read_text())
    assert figures["host"].keys() == {"add", "earlier"}
    assert figures["recorder"] == {"launches": {"ratio": 0.5}}
