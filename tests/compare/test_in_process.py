"""`compare(model, step)` finds real differences and no others, and leaves nothing changed."""

import copy
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.support import DEVICE, Calls, launches, rand
from tritonops.frontend.compare import in_process
from tritonops.frontend.compare.record import RunRecord
from tritonops.frontend.wrapper import forward_of
from tritonops.runtime.torch_state import is_paused


def mlp(*middle):
    layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), *middle, nn.Linear(32, 4)
    return nn.Sequential(*layers).to(DEVICE)


def backward_step(model, call=lambda model, x: model(x)):
    def step():
        model.zero_grad()
        call(model, rand(8, 16)).square().mean().backward()

    return step


def compared(model, step=None, **options):
    with launches():
        return tritonops.compare(model, step or backward_step(model), **{"steps": 1} | options)


def if_fused(fault):
    """A module that goes wrong in the fused run, as one with a faulty kernel would."""
    return Calls(lambda x: x if is_paused() else fault(x))


def scale_gradient(x):
    return x.detach() + 2 * (x - x.detach())


def recomputed(model, x):
    return checkpoint(model, x, use_reentrant=False)


@pytest.mark.parametrize("call", [lambda model, x: model(x), recomputed])
def test_a_model_with_dropout_agrees(call):
    model = mlp(nn.Dropout(0.5))
    found = compared(model, backward_step(model, call), steps=2)
    assert found.agrees and found.first_module is None, found
    assert found.result_difference < 1e-5 and 0 < found.gradient_difference < 1e-5
    assert "Dropout was off" in str(found) and "rounding in float32" in str(found)
    assert (found.seconds is None) == (", ms" not in str(found)) == (DEVICE == "cpu")
    assert not F.dropout(torch.ones(64), 0.5).all()


def test_the_costs_count_pytorchs_work_and_ours():
    model = Calls(lambda x: x.sin().mul(2).cos().view(-1).cumsum(0).argsort())
    model.weight = nn.Parameter(rand(1))
    x = rand(2**17)
    found = compared(model, lambda: model(x))
    assert found.launches == (5, 3)  # one kernel for the first three ops, and none for the view
    plain, fused = found.peak_bytes
    assert plain >= fused >= 3 * x.nbytes


def test_compared_steps_fuse_the_same_calls_and_store_no_logits():
    layers = nn.Embedding(96, 16), nn.LayerNorm(16), nn.Linear(16, 96)
    model, tokens = nn.Sequential(*layers).to(DEVICE), torch.randint(96, (64,), device=DEVICE)
    report, counts = tritonops.fuse_model(model), []

    def step():
        before = report.fused, report.left
        logits = model(tokens)
        F.cross_entropy(logits, tokens).backward()
        counts.append((report.fused - before[0], report.left - before[1]))
        return logits

    step()
    left = report.left
    assert compared(model, step).agrees
    assert [x for x in counts if x[0]] == [counts[0]] * (4 if DEVICE == "cpu" else 9)
    assert report.left.keys() == left.keys()


def test_inference_compares_lazy_logits():
    layers = nn.Embedding(96, 16), nn.LayerNorm(16), if_fused(torch.neg), nn.Linear(16, 96)
    model, tokens = nn.Sequential(*layers).to(DEVICE), torch.randint(96, (64,), device=DEVICE)
    with torch.inference_mode():
        found = compared(model, lambda: model(tokens).argmax(-1))
    assert (found.status, found.first_module, found.gradient_difference) == (1, "2", None)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x * 1.5, "3 (Calls), where its output differs by"),
        (lambda x: x * math.nan, "its output has NaN in the fused run only"),
        (scale_gradient, "3 (Calls), where its gradient of input 0 differs by"),
    ],
)
def test_the_first_module_that_diverges(fault, words):
    found = compared(mlp(if_fused(fault)))
    assert (found.status, found.first_module) == (1, "3"), found
    assert words in " ".join(str(found).split())


def test_a_tolerance_replaces_the_usual_one():
    assert compared(mlp(if_fused(lambda x: x * 1.01)), tolerance=0.1).agrees


def test_a_model_that_amplifies_rounding_agrees():
    model = mlp(Calls(lambda x: torch.sin(1e5 * x)))
    found = compared(model)
    assert found.agrees and found.result_difference > 1e-3, found
    assert "last bit" in str(found)


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("tolerance", [None, 1e-3])
def test_targets_with_no_seed_are_neither_agreement_nor_blame(is_faulty, tolerance):
    model, x = mlp(if_fused(lambda x: x * 1.5 if is_faulty else x)), rand(4, 16)
    generator = torch.Generator(DEVICE).manual_seed(1)

    def step():
        y = model(x)
        (y - torch.randn(y.shape, generator=generator, device=DEVICE)).square().mean().backward()

    found = tritonops.compare(model, step, tolerance=tolerance)
    assert found.status == 2 and "Two plain runs differ too" in " ".join(str(found).split())


