"""Whatever a module does with a result that `fuse_model` has deferred, it gets eager's."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.support import DEVICE, Calls, launches, leaves, saved_tensors
from tritonops.fusion.policies.model import SAME_MASK
from tritonops.runtime.torch_state import RECORDER


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_written=False):
        if is_written:
            ctx.mark_dirty(x.add_(1))
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


reversed_early = Reversed.apply  # bound before any model runs


def gate(x, y):
    return F.silu(x) * y


def overwrites_an_input(x, y):
    x = x @ torch.eye(8, dtype=x.dtype, device=DEVICE)
    found = (x + y).tanh()
    x.mul_(2)
    return found + x


def overwrites_an_input_unseen(x, y):
    x = x @ torch.eye(8, dtype=x.dtype, device=DEVICE)
    found = (x + y).tanh() @ y
    with torch.no_grad():
        tritonops.mul_(x, 0)
    return found


def writes_through_a_view(x, y):
    whole = gate(x, y)
    part = whole[:, :4]
    part.zero_()
    return whole, part


def hooks_and_attributes(x, y):
    found = gate(x, y)
    found.note = 3
    found.register_hook(lambda grad: grad * 5)
    return found * found.note


def changes_grad_mode(x, y):
    found = gate(x, y)
    with torch.no_grad():
        scale = found.abs().amax()
    return found / scale


def uses_a_thread(x, y):
    found, results = gate(x, y), []
    thread = threading.Thread(target=lambda: results.append(found.T @ x))
    thread.start(), thread.join()
    return results[0]


def scripted(x, y):
    with warnings.catch_warnings(action="ignore"):
        unit = torch.jit.CompilationUnit("def f(x):\n    return x.t() @ x\n")
    return unit.f(gate(x, y))


def catches_an_error(x, y):
    found = gate(x, y)
    with pytest.raises(RuntimeError, match="must match"):
        found + y[:3]
    return found


FUNCTIONS = {
    "function": lambda x, y: (Reversed.apply(z := gate(x, y)), z),
    "bound function": lambda x, y: (reversed_early(z := gate(x, y)) * 2, z * 3),
    "bound function that writes": lambda x, y: (reversed_early(z := gate(x, y), True) @ x.T, z @ y),
    "branch": lambda x, y: z if (z := gate(x, y)).tolist()[0][0] > 0 else z @ y,
    "checkpoint": lambda x, y: checkpoint(torch.matmul, gate(x, y), y, use_reentrant=False),
    "vmap": lambda x, y: torch.vmap(torch.dot, (0, None))(gate(x, y), y),
    "closure in vmap": lambda x, y: torch.vmap(lambda row, z=gate(x, y): z @ row)(x),  # noqa: B008
    "our own op": lambda x, y: tritonops.fused.swiglu(x, gate(x, y) @ x.T @ x),
    "copy": lambda x, y: copy.deepcopy(gate(x, y).detach()) @ y + x[:, 0],
    "random": lambda x, y: (torch.manual_seed(0), gate(x, y) * torch.rand_like(x))[1],
    "gradient inside": lambda x, y: torch.autograd.grad(gate(x, y).sum(), x, create_graph=True),
    "gradient of what is still deferred": lambda x, y: gate(
        *torch.autograd.grad(gate(x, y).relu_(), (x, y), x, create_graph=True)
    ),
}
NAMED = [overwrites_an_input, writes_through_a_view, hooks_and_attributes, changes_grad_mode]
NAMED += [overwrites_an_input_unseen, uses_a_thread, scripted, catches_an_error]
FUNCTIONS |= {function.__name__: function for function in NAMED}


def outcome(module, args):
    results = module(*args)
    results = results if isinstance(results, tuple) else (results,)
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), args)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_equals_eager(name):
    args, report = leaves((4, 8), (8,)), tritonops.fuse_model(module := Calls(FUNCTIONS[name]))
    with launches():
        found = outcome(module, args)
    torch.testing.assert_close(found, outcome(FUNCTIONS[name], args))
    assert report.fused


def test_an_input_that_is_overwritten_after_forward_is_an_error():
    (x, y), module = leaves((4, 8), (8,)), Calls(gate)
    tritonops.fuse_model(module)
    found = module(x, y)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace operation"):
        found.sum().backward()


def test_a_norm_after_a_sum_saves_the_sum_alone():
    def block(x, y):
        total = x + y
        return total, F.layer_norm(total, [8])

    args, module = leaves((4, 8), (4, 8)), Calls(block)
    tritonops.fuse_model(module)
    with launches(2), saved_tensors() as saved:
        found = outcome(lambda *args: module(*args), args)
    torch.testing.assert_close(found, outcome(block, args))
    assert {x.data_ptr() for x in saved} <= {x.data_ptr() for x in found[0]}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(reentrant):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout(0.5)

        def forward(self, x):
            return checkpoint(self.drop, self.drop(x), use_reentrant=reentrant)

    (x,), report = leaves((16, 16)), tritonops.fuse_model(module := Twice())
    with launches():
        (found := module(x)).sum().backward()
    torch.testing.assert_close(x.grad * x, found)
    assert 30 < found.count_nonzero() < 100 and report.fused["drop", "dropout"] == 1
    assert report.fallbacks["dropout", SAME_MASK] == 1 + reentrant  # or it stops in the second


def test_an_exception_leaves_nothing_behind():
    tritonops.fuse_model(module := Calls(lambda x: (x * 2).missing))
    with pytest.raises(AttributeError):
        module(*leaves((4, 8)))
    assert not torch._C._dispatch_tls_is_dispatch_key_included(RECORDER)


def test_a_replica_runs_itself():
    tritonops.fuse_model(module := Calls(gate))
    replica, args = module._replicate_for_data_parallel(), leaves((4, 8), (8,))
    replica.function = lambda x, y: -gate(x, y)
    with launches(2):
        torch.testing.assert_close(replica(*args), -module(*args))
