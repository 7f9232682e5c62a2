"""The long suite is shared out, and goes on after a change."""

import subprocess
import sys

import pytest

from tools import journal
from tools.journal import ROOT, Journal

TESTS = """
import os, pytest

@pytest.mark.parametrize("n", range(8))
def test_it(n):
    print(n, file=open("ran", "a"))
    assert n != 3 or os.path.exists("mended")
"""
SKIP_IN_TEARDOWN = """
import pytest

@pytest.fixture
def skips_afterwards():
    yield
    pytest.skip()

def test_it(skips_afterwards):
    assert False
"""


def run(folder, *options):
    command = [sys.executable, "-m", "pytest", "-p", "tools.journal", "--journal=j", "--keep-older"]
    environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        [*command, *options], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_shards_make_one_whole_and_only_what_failed_runs_again(tmp_path):
    def total(*options):
        return run(tmp_path, *options).stdout.splitlines()[-1]

    (tmp_path / "test_them.py").write_text(TESTS)
    total("--shard=1/2")
    assert 0 < len((tmp_path / "ran").read_text().split()) < 8
    total("--shard=2/2")
    (tmp_path / "mended").touch()
    assert total("-p", "xdist.plugin", "-n", "1") == "total: 8 passed, 0 failed, 0 skipped"
    assert sorted((tmp_path / "ran").read_text().split()) == [*"012334567"]
    assert run(tmp_path).returncode == pytest.ExitCode.OK
    assert run(tmp_path, "-k", "misspelt").returncode == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_failure_outlasts_a_later_skip_and_a_run_that_leaves_it_out(tmp_path):
    (tmp_path / "test_them.py").write_text(SKIP_IN_TEARDOWN)
    for done in (run(tmp_path), run(tmp_path, "--once")):
        assert done.stdout.endswith("total: 0 passed, 1 failed, 0 skipped\n")
        assert done.returncode == pytest.ExitCode.TESTS_FAILED


def test_a_file_that_imports_again_is_no_longer_a_failure(tmp_path):
    for text, failures in [("import misspelt", 1), ("def test_it(): pass", 0)]:
        (tmp_path / "test_them.py").write_text(text)
        run(tmp_path, "-p", "xdist.plugin", "-n", "1")
        assert f"{failures} failed" in Journal(tmp_path / "j").total()


def test_another_kind_of_file_is_not_overwritten(tmp_path):
    (path := tmp_path / "test_them.py").write_text(TESTS)
    with pytest.raises(pytest.UsageError, match="is not a journal"):
        Journal(path).begin(keeps_older=False)
    assert path.read_text() == TESTS


def test_results_of_older_source_are_counted_or_dropped(tmp_path, monkeypatch):
    def after_a_change(digest, name, keeps_older):
        monkeypatch.setattr(journal, "digest_of", lambda *_: digest)
        own = Journal(tmp_path / name)
        own.begin(keeps_older)
        own.add("passed", f"test_{digest}")
        return own.total()

    after_a_change("a", "kept", True), after_a_change("a", "dropped", False)
    assert after_a_change("b", "dropped", False) == "1 passed, 0 failed, 0 skipped"
    older = ". 1 results predate the last change to the package"
    assert after_a_change("b", "kept", True) == "2 passed, 0 failed, 0 skipped" + older
