"""In a thread state that we do not know, PyTorch makes the calls, and the report says why."""

import contextlib
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.support import DEVICE, Calls, Ops, is_lazy, launches, leaves, rand, run_python

aten = torch.ops.aten


class Replaces(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return aten.relu(*args) if func is aten.gelu.default else func(*args, **kwargs or {})


class StopsAtNaN(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.is_tensor(result := func(*args, **kwargs or {})) and result.isnan().any():
            raise FloatingPointError(func.name())
        return result


class Logs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def as_a_module(function):
    tritonops.fuse_model(module := Calls(function))
    return module


def in_a_block(function):
    def block(*args):
        with tritonops.fusing():
            return function(*args)

    return block


each_way = pytest.mark.parametrize("way", [as_a_module, in_a_block, tritonops.fuse])


def gated(x):
    return F.gelu(x * 2) * x


@each_way
def test_a_mode_that_replaces_an_op(way):
    def inside(x):
        h = x.sin() * 2
        with Replaces():
            y = gated(h)
        return y.cos() * 2

    x = rand(8)
    with Replaces(), launches(0):
        torch.testing.assert_close(way(gated)(x), F.relu(x * 2) * x)
    with launches(2):
        found = way(inside)(x)
    torch.testing.assert_close(found, inside(x))


@each_way
def test_a_mode_that_raises_at_the_first_nan(way):
    function, x = way(lambda x: (x - 9).sqrt() * 2 + 1), rand(8)
    with launches(1):
        function(x)
    with pytest.raises(FloatingPointError, match="sqrt"), StopsAtNaN():
        function(x)


def test_a_mode_sees_none_of_our_copies_and_launches():
    def program(block):
        (x,), buffer = leaves((8,)), rand(8, dtype=torch.float64)
        with block():
            y, z = (x + buffer).sin() * 2, buffer.cos() * 2
            with Logs() as inside:
                z + 1
        with Logs() as after:
            buffer.mul_(2)
        return inside.names, after.names, y.requires_grad

    with launches():
        assert program(tritonops.fusing) == program(contextlib.nullcontext)


@each_way
def test_anomaly_mode_names_the_line(way):
    def forward(h):
        return (h * 0).sqrt() * 2

    with warnings.catch_warnings(record=True) as caught, torch.autograd.detect_anomaly():
        warnings.simplefilter("always")
        with pytest.raises(RuntimeError, match="returned nan"), launches(0):
            way(forward)(*leaves((8,))).sum().backward()
    assert any("(h * 0).sqrt() * 2" in str(warning.message) for warning in caught)


@each_way
def test_forward_mode_inside_forward(way):
    def forward(x):
        h = x.cos() * 2
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(forward_ad.make_dual(h, h).sin()))

    x = rand(8)
    with launches(1):
        found = way(forward)(x)
    torch.testing.assert_close(found, forward(x))


@each_way
def test_an_unknown_saved_tensor_hook_is_handed_what_eager_saves(way):
    def saved_by(function):
        with saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda x: x):
            saved = []
            function(x)
        return saved

    (x,) = leaves((8,))
    with launches(0):
        torch.testing.assert_close(saved_by(way(gated)), saved_by(gated))


@pytest.mark.parametrize("pack", [lambda x: x, torch.Tensor.detach, torch.Tensor.clone])
def test_a_hook_that_is_vouched_for_fuses_and_leaves_inputs_free(pack):
    (x,), buffer = leaves((4, 8)), rand(8, dtype=torch.float64)
    expected = (x + buffer).cos() * 2
    with launches(2):
        with saved_tensors_hooks(tritonops.fuse_under(pack), lambda x: x):
            y = tritonops.fuse(lambda x: (x + buffer).sin() * 2)(x)
        buffer.mul_(3)
        y.sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_a_method_can_be_vouched_for():
    class Offloader:
        @tritonops.fuse_under
        def pack(self, x):
            return x.cpu()

    (x,) = leaves((8,))
    with launches(1), saved_tensors_hooks(Offloader().pack, lambda x: x.to(DEVICE)):
        tritonops.fuse(gated)(x)


def test_a_mode_can_be_vouched_for_later():
    class Watches(Logs):
        pass

    function, x = tritonops.fuse(gated), rand(8)
    with launches(0), Watches():
        function(x)
    assert tritonops.fuse_under(Watches) is Watches
    with launches(1), Watches():
        function(x)
    with pytest.raises(TypeError, match="pack hook or a subclass of TorchDispatchMode"):
        tritonops.fuse_under(Watches())


