"""Device time and host time, measured by pytest-benchmark.

A round of pytest-benchmark's is a batch of calls, so its own statistics are those of a batch. Each
benchmark's `extra_info` has the calls in a batch, the seconds of one call, and any peer's ratio.
"""

import gc
import os
import shutil
import statistics
import subprocess
import sys
import timeit
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch

from tests.support import launches
from tritonops import simulator
from tritonops.runtime.native import fast_path
from tritonops.runtime.native.module import extension

from .case import IS_REHEARSAL, distinct_bytes

WORKING_SET = 400 << 20  # eight times an H100's L2 cache
GRAPH_BYTES = 12 << 30  # some milliseconds of work, against microseconds to start and await it
MEMORY = 16 << 30  # for the copies of a case's arguments
HOST_ROUNDS = 25

if IS_REHEARSAL:
    WORKING_SET = GRAPH_BYTES = 1


def seconds_per_call(benchmark, batch, calls=1, **options):
    """The median, where `batch` makes `calls` calls. The options are `benchmark.pedantic`'s."""
    if benchmark.disabled:
        pytest.skip("pytest-benchmark is disabled, as it is under xdist")
    benchmark.pedantic(batch, **options)
    seconds = benchmark.stats["median"] / calls
    benchmark.extra_info.update(calls=calls, seconds=seconds)
    return seconds


def argument_sets(case):
    """Enough copies of the arguments that none is still in the cache when its turn comes again."""
    first = case.timed_arguments()
    moved = int(case.bytes_moved(first, case.calling(case.eager)(*first)))
    # By what is touched: a diagonal is a small part of its matrix, and needs many more copies.
    copies = min(-(-WORKING_SET // moved), max(MEMORY // distinct_bytes(first), 1), 256)
    return [first, *(case.timed_arguments() for _ in range(copies - 1))], moved


class Replay:
    """A CUDA graph of `calls` calls, so that no host time is measured. Calling it waits for it."""

    def __init__(self, function, sets, moved):
        rounds = max(1, min(GRAPH_BYTES // moved, 256) // len(sets))
        self.calls = rounds * len(sets)
        self.sets = sets  # the graph has their addresses, and does not keep them alive
        self.graph = torch.cuda.CUDAGraph()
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


def large_copy():
    """The replay of a kernel that copies 1 GiB, and the bytes that one copy reads and writes.

    `copy_` would be captured as a memcpy node, and the ceiling is to be that of a kernel.
    """
    source = torch.randn(1 << (10 if IS_REHEARSAL else 28), device="cuda")
    target = torch.empty_like(source)
    moved = 2 * source.nbytes
    return Replay(partial(torch.mul, out=target), [(source, 1)], moved), moved


def repeat(function, calls):
    for _ in range(calls):
        function()


def host_ratio(benchmark, ours, theirs, calls, *, context=nullcontext, warm_ups=3, is_plain=False):
    """The seconds of a call of `ours`, inside `context`, and their ratio to a call of `theirs`.

    The two take turns, so that a busy machine slows both alike. The simulator runs no kernel
    meanwhile. `ours` must launch a Triton kernel, unless it `is_plain` PyTorch on purpose.
    """
    their_rounds = []

    def warm_up():
        our_context.enter_context(context())
        repeat(ours, warm_ups)

    def time_theirs():
        our_context.close()
        # Our rounds run with the garbage collector on, and timeit would turn it off.
        batch = partial(repeat, theirs, calls)
        their_rounds.append(timeit.timeit(batch, setup=gc.enable, number=1))

    fast_path.native_module(waits=True)
    with simulator.dry(), ExitStack() as our_context:
        batch = partial(repeat, ours, calls)
        seconds = seconds_per_call(
            benchmark, batch, calls, setup=warm_up, teardown=time_theirs, rounds=HOST_ROUNDS
        )
        # Afterwards, since counting launches takes host time.
        with context(), launches(any_number=is_plain):
            ours()
    rounds = zip(benchmark.stats["data"], their_rounds, strict=True)
    ratio = statistics.median(our_round / their_round for our_round, their_round in rounds)
    benchmark.extra_info.update(ratio=ratio, peer_seconds=statistics.median(their_rounds) / calls)
    return {"seconds": seconds, "ratio": ratio}


def first_call_seconds(benchmark, folder, *arguments):
    """Time `perf.first_call` in a new process, whose caches are in `folder`.

    The C++ module is put there, since a machine builds that only once.
    """
    fast_path.native_module(waits=True)
    built = extension.library.parent
    shutil.copytree(built, folder / built.name, dirs_exist_ok=True)
    caches = dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(folder))
    caches["TRITONOPS_CACHE_MB"] = ""  # its default
    command = [sys.executable, "-m", "perf.first_call", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | caches, text=True, **pipes) as process:

        def call():
            print("go", file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        assert process.stdout.readline() == "ready\n"
        seconds = seconds_per_call(benchmark, call)
    assert process.returncode == 0
    return seconds
