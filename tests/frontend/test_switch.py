import functools
import threading
import warnings

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.support import DEVICE, assert_same, launches, rand, run_python
from tools.samples import sample
from tritonops.dispatch.aten import binders, covered
from tritonops.frontend import switch
from tritonops.ops.publish import formulas
from tritonops.runtime.torch_state import is_composite

EVERY = binders(switch._selection("all", ()))


@pytest.fixture(autouse=True)
def switched_off():
    yield
    tritonops.disable()


def test_disable_restores_pytorch_exactly_and_nothing_is_printed(capfd, no_progress_lines):
    def tables():
        return [torch._C._dispatch_dump_table(overload.name()) for overload in EVERY]

    before, x = tables(), rand(4)
    with warnings.catch_warnings(action="error"):
        tritonops.enable(include="all"), tritonops.enable(include="all")
        with launches(1):
            x.sin()
        assert all(map(str.__ne__, before, tables()))
        tritonops.disable(), tritonops.disable()
    assert tables() == before and capfd.readouterr() == ("", "")


def test_nothing_is_printed_for_an_op_with_no_kernel_of_its_own_for_the_device():
    """PyTorch warns of an override only once in a process."""
    script = """
import os, tests.support, tritonops
from tritonops.runtime.native import fast_path
fast_path.native_module(waits=True)
os.dup2(1, 2)
tritonops.enable(include=["diag_embed"])
"""
    assert run_python("-c", script) == ""


def test_no_composite_is_overridden():
    assert len(EVERY) > 400 and not any(map(is_composite, EVERY))


@pytest.mark.parametrize("name", sorted(formulas))
@pytest.mark.sweep(every=16)
def test_every_op_that_the_switch_lists_is_reached(name):
    args = sample(name, torch.float32, DEVICE)
    with tritonops.enabled(include=[name]) as report, launches():
        getattr(torch.ops.aten, name)(*args)
    assert report.kernel_calls and not report.fallbacks


def test_every_other_op_that_the_switch_lists_is_reached():
    listed = switch._selection("all", ()) - formulas.keys()
    x = rand(4, 4)
    with tritonops.enabled(include="all") as report:
        x.clone().fill_(1), torch.cat([x, x]), torch._foreach_neg([x]), torch.eye(4, device=DEVICE)
        x.tril(), x.triu(), x.trace(), x.diag_embed(), x.diagonal_scatter(x[0]), x.diag()
        F.layer_norm(x, [4]).softmax(1).log_softmax(1)
    assert {covered[name].op for name in report.kernel_calls} >= listed


@pytest.mark.parametrize("activation", [F.silu, F.mish])
@pytest.mark.sweep(every=2)
def test_backward_ops_that_are_also_composite_keep_their_derivatives(activation):
    x = rand(4, dtype=torch.float64, requires_grad=True)
    with tritonops.enabled(include="all") as report:
        assert torch.autograd.gradcheck(activation, x) and torch.autograd.gradgradcheck(
            activation, x
        )
    assert report.kernel_calls[f"{activation.__name__}_backward"]


def test_selection_and_nesting():
    x = rand(4)
    with tritonops.enabled() as outer:
        x + x, x.sin()
        with pytest.raises(ZeroDivisionError), tritonops.enabled(include=["sin", "clone"]) as inner:
            x + x, x.sin_(), x.clone(), 1 / 0
        x + x
        with tritonops.enabled(include="all", exclude=["add"]), launches(1):
            x + x, x.cos()
    with launches(0):
        x + x
    assert inner.kernel_calls == {"sin_": 1, "copy_": 1}
    assert outer.kernel_calls == {"add": 2, "cos": 1, **inner.kernel_calls}


@pytest.mark.parametrize("include", [["ad"], "add", ["diag_fill"]])
def test_bad_selections_change_nothing(include):
    with pytest.raises((KeyError, TypeError, ValueError), match=r"ad|diag_fill"):
        tritonops.enable(include=include)
    with launches(0):
        rand(2) + 1


def test_the_report_says_why():
    z = rand(3, dtype=torch.complex64)
    with tritonops.enabled(include=["sin", "mul"]) as report:
        z.sin(), z * z
    assert report.fallbacks == {("sin", "complex operand"): 1}
    assert "left to PyTorch:\n  sin: complex operand" in str(report)


