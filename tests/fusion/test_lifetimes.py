"""A plan holds each tensor only from its first launch to its last."""

import contextlib
import itertools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import tritonops
from perf.memory import peak_bytes
from tests.support import Ops, launches, leaves, rand


@tritonops.fuse_under
class Watching(Ops):
    """Whether a storage has been freed by the time of each matmul."""

    def __init__(self, storage):
        super().__init__()
        self.storage, self.was_freed = storage, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is torch.ops.aten.mm:
            self.was_freed.append(self.storage.expired())
        return super().__torch_dispatch__(func, types, args, kwargs)


def gated(gate, up, weight):
    return F.linear(F.silu(gate) * up, weight)


@pytest.mark.parametrize("retains", [False, True])
def test_a_saved_tensor_is_freed_before_the_matmuls_that_do_not_read_it(retains):
    inputs = x, up, weight = leaves((16, 24), (16, 24), (8, 24))
    gate = x.clone()
    storage = StorageWeakRef(gate.untyped_storage())
    with tritonops.fusing():
        loss = gated(gate, up, weight)
    del gate
    grad = torch.ones_like(loss)
    with Watching(storage) as watching, launches(1):
        found = torch.autograd.grad(loss, inputs, grad, retain_graph=retains)
    assert watching.was_freed == [False, not retains]
    torch.testing.assert_close(found, torch.autograd.grad(gated(*inputs), inputs, grad))
    if retains:
        torch.testing.assert_close(torch.autograd.grad(loss, inputs, grad), found)


def test_a_result_that_goes_backward_later_still_finds_what_was_saved():
    def two_results(x, weight):
        h = x.sin()
        return F.linear(h, weight), F.linear(h.detach() * x, weight.detach())

    def gradients(function):
        first, second = function(x, weight)
        return torch.autograd.grad(first.sum(), [x, weight]), torch.autograd.grad(second.sum(), x)

    x, weight = leaves((16, 24), (8, 24))
    with launches():
        found = gradients(tritonops.fuse(two_results))
    torch.testing.assert_close(found, gradients(two_results))


def test_buffers_of_different_sizes_are_not_all_alive_at_once():
    @tritonops.fuse
    def chain(x):
        for weight in weights:
            x = (x @ weight).sin()
        return x

    widths = [8, 64, 72, 80, 88, 8]
    weights = [rand(a, b) for a, b in itertools.pairwise(widths)]
    x = rand(128, 8)
    with launches(5):
        chain(x)
    assert peak_bytes(lambda: chain(x)) == 128 * (80 + 88) * 4


LARGE = 128, 72  # in float64, over the 64 KiB from which memory is used again


def adapted_gate(x, rank, weight):
    """As a quantised layer's result and an adapter's, whose sum backward reads."""
    return F.silu(x.clone() + F.linear(rank.sin(), weight) * 2)


def test_a_sum_for_backward_and_a_gradient_take_dead_memory():
    def forward():
        base = x.clone()
        with tritonops.fusing():
            return F.silu(base + F.linear(rank.sin(), weight) * 2)

    def step():
        y = forward()
        return torch.autograd.grad(y.mul(other).sum(), inputs)

    inputs = x, rank, weight = leaves(LARGE, (128, 2), (72, 2))
    other = rand(*LARGE, dtype=torch.float64)
    expected = torch.autograd.grad(adapted_gate(*inputs).mul(other).sum(), inputs)
    with launches():
        torch.testing.assert_close(step(), expected)
    assert peak_bytes(forward) // x.nbytes == 3  # the base, the product and the result
    assert peak_bytes(step) // x.nbytes == 3


@pytest.mark.parametrize("retains", [False, True])
def test_a_gradient_overwrites_nothing_that_is_held_or_needed_again(retains):
    def gradients(function):
        gate, seen = x.clone(), []
        doubled = up * 2
        y, storage = function(gate, doubled), doubled.untyped_storage()
        del doubled
        y.register_hook(lambda grad: seen.append(grad.detach()))
        loss = (y * other).sum()
        first = torch.autograd.grad(loss, [x, up], retain_graph=retains)
        again = torch.autograd.grad(loss, [x, up]) if retains else ()
        return gate, x.new_empty(0).set_(storage), y, *seen, *first, *again

    def swiglu(gate, up):
        return F.silu(gate) * up

    x, up, other = leaves(LARGE, LARGE, LARGE)
    with launches():
        torch.testing.assert_close(gradients(tritonops.fuse(swiglu)), gradients(swiglu))


@pytest.mark.parametrize("second_pass", [contextlib.nullcontext, tritonops.paused])
def test_a_result_goes_backward_after_the_sum_that_it_is_made_from(second_pass):
    def residual(x, other):
        h = x + other
        return h, h.sin()

    def gradients(function):
        h, y = function(*inputs)
        first = torch.autograd.grad(h.sum(), inputs)
        with second_pass():
            return first, torch.autograd.grad(y.sum(), inputs)

    inputs = leaves((4, 8), (8,))
    with launches():
        torch.testing.assert_close(gradients(tritonops.fuse(residual)), gradients(residual))
