"""The CUDA stand-in shows the races that a GPU could have, and refuses what CUDA refuses.

Each racing program takes `is_right`. If it is false a line is left out, which some seed must show.
"""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_void_p

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

from tests import cuda_stand_in
from tests.cuda_stand_in import SEEDS, seeded
from tests.support import Ops, assert_same, launches, run_python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not cuda_stand_in.IS_ACTIVE, reason="tests the CUDA stand-in itself"),
]
if cuda_stand_in.IS_ACTIVE:
    from tests.cuda_stand_in.kernels import cuda

# From CUDA's driver_types.h
UNSUPPORTED, INVALIDATED, MERGE, UNMATCHED, UNJOINED, ISOLATION = range(900, 906)
IMPLICIT, CAPTURED_EVENT, WRONG_THREAD = range(906, 909)
GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def filled(value):
    """A tensor that is ready for any stream."""
    x = torch.full((8,), float(value), device="cuda")
    torch.cuda.synchronize()
    return x


def holds(x, value):
    return x.tolist() == [value] * 8


@triton.jit
def _double(source, target):
    offsets = tl.arange(0, 8)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


def triton_double(x, out):
    with launches(1):
        _double[(1,)](x, out)


def aten_double(x, out):
    torch.mul(x, 2, out=out)


# Races


def read_after_write(is_right, double=aten_double):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    x, y, z = filled(1), filled(0), filled(0)
    double(x, y)
    if is_right:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        double(y, z)
    torch.cuda.synchronize()
    return holds(z, 4)


def write_after_read(is_right):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    x, y = filled(1), filled(0)
    aten_double(x, y)
    if is_right:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        x.fill_(5)
    return holds(y, 2)  # nothing waits for the side stream, which must therefore run ahead


def result_not_waited_for(is_right):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    x, y = filled(1), filled(0)
    with torch.cuda.stream(side):
        aten_double(x, y)
    if is_right:
        main.wait_stream(side)
    return holds(y, 2)


def event_recorded_too_early(is_right):
    side, event = torch.cuda.Stream(), torch.Event("cuda")
    x, y = filled(1), filled(0)
    event.record()
    aten_double(x, y)
    if is_right:
        event.record()
    with torch.cuda.stream(side):
        event.wait()
        return holds(y, 2)


def event_of_the_driver_api(is_right):
    main, side, event = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Event()
    x, y = filled(1), filled(0)
    event.record()
    aten_double(x, y)
    if is_right:
        assert cuda.cuEventRecord(c_void_p(event.cuda_event), handle(main)) == 0
    with torch.cuda.stream(side):
        event.wait()
        return holds(y, 2)


def memory_reused(is_right, double=aten_double):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    y, x = filled(0), filled(1)
    with torch.cuda.stream(side):
        double(x, y)
    if is_right:
        x.record_stream(side)
    address = x.data_ptr()
    del x
    others = [torch.full((8,), 7.0, device="cuda") for _ in range(8)]
    assert is_right or address in [other.data_ptr() for other in others]
    main.wait_stream(side)
    return holds(y, 2)


def pinned_source_overwritten(is_right):
    source = torch.ones(8).pin_memory()
    x = source.to("cuda", non_blocking=True)
    if is_right:
        torch.cuda.current_stream().synchronize()
    source.fill_(5)
    return holds(x, 1)


def pinned_target_read(is_right):
    target = torch.zeros(8).pin_memory()
    target.copy_(filled(1), non_blocking=True)
    if is_right:
        torch.cuda.current_stream().synchronize()
    return holds(target, 1)


def graph_on_another_stream(is_right):
    main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, y = filled(1), filled(0)
    with torch.cuda.graph(graph):
        aten_double(x, y)
    x.fill_(3)
    if is_right:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        graph.replay()
    main.wait_stream(side)
    return holds(y, 6)


def branches_of_a_graph(is_right):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, y, z = filled(1), filled(0), filled(0)
    with torch.cuda.graph(graph):
        origin = torch.cuda.current_stream()
        side.wait_stream(origin)
        aten_double(x, y)
        if is_right:
            side.wait_stream(origin)
        with torch.cuda.stream(side):
            aten_double(y, z)
        origin.wait_stream(side)
    graph.replay()
    return holds(z, 4)


def triton_read_after_write(is_right):
    return read_after_write(is_right, triton_double)


def triton_memory_reused(is_right):
    return memory_reused(is_right, triton_double)


each_race = pytest.mark.parametrize(
    "program",
    [
        read_after_write,
        write_after_read,
        result_not_waited_for,
        event_recorded_too_early,
        event_of_the_driver_api,
        memory_reused,
        pinned_source_overwritten,
        pinned_target_read,
        graph_on_another_stream,
        branches_of_a_graph,
        triton_read_after_write,
        triton_memory_reused,
    ],
)


def outcomes(program, is_right, seeds):
    found = []
    for seed in seeds:
        with seeded(seed):
            found.append(program(is_right))
    return found


@each_race
def test_a_race_gives_a_wrong_result(program):
    assert not all(outcomes(program, False, SEEDS))


