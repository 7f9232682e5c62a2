"""What happens around a deferred call, to its inputs, its thread or its module, changes nothing."""

import copy
import ctypes
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional as F
from torch.utils.dlpack import from_dlpack, to_dlpack

import tritonops
from tests.support import DEVICE, Calls, is_lazy, launches, leaves, rand, run_python

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="NumPy's memory is the host's")


def assert_as_plain(story):
    """`story(wrap, h, buffer)` makes its module with `wrap`, and returns what is to be compared."""

    def outcome(wrap):
        torch.manual_seed(0)
        (x,), buffer = leaves((4, 8)), rand(4, 8, dtype=torch.float64)
        return story(wrap, x * 1, buffer), x.grad

    def fused(function):
        tritonops.fuse_model(module := Calls(function))
        return module

    with launches():
        found = outcome(fused)
    torch.testing.assert_close(found, outcome(Calls))


def saved_what_eager_does_not(wrap, h, buffer):
    y = wrap(lambda h: (h + buffer).tanh() * 2)(h)
    buffer.data.mul_(0.5)
    y.sum().backward()


def saved_what_eager_does_not_and_is_small(wrap, h, buffer):
    """Here backward computes the sum again, where a larger term would have it stored."""
    row = buffer[0].clone()
    y = wrap(lambda h: (h + row).sin() * 2)(h)
    row.data.mul_(0.5), h.detach().mul_(3)
    y.sum().backward()


def the_same_of_an_activation(wrap, h, buffer):
    y = wrap(lambda h: (h + buffer).tanh() * 2)(h)
    with torch.no_grad():
        h.mul_(0.5)
    y.sum().backward()


def with_a_version_count(wrap, h, mean):
    def forward(h):
        with torch.no_grad():
            mean.lerp_(h.mean(0), 0.5)
        return (h - mean).tanh() * 2

    module = wrap(forward)
    (module(h) + module(h * 3)).sum().backward()
    return mean, mean._version


def from_inference_mode(wrap, h, buffer):
    with torch.inference_mode():
        table = buffer * 2
    wrap(lambda h: (h + table).tanh() * 2)(h).sum().backward()


def an_inputs_storage_is_replaced(wrap, h, buffer):
    def forward(h):
        y, z = h.sin() + buffer, h.cos() + other
        buffer.set_(torch.zeros_like(buffer))
        other.data = torch.zeros_like(other)
        return y * z

    other = buffer + 1
    return wrap(forward)(h)


def a_parameter_is_freed_as_by_fsdp(wrap, h, buffer):
    def forward(h):
        y = h.sin() * weight
        storage.resize_(0)
        return y + 1

    storage, weight = buffer.untyped_storage(), nn.Parameter(buffer.view(4, 8), False)
    return wrap(forward)(h)


def separate_graphs_stay_apart(wrap, h, buffer):
    def forward(h, g):
        m = buffer.exp() * 2
        return (h * m).sin(), (g * m).cos()

    (other,) = leaves((4, 8))
    for result in wrap(forward)(h, other.exp()):
        result.sum().backward()
    return other.grad


def another_thread(wrap, h, buffer):
    def forward(h):
        y = h.sin() * 2
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda k: (y * k).cos(), range(4)))

    (y := wrap(forward)(h)).sum().backward()
    return y


def another_thread_writes(wrap, h, buffer):
    def forward(h):
        y = h.sin() + buffer
        with ThreadPoolExecutor(1) as pool:
            pool.submit(buffer.zero_).result()
        return y * 2

    return wrap(forward)(h)


def the_default_dtype(wrap, h, buffer):
    def forward(h):
        torch.set_default_dtype(torch.float64)
        y, alone = (h > 0) * 0.1 + 1, torch.ones(2, dtype=torch.long, device=DEVICE) / 3
        torch.set_default_dtype(torch.float32)
        return y, alone

    return wrap(forward)(h)


