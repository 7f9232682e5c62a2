"""The long suite is shared out, and goes on after a change."""

import subprocess
import sys

from tools import journal
from tools.journal import ROOT, Journal

TESTS = """
import os, pytest

@pytest.mark.parametrize("n", range(8))
def test_it(n):
    print(n, file=open("ran", "a"))
    assert n != 3 or os.path.exists("mended")
"""


def test_shards_make_one_whole_and_only_what_failed_runs_again(tmp_path):
    def total(*options):
        command = [sys.executable, "-m", "pytest", "-p", "tools.journal", "--journal=j", *options]
        environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [*command, "--keep-older"], cwd=tmp_path, env=environment, capture_output=True
        )
        return done.stdout.decode().splitlines()[-1]

    (tmp_path / "test_them.py").write_text(TESTS)
    total("--shard=1/2")
    assert 0 < len((tmp_path / "ran").read_text().split()) < 8
    total("--shard=2/2")
    (tmp_path / "mended").touch()
    assert total("-p", "xdist.plugin", "-n", "1") == "total: 8 passed, 0 failed, 0 skipped"
    assert sorted((tmp_path / "ran").read_text().split()) == [*"012334567"]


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
