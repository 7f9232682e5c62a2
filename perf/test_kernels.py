"""Device time on a GPU, and the simulator's counts without one."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest

from tests.support import launches

from .cases import CASES, ROWS
from .counts import PEERS
from .peers import implementations
from .timing import Replay, argument_sets


def time_on_the_device(case, save):
    (sets, moved), seconds = argument_sets(case), {}
    label = case.label(sets[0])
    for name, (function, context) in implementations(case).items():
        with context(), launches() if name == "tritonops" else nullcontext():
            replay = Replay(function, sets, moved)
        seconds[name] = replay.seconds_per_call(7)
        del replay
        save("kernels", label, case=case.name, kind=case.kind, bytes=moved, seconds=seconds)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.name)
def test_row_kernel(case, save):
    time_on_the_device(case, save)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [x for x in CASES if x not in ROWS], ids=lambda case: case.name)
def test_other_kernel(case, save):
    time_on_the_device(case, save)


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("who", ["sm_90", "gfx942", *PEERS])
def test_counts(who, save):
    lines = subprocess.check_output([sys.executable, "-m", "perf.counts", who], text=True)
    for case, figures in map(json.loads, lines.splitlines()):
        save("counts", case, **{who: figures})
