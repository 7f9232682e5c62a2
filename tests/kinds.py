"""One differentiable call of each kind of op, on a matrix and a row."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

import tritonops
from tests.support import assert_same, launches


def shifted_backward(grad, x, y):
    return grad * y, grad * x


@tritonops.elementwise(backward=shifted_backward)
def shifted(x, y):
    return x * y + 1


def gated(x, y):
    return F.silu(x) * y


def normed(x, y):
    return (x * y).flip(0).softmax(-1)


def switched(x, y):
    with tritonops.enabled():
        return x * y


class Kind(NamedTuple):
    ours: Callable
    eager: Callable
    launches: int  # forward and backward


KINDS = {
    "built-in": Kind(tritonops.mul, torch.mul, 1),
    "switch": Kind(switched, torch.mul, 1),
    "elementwise": Kind(shifted, lambda x, y: x * y + 1, 2),
    "fuse": Kind(tritonops.fuse(gated), gated, 2),
    "rows": Kind(tritonops.fuse(normed), normed, 3),
    "diagonal": Kind(tritonops.diag_fill, lambda x, y: x.diagonal_scatter(y), 3),
    "pack": Kind(lambda x, y: tritonops.pack([x, y]), lambda x, y: torch.cat([x.flatten(), y]), 1),
    "foreach": Kind(lambda x, y: tritonops.mul.foreach([x], [x])[0], lambda x, y: x * x, 1),
}


def assert_agrees_with_cpu(name, device):
    kind, on_cpu = KINDS[name], [torch.randn(shape, requires_grad=True) for shape in [(8, 8), (8,)]]
    args = [x.detach().to(device).requires_grad_() for x in on_cpu]
    expected = kind.eager(*on_cpu)
    grad = torch.randn_like(expected)
    with launches(kind.launches):
        found = kind.ours(*args)
        grads = torch.autograd.grad(found, args, grad.to(device), materialize_grads=True)
    with launches(4), torch.no_grad():  # by the last, the fast path has taken over
        untracked = [kind.ours(*args) for _ in range(4)][-1]
    wanted = torch.autograd.grad(expected, on_cpu, grad, materialize_grads=True)
    for ours, theirs in zip([found, untracked, *grads], [expected, expected, *wanted], strict=True):
        assert ours.device == args[0].device
        assert_same(ours, theirs, exact=False)