@each_race
def test_the_right_program_is_right_for_every_seed(program):
    assert all(outcomes(program, True, range(12)))


def test_a_seed_gives_one_order_and_its_neighbour_the_other():
    first, second = outcomes(read_after_write, False, [0, 1])
    assert first != second
    assert outcomes(read_after_write, False, [1, 0, 0]) == [second, first, first]


def test_the_environment_sets_the_seed():
    script = "import ctypes; print(ctypes.CDLL(None).exchange_seed(0))"
    assert run_python("-S", "-c", script, CUDA_STAND_IN_SEED="7") == "7\n"


# When work runs


def pending_copy():
    """A pinned tensor of zeros, with a copy of ones to it queued on the current stream."""
    return torch.zeros(8).pin_memory().copy_(filled(1), non_blocking=True)


@pytest.mark.parametrize("kind", ["event", "stream"])
def test_a_query_says_not_ready_and_polling_makes_progress(kind):
    target, stream = pending_copy(), torch.cuda.current_stream()
    polled = stream.record_event() if kind == "event" else stream
    assert not polled.query() and holds(target, 0)
    assert any(polled.query() for _ in range(100))
    assert holds(target, 1)


def test_a_full_queue_runs_its_oldest_work():
    x, target = filled(0), pending_copy()
    for _ in range(1000):
        x.add_(1)
    assert holds(target, 0)
    for _ in range(100):
        x.add_(1)
    assert holds(target, 1) and holds(x, 1100)


def test_freeing_memory_waits_for_the_device():
    target = pending_copy()
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    assert holds(target, 0)
    torch.cuda.empty_cache()
    assert holds(target, 1)


def test_pageable_memory_is_read_at_the_call_and_written_before_it_returns():
    source, scale = torch.ones(8), torch.tensor(3.0)
    x = source.to("cuda", non_blocking=True) * scale
    source.fill_(5)
    scale.fill_(5)
    assert holds(torch.zeros(8).copy_(x, non_blocking=True), 3)


def test_a_shape_that_depends_on_data_waits_for_the_stream():
    x = torch.arange(8, device="cuda") % 3
    assert x.nonzero().flatten().tolist() == [1, 2, 4, 5, 7]
    assert (x + 1)[x == 2].tolist() == [3, 3]
    assert (x * 2).unique().tolist() == [0, 2, 4]


def test_bad_shapes_raise_at_the_call_and_bad_values_at_the_next_synchronisation():
    x = filled(1)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x[:3]
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    x.gather(0, torch.tensor([8]).cuda())
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.cuda.synchronize()


def test_queued_work_ignores_the_state_of_the_thread_that_runs_it():
    x = torch.randn(8, 8)
    product, noise = x.cuda() @ x.cuda(), torch.rand(8, device="cuda")
    host_state = torch.get_rng_state()
    with Ops() as seen, torch.autocast("cpu"), torch.inference_mode():
        torch.cuda.synchronize()
    assert seen.names == [] and torch.get_rng_state().equal(host_state)
    assert_same(product, x @ x)
    assert noise.unique().numel() == 8


def test_threads_queue_and_wait_at_once():
    start = threading.Barrier(4)

    def count(step):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(8, device="cuda")
            for _ in range(50):
                x = x + step
                torch.cuda.empty_cache()
                torch.cuda.synchronize()
            return holds(x, 50 * step)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(count, range(4)))


# Random ops


def test_random_ops_follow_the_generator_at_the_call():
    torch.cuda.manual_seed(1)
    first = torch.rand(8, device="cuda")
    with torch.random.fork_rng([0]):
        forked = torch.rand(8, device="cuda")
    second = torch.rand(8, device="cuda")
    own = torch.rand(8, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
    assert own.equal(first) and forked.equal(second) and not first.equal(second)


def test_a_checkpoint_draws_the_same_mask_again():
    x = torch.ones(256, device="cuda", requires_grad=True)
    y = checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False)
    y.sum().backward()
    assert_same(x.grad, y)
    assert y.unique().tolist() == [0, 2]


def test_each_replay_draws_what_an_eager_call_would():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noise = torch.rand(8, device="cuda") + torch.rand(8, device="cuda")
    torch.cuda.manual_seed(1)
    expected = [torch.rand(8, device="cuda") + torch.rand(8, device="cuda") for _ in range(2)]
    torch.cuda.manual_seed(1)
    for eager in expected:
        graph.replay()
        assert_same(noise, eager)
    assert not expected[0].equal(expected[1])


# Capture. A failed `torch.cuda.graph` spoils PyTorch's later captures, so these call CUDA to begin
# and to end.


def handle(stream):
    return c_void_p(stream.cuda_stream)


def end_capture(stream):
    error = cuda.cudaStreamEndCapture(handle(stream), byref(c_void_p()))
    cuda.cudaGetLastError()
    return error


@contextlib.contextmanager
def capture(ends_with, mode=GLOBAL):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert cuda.cudaStreamBeginCapture(handle(stream), mode) == 0
        try:
            yield stream
        finally:
            error = end_capture(stream)
    assert error == ends_with


