"""Writes to a part of a tensor, by a view, an index or a mask, as into a cache of keys."""

import pytest
import torch

import tritonops
from tests.support import DEVICE, Ops, assert_same_storage, launches, leaves, rand, twin_of
from tritonops import simulator

PLACES = torch.tensor([5, 0, 3], device=DEVICE)
MASK = torch.tensor([True, False] * 4, device=DEVICE)


def by_slice(cache, x):
    cache[:, 2:5] = x.sin() * 2


def added_to_a_slice(cache, x):
    cache[:, 1:7:2].add_(x.abs() * 2)


def by_index_copy(cache, x):
    cache.index_copy_(1, PLACES, x.sin() * 2)


def by_index(cache, x):
    cache[:, PLACES - 8] = x.sin() * 2


def by_index_along_the_row(cache, x):
    cache.transpose(1, 2)[..., PLACES] = x.transpose(1, 2).sin() * 2


def by_one_index(cache, x):
    cache.index_copy_(1, PLACES[:1], x[:, :1].sin() * 2)


def to_a_tensor_with_an_alias(cache, x):
    cache.copy_(x[:, :1].sin() * 2)


WRITES = [
    by_slice,
    added_to_a_slice,
    by_index_copy,
    by_index,
    by_index_along_the_row,
    by_one_index,
    to_a_tensor_with_an_alias,
]
_OF_PYTORCH = {"copy_", "add_", "index_copy_", "index_put_", "_index_put_impl_", "mul"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_joins_the_kernel_that_computes_its_values(write, dtype):
    cache, x = rand(2, 8, 16, dtype=dtype), rand(2, 3, 16, dtype=dtype)
    expected, alias = cache.clone(), cache.detach()
    write(expected, x)
    with launches(), Ops() as ops, tritonops.fusing():
        write(cache, x)
        assert cache._version == expected._version
        found = alias.tolist()
    assert _OF_PYTORCH.isdisjoint(ops.names)
    torch.testing.assert_close(torch.tensor(found).to(expected), expected)


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("write", [by_slice, by_index_copy])
def test_it_touches_only_the_part_that_it_writes(write, dtype):
    cache, x = rand(2, 4096, 64, dtype=dtype), rand(2, 3, 64, dtype=dtype)
    with simulator.record() as counts, launches(1), tritonops.fusing():
        write(cache, x)
    assert sum(launch.dram_bytes for launch in counts) <= 3 * x.nbytes + 64


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].copy_(x[:-1] * 2 + 1),
        lambda x: x[1:].add_(x[:-1].clone() * 2 + 1),
        lambda x: x.index_copy_(0, PLACES, x[:3] * 2 + 1),
        lambda x: x[:4].addcmul_(x[4:], torch.ones_like(x[:4]) * 2 + 1),
        lambda x: x.__setitem__(PLACES, x[PLACES] * 2 + 1),
    ],
)
def test_values_that_come_from_the_target_itself(write):
    x = rand(8, 600)
    expected = x.clone()
    write(expected)
    with launches(), tritonops.fusing():
        write(x)
    torch.testing.assert_close(x, expected)


def test_an_earlier_call_reads_what_was_there():
    cache, x = rand(2, 8, 16), rand(2, 3, 16)
    expected = cache.cos() + 1
    with launches(2), tritonops.fusing():
        before = cache.cos() + 1
        by_index_copy(cache, x)
    torch.testing.assert_close(before, expected)


def test_nothing_around_the_target_changes():
    whole, x = rand(4, 20, 40), rand(2, 3, 16)
    expected = twin_of(whole).to(DEVICE)
    with launches(1), tritonops.fusing():
        whole[1:3, 2:18:2, 3:19].index_copy_(1, PLACES, -x.abs())
    expected[1:3, 2:18:2, 3:19].index_copy_(1, PLACES, -x.abs())
    assert_same_storage(whole, expected)


def test_a_target_whose_elements_overlap_raises_as_in_eager():
    target, x = rand(1, 16).expand(3, 16), rand(3, 16)
    with pytest.raises(RuntimeError, match="single memory location"), tritonops.fusing():
        target.copy_(x.sin() * 2)


def test_a_write_to_a_view_keeps_its_gradient():
    def function(x):
        whole = x.new_zeros(4, 16)
        whole[1:] = x.sin() * 2
        return whole

    (x,) = leaves((3, 16))
    with launches(), tritonops.fusing():
        found = function(x)
    grad = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (found, function(x))))


def masked(x, values):
    y = x.sin() * values.sum()
    y[MASK] = 0.5
    return y.cos()


def masked_columns(x, values):
    y = x.T.sin() * values.sum()
    y[:, MASK] = 0
    return y.cos()


def indexed(x, values):
    y = x.sin()
    y[PLACES] = values.exp()
    return y.cos()


def filled(x, values):
    y = x.sin() * values.sum()
    y[PLACES] = 2.0
    return y


def copied(x, values):
    return x.sin().index_copy(0, PLACES, values.exp())


@pytest.mark.parametrize("function", [masked, masked_columns, indexed, filled, copied])
def test_assignments_to_a_deferred_tensor_and_their_gradients(function):
    inputs = leaves((8, 16), (3, 16))
    grad = torch.randn_like(function(*inputs))
    with launches(), Ops() as ops:
        found = tritonops.fuse(function)(*inputs)
        grads = torch.autograd.grad(found, inputs, grad)
    assert not [name for name in ops.names if name.startswith(("index", "_index", "where"))]
    torch.testing.assert_close(found, expected := function(*inputs))
    torch.testing.assert_close(grads, torch.autograd.grad(expected, inputs, grad))


@pytest.mark.simulator
def test_an_index_past_the_end_is_an_error():
    cache, x = rand(2, 4, 16), rand(2, 3, 16)
    with pytest.raises(RuntimeError, match="index 5 is out of range"), tritonops.fusing():
        by_index_copy(cache, x)


def test_deterministic_mode_leaves_a_write_by_index_to_pytorch():
    cache, x = rand(2, 8, 16), rand(2, 3, 16)
    torch.use_deterministic_algorithms(True)
    try:
        with Ops() as ops, tritonops.fusing():
            by_index_copy(cache, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "index_copy_" in ops.names
    torch.testing.assert_close(cache[:, PLACES], x.sin() * 2)


@pytest.mark.parametrize("dtype, value", [(torch.float16, -1e9), (torch.int8, 300)])
def test_index_fill_refuses_a_value_that_overflows(dtype, value):
    x = torch.ones(8, 4, dtype=dtype, device=DEVICE)
    with launches(), tritonops.fusing():
        found = (x.float() * 2).to(dtype).index_fill(0, PLACES, 3) + 1
    torch.testing.assert_close(found, (x * 2).index_fill(0, PLACES, 3) + 1)
    with pytest.raises(RuntimeError, match="overflow"), tritonops.fusing():
        (x.float() * 2).to(dtype).index_fill(0, PLACES, value) + 1