def autocast_has_ended(wrap, h, buffer):
    def forward(h):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = F.mse_loss(h.bfloat16().sin(), buffer.bfloat16())
        return y.dtype.itemsize

    return wrap(lambda h: (forward(h), h.sin() * 2))(h)


def random_state_replayed(wrap, h, buffer):
    def forward(h):
        with torch.random.fork_rng(), torch.no_grad():
            first = F.dropout(h, 0.5)
        return first, F.dropout(h, 0.5)

    first, second = wrap(forward)(h)
    return first.equal(second), bool(first.eq(0).any())


def a_hook_on_a_tensor_that_is_dropped(wrap, h, buffer):
    def forward(h):
        y = h.sin()
        y.register_hook(lambda grad: grad * 3)
        return y.cos() * 2

    wrap(forward)(h).sum().backward()


STORIES = [saved_what_eager_does_not, the_same_of_an_activation, with_a_version_count]
STORIES += [saved_what_eager_does_not_and_is_small]
STORIES += [from_inference_mode, an_inputs_storage_is_replaced, a_parameter_is_freed_as_by_fsdp]
STORIES += [separate_graphs_stay_apart, another_thread, another_thread_writes, the_default_dtype]
STORIES += [autocast_has_ended, random_state_replayed, a_hook_on_a_tensor_that_is_dropped]


@pytest.mark.parametrize("story", STORIES)
def test_it_is_as_plain(story):
    assert_as_plain(story)


@on_cpu
@pytest.mark.parametrize("rows", [4, 4096])
def test_memory_that_is_not_pytorchs(rows):
    def story(wrap, h, buffer):
        def forward(h):
            a = (h.sum(0) * 2 + torch.from_numpy(array)).sin()
            array[:] = 5
            return a * 2

        array = buffer.numpy().repeat(rows // 4, 0)
        (y := wrap(forward)(h)).sum().backward()
        return y

    assert_as_plain(story)


@triton.jit
def _double(pointer):
    places = pointer + tl.arange(0, 32)
    tl.store(places, tl.load(places) * 2)


@torch.library.custom_op("tritonops_tests::doubled", mutates_args=())
def _doubled(x: torch.Tensor) -> torch.Tensor:
    _double[(1,)](y := x.clone())
    return y


def _by_address(x):
    return torch.tensor([*(ctypes.c_double * 32).from_address(x.data_ptr())], dtype=x.dtype)


ASKERS = {
    "a custom op": _doubled,
    "a Triton kernel": lambda x: (_double[(1,)](x), x)[1],
    "DLPack": lambda x: from_dlpack(to_dlpack(x)),
    "its storage": lambda x: x.new_empty(0).set_(x.untyped_storage()),
    "its data": lambda x: x.data,
    "a pickle": copy.deepcopy,
    "a built-in op": lambda x: tritonops.neg(x),
}
ASKERS |= {"NumPy": lambda x: x.numpy(), "its address": _by_address} if DEVICE == "cpu" else {}


@pytest.mark.parametrize("asker", ASKERS)
def test_whoever_asks_for_its_memory_gets_it(asker):
    x = rand(32, dtype=torch.float64)
    with launches(), tritonops.fusing():
        y = x.sin() * 2
        assert type(y) is torch.Tensor and is_lazy(y)
        found = ASKERS[asker](y)
    torch.testing.assert_close(found, ASKERS[asker](x.sin() * 2))


WRITERS = {
    "a Triton kernel": lambda x: _double[(1,)](x),
    "a Triton kernel, through a view": lambda x: _double[(1,)](x.view(4, 8)),
    "a built-in op, through its data": lambda x: [tritonops.mul_(x.data, 2) for _ in range(4)],
    "a list op": lambda x: torch._foreach_mul_([x[:5]], 2),
    "out=": lambda x: torch.add(x, 1, out=x),
    "batch norm": lambda x: F.batch_norm(x.new_ones(2, 32), x, x.clone(), training=True),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_comes_after_the_reads_before_it(writer):
    x = rand(32, dtype=torch.float64)
    expected = x.sin() * 2
    with launches(), tritonops.fusing():
        y = x.sin() * 2
        WRITERS[writer](x)
    torch.testing.assert_close(y, expected)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 8)).to(DEVICE)


