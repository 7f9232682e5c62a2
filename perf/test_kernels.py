"""Device time on a GPU, and the simulator's counts without one."""

import pytest

from tritonops import simulator

from .cases import CASES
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
@each_case
def test_counts(case, save):
    args = case.make(case.small)
    with simulator.record() as recorded:
        result = case.calling(case.ours)(*args)
    moved = sum(launch.dram_bytes for launch in recorded)
    save(
        "counts",
        case.name,
        launches=len(recorded),
        traffic=moved / case.bytes_moved(args, result),
        coalescing=min(launch.coalescing for launch in recorded),
        request=min(launch.bytes_per_request for launch in recorded),
        instructions=sum(launch.instructions for launch in recorded) / moved,
        registers=max(launch.resources["REG"] for launch in recorded),
    )
