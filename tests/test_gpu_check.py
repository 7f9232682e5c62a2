"""The tools that keep a long or a hung run's results."""

import time

from tests.support import ROOT
from tools import gpu_check
from tools.journal import Journal

TESTS = """
import time, pytest

def test_first(): pass
def test_hangs(): time.sleep(100)
def test_fails(): assert False
def test_skips(): pytest.skip("for a reason")
@pytest.mark.slow
def test_outlasts_the_time(): time.sleep(100)
def test_last(): pass
"""


def test_a_run_survives_a_hung_test_stops_in_time_and_says_what_it_left(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "test_them.py").write_text(TESTS)
    monkeypatch.setenv("TEST_TIMEOUT", "0.5")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    deadline = time.monotonic() + 8
    assert not gpu_check.run_tests(tmp_path, "them", deadline, "-p", "tools.watchdog")
    assert capsys.readouterr().out.splitlines() == [
        "them: 1 passed, 2 failed, 1 skipped, 2 not run. Time ran out",
        "  hung: test_them.py::test_hangs",
        "  failed: test_them.py::test_fails assert False",
        "  1 skipped, for a reason",
        "  2 not run, test_them.py",
    ]
    journal = Journal(tmp_path / "them.journal")
    assert journal.path.read_text().count("started\ttest_them.py::test_first") == 1


SPOILING = """
import os

def test_spoils(): os.environ["SPOILED"] = "1"; assert False
def test_next(): assert "SPOILED" not in os.environ
"""


def test_a_timing_that_fails_does_not_spoil_the_next(tmp_path, monkeypatch, capsys):
    (tmp_path / "test_them.py").write_text(SPOILING)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    assert not gpu_check.run_tests(tmp_path, "them", time.monotonic() + 60, "-x")
    assert capsys.readouterr().out.startswith("them: 1 passed, 1 failed")
