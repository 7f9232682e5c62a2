"""Device time on a GPU, and the simulator's counts without one."""

import json
import subprocess
import sys

import pytest

from .cases import CASES
from .counts import PEERS
from .peers import implementations
from .timing import Replay, argument_sets

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.gpu
@each_case
def test_device_time(case, save):
    (sets, moved), seconds = argument_sets(case), {}
    for name, (function, context) in implementations(case).items():
        with context():
            replay = Replay(function, sets, moved)
        seconds[name] = replay.seconds_per_call(7)
        del replay
        save("kernels", case.name, kind=case.kind, bytes=moved, seconds=seconds)


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("who", ["sm_90", "gfx942", *PEERS])
def test_counts(who, save):
    lines = subprocess.check_output([sys.executable, "-m", "perf.counts", who], text=True)
    for case, figures in map(json.loads, lines.splitlines()):
        save("counts", case, **{who: figures})
