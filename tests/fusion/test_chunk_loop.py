"""A head's function is recorded once for each length of chunk, and C++ loops over the chunks."""

import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import tritonops
from perf.hollow import Hollow
from perf.memory import peak_bytes
from tests.fusion.test_logits import CLASSES, WIDTH, Model, outcome
from tests.support import DEVICE, Ops, assert_as_exact_as, launches, leaves
from tritonops import fused, simulator
from tritonops.dispatch.sized import SizedOp, SizedPlan
from tritonops.fusion.chunks import chunked_pass, executor
from tritonops.sizes import SizeProgram

CHUNK = 8  # rows


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(executor, "CHUNK_ROWS", CHUNK)
    monkeypatch.setattr(executor, "CHUNK_BYTES", 1)


def tokens(count):
    return (torch.arange(count, device=DEVICE) * 7 + 3) % CLASSES


def fused_and_plain():
    model = Model()
    tritonops.fuse_model(model)
    return model, Model()


def test_a_loss_is_called_once_for_each_length():
    (x, weight, by_row), lengths = leaves((30, WIDTH), (CLASSES, WIDTH), (30,)), []

    def loss(logits, by_row):
        lengths.append(len(logits))
        return logits.logsumexp(-1) * by_row

    with launches(4):
        found = fused.linear_loss(loss, x, weight, by_row)
    assert lengths == [8, 6]
    expected, inputs = loss(x @ weight.T, by_row), (x, weight, by_row)
    ours, eagers = ([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in (found, expected))
    torch.testing.assert_close(ours, eagers)


def test_each_chunk_has_random_numbers_of_its_own():
    x, weight = (torch.ones(rows, 1, device=DEVICE, requires_grad=True) for rows in (32, 200))
    with launches(4):
        kept = fused.linear_loss(lambda logits: F.dropout(logits).sum(-1), x, weight)
    assert len(kept.view(4, CHUNK).unique(dim=0)) == 4
    (grad,) = torch.autograd.grad(kept.sum(), x)
    torch.testing.assert_close(grad.view(-1), kept)  # so backward has forward's masks


def test_a_loss_that_reads_other_tensors_in_its_last_chunk():
    x, weight, scale = leaves((15, WIDTH), (CLASSES, WIDTH), ())

    def loss(logits):
        return logits.sum(-1) if len(logits) == CHUNK else logits.sum(-1) * scale

    results = fused.linear_loss(loss, x, weight), loss(x @ weight.T)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), scale)] for y in results))


def python_calls(step):
    """The names of the package's functions that a call of `step` runs, but for the simulator's."""
    names, package = [], Path(tritonops.__file__).parent

    def note(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(package) and "simulator" not in path.parts:
            names.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.simulator
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_warm_step_records_nothing_and_runs_no_python_for_a_chunk(reduction):
    model, _ = fused_and_plain()

    def calls(chunks):
        given = tokens(chunks * CHUNK)

        def step():
            loss = model(given, lambda x: F.cross_entropy(x, given, reduction=reduction))
            loss.sum().backward()

        with simulator.dry():
            with launches():
                step()
            return python_calls(step)

    few, many = calls(2), calls(4)
    assert few == many and "run_loop" in many
    assert chunked_pass.ChunkedPass.of_chunk.__qualname__ not in many


def test_a_recording_is_reused_only_for_the_same_scalars_and_layouts():
    models, given = fused_and_plain(), tokens(16)
    strided = given.repeat_interleave(2)[::2]

    def loss_of(model, target, scale, ignored):
        return model(given, lambda x: F.cross_entropy(x * scale, target, ignore_index=ignored))

    steps = [(given, 1 + n / 8, -100) for n in range(4)] + [(strided, 2.0, n) for n in (0, 1, 2)]
    for step in steps * 2:
        with launches():
            found = outcome(loss_of(models[0], *step), models[0])
        torch.testing.assert_close(found, outcome(loss_of(models[1], *step), models[1]))


IGNORED = {
    "none": (slice(0), 40),
    "too few": (slice(1, 3), 40),
    "a prompt": (slice(13), 27),
    "every other": (slice(0, None, 2), 20),
    "all but one chunk": (slice(2, 34), 8),
    "all but three": (slice(1, 38), 3),
    "all": (slice(None), 40),
}


@pytest.mark.parametrize("name", IGNORED)
@pytest.mark.parametrize("reduction, matmuls", [("sum", 3), ("none", 4)])
def test_only_the_first_matmul_may_take_skipped_rows(name, reduction, matmuls):
    x, weight, bias = inputs = leaves((40, WIDTH), (CLASSES, WIDTH), (CLASSES,))
    target, (ignored, computed) = tokens(40), IGNORED[name]
    target[ignored] = -100

    def with_gradients(loss):
        return loss, *torch.autograd.grad(loss.sin().sum(), inputs)

    with Ops() as ops, launches():
        loss = fused.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction=reduction)
        found = with_gradients(loss)
    expected = F.cross_entropy(F.linear(x, weight, bias), target, reduction=reduction)
    torch.testing.assert_close(found, with_gradients(expected))
    assert ops.products == (matmuls * computed + max(CHUNK - computed, 0)) * CLASSES * WIDTH
    assert "nonzero" not in ops.names


def test_skipped_rows_under_autocast():
    inputs, target = leaves((40, 16), (64, 16), dtype=torch.float32), tokens(40)
    target[:13] = -100

    def eager(x, weight, target):
        return F.cross_entropy(F.linear(x, weight), target)

    def with_gradients(function, *args):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = function(*args, target)
        return loss, *torch.autograd.grad(loss, args)

    with launches():
        found = with_gradients(fused.linear_cross_entropy, *inputs)
    exact = with_gradients(eager, *(x.double() for x in inputs))
    assert_as_exact_as(found, with_gradients(eager, *inputs), exact)


@pytest.mark.simulator
def test_rows_that_are_left_for_few_chunks_need_no_float32_sum():
    x = torch.empty(960, 256, dtype=torch.bfloat16)
    weight = torch.empty(4096, 256, dtype=torch.bfloat16, requires_grad=True)
    target = torch.zeros(960, dtype=torch.long)

    def peak(ignored):
        target[:ignored] = -100
        with simulator.dry(), Hollow().as_on_a_gpu():
            return peak_bytes(lambda: fused.linear_cross_entropy(x, weight, target).backward())

    assert peak(0) > 2 * weight.nbytes > peak(800)


def test_pytorch_takes_the_chunks_of_a_function_that_has_no_plan(monkeypatch):
    def refused(self, values, options):
        return SizedPlan(SizeProgram(), is_refused=True)

    def loss(logits):
        return logits.logsumexp(-1), logits[:, 2]

    monkeypatch.setattr(SizedOp, "plan_for_many_sizes", refused)
    x, weight = leaves((20, WIDTH), (CLASSES, WIDTH))
    with launches(0):
        found = fused.linear_loss(tritonops.fuse(loss), x, weight)
        grads = torch.autograd.grad((found[0] * found[1]).sum(), (x, weight))
    expected = loss(x @ weight.T)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        grads, torch.autograd.grad((expected[0] * expected[1]).sum(), (x, weight))
    )