def test_agreement_names_the_last_step_that_had_the_same_data():
    model, calls = mlp(), itertools.count()

    def step():
        model(torch.full((4, 16), 1.0 if next(calls) != 1 else 2.0, device=DEVICE)).sum().backward()

    found = tritonops.compare(model, step)
    assert found.agrees and "Only up to step 1 could" in " ".join(str(found).split())


def test_a_rerun_that_fails_rules_nothing_out(monkeypatch):
    run = in_process._run

    def run_or_fail(*args):
        return RunRecord(error="out of memory") if args[-1].is_rerun else run(*args)

    monkeypatch.setattr(in_process, "_run", run_or_fail)
    text = " ".join(str(compared(mlp(if_fused(lambda x: x * 1.5)))).split())
    assert "out of memory. So rounding was not ruled out" in text and "last bit" not in text


def test_a_model_that_rounding_changes_entirely_is_not_compared():
    found = compared(mlp(Calls(lambda x: torch.sin(1e9 * x))))
    assert found.status == 2 and "beyond recognition" in " ".join(str(found).split())


def test_integers_that_differ_are_pointed_out():
    model, x, calls = mlp(), rand(4, 16), itertools.count()
    with torch.no_grad():
        found = compared(model, lambda: model(x).argmax(-1) + next(calls))
    assert found.agrees and "the integers of step() differ" in " ".join(str(found).split())


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        self.square, self.root = Calls(lambda x: x * x), Calls(torch.sqrt)
        self.weight = nn.Parameter(torch.ones(8, dtype=torch.float16, device=DEVICE))

    def forward(self, x):
        return self.root(self.square(x * self.weight))


def test_a_hook_brings_back_a_float16_overflow():
    model, x = Squares(), torch.full((8,), 300, dtype=torch.float16, device=DEVICE)
    with torch.no_grad():
        found = compared(model, lambda: model(x))
    assert "output has inf in the plain run only" in str(found)
    assert found.first_module is None and "none while every module's output is read" in str(found)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("ending", [None, ZeroDivisionError, KeyboardInterrupt])
def test_everything_is_left_as_it_was(is_fused, ending):
    model, outside = mlp(nn.BatchNorm1d(32)), nn.Parameter(rand(4))
    model.register_buffer("expanded", rand(1).expand(3))
    kind = tritonops.optim.AdamW if is_fused else torch.optim.AdamW
    optimizer = kind([*model.parameters(), outside])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)
    scaler = torch.GradScaler(DEVICE, init_scale=4, growth_interval=1)
    scaler.scale(rand(1))
    report = tritonops.fuse_model(model, exclude="3") if is_fused else None
    model.calls = 0

    def step():
        optimizer.zero_grad()
        loss = (model(rand(8, 16)) * outside).square().mean() * random.random() * np.random.rand()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        model.calls += 1
        if ending and model.calls == 3 and not is_paused():
            raise ending

    def state():
        tensors = [model.state_dict(), outside, [x.grad for x in model.parameters()]]
        tensors += [optimizer.state_dict()["state"], torch.get_rng_state()]
        others = [optimizer.state_dict()["param_groups"], scaler.state_dict(), model.calls]
        others += [scheduler.state_dict(), random.getstate(), np.random.get_state()[1:3][1]]
        forwards = [vars(x).get("forward") for x in model.modules()]
        return copy.deepcopy(tensors), copy.deepcopy(others), forwards, nn.Module.__call__

    if is_fused:  # so that there are gradients, and the optimiser has a state
        step()
    before = state()
    if ending:
        with pytest.raises(ending), launches():
            tritonops.compare(model, step, steps=2)
    else:
        found = compared(model, step, steps=2)
        assert found.agrees and found._runs[0].launches.triton == 0, found
    after = state()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]
    assert bool(forward_of(model)) == is_fused
    if is_fused:
        fused = report.fused.total()
        model(rand(8, 16))
        assert report.fused.total() > fused


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"model": torch.sin}, TypeError, "model must be an nn.Module"),
        ({"model": nn.LazyLinear(2)}, ValueError, "uninitialised"),
        ({"step": 3}, TypeError, "no arguments, got int"),
        ({"step": lambda batch: None}, TypeError, "'batch'"),
        ({"steps": 0}, ValueError, "at least 1"),
        ({"steps": 1.5}, TypeError, "must be an int"),
        ({"tolerance": math.nan}, ValueError, "at least 0"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        tritonops.compare(**{"model": nn.Linear(2, 2), "step": lambda: None} | arguments)