def test_an_old_style_hook():
    def seen_by(model):
        model[2].register_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
        seen = []
        with warnings.catch_warnings(action="ignore"):
            model(x).sum().backward()
        return seen, model[0].weight.grad

    x = rand(4, 8)
    tritonops.fuse_model(model := mlp())
    torch.testing.assert_close(seen_by(model), seen_by(mlp()))


def test_a_shallow_copy_runs_its_own_head():
    tritonops.fuse_model(model := mlp())
    twin, x = copy.copy(model), rand(4, 8)
    twin._modules = {**twin._modules, "3": nn.Tanh()}
    with launches():
        torch.testing.assert_close((twin(x), model(x)), (mlp()[:3](x).tanh(), mlp()(x)))


def test_scripting():
    report, x = tritonops.fuse_model(model := mlp()), rand(4, 8)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(model)
    tritonops.fuse_model(scripted)
    with launches(1):
        torch.testing.assert_close(scripted(x), model(x))
    assert report.fused["1", "layer_norm"] == 1


def test_a_model_is_freed_at_once():
    report = tritonops.fuse_model(model := mlp())
    model(rand(4, 8)).sum().backward()
    gc.collect()  # what tracing has left
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        with launches():
            model(rand(4, 8)).sum().backward()
        del model
        assert not any(weight() is not None for weight in weights) and report.fused
    finally:
        gc.enable()


def test_a_fused_function_is_freed():
    op = tritonops.fuse(lambda x: x.sin() * 2)
    op(*leaves((4,))).sum().backward()
    planner = weakref.ref(op.capture(tuple(leaves((4,)))).captured.op.plans)
    del op
    gc.collect(), gc.collect()
    assert planner() is None


def test_an_error_leaves_what_was_deferred_readable():
    x = rand(8)
    expected = x.sin() * 2
    with pytest.raises(KeyError), tritonops.fusing():
        y = x.sin() * 2
        raise KeyError
    with launches(1):
        x.zero_()
    torch.testing.assert_close(y, expected)


def test_with_no_compiler_code_runs_plain_with_one_warning(tmp_path):
    script = """
import torch, tritonops, warnings
from tests.support import DEVICE, launches
import os; os.environ["CXX"] = "missing"
model, x = torch.nn.LayerNorm(4).to(DEVICE), torch.randn(2, 4, device=DEVICE)
expected = model(x).sin()
with warnings.catch_warnings(record=True) as caught, launches(0):
    warnings.simplefilter("always")
    report = tritonops.fuse_model(model)
    with tritonops.fusing():
        assert tritonops.fuse(torch.sin)(model(x)).equal(expected)
    model(x).sum().backward()
    tritonops.optim.AdamW(model.parameters()).step()
print(*(warning.message for warning in caught), report, sep="\\n")
"""
    printed = run_python("-c", script, TRITON_CACHE_DIR=str(tmp_path))
    assert printed.count("Install a C++ compiler") == 1 and "C++ module is missing" in printed


def test_a_launch_hook_that_asks_for_the_result_gets_an_error(monkeypatch):
    """As the simulator's search of the heap does, when a kernel strays."""
    errors = []

    def hook(_):
        with pytest.raises(RuntimeError, match="during the launch that computes it") as error:
            y.untyped_storage().data_ptr()
        errors.append(error)

    x = rand(8)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", hook)
    with launches(1), tritonops.fusing():
        y = x.sin() * 2
    assert errors
    torch.testing.assert_close(y, x.sin() * 2)
