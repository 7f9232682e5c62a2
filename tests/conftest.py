import gc
import os
import sys
import unittest
from collections import Counter
from unittest import mock

import pytest
import torch
import triton
from hypothesis import HealthCheck, settings

from tools.sweeps import SWEEP_SEED
from tritonops import progress, simulator
from tritonops.compiler.ir.kernel import Kernel
from tritonops.compiler.ir.verifier import verify_graph, verify_kernel
from tritonops.compiler.schedule.launches import Launches
from tritonops.fusion.regions import traces as traces_module
from tritonops.runtime.native import fast_path
from tritonops.simulator.machine import freeze_heap

# Tests count traces and change the planner's constants. Those of the disk cache turn it on.
os.environ.setdefault("TRITONOPS_CACHE_MB", "0")
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    simulator.install()
# With cold caches, the first tests take the Python path while this is being built.
fast_path.native_module()
torch.set_num_threads(1)  # the tests run in several processes

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
# PyTorch's OpInfo database imports expecttest, only for the base of a class that is not used here.
sys.modules.setdefault("expecttest", unittest)
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each launch over a list searches the heap, which earlier tests' imports have filled."""
    if not HAS_GPU:
        gc.collect()
        freeze_heap()


@pytest.fixture(autouse=True, scope="session")
def verified():
    """Every graph and kernel that any test schedules is checked."""
    schedule = Launches.of

    def of(launches, steps):
        traced = getattr(launches.builder, "traced", None)
        guards = dict(traced.sizes._steps) if traced else {}
        verify_graph(launches.graph)
        for kernel in (step for step in steps if isinstance(step, Kernel)):
            verify_kernel(kernel, launches.memories)
        if traced:  # or the verifier's questions would tie each plan to its sizes
            traced.sizes._steps = guards
        return schedule(launches, steps)

    with mock.patch.object(Launches, "of", of):
        yield


@pytest.fixture
def traces():
    """A spy on the traces that fused functions make."""
    with mock.patch.object(traces_module, "trace", wraps=traces_module.trace) as spy:
        yield spy


@pytest.fixture
def no_progress_lines(monkeypatch):
    """Whether one is printed depends on the clock, and on the tests before."""
    monkeypatch.setattr(progress.logger, "disabled", True)


@pytest.fixture(scope="module")
def small_stretches():
    from tests import support  # which must come after `register_assert_rewrite`

    with support.small_stretches():
        yield


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("failed"):
        terminalreporter.write_line(f"SWEEP_SEED={SWEEP_SEED} picks the same cases again")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    places = Counter()
    for item in items:
        if sweep := item.get_closest_marker("sweep"):
            values = item.callspec.params.values()
            is_fixed = any(case in values for case in sweep.kwargs.get("always", ()))
            if not is_fixed:
                item.add_marker(pytest.mark.drawn)
            if not is_fixed and (places[item.function] + SWEEP_SEED) % sweep.kwargs["every"]:
                item.add_marker(pytest.mark.slow)
            places[item.function] += not is_fixed


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("simulator") and HAS_GPU:
        pytest.skip("needs the simulator, which runs where there is no GPU")
    if (
        item.get_closest_marker("nvidia")
        and triton.runtime.driver.active.get_current_target().backend != "cuda"
    ):
        pytest.skip("holds for NVIDIA's code only")
    torch.manual_seed(0)
