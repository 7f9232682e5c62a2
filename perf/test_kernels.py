"""Device time on a GPU, and the simulator's counts without one."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch._inductor.exc import InductorError

from tests.support import launches

from .cases import CASES, ROWS
from .counts import PEERS
from .peers import implementations
from .timing import Replay, argument_sets, large_copy, seconds_per_call

TIMED_CASES = {
    "test_row_kernel": ROWS,
    "test_other_kernel": [case for case in CASES if case not in ROWS],
}


def pytest_generate_tests(metafunc):
    """A benchmark for each implementation of each case. Finding them imports the peers."""
    if metafunc.function.__name__ not in TIMED_CASES:
        return
    cases = TIMED_CASES[metafunc.function.__name__] if torch.cuda.is_available() else []
    pairs = [
        pytest.param(case, who, id=f"{case.name}: {who}")
        for case in cases
        for who in implementations(case)
    ]
    metafunc.parametrize(("case", "who"), pairs)


def time_on_the_device(benchmark, case, who, save):
    sets, moved = argument_sets(case)
    function, context = implementations(case)[who]
    try:
        with context(), launches() if who == "tritonops" else nullcontext():
            replay = Replay(function, sets, moved)
    except InductorError:
        pytest.skip("torch.compile cannot compile this case")
    label = case.label(sets[0])
    benchmark.group = label
    benchmark.extra_info["bytes"] = moved
    seconds = seconds_per_call(benchmark, replay, replay.calls, rounds=7)
    save("kernels", label, case=case.name, kind=case.kind, bytes=moved, seconds={who: seconds})


@pytest.mark.gpu
def test_copy_ceiling(benchmark, save):
    replay, moved = large_copy()
    benchmark.extra_info["bytes"] = moved
    seconds = seconds_per_call(benchmark, replay, replay.calls, rounds=9)
    save("copy", "1 GiB", bytes=moved, seconds=seconds)


@pytest.mark.gpu
def test_row_kernel(benchmark, case, who, save):
    time_on_the_device(benchmark, case, who, save)


@pytest.mark.gpu
def test_other_kernel(benchmark, case, who, save):
    time_on_the_device(benchmark, case, who, save)


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("who", ["sm_90", "gfx942", *PEERS])
def test_counts(who, save):
    lines = subprocess.check_output([sys.executable, "-m", "perf.counts", who], text=True)
    for case, figures in map(json.loads, lines.splitlines()):
        save("counts", case, **{who: figures})
