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
def test_device_time(case, benchmark, save):
    sets, moved = argument_sets(case)
    functions = implementations(case)
    ours = Replay(functions.pop("tritonops")[0], sets, moved)
    benchmark.pedantic(ours, rounds=7)
    seconds = {"tritonops": benchmark.stats.stats.median / ours.calls}
    del ours
    save("kernels", case.name, kind=case.kind, bytes=moved, seconds=seconds)
    for name, (function, context) in functions.items():
        with context():
            replay = Replay(function, sets, moved)
        seconds[name] = replay.seconds_per_call(7)
        save("kernels", case.name, seconds=seconds)


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("who", ["sm_90", "gfx942", *PEERS])
def test_counts(who, save):
    lines = subprocess.check_output([sys.executable, "-m", "perf.counts", who], text=True)
    for case, figures in map(json.loads, lines.splitlines()):
        save("counts", case, **{who: figures})
