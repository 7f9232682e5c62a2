"""`fusing`, writes in place, and what a warm call does not do: ask Python, or compile."""

import contextlib
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests.support import DEVICE, ROOT, Calls, compilations, launches, leaves, rand, saved_tensors
from tritonops import simulator
from tritonops.runtime.native import fast_path


def test_a_block_fuses_and_reports():
    x, y = leaves((4, 8), (4, 8))
    with launches(2), tritonops.fusing() as report:
        (loss := (F.silu(x) * y).square().mean()).backward()
    expected = (F.silu(x) * y).square().mean()
    torch.testing.assert_close((loss, x.grad), (expected, torch.autograd.grad(expected, x)[0]))
    assert report.kernel_calls == dict.fromkeys(["silu", "mul", "square", "mean"], 1)
    assert report.bytes_saved == 6 * x.nbytes
    with launches(0):
        F.silu(x) * y


@pytest.mark.parametrize("through", ["backward", "grad"])
def test_a_pass_that_begins_at_a_deferred_tensor_is_fused(through):
    x, y = leaves((4, 8), (4, 8))
    grad = torch.randn_like(x)
    with launches(2), tritonops.fusing():
        result = F.silu(x) * y
        found = (
            torch.autograd.grad(result, x, grad)[0] if through == "grad" else result.backward(grad)
        )
    expected = torch.autograd.grad(F.silu(x) * y, x, grad)[0]
    torch.testing.assert_close(x.grad if found is None else found, expected)


def test_a_recurrence_over_rows_saves_its_products():
    a, b, h = leaves((128, 64), (128, 64), (64,), dtype=torch.float32)
    with launches(128), tritonops.fusing() as report:
        for i in range(128):
            h = a[i] * h + b[i]
            (h @ h).item()
    assert report.bytes_saved == 128 * 2 * h.nbytes  # each product's store and load


# Of an 8 x 16 matrix, and the elements that fusing saves.
VIEWED = {
    "a slice": (lambda x: x[:2].sin() * 2, 2 * 32),
    "a slice, read twice": (lambda x: (part := x[:2]).sin() * part, 3 * 32),
    "both halves": (lambda x: x[:4].sin() * x[4:], 2 * 64),
    "the whole and a row": (lambda x: x.sin() * x[0], 2 * 128 + 16),
    "a broadcast row": (lambda x: x[0].expand(8, 16).sin() * 2, 2 * 128),
}


@pytest.mark.parametrize("name", VIEWED)
def test_a_view_counts_for_the_bytes_that_it_covers(name):
    function, elements = VIEWED[name]
    (x,) = leaves((8, 16))
    with launches(1), tritonops.fusing() as report:
        y = function(x)
    torch.testing.assert_close(y, function(x))
    assert report.bytes_saved == elements * x.itemsize


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_average_of_weights_is_one_launch_in_place(mode):
    with mode():
        average, weight = rand(64), rand(64)
        expected, address = average * 0.9 + weight * 0.1, average.data_ptr()
        with launches(1), tritonops.fusing():
            average.mul_(0.9).add_(weight, alpha=0.1)
    torch.testing.assert_close(average, expected)
    assert average.data_ptr() == address and (average.is_inference() or average._version == 2)


def test_a_residual_block_writes_in_place_and_saves_only_what_eager_does():
    def block(x, weight):
        out = x @ weight
        out += x
        return out.relu_()

    def outcome(function):
        with saved_tensors() as own:
            y = function(*args)
        saved.extend(own)
        return y, y._version, torch.autograd.grad(y, args, y)

    args, saved = leaves((4, 8), (8, 8)), []
    tritonops.fuse_model(module := Calls(block))
    with launches(2):
        found = outcome(module)
    assert len(saved) == 3 and saved[2].is_set_to(found[0])
    torch.testing.assert_close(found, outcome(block))


def test_one_channel_is_not_taken_for_decoding():
    tritonops.fuse_model(module := Calls(lambda x: F.silu(x) * 2))
    with torch.no_grad(), launches(1):
        module(rand(2, 1, 64))


@pytest.mark.parametrize("has_matmul", [False, True])
def test_a_recurrence_compiles_nothing_for_a_new_length(has_matmul):
    def loop(x, weight):
        h, states = x[0], []
        for step in x.unbind():
            states.append(h := (step + (h @ weight if has_matmul else h * 0.5)).tanh())
        return torch.stack(states)

    tritonops.fuse_model(module := Calls(loop))
    for length in (5, 7, 30):
        args = leaves((length, 4, 8), (8, 8))
        with compilations() as new, launches():
            grads = torch.autograd.grad(module(*args).sum(), args[0])
        torch.testing.assert_close(grads, torch.autograd.grad(loop(*args).sum(), args[0]))
        assert length == 5 or not new


