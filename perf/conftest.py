import datetime
import json
import platform
from pathlib import Path

import pytest
import torch
import triton

from tritonops import simulator

from . import report, timing

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    simulator.install()
    torch.set_num_threads(1)  # or PyTorch's tiny CPU kernels would wait for their threads

RESULTS = {
    "date": datetime.date.today().isoformat(),
    "gpu": torch.cuda.get_device_name() if HAS_GPU else None,
    "software": f"torch {torch.__version__}, Triton {triton.__version__}, "
    f"Python {platform.python_version()}",
    "ceiling": timing.copy_ceiling() if HAS_GPU else None,
}


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=Path("build/perf.json"))


def pytest_configure(config):
    if (path := config.getoption("results")).exists():  # from before a hung test ended the run
        RESULTS.update(json.loads(path.read_text()))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("simulator") and HAS_GPU:
        pytest.skip("counts are for machines with no GPU")


@pytest.fixture
def save(pytestconfig):
    """Add figures to a row, and write the file, so that a run that is cut short keeps them."""

    def save(table, row, **figures):
        RESULTS.setdefault(table, {}).setdefault(row, {}).update(figures)
        path = pytestconfig.getoption("results")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(RESULTS, indent=1) + "\n")

    return save


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(report.text(RESULTS))
    terminalreporter.write_line(f"Saved as {config.getoption('results')}")
