import pytest
import torch

import tritonops
from tests.support import DEVICE, assert_same, compilations, launches, rand


@tritonops.elementwise(outputs=2)
def scaled_and_sum(a, x, y):
    return a * x, x + y


def assert_all_same(results, expected):
    assert isinstance(results, list) and len(results) == len(expected)
    for result, reference in zip(results, expected, strict=True):
        assert_same(result, reference, strides=True)


def test_lists_mix_sizes_dtypes_layouts_and_alignments():
    xs = [
        rand(5),
        rand(0),
        rand(),
        rand(20000),
        rand(70, 80),
        rand(9)[1:],
        rand(33, dtype=torch.half),
        rand(4, dtype=torch.int32),
    ]
    ys = [torch.ones_like(x) for x in xs]
    ys[4] = rand(80, 70).T
    with launches(5):  # the dense float32 members share one
        scaled, sums = scaled_and_sum.foreach(2, xs, ys)
    assert_all_same(scaled, [2 * x for x in xs])
    assert_all_same(sums, [x + y for x, y in zip(xs, ys, strict=True)])


@pytest.mark.parametrize(
    "a", [0.5, [1, 2.5, -3], torch.tensor(4.0), torch.tensor(4.0, device=DEVICE)]
)
def test_numbers_for_all_or_for_each(a):
    xs = [rand(n, dtype=torch.float64) for n in (3, 100, 7)]
    factors = a if isinstance(a, list) else [a] * 3
    with launches(1):
        results = tritonops.mul.foreach(xs, a)
    assert_all_same(results, [x * factor for x, factor in zip(xs, factors, strict=True)])


def test_in_place_forms():
    xs, ys = [rand(10), rand(3, 4)], [rand(10), rand(3, 4)]
    expected = [(2 * x + 1).clamp(max=0.5) for x in xs]
    with launches(4):
        results = scaled_and_sum.foreach(2, xs, ys, out=(xs, ys))
        tritonops.add_.foreach(xs, 1)
        tritonops.clamp.foreach(xs, max=0.5, out=xs)
        tritonops.copy_.foreach(ys, xs)
    assert results[0][1] is xs[1] and xs[0]._version == 3
    assert_all_same(xs, expected), assert_all_same(ys, expected)


def test_copies_casts_and_fills():
    xs = [rand(3, 4).T, rand(5), rand(2, dtype=torch.half)]
    with launches(4):
        assert_all_same(tritonops.clone.foreach(xs[:2]), xs[:2])
        cast = tritonops.to.foreach(xs, torch.half)
        assert_all_same(cast, [x.half() for x in xs])
        tritonops.fill_.foreach(xs, [1, 2, 3])
    assert cast[2] is xs[2] and [x.unique().item() for x in xs] == [1, 2, 3]


def test_a_thousand_members_take_one_launch_and_no_new_code():
    xs = [rand(1 + n % 50) for n in range(1000)]
    tritonops.add.foreach(xs[:2], 1.0)
    with compilations() as new, launches(1):
        assert_all_same(tritonops.add.foreach(xs, 2), [x + 2 for x in xs])
    assert not new and tritonops.add.foreach([], 1) == []


def test_members_that_share_memory_run_in_turn():
    x = torch.zeros(5000, device=DEVICE)
    with launches(3):
        tritonops.add_.foreach([x, x, x[:100]], 1)
    assert (x[:100] == 3).all() and (x[100:] == 2).all()


def test_members_without_a_kernel_or_with_gradients_go_the_ordinary_way():
    xs = [rand(4), rand(4, dtype=torch.complex64), rand(4, requires_grad=True)]
    with launches(2):
        results = tritonops.sin.foreach(xs)
    torch.testing.assert_close(results, [x.sin() for x in xs])
    assert_same(torch.autograd.grad(results[2].sum(), xs[2])[0], xs[2].cos())


def test_compile():
    def step(xs):
        return tritonops.mul.foreach(scaled_and_sum.foreach(2, xs, xs)[1], 3)

    xs = [rand(4), rand(5)]
    assert_all_same(
        torch.compile(step, fullgraph=True, backend="aot_eager")(xs), [6 * x for x in xs]
    )


BAD_CALLS = {
    "equally long": lambda xs: tritonops.add_.foreach(xs, xs[:1]),
    "must be a list": lambda xs: tritonops.add.foreach(1, 2),
    "Only a 0-dim": lambda xs: tritonops.add_.foreach(xs, rand(4, 4)),
    "do not broadcast": lambda xs: tritonops.add_.foreach(xs, [1, rand(5)]),
    "partly overlaps": lambda xs: tritonops.add_.foreach(xs, [1, xs[1].T]),
    "tuple of 2 lists": lambda xs: scaled_and_sum.foreach(1, xs, xs, out=xs),
    "can't be cast": lambda xs: tritonops.add_.foreach([xs[0], xs[1].int()], 0.5),
    "leaf Variable": lambda xs: tritonops.add_.foreach([xs[0], xs[1].requires_grad_()], 1),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_write_nothing(message):
    xs = [rand(4, 4), rand(4, 4)]
    before = xs[0].clone()
    with pytest.raises((RuntimeError, TypeError), match=message):
        BAD_CALLS[message](xs)
    assert_same(xs[0], before)