def test_a_longer_iteration_of_reductions_compiles_no_more():
    def sinkhorn(x, turns):
        for _ in range(turns):
            x = x / x.sum(-1, keepdim=True)
            x = x / x.sum(-2, keepdim=True)
        return x

    tritonops.fuse_model(module := Calls(sinkhorn))
    x = rand(3, 4, 4).abs()
    module(x, 4)
    with compilations() as new, launches():
        torch.testing.assert_close(module(x, 12), sinkhorn(x, 12))
    assert not new


@pytest.mark.simulator
def test_a_stack_is_written_straight_into_its_result():
    tritonops.fuse_model(module := Calls(lambda a, b: torch.stack([(a + b).tanh(), a, b])))
    with simulator.record() as recorded:
        module(x := rand(64, 8), rand(64, 8))
    assert [launch.dram_bytes for launch in recorded] == [5 * x.nbytes]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.RMSNorm(8), nn.Linear(8, 8)

    def forward(self, x, rate=0.0, power=2.0, smoothing=0.0):
        h = x + F.dropout(self.linear(x), rate)
        y = self.linear(self.norm(h)).sigmoid() ** power + h
        return F.cross_entropy(
            y, torch.arange(len(x), device=DEVICE) % 8, label_smoothing=smoothing
        )


def python_of_ours(function):
    """The names of the package's functions that a call runs, the simulator's aside."""
    seen = set()

    def note(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and file.startswith(str(ROOT / "tritonops")) and "simulator" not in file:
            seen.add(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            function()
    finally:
        sys.setprofile(None)
    return seen


@pytest.mark.skipif(not fast_path.has_native_launch(), reason="this driver launches from Python")
@pytest.mark.parametrize("name", ["rows", "rate", "power", "smoothing"])
def test_a_new_size_or_scalar_asks_python_nothing(name):
    def step(n):
        options = {} if name == "rows" else {name: 0.1 + n / 100}
        model(rand(n if name == "rows" else 8, 8), **options).backward()

    tritonops.fuse_model(model := Block().to(DEVICE))
    for n in (9, 10, 11, 13):
        step(n)
    around_backward = "before_each_backward_pass.<locals>.notify_and_run", "_compute_lazy_roots"
    with launches():
        assert python_of_ours(lambda: step(15)) == {"Forward.__call__", *around_backward}


@pytest.mark.parametrize("name", ["power", "smoothing"])
def test_a_scalar_that_changes_is_followed(name):
    plain, x = Block().to(DEVICE, torch.float64), leaves((8, 8))[0]
    tritonops.fuse_model(model := Calls(plain.forward))
    for value in (0.3, 0.4, 0.0, 1.0, 0.7):
        args = x, 0.0, *((value, 0.0) if name == "power" else (2.0, value))
        with launches():
            found = (loss := model(*args)), torch.autograd.grad(loss, x)
        torch.testing.assert_close(found, ((loss := plain(*args)), torch.autograd.grad(loss, x)))


def test_a_rate_that_changes_is_followed_with_the_same_draws():
    op, x = tritonops.fuse(lambda x, rate: F.dropout(x, rate)), torch.ones(4096, device=DEVICE)
    found = {}
    for rate in (0.25, 0.5, 1.0):
        torch.manual_seed(0)
        with launches(1):
            found[rate] = op(x, rate)
        assert abs(found[rate].eq(0).float().mean() - rate) < 0.03
    assert found[0.5].max() == 2 and found[0.25].max() == 1 / torch.tensor(0.75)
    assert found[0.5][found[0.25] == 0].eq(0).all()


WRONG_DTYPES = {
    "a narrow index": lambda x, index: x.index_select(0, index.short()),
    "a float index": lambda x, index: x.index_select(0, index.double()),
    "a narrower source": lambda x, index: x.index_add(0, index, x.float()),
    "a narrow index to add at": lambda x, index: x.index_add(0, index.short(), x),
    "int32 targets": lambda x, index: torch.nn.functional.cross_entropy(x, index.int()),
}


@pytest.mark.parametrize("name", WRONG_DTYPES)
def test_an_index_of_the_wrong_dtype_raises_at_its_call(name):
    (x,), index = leaves((4, 4)), torch.arange(4, device=DEVICE)
    with pytest.raises(RuntimeError) as eagers:
        WRONG_DTYPES[name](x, index)
    with launches(), tritonops.fusing(), pytest.raises(eagers.type):
        WRONG_DTYPES[name](x.sin() * 2, index)


@pytest.mark.parametrize("number", [True, 1j, 2**63])
@pytest.mark.parametrize("way", ["block", "function"])
def test_a_python_number_of_any_kind(number, way):
    def function(x):
        return (x.sin() + 1) * number

    x = rand(8)
    with launches(), tritonops.fusing() if way == "block" else contextlib.nullcontext():
        found = function(x) if way == "block" else tritonops.fuse(function)(x)
    torch.testing.assert_close(found, function(x))
