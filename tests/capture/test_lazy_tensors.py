"""What lazy tensors must keep as in eager: versions, aliases, and the state of each call."""

import pytest
import torch

import tritonops
from tests.support import assert_same, launches, rand
from tritonops.runtime.native.module import recorder


def is_lazy(tensor):
    return recorder().is_lazy(tensor)


def test_a_call_under_no_grad_and_the_same_call_with_gradients():
    x = rand(8, 8, requires_grad=True)
    for has_gradients in (False, True, False):
        with torch.set_grad_enabled(has_gradients), tritonops.fusing():
            y = (x * 2).tanh()
            assert is_lazy(y)
        assert y.requires_grad == has_gradients


@pytest.mark.parametrize("calls", [0, 3], ids=["alone", "fused"])
def test_a_deferred_write_advances_the_version_once(calls):
    x, y = rand(8, 8), rand(8, 8)
    version = x._version
    with tritonops.fusing():
        for _ in range(calls):
            y = y.tanh()
        x.mul_(y)
        assert is_lazy(x) and x._version == version + 1
    assert x._version == version + 1


def test_a_write_in_place_is_seen_through_another_alias():
    x, y = rand(8, 8), rand(8, 8)
    alias, expected = x.data, (x * y.tanh()) + 1
    with tritonops.fusing():
        x.mul_(y.tanh())
        found = alias + 1
        assert_same(found.clone(), expected, exact=False)


def test_the_same_calls_with_other_results_held():
    x = rand(8, 8)

    def calls():
        hidden = x * 3
        return hidden, (hidden.sin() + 1).tanh()

    with launches(1), tritonops.fusing():
        last = calls()[1]
    with launches(1), tritonops.fusing():
        both = calls()
    assert not any(map(is_lazy, both))
    torch.testing.assert_close((last, both), (calls()[1], calls()))


def test_a_write_to_a_saved_result_of_a_call_that_pytorch_made():
    x = rand(8, 8, requires_grad=True)
    with launches(0), tritonops.fusing():
        y = x.exp()
        assert is_lazy(y)
    with torch.no_grad():
        y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_graph_does_not_run_under_its_readers_hooks():
    x, packed = rand(8, 8, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t)
    with launches(1), tritonops.fusing():
        y = (x * x).tanh() + 1
        with hooks:
            y.data_ptr()
    assert not packed