STATES = {
    "the dispatch mode Logs is on": Logs,
    "anomaly detection is on": lambda: torch.autograd.set_detect_anomaly(True),
    "forward-mode differentiation is on": forward_ad.dual_level,
    "the saved-tensor hook gated is on": lambda: saved_tensors_hooks(gated, gated),
    "tritonops is paused": tritonops.paused,
    "the thread has a dispatch key that tritonops does not know": lambda: (
        torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse("VmapMode"))
    ),
}


@pytest.mark.parametrize("reason", STATES)
def test_the_report_says_why(reason):
    def inside(x):
        with STATES[reason]():
            return gated(x)

    x, around, within = rand(8), Calls(gated), Calls(inside)
    reports = tritonops.fuse_model(around), tritonops.fuse_model(within)
    with launches(0):
        within(x)
        with STATES[reason]():
            around(x)
    assert all(report.left["", "forward", reason] == 1 for report in reports)
    with launches(1):
        around(x)


def test_a_pause_is_for_every_way_in_and_for_one_thread():
    model, x = nn.LayerNorm(8).to(DEVICE), rand(8, 8, requires_grad=True)
    optimiser, plain = tritonops.optim.AdamW(model.parameters()), x.detach()
    tritonops.fuse_model(model)
    target = torch.arange(8, device=DEVICE)
    ways = [
        lambda: (model(x).sin().sum().backward(), optimiser.step()),
        lambda: tritonops.fuse(gated)(x).sum().backward(),
        lambda: tritonops.fused.linear_cross_entropy(x, x, target).backward(),
        lambda: tritonops.diag_add(tritonops.add(x, x.T), 1.0).sum().backward(),
        lambda: tritonops.mul.foreach([plain, plain], 2),
        lambda: tritonops.enabled().__call__(lambda: plain + plain.T)(),
    ]
    for way in ways:
        for _ in range(3):  # until it has a fast path
            with launches():
                way()
        with launches(0), tritonops.paused():
            way()
    with tritonops.paused(), launches(1):
        (thread := threading.Thread(target=tritonops.neg, args=[plain])).start()
        thread.join()


def test_a_pause_inside_forward_and_around_backward():
    def forward(x):
        h = x.sin() * 2
        with tritonops.paused(), Ops() as ops:
            y = gated(h)
        assert not is_lazy(y) and "gelu" in ops.names
        return y

    (x,) = leaves((8,))
    with launches(1):
        y = as_a_module(forward)(x)
        with tritonops.paused():
            found = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(gated(x.sin() * 2).sum(), x))


def test_a_paused_backward_has_forwards_mask():
    (x,) = leaves((64,))
    with launches(1):
        y = tritonops.fuse(lambda x: F.dropout(x * 2, 0.5))(x)
    with tritonops.paused():
        y.sum().backward()
    torch.testing.assert_close(x.grad * x, y)


def test_a_dispatch_modes_handler_is_no_pause():
    class Negates(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return tritonops.neg(*args)

    x = rand(8)
    with launches(1), Negates():
        x.sin()


UNCHANGED_PROGRAM = """
import contextlib, sys, warnings, torch, tritonops
from tests.kinds import shifted
from tritonops.frontend.backend import compile_graph
from tritonops.runtime import loading
from tritonops.runtime.native.module import extension

device = "cuda" if torch.cuda.is_available() else "cpu"
device == "cpu" and tritonops.simulator.install()
warnings.filterwarnings("error", "tritonops")
with tritonops.paused() if "paused" in sys.argv else contextlib.nullcontext():
    model, x = torch.nn.LayerNorm(4).to(device), torch.randn(4, 4, device=device)
    expected, report = model(x).sin(), tritonops.fuse_model(model)
    with tritonops.fusing():
        assert tritonops.fuse(torch.sin)(model(x)).equal(expected)
    tritonops.fused.linear_cross_entropy(model(x), x, torch.arange(4, device=device)).backward()
    tritonops.optim.AdamW(model.parameters(), max_grad_norm=1.0).step()
    with tritonops.enabled():
        assert tritonops.add(x, x.T).equal(x + x.T)
    torch.compile(lambda x: x.sin() * 2, backend=compile_graph)(x)
    assert not loading.loaded
    for _ in range(3):
        shifted(x, x)  # which has no PyTorch definition
    assert len(loading.loaded) == 1 and not extension.module and not extension._build
print(report)
"""


@pytest.mark.parametrize("way", ["paused", "disabled"])
def test_with_all_of_it_off_nothing_is_built(way):
    variables = {"TRITONOPS_DISABLE": str(int(way == "disabled")), "TRITONOPS_ROUTER": ""}
    assert "tritonops is paused" in run_python("-c", UNCHANGED_PROGRAM, way, **variables)
