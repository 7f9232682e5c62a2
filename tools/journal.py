"""`pytest -p tools.journal --journal=FILE`: a run that can be cut short, and taken up again.

Each result is appended as it comes. A later run with the same versions leaves out what has passed,
was skipped or hung, and prints one total for all. It runs all again once the source has changed,
unless it is given `--keep-older`. `python -m tools.journal FILE` lists failures and seconds.
"""

import argparse
import functools
import hashlib
import platform
import re
import zlib
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest
import triton

ROOT = Path(__file__).parents[1]
SETTLED = {"passed", "skipped", "hung"}
HEADING = re.compile(r"\d+\.\d+\.\S+ \S+ \S+ \w+\n")


def digest_of(*folders):
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(ROOT.glob(f"{folder}/**/*")):
            digest.update(path.read_bytes() if path.suffix in (".py", ".cpp", ".h") else b"")
    return digest.hexdigest()[:12]


class Result(NamedTuple):
    """A test is "waiting", then "started", and then "passed", "failed" or "skipped".

    tools.gpu_check marks one that never ended as "hung". A file that had failed to import, and
    now imports, is "collected".
    """

    state: str
    note: str = ""
    seconds: float = 0
    package_digest: str = ""  # of the source that gave it


class Journal:
    """A heading, and then a line for each result. A test's last line counts."""

    def __init__(self, path):
        self.path = Path(path)

    @functools.cached_property
    def package_digest(self):
        return digest_of("tritonops")

    def begin(self, keeps_older):
        """The heading has the versions, and a digest of the source that the run began with."""
        versions = [platform.python_version(), metadata.version("torch"), triton.__version__]
        prefix = f"{' '.join(versions)} "
        heading = f"{prefix}{digest_of('tritonops', 'tests', 'perf')}\n"
        old = self.path.read_text() if self.path.exists() else ""
        if old and not HEADING.match(old):
            raise pytest.UsageError(f"{self.path} is not a journal, and would be overwritten")
        if not old.startswith(prefix if keeps_older else heading):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(heading)

    def add(self, state, *tests, note="", seconds=0):
        rest = f"{state}\t{' '.join(note.split())}\t{seconds:.2f}\t{self.package_digest}\n"
        with self.path.open("a") as file:
            file.writelines(f"{test}\t{rest}" for test in tests)

    def read(self):
        lines = self.path.read_text().splitlines()[1:] if self.path.exists() else []
        rows = (line.split("\t") for line in lines if line.count("\t") == 4)
        return {
            test: Result(state, note, float(seconds), digest)
            for test, state, note, seconds, digest in rows
        }

    def total(self, tests=None):
        """Of these tests, or of all that it has."""
        results = [x for test, x in self.read().items() if tests is None or test in tests]
        counts = Counter(x.state for x in results)
        failed, left = counts["failed"] + counts["hung"], counts["waiting"] + counts["started"]
        older = sum(x.state in SETTLED and x.package_digest != self.package_digest for x in results)
        total = f"{counts['passed']} passed, {failed} failed, {counts['skipped']} skipped"
        if left:
            total += f", {left} not run"
        if older:
            total += f". {older} results predate the last change to the package"
        return total


class JournalPlugin:
    """The hooks of pytest's main process, to which xdist's workers report."""

    def __init__(self, journal, settled):
        self.journal = journal
        self.settled = [test for test, x in journal.read().items() if x.state in settled]
        self.failed = {test for test, x in journal.read().items() if x.state == "failed"}
        self.tests = set()  # of this run, with those that it leaves out as settled

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["settled"] = self.settled

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.tests.update(getattr(node, "workeroutput", {}).get("selected", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        known = self.journal.read()
        self.journal.add("waiting", *(test for test in ids if test not in known))
        self.tests.update(ids)
        # xdist reports no collection that passed, so a file that now imports shows by its tests.
        files = {test.partition("::")[0] for test in ids}
        self.journal.add("collected", *self.failed & files)

    def pytest_collection_finish(self, session):
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    def pytest_collectreport(self, report):
        if not report.passed:
            self.tests.add(report.nodeid)
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid):
        self.journal.add("started", nodeid)

    def pytest_runtest_logreport(self, report):
        if report.skipped and report.when == "teardown":
            return  # or it would overwrite the call's failure
        if not report.passed or report.when == "call":
            crash = getattr(report.longrepr, "reprcrash", None)
            is_skip = isinstance(report.longrepr, tuple)
            note = report.longrepr[2] if is_skip else crash.message[:300] if crash else ""
            seconds = getattr(report, "duration", 0)
            self.journal.add(report.outcome, report.nodeid, note=note, seconds=seconds)
        if report.failed:  # pytest's own report comes at the end, which the run may not reach
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)

    def pytest_sessionfinish(self, session, exitstatus):
        """The run fails if a test that it left out had failed before."""
        if self.tests and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            states = {x.state for test, x in self.journal.read().items() if test in self.tests}
            has_failed = states & {"failed", "hung"}
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if has_failed else pytest.ExitCode.OK

    def pytest_unconfigure(self):
        print(f"total: {self.journal.total(self.tests)}")


def shard(text):
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise argparse.ArgumentTypeError(f"{text} is not i/n with i from 1 to n")
    return number, count


def pytest_addoption(parser):
    parser.addoption("--journal", default="build/tests.journal", help="the file of results")
    parser.addoption("--once", action="store_true", help="leave out what has failed too")
    parser.addoption("--keep-older", action="store_true", help="trust results of older source")
    parser.addoption("--shard", type=shard, default=(1, 1), help="i/n runs the i-th of n parts")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        journal = Journal(config.getoption("journal"))
        journal.begin(config.getoption("keep_older"))
        settled = SETTLED | {"failed"} if config.getoption("once") else SETTLED
        config.pluginmanager.register(JournalPlugin(journal, settled), "journal")


@pytest.hookimpl(trylast=True)  # after `-m` and `-k` have selected
def pytest_collection_modifyitems(config, items):
    number, count = config.getoption("shard")
    items[:] = [x for x in items if zlib.crc32(x.nodeid.encode()) % count == number - 1]
    selected = [item.nodeid for item in items]
    if plugin := config.pluginmanager.get_plugin("journal"):
        plugin.tests.update(selected)
    else:
        config.workeroutput["selected"] = selected
    settled = {*(plugin.settled if plugin else config.workerinput["settled"])}
    items[:] = [item for item in items if item.nodeid not in settled]


def main():
    parser = argparse.ArgumentParser(description="List a journal's failures and slowest tests.")
    parser.add_argument("file", type=argparse.FileType())
    journal, seconds, counts = Journal(parser.parse_args().file.name), Counter(), Counter()
    for test, result in journal.read().items():
        function = test.partition("[")[0]
        seconds[function] += result.seconds
        counts[function] += result.state not in ("waiting", "started")
        if result.state in ("failed", "hung"):
            print(f"{result.state}: {test}: {result.note}")
    for function, took in (+seconds).most_common(30):
        print(f"{took:7.0f} s for {counts[function]:4} cases of {function}")
    print(f"{seconds.total():7.0f} s in all: {journal.total()}")


if __name__ == "__main__":
    main()
