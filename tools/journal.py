"""`pytest -p tools.journal --journal=FILE`: a run that can be cut short, and taken up again.

Each result is appended as it comes. A later run of the same code and versions leaves out what has
passed, was skipped or hung, and prints one total for all.
"""

import hashlib
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETTLED = {"passed", "skipped", "hung"}


class Journal:
    """Lines of a state, a test and a note. A test's last line counts."""

    def __init__(self, path):
        self.path = Path(path)

    def begin(self):
        digest = hashlib.sha256(sys.version.encode())
        for folder in ("tritonops", "tests", "perf"):
            for path in sorted(ROOT.glob(f"{folder}/**/*")):
                digest.update(path.read_bytes() if path.suffix in (".py", ".cpp", ".h") else b"")
        heading = f"{digest.hexdigest()} torch {metadata.version('torch')}\n"
        if not self.path.exists() or not self.path.read_text().startswith(heading):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(heading)

    def add(self, state, *tests, note=""):
        with self.path.open("a") as file:
            file.writelines(f"{state}\t{test}\t{' '.join(note.split())}\n" for test in tests)

    def read(self):
        """Each test's state and note."""
        lines = self.path.read_text().splitlines()[1:] if self.path.exists() else []
        fields = (line.split("\t") for line in lines if line.count("\t") == 2)
        return {test: (state, note) for state, test, note in fields}

    def total(self):
        counts = Counter(state for state, _ in self.read().values())
        failed, left = counts["failed"] + counts["hung"], counts["waiting"] + counts["started"]
        total = f"{counts['passed']} passed, {failed} failed, {counts['skipped']} skipped"
        return total + f", {left} not run" * bool(left)


class Keeper:
    """The hooks of the process that hears all results."""

    def __init__(self, journal, settled):
        journal.begin()
        self.journal = journal
        self.settled = [test for test, (state, _) in journal.read().items() if state in settled]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["settled"] = self.settled

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        known = self.journal.read()
        self.journal.add("waiting", *(test for test in ids if test not in known))

    def pytest_collection_finish(self, session):
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    def pytest_collectreport(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid):
        self.journal.add("started", nodeid)

    def pytest_runtest_logreport(self, report):
        if not report.passed or report.when == "call":
            crash = getattr(report.longrepr, "reprcrash", None)
            is_skip = isinstance(report.longrepr, tuple)
            note = report.longrepr[2] if is_skip else crash.message[:300] if crash else ""
            self.journal.add(report.outcome, report.nodeid, note=note)

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self.settled:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_unconfigure(self):
        print(f"total: {self.journal.total()}")


def pytest_addoption(parser):
    parser.addoption("--journal", help="the file of results so far")
    parser.addoption("--once", action="store_true", help="leave out what has failed too")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        settled = SETTLED | {"failed"} if config.getoption("once") else SETTLED
        keeper = Keeper(Journal(config.getoption("journal")), settled)
        config.pluginmanager.register(keeper, "keeper")


def pytest_collection_modifyitems(config, items):
    keeper = config.pluginmanager.get_plugin("keeper")
    settled = {*(keeper.settled if keeper else config.workerinput["settled"])}
    items[:] = [item for item in items if item.nodeid not in settled]