PROGRAMS = {
    "numbers": lambda x: (x + 1, 2 - x, x.int() / 2, x.half() * 1e-8, x.bool() + True),
    "number with no kernel": lambda x: x.cfloat() ** 2,
    "wide unsigned": lambda x: x.abs().to(torch.uint16).clone().to(torch.int32),
    "sparse": lambda x: (x.to_sparse() * 2 + x.to_sparse()).to_dense(),
    "resized out": lambda x: torch.add(x.sin(), 1, out=x.new_empty(3)),
    "expanded fill": lambda x: x[0].clone().expand(3, 4).fill_(2),
    "slice assignment": lambda x: (
        y := x.clone(),
        y.__setitem__((..., slice(2, None)), -torch.inf),
    )[0],
    "diagonals": lambda x: (
        x.tril(),
        x.diag(),
        x[0].diag(),
        x.trace(),
        torch.eye(3, device=x.device),
    ),
    "joins": lambda x: (torch.cat([x, x.T, x.int()], 1), torch.stack([x] * 6, 1)),
    "lazy views": lambda x: ((z := torch.complex(x, x.T)).conj().resolve_conj(), z.conj().imag + 1),
    "vmap": lambda x: torch.vmap(torch.func.grad(lambda r: F.logsigmoid(r * r).sum()))(x),
    "forward mode": lambda x: torch.func.jvp(lambda x: x.sin() * 2, (x,), (x,)),
    "linear algebra": lambda x: (
        torch.linalg.cholesky(x @ x.T + 1 + x.new_ones(4).diag()),
        x.std(0),
    ),
    "cpu scalar": lambda x: x * torch.tensor(2.0, dtype=torch.float64),
    "transfer": lambda x: x.cpu().double().to(x.device).sin(),
    "empty": lambda x: x[:0].exp() + x[0],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_the_same_results(name):
    x = rand(4, 4)
    warnings.simplefilter("ignore")
    expected = PROGRAMS[name](x)
    with tritonops.enabled(include="all") as report:
        found = PROGRAMS[name](x)
    torch.testing.assert_close(found, expected, check_stride=name != "empty")
    assert report.kernel_calls, str(report)


ERRORS = [
    lambda x: x + x[:3, :3],
    lambda x: x.int().add_(0.5),
    lambda x: x.bool() - 1,
    lambda x: x[0].expand(4, 4).add_(1),
    lambda x: x.flatten()[1:].add_(x.flatten()[:-1]),
    lambda x: x.char().fill_(300),
    lambda x: x[0].tril(),
    lambda x: torch.cat([x, x[0]]),
    lambda x: x.int() ** -1,
    lambda x: torch._foreach_add_([x, x.int()], [x]),
    lambda x: x.requires_grad_().add_(1),
]


@pytest.mark.parametrize("program", ERRORS)
def test_errors_are_pytorchs_own(program):
    with pytest.raises(Exception) as expected:
        program(rand(4, 4))
    with tritonops.enabled(include="all"), pytest.raises(expected.type) as found:
        program(rand(4, 4))
    assert str(found.value) == str(expected.value)


def loss(x):
    return (F.gelu(x @ x).square().contiguous() * x.T.tanh()).triu().sum()


@pytest.mark.parametrize(
    "wrapped",
    [
        loss,
        functools.partial(checkpoint, loss, use_reentrant=False),
        torch.autocast(DEVICE, torch.bfloat16)(loss),
        lambda x: torch.compile(lambda x: loss(x) + x.sum().item(), backend="aot_eager")(x),
    ],
    ids=["plain", "checkpoint", "autocast", "compile"],
)
@pytest.mark.sweep(every=3)
def test_gradients(wrapped):
    x = rand(4, 4, requires_grad=True)
    expected = torch.autograd.grad(wrapped(x), x)
    with tritonops.enabled(include="all") as report:
        found = torch.autograd.grad(wrapped(x), x)
    torch.testing.assert_close(found, expected)
    assert report.kernel_calls["gelu_backward"] == 1


def test_versions_advance_once():
    x = rand(4)
    with tritonops.enabled(include="all"), launches(3):
        x.add_(1), torch.mul(x, 2, out=x), x.copy_(x[0].item())
    assert x._version == 3


def test_switching_while_other_threads_compute():
    x, done, wrong = rand(64), threading.Event(), []
    expected = (x + 1).tolist()

    def compute():
        while not done.is_set():
            wrong.extend(found for found in [(x + 1).tolist()] if found != expected)

    threads = [threading.Thread(target=compute) for _ in range(3)]
    for thread in threads:
        thread.start()
    with launches():
        for _ in range(20):
            with tritonops.enabled(include=["add"]):
                done.wait(0.01)
        done.set()
        for thread in threads:
            thread.join()
    assert not wrong


OPTIMISERS = [
    functools.partial(torch.optim.AdamW, lr=0.1),
    functools.partial(torch.optim.AdamW, lr=0.1, amsgrad=True, maximize=True),
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
]


@pytest.mark.parametrize("make", OPTIMISERS)
@pytest.mark.sweep(every=3)
def test_optimisers_and_clipping(make):
    def train():
        torch.manual_seed(0)
        params = [rand(5, 3).T, rand(40), rand(7, dtype=torch.float64)]
        optimiser = make(params, foreach=True)
        for _ in range(3):
            for p in params:
                p.grad = torch.randn_like(p)
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimiser.step()
        return params

    expected = train()
    with tritonops.enabled(include=["foreach"]) as report, launches():
        torch.testing.assert_close(train(), expected)
    assert not report.fallbacks and report.kernel_calls["_foreach_mul_"]


def test_foreach_advances_versions_once_and_keeps_gradients():
    xs, leaf = [rand(3), rand(4)], rand(3, requires_grad=True)
    with tritonops.enabled(include=["foreach"]), launches():
        torch._foreach_mul_(xs, 2)
        (result,) = torch._foreach_mul([leaf], [xs[0]])
        (grown,) = grown_list = [leaf.clone()]
        torch._foreach_mul_(grown_list, 3)
    assert xs[0]._version == 1
    assert_same(torch.autograd.grad((result + grown).sum(), leaf)[0], xs[0] + 3)
