"""Ctrl-C at any moment leaves PyTorch's state as it was, and the next step right."""

import faulthandler
import gc
import random
import signal
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests.support import DEVICE, launches, rand, run_python
from tritonops.compiler.passes.fakes import faking
from tritonops.fusion.regions.traces import Traces

PATIENCE = 100  # seconds from one interrupt to the next, after which the step has hung


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(24, 8), nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, tokens, constants):
        x = self.embed(tokens)
        y = self.norm(x + x.sin()) * x
        for function in constants:  # a graph that is new must be analysed, traced and planned
            y = function(y)
        return F.cross_entropy(self.head(y), tokens)


def state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return (
        [each.raw_repr() for each in keys],
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch._C._is_multithreading_enabled(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_enabled(),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.get_default_dtype(),
    )


def interrupt_steps(seed, count, is_cold, way):
    """By a SIGINT, or by another signal's handler that raises as it does, at a seeded call."""
    rng, model, plain = random.Random(seed), *(Model().to(DEVICE, torch.float64) for _ in range(2))
    tritonops.fuse_model(model)
    optimiser = tritonops.optim.AdamW(model.parameters(), 1e-4)

    def step(length, constants=()):
        model(torch.arange(length, device=DEVICE) % 24, constants).backward()
        optimiser.step()

    def count_event(frame, event, argument):
        """Python runs a signal's handler as a function begins, and after one in C returns."""
        nonlocal events_left
        is_simulator = "simulator" in frame.f_code.co_filename  # which would take most interrupts
        events_left -= event in ("call", "c_return") and not is_simulator
        if events_left == 0:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT if way == "signalled" else signal.SIGALRM)

    def watched_step():
        constants = rng.choices([torch.sin, torch.cos, torch.neg, torch.tanh], k=6 * is_cold)
        length = rng.randrange(4, 40) if is_cold else 8
        sys.setprofile(count_event)
        step(length, constants)
        sys.setprofile(None)

    step(8), step(9), step(10)
    gc.freeze()  # recovering collects garbage
    events_left = -1
    watched_step()
    span, before, struck = -events_left, state(), 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    signal.signal(signal.SIGALRM, lambda *args: signal.default_int_handler(*args))
    while struck < count:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        events_left = round(span ** rng.random()) if is_cold else rng.randrange(1, span)
        try:
            watched_step()
        except KeyboardInterrupt:
            struck += 1
        assert state() == before, (struck, state(), before)
    faulthandler.cancel_dump_traceback_later()
    plain.load_state_dict(model.state_dict()), model.zero_grad()
    tokens = torch.arange(11, device=DEVICE)
    with launches():
        for each in (model, plain):
            each(tokens, [torch.exp]).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


@pytest.mark.parametrize("way", ["signalled", "raised"])
@pytest.mark.parametrize(
    "count, is_cold",
    [
        (100, False),
        (20, True),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(2000, False), (300, True)]),
    ],
)
def test_interrupts(count, is_cold, way):
    call = f"interrupt_steps(0, {count}, {is_cold}, {way!r})"
    run_python("-c", f"from tests.capture.test_interrupts import *; {call}")


def test_no_garbage_is_collected_on_a_thread_that_compiles():
    """Freeing a deferred tensor there would wait for the thread that waits for the kernel."""
    script = """
import gc, sys, threading, torch, tritonops
from tests.support import rand
from tritonops.runtime import ahead
if not torch.cuda.is_available():
    tritonops.simulator.install()
op, x = tritonops.fuse(lambda x: x.sin() * 3), rand(4, requires_grad=True)
tritonops.fuse(torch.neg)(x)
main, places, compile_variant, threads = threading.get_ident(), set(), ahead.compile_variant, set()

def note_place(*_):
    if threading.get_ident() != main and (frame := sys._getframe().f_back):
        places.add(frame.f_code.co_name)

def watched(*args):
    threads.add(threading.get_ident())
    return compile_variant(*args)

ahead.compile_variant = watched
gc.freeze(), gc.callbacks.append(note_place), gc.set_threshold(1, 10**6)
op(x)
while ahead._collector_pause.jobs:
    threading.Event().wait(0.01)
threading.Event().wait(0.01)
print(bool(threads - {main}), places - {"end"}, gc.isenabled())
"""
    assert run_python("-c", script, TRITONOPS_CACHE_MB="0").strip() == "True set() True"


def test_an_interrupt_between_a_context_managers_halves():
    """As a second Ctrl-C may be, which is not held back."""

    def interrupted(*_):
        manager = faking()
        manager.__enter__()
        raise KeyboardInterrupt

    op, x, before = tritonops.fuse(lambda x: x.sin() * 3), rand(4), state()
    with mock.patch.object(Traces, "find", interrupted), pytest.raises(KeyboardInterrupt):
        op(x)
    gc.collect()
    assert state() == before
    with launches(1):
        torch.testing.assert_close(op(x), x.sin() * 3)


def test_a_signals_handler_waits_for_the_end_of_a_trace():
    script = """
import signal, torch, tritonops
from tests.support import rand
from tritonops.fusion.regions.traces import Traces
if not torch.cuda.is_available():
    tritonops.simulator.install()
events, find = [], Traces.find

def find_with_signal(*args):
    if not events:
        events.append("sent")
        signal.raise_signal(signal.SIGUSR1)
        events.append("went on")
    return find(*args)

signal.signal(signal.SIGUSR1, lambda *_: events.append("handled"))
Traces.find = find_with_signal
tritonops.fuse(lambda x: x.sin() * 3)(rand(4))
print(events)
"""
    assert run_python("-c", script).strip() == "['sent', 'went on', 'handled']"
