"""While a user waits: kernels are compiled side by side, and the log and the report say so."""

import ast
import logging.handlers
import os
import re
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import tritonops
from tests.support import DEVICE, TARGET, assert_matches_eager, compilations, leaves, rand
from tritonops import progress
from tritonops.runtime import ahead


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to `now`."""
    clock = SimpleNamespace(now=1e9)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress, "_waits", progress._Waits())
    return clock


def lines_for(waits, clock, between=0.0):
    lines = logging.handlers.BufferingHandler(capacity=100)
    with mock.patch.object(logging.getLogger("tritonops"), "handlers", [lines]):
        for seconds in waits:
            with progress.waiting(), progress.waiting():
                progress.count("traces")
                clock.now += seconds
            clock.now += between
    return [record.getMessage() for record in lines.buffer]


def test_a_short_wait_is_not_mentioned(clock):
    assert lines_for([0.5] * 3, clock) == []


def test_short_waits_in_a_row_are_one_stall_with_a_line_every_ten_seconds(clock):
    first, second, third = lines_for([0.5] * 50, clock)
    assert "2.0 s" in first and "4 traces" in first and "12.0 s" in second and "22.0 s" in third


def test_waits_that_are_far_apart_do_not_add_up(clock):
    assert lines_for([0.5] * 50, clock, between=60) == []


def test_only_the_first_rank_speaks(clock, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert lines_for([5], clock) == []


def test_the_report_counts_the_work_and_says_why_it_planned_again():
    model = nn.Sequential(nn.Softplus(beta=1.375), nn.Softmax(-1))
    report = tritonops.fuse_model(model)
    model(rand(4, 32))
    first = report.compilation
    assert first.traces > 0 and first.plans == 1 and first.seconds > 0 and not first.planned_again
    model(rand(4, 32))
    assert report.compilation == first
    model(rand(4, 5000))
    (reason,) = report.compilation.planned_again
    assert "softplus" in reason and "shape went from [4, 32] to [4, 5000]" in reason
    assert f"compilation: {report.compilation}" in str(report) and reason in str(report)


def test_only_kernels_that_triton_lacks_count_as_compiled(tmp_path, monkeypatch):
    op, x = tritonops.fuse(lambda x: x.sinh() * 3.0625), rand(8)
    op(x[:0])  # which loads the C++ module
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    stopwatch = progress.Stopwatch()
    with compilations() as variants:
        op(x)
    ahead.compiled(*variants, TARGET)
    assert stopwatch.read().kernels_compiled == 1


def test_a_new_regions_kernels_are_started_before_they_are_needed():
    def function(x, weight):
        return (x * weight * 1.4375).softmax(-1)

    inputs = leaves((64, 32), (32,), dtype=torch.float32)
    spy = mock.patch.object(ahead, "start", wraps=ahead.start)
    with spy as start, compilations() as loaded:
        result = tritonops.fuse(function)(*inputs)
        started = {call.args[0] for call in start.call_args_list}
        result.backward(torch.ones_like(result))
    assert len(loaded) > 1 and set(loaded) == started


def test_no_thread_parses_source_once_its_start_has_returned(tmp_path, monkeypatch):
    op, x = tritonops.fuse(lambda x: (x * 1.6875).softmax(-1)), leaves((4, 8))[0]
    op(x[:0])  # which loads the C++ module
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    parse, start, events = ast.parse, ahead.start, []

    def logged_parse(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            events.append("p")
        return parse(*args, **kwargs)

    def logged_start(*args):
        events.append("(")
        start(*args)
        events.append(")")

    with (
        mock.patch.object(ast, "parse", logged_parse),
        mock.patch.object(ahead, "start", logged_start),
    ):
        op(x)
    ahead.wait_for_all()
    assert "p" in events and re.fullmatch(r"(\(p*\))+", "".join(events))


def test_a_kernel_that_fails_on_another_thread_is_compiled_by_its_caller():
    def compile_variant(*args):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError
        return real(*args)

    def function(x):
        return x.cosh() * 1.5625

    def start_and_wait(*args):
        start(*args)
        ahead._started[args].exception()

    real, start = ahead.compile_variant, ahead.start
    patches = mock.patch.multiple(ahead, compile_variant=compile_variant, start=start_and_wait)
    with patches, torch.autograd.set_multithreading_enabled(False):
        assert_matches_eager(tritonops.fuse(function), function, *leaves((8,)))


@pytest.mark.skipif(DEVICE != "cpu", reason="a process that has used CUDA cannot fork")
def test_a_fork_waits_for_the_compilers_and_its_child_has_new_ones():
    ended = []

    def compile_variant(variant, target, after_front_end):
        after_front_end()
        threading.Event().wait(0.2)
        ended.append(variant)
        return variant

    with mock.patch.object(ahead, "compile_variant", compile_variant):
        ahead.start("first", TARGET)
        if (child := os.fork()) == 0:
            was_done = ended == ["first"]
            ahead.start("second", TARGET)
            os._exit(0 if was_done and ahead._started["second", TARGET].result(20) else 1)
        assert ahead.compiled("first", TARGET) == "first"
    assert os.waitpid(child, 0)[1] == 0
