"""All that was called before a barrier is launched before it.

Each program is right in plain PyTorch, with no more waits than CUDA asks for.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import tritonops
from tests import cuda_stand_in
from tests.capture.test_random_programs import assert_seeds_as_eager, in_a_block, in_a_function
from tests.cuda_stand_in import SEEDS, seeded
from tests.random_events import EVENTS
from tests.support import Calls, is_lazy, launches, rand, run_python
from tritonops.fusion.builder import ProgramBuilder

pytestmark = pytest.mark.gpu


def assert_as_plain(program):
    """`program` takes a function that fuses a module, and gives tensors."""

    def outcome(fuse, seed):
        torch.manual_seed(seed)  # so that stale memory holds other values
        with seeded(seed):
            results = program(lambda module: (fuse(module), module)[1])
        return [x.detach().cpu() for x in results]

    for seed in SEEDS:
        with launches():
            found = outcome(tritonops.fuse_model, seed)
        torch.testing.assert_close(found, outcome(lambda module: None, seed))


def through_an_event(make):
    def order(main, side):
        event = make()
        event.record(main)
        event.wait(side)

    return order


def polling(is_done):
    while not is_done():
        pass


def on_another_thread(main, side):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(side.wait_stream, main).result()


def as_torch_stream(stream):
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


# After each, work on `side` follows what `main` had been given.
BARRIERS = {
    "wait_stream": lambda main, side: side.wait_stream(main),
    "torch.Stream.wait_stream": lambda main, side: as_torch_stream(side).wait_stream(
        as_torch_stream(main)
    ),
    "torch.cuda.Event": through_an_event(torch.cuda.Event),
    "torch.Event": through_an_event(lambda: torch.Event("cuda")),
    "an event's synchronize": lambda main, side: main.record_event().synchronize(),
    "a stream's synchronize": lambda main, side: main.synchronize(),
    "torch.Stream.synchronize": lambda main, side: as_torch_stream(main).synchronize(),
    "torch.cuda.synchronize": lambda main, side: torch.cuda.synchronize(),
    "torch.accelerator.synchronize": lambda main, side: torch.accelerator.synchronize(),
    "a stream's query": lambda main, side: polling(main.query),
    "torch.Stream.query": lambda main, side: polling(as_torch_stream(main).query),
    "item": lambda main, side: torch.zeros(1, device="cuda").item(),
    "another thread's wait": on_another_thread,
}
each_barrier = pytest.mark.parametrize("barrier", BARRIERS)


def streams():
    return torch.cuda.current_stream(), torch.cuda.Stream()


@each_barrier
def test_a_second_stream_reads_a_result(barrier):
    def forward(x):
        main, side = streams()
        h = x.sin() * 2 + 1
        BARRIERS[barrier](main, side)
        with torch.cuda.stream(side):
            y = h.cos() * 2
        main.wait_stream(side)
        return h, y

    assert_as_plain(lambda fused: fused(Calls(forward))(rand(8)))


@each_barrier
def test_a_second_stream_overwrites_an_input(barrier):
    def forward(x):
        main, side = streams()
        h = x.sin() * 2 + 1
        BARRIERS[barrier](main, side)
        with torch.cuda.stream(side):
            x.zero_()
        return [h]

    assert_as_plain(lambda fused: fused(Calls(forward))(rand(8)))


def test_a_barrier_on_another_stream_or_device_cuts_nothing():
    x, side = rand(8), torch.cuda.Stream()
    with launches(1), tritonops.fusing():
        y = x.sin() * 2
        side.synchronize()
        as_torch_stream(side).record_event()
        for other in range(1, torch.cuda.device_count()):
            torch.cuda.synchronize(other)
        assert is_lazy(y)


def test_an_offloaded_weights_memory_goes_to_a_prefetch():
    def program(fused):
        def forward(x):
            h = norm(x)
            main.synchronize()
            norm.weight.data = on_host
            with torch.cuda.stream(side):
                prefetched = on_host.neg().pin_memory().to("cuda", non_blocking=True)
            main.wait_stream(side)
            return h * 2, prefetched

        (main, side), norm, on_host = streams(), nn.LayerNorm(8).cuda(), torch.randn(8)
        with torch.cuda.stream(side):
            norm.weight.data = on_host.cuda()
        with torch.no_grad():
            return fused(Calls(forward))(rand(4, 8))

    assert_as_plain(program)


@pytest.mark.parametrize("write_comes", ["before backward", "after backward"])
@pytest.mark.parametrize("barrier", ["wait_stream", "torch.cuda.synchronize"])
def test_a_second_stream_overwrites_what_only_our_backward_reads(barrier, write_comes):
    def program(fused):
        def write():
            with torch.cuda.stream(side):
                buffer.zero_()

        (main, side), x, buffer = streams(), rand(64, 8, requires_grad=True), rand(8)
        y = fused(Calls(lambda x: (x + buffer).sin() * 2))(x)
        BARRIERS[barrier](main, side)
        write() if write_comes == "before backward" else None
        y.sum().backward()
        write()
        return [x.grad]

    assert_as_plain(program)


def test_memory_that_only_our_backward_reads_goes_back_to_its_stream():
    def program(fused):
        (main, side), x = streams(), rand(64, 8, requires_grad=True)
        with torch.cuda.stream(side):
            term = rand(8)
        y = fused(Calls(lambda x, term: (x + term).sin() * 2))(x, term)
        side.wait_stream(main)
        del term
        y.sum().backward()
        with torch.cuda.stream(side):
            torch.zeros(8, device="cuda")
        return [x.grad]

    assert_as_plain(program)


def language_model(fused):
    model = nn.Sequential(nn.Embedding(16, 4), nn.LayerNorm(4), nn.Linear(4, 16)).cuda()
    return model[2].weight.detach, fused(model)(torch.arange(16, device="cuda"))


@pytest.mark.parametrize("is_read_first", [False, True])
@pytest.mark.parametrize("barrier", ["wait_stream", "torch.cuda.synchronize"])
@pytest.mark.parametrize("use", ["reads the logits", "writes the head"])
def test_logits_that_are_held_across_a_barrier(use, barrier, is_read_first):
    def program(fused):
        (weight, logits), (main, side) = language_model(fused), streams()
        BARRIERS[barrier](main, side)
        logits.data_ptr() if is_read_first else None
        with torch.cuda.stream(side):
            result = logits.sort().values if use == "reads the logits" else weight().zero_()
        return logits, result

    assert_as_plain(program)


def test_logits_are_exported_to_another_stream():
    def program(fused):
        with torch.no_grad():
            (_, logits), (_, side) = language_model(fused), streams()
        capsule = logits.__dlpack__(stream=side.cuda_stream)
        with torch.cuda.stream(side):
            return logits, torch.from_dlpack(capsule).clone()

    assert_as_plain(program)


@pytest.mark.skipif(not cuda_stand_in.IS_ACTIVE, reason="looks inside the CUDA stand-in")
def test_a_loss_of_logits_after_a_barrier_waits_for_nothing():
    from tests.cuda_stand_in import kernels

    def step():
        _, logits = language_model(lambda model: (tritonops.fuse_model(model), model)[1])
        torch.cuda.Stream().wait_stream(torch.cuda.current_stream())
        before = kernels.counter("synchronisations").value
        with launches():
            nn.functional.cross_entropy(logits, target).backward()
        assert is_lazy(logits)
        return kernels.counter("synchronisations").value - before

    target = torch.arange(16, device="cuda")
    step()
    assert step() == 0


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def test_a_graph_is_replayed_inside_forward():
    def program(fused):
        def forward(x):
            static.copy_(x.sin() * 2)
            graph.replay()
            return out.clone() * 2

        static = rand(8)
        graph, out = captured(lambda: static.cos())
        module = fused(Calls(forward))
        return [module(rand(8)) for _ in range(3)]

    assert_as_plain(program)


def test_a_graph_overwrites_what_only_our_backward_reads():
    def program(fused):
        x, static = rand(64, 8, requires_grad=True), rand(8)
        graph, _ = captured(lambda: static.add_(1))
        y = fused(Calls(lambda x: (x + static).sin() * 2))(x)
        graph.replay()
        return torch.autograd.grad(y.sum(), x)

    assert_as_plain(program)


def test_a_captured_step_is_replayed_while_logits_are_held():
    def program(fused):
        model = nn.Sequential(nn.Embedding(16, 4), nn.LayerNorm(4), nn.Linear(4, 16)).cuda()
        graph, _ = captured(lambda: model[2].weight.detach().mul_(2))
        logits = fused(model)(torch.arange(16, device="cuda"))
        graph.replay()
        return [logits]

    assert_as_plain(program)


@pytest.mark.parametrize("with_logits", [False, True])
def test_a_capture_begins_and_ends_with_calls_deferred(with_logits):
    def program(fused):
        def forward(x):
            (main, side), graph = streams(), torch.cuda.CUDAGraph()
            before = language_model(fused)[1] if with_logits else x.sin() * 2
            side.wait_stream(main)
            with torch.cuda.stream(side):
                graph.capture_begin()
                out = inner(before)
                graph.capture_end()
            kept = before.clone()
            graph.replay()
            return kept, out.clone()

        inner = fused(Calls(lambda x: x.sort().values.cos() * 2))
        with torch.no_grad():
            inner(rand(16, 16) if with_logits else rand(8))  # which loads its kernel
            return fused(Calls(forward))(rand(8))

    assert_as_plain(program)


def test_a_capture_ends_inside_the_block_that_deferred_its_calls():
    x, graph = rand(8), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()), launches(1), contextlib.ExitStack() as block:
        torch.cuda.synchronize()
        graph.capture_begin()
        block.enter_context(tritonops.fusing())
        y = x.sin() * 2
        graph.capture_end()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x.sin() * 2)


def test_an_error_at_a_barrier_is_raised_when_the_block_ends():
    x = rand(3, 5, 7)
    with (
        mock.patch.object(ProgramBuilder, "finish", side_effect=MemoryError),
        pytest.raises(MemoryError),
        tritonops.fusing(),
    ):
        y = x.erf().tan() * 3
        torch.cuda.synchronize()
    with launches(1):
        torch.testing.assert_close(y, x.erf().tan() * 3)


def test_cuda_is_first_used_inside_a_block():
    script = """
import torch, tritonops
from tritonops.runtime.native.module import extension
with tritonops.fusing():
    print(torch.cuda.is_initialized())
    y = torch.ones(8, device="cuda").sin() * 2
    print(extension.module.is_lazy(y))
    torch.cuda.synchronize()
    print(extension.module.is_lazy(y))
"""
    assert run_python("-c", script).split() == ["False", "True", "False"]


def test_with_the_gpu_trace_taken_code_runs_plain():
    script = """
import torch, tritonops, warnings
from tests.support import launches
x = torch.ones(8, device="cuda")
torch._C._activate_gpu_trace()
with warnings.catch_warnings(record=True) as caught, launches(0), tritonops.fusing() as report:
    x.sin() * 2
print(*(warning.message for warning in caught), report)
"""
    assert run_python("-c", script).count("GPU trace does not report events") == 2


@pytest.mark.parametrize("way", [in_a_block, in_a_function])
@pytest.mark.parametrize("seed", SEEDS[:2])
def test_random_programs(seed, way):
    events = [event for event in EVENTS if "stream" in event.__name__ or "graph" in event.__name__]
    with seeded(seed):
        assert_seeds_as_eager(range(5 * seed, 5 * seed + 5), way, events + EVENTS[:1])