def error_of(call):
    try:
        call()
    except torch.AcceleratorError as error:
        return error.error_code
    return 0


class Outside:
    """What exists before a capture begins."""

    def __init__(self):
        self.x, self.host, self.graph = filled(1), torch.zeros(8), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.x.add_(1)
        self.stream = torch.cuda.default_stream()
        self.event = self.stream.record_event()


ALWAYS_REFUSED = {
    "wait for an uncaptured event": (ISOLATION, lambda s, outside: s.wait_event(outside.event)),
    "synchronise the stream": (UNSUPPORTED, lambda s, outside: s.synchronize()),
    "query the stream": (UNSUPPORTED, lambda s, outside: s.query()),
    "synchronise the device": (UNSUPPORTED, lambda s, outside: torch.cuda.synchronize()),
    "synchronise an event": (CAPTURED_EVENT, lambda s, outside: s.record_event().synchronize()),
    "query an event": (CAPTURED_EVENT, lambda s, outside: s.record_event().query()),
    "fork to the default stream": (IMPLICIT, lambda s, outside: outside.stream.wait_stream(s)),
    "a shape from data": (UNSUPPORTED, lambda s, outside: outside.x.nonzero()),
}
UNSAFE = {
    "synchronise another stream": lambda outside: outside.stream.synchronize(),
    "query an uncaptured event": lambda outside: outside.event.query(),
}


@pytest.mark.parametrize("mode", [GLOBAL, RELAXED])
@pytest.mark.parametrize("name", ALWAYS_REFUSED)
def test_a_capture_refuses(name, mode):
    (error, call), outside = ALWAYS_REFUSED[name], Outside()
    with capture(INVALIDATED, mode) as stream:
        assert error_of(lambda: call(stream, outside)) == error
        assert error_of(lambda: outside.x.add_(1)) == INVALIDATED
    assert holds(outside.x, 1)


@pytest.mark.parametrize("name", UNSAFE)
@pytest.mark.parametrize(
    ("mode", "on_own_thread", "on_another_thread"),
    [(GLOBAL, UNSUPPORTED, UNSUPPORTED), (THREAD_LOCAL, UNSUPPORTED, 0), (RELAXED, 0, 0)],
)
def test_the_mode_says_which_threads_may_make_unsafe_calls(
    name, mode, on_own_thread, on_another_thread
):
    outside = Outside()
    with capture(INVALIDATED if on_own_thread else 0, mode):
        assert error_of(lambda: UNSAFE[name](outside)) == on_own_thread
    with capture(INVALIDATED if on_another_thread else 0, mode), ThreadPoolExecutor(1) as pool:
        assert pool.submit(error_of, lambda: UNSAFE[name](outside)).result() == on_another_thread


def test_a_capture_refuses_allocation_pageable_copies_and_graph_launches():
    outside, size = Outside(), ctypes.c_size_t(32)
    addresses = c_void_p(outside.x.data_ptr()), c_void_p(outside.host.data_ptr())
    executable = c_void_p(outside.graph.raw_cuda_graph_exec())
    with capture(INVALIDATED):
        assert cuda.cudaMalloc(byref(c_void_p()), size) == UNSUPPORTED
    with capture(INVALIDATED) as stream:
        assert cuda.cudaMemcpyAsync(*addresses, size, 1, handle(stream)) == UNSUPPORTED
    with capture(INVALIDATED) as stream:
        assert cuda.cudaGraphLaunch(executable, handle(stream)) == UNSUPPORTED


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_stream_joins_a_capture_by_an_event_and_must_be_joined_back(is_joined):
    x, side, status = filled(1), torch.cuda.Stream(), c_int()
    with capture(0 if is_joined else UNJOINED) as origin, torch.cuda.stream(side):
        side.wait_stream(origin)
        assert cuda.cuStreamIsCapturing(handle(side), byref(status)) == 0
        assert status.value == 1
        x.add_(1)
        if is_joined:
            origin.wait_stream(side)
    with torch.cuda.stream(side):
        assert not torch.cuda.is_current_stream_capturing() and holds(x, 1)


def test_two_captures_cannot_merge():
    with capture(INVALIDATED) as first, capture(INVALIDATED) as second:
        assert error_of(lambda: second.wait_stream(first)) == MERGE


def test_a_capture_ends_on_its_own_stream_and_thread():
    side = torch.cuda.Stream()
    with capture(INVALIDATED) as origin:
        side.wait_stream(origin)
        assert end_capture(side) == UNMATCHED
    with capture(INVALIDATED) as origin, ThreadPoolExecutor(1) as pool:
        assert pool.submit(end_capture, origin).result() == WRONG_THREAD


def test_a_captured_event_is_of_no_use_afterwards():
    with capture(0) as stream:
        event = stream.record_event()
    assert error_of(event.wait) == error_of(event.query) == CAPTURED_EVENT


def test_the_default_stream_cannot_be_captured():
    assert cuda.cudaStreamBeginCapture(None, GLOBAL) == cuda.cudaGetLastError() == UNSUPPORTED
