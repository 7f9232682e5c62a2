"""Device time, from replays of a CUDA graph so that no host time is in it, and host time."""

import shutil
import statistics
import time
from contextlib import nullcontext

import torch

from tritonops import simulator
from tritonops.runtime.native import fast_path
from tritonops.runtime.native.module import extension

from .case import IS_REHEARSAL, distinct_bytes

WORKING_SET = 400 << 20  # eight times an H100's L2 cache
GRAPH_BYTES = 12 << 30  # some milliseconds of work, against microseconds to start and await it
MEMORY = 16 << 30  # for the copies of a case's arguments

if IS_REHEARSAL:
    WORKING_SET = GRAPH_BYTES = 1


def argument_sets(case):
    """Enough copies of the arguments that none is still in the cache when its turn comes again."""
    first = case.timed_arguments()
    moved = int(case.bytes_moved(first, case.calling(case.eager)(*first)))
    # By what is touched: a diagonal is a small part of its matrix, and needs many more copies.
    copies = min(-(-WORKING_SET // moved), max(MEMORY // distinct_bytes(first), 1), 256)
    return [first, *(case.timed_arguments() for _ in range(copies - 1))], moved


class Replay:
    """Calling it runs `calls` calls of the function, and waits for them."""

    def __init__(self, function, sets, moved):
        rounds = max(1, min(GRAPH_BYTES // moved, 256) // len(sets))
        self.calls, self.sets, self.graph = rounds * len(sets), sets, torch.cuda.CUDAGraph()
        for args in sets:
            function(*args)
        with torch.cuda.graph(self.graph):
            for _ in range(rounds):
                results = [function(*args) for args in sets]  # alive together, so at new addresses
                del results
        self()

    def __call__(self):
        self.graph.replay()
        torch.cuda.synchronize()

    def seconds_per_call(self, repeats=5):
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            self()
            times.append(time.perf_counter() - start)
        return statistics.median(times) / self.calls


def copy_ceiling():
    """Bytes a second, read plus written, of a 1 GiB device-to-device copy."""
    source = torch.randn(1 << (10 if IS_REHEARSAL else 28), device="cuda")
    target = torch.empty_like(source)
    moved = 2 * source.nbytes
    return moved / Replay(target.copy_, [(source,)], moved).seconds_per_call(9)


def cold_cache(folder):
    """For Triton: one with no kernel, and with the C++ module, which a machine builds only once."""
    fast_path.native_module(waits=True)
    shutil.copytree(extension.library.parent, folder / extension.library.parent.name)
    return str(folder)


def host_ratio(ours, theirs, count, context=nullcontext, warm_ups=3):
    """Our seconds a call, and those over PyTorch's. The simulator runs no kernel meanwhile."""

    def seconds(function, count):
        start = time.perf_counter()
        for _ in range(count):
            function()
        return (time.perf_counter() - start) / count

    fast_path.native_module(waits=True)
    rounds = []
    with simulator.dry():
        for _ in range(25):  # in turns, so that a busy machine slows both alike
            with context():
                for _ in range(warm_ups):
                    ours()
                own = seconds(ours, count)
            rounds.append((own, own / seconds(theirs, count)))
    return dict(
        zip(["seconds", "ratio"], map(statistics.median, zip(*rounds, strict=True)), strict=True)
    )
