"""The parts of `make perf`, which are markers, and the file that their figures go to."""

import datetime
import json
import platform
from pathlib import Path

import pytest
import torch
import triton

from tritonops import simulator

from . import report

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    simulator.install()
    torch.set_num_threads(1)  # or PyTorch's tiny CPU kernels would wait for their threads

PARTS = {
    "times": "is timed by pytest-benchmark, and needs the machine to itself",
    "counts": "counts what our code does",
    "peers": "counts what a peer does, which no change to our kernels affects",
}
PEERS = ["eager", "plain", "torch.compile", "Liger", "Liger, tiled", "PyTorch's chunks"]


def merge(results, new):
    """Add nested dictionaries of figures to `results`, in place."""
    for key, value in new.items():
        if isinstance(value, dict):
            merge(results.setdefault(key, {}), value)
        else:
            results[key] = value


class ResultsFile:
    """Adds each passed test's figures to the file at once, so that a run can be resumed."""

    def __init__(self, path):
        self.path = path
        self.heading = {
            "date": datetime.date.today().isoformat(),
            "gpu": torch.cuda.get_device_name() if HAS_GPU else None,
            "software": f"torch {torch.__version__}, Triton {triton.__version__}, "
            f"Python {platform.python_version()}",
        }
        self.this_run = dict(self.heading)
        earlier = self.read()
        for key in ("gpu", "software"):
            if earlier and earlier[key] != self.heading[key]:
                raise pytest.UsageError(
                    f"{path} has figures for {earlier[key]}, and this run would add some for "
                    f"{self.heading[key]}. Delete it, or name another file with --results"
                )

    def read(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def pytest_runtest_logreport(self, report):
        if report.when != "call" or not report.passed:
            return
        results = self.read() | self.heading
        for name, figures in report.user_properties:
            if name == "figures":
                merge(results, figures)
                merge(self.this_run, figures)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(results, indent=1) + "\n")

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(report.text(self.this_run))
        terminalreporter.write_line(f"Figures are saved in {self.path}")


def pytest_addoption(parser):
    parser.addoption(
        "--results",
        type=Path,
        default=Path("build/perf.json"),
        help="the file that figures are added to",
    )


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("benchmark"):
        raise pytest.UsageError("perf/ needs pytest-benchmark, which is in the `dev` extra")
    for part, meaning in PARTS.items():
        config.addinivalue_line("markers", f"{part}: {meaning}")
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to this process
        config.pluginmanager.register(ResultsFile(config.getoption("results")))


def part_of(item):
    if "benchmark" in item.fixturenames:
        return "times"
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("who") in PEERS or parameters.get("way") in PEERS:
        return "peers"
    return "counts"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(part_of(item))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("simulator") and HAS_GPU:
        pytest.skip("counts are for machines with no GPU")


@pytest.fixture
def save(record_property):
    """Add figures to a row of a table. They are kept only if the test passes."""

    def save(table, row, **figures):
        record_property("figures", {table: {row: figures}})

    return save
