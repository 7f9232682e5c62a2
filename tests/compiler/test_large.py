"""Past 32-bit offsets."""

import pytest
import torch

import tritonops
from tests.support import DEVICE, assert_same, compilations, launches, rand

HUGE = 2**31 + 4096


def far_apart(rows, stride):
    """A small matrix whose rows lie far apart. The gaps are never touched, so cost no memory."""
    view = torch.empty_strided((rows, 64), (stride, 1), dtype=torch.int8, device=DEVICE)
    return view.copy_(rand(rows, 64, dtype=torch.int8))


def test_a_small_view_that_spans_more_than_32_bits():
    x, values = far_apart(3, 2**30 + 64), rand(3, dtype=torch.int8)
    small = x.cpu().contiguous()
    with launches(7):
        assert_same(tritonops.add(x, 1), small + 1)
        assert_same(tritonops.copy_(rand(64, 3), x.T), small.T.float())
        assert_same(tritonops.triu(x), small.triu())
        assert_same(tritonops.trace(x), small.trace())
        assert_same(tritonops.diag_fill(x, values), small.diagonal_scatter(values.cpu()))
        assert_same(tritonops.diag_fill_(x, 5, -2), small.diagonal_scatter(torch.tensor([5]), -2))
        assert_same(tritonops.tril_(x, -1)[:2], small.tril(-1)[:2])


def test_a_loss_of_rows_that_span_more_than_32_bits():
    x = torch.empty_strided((3, 64), (2**30 + 64, 1), dtype=torch.bfloat16, device=DEVICE)
    x, target = x.copy_(rand(3, 64)).requires_grad_(), torch.tensor([0, 63, 9], device=DEVICE)
    with launches():
        loss = tritonops.fused.cross_entropy(x, target)
    with launches():
        (grad,) = torch.autograd.grad(loss, x)
    expected = torch.nn.functional.cross_entropy(x.float(), target)
    assert_same(loss, expected.bfloat16(), exact=False)
    assert_same(grad, *torch.autograd.grad(expected, x), exact=False)


@pytest.mark.parametrize("stride, bits", [(2**31 - 80, "i32"), (2**31 - 48, "i64")])
def test_offsets_are_64_bit_only_when_needed(stride, bits):
    @tritonops.elementwise
    def double(x):
        return x + x

    x = far_apart(2, stride)
    with compilations() as new:
        assert_same(double(x), x + x)
    assert {variant.geometry[0] for variant in new} == {bits}


@pytest.mark.slow
def test_over_two_billion_elements():
    x = torch.zeros(HUGE + 3, dtype=torch.int8, device=DEVICE)
    x[-5:] = 7
    with launches(1):
        tritonops.add(x, 1, out=x)
    assert x[-6:].tolist() == [1, 8, 8, 8, 8, 8]
    assert (x.min(), x[:-5].max()) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["triu", "diag_fill"])
def test_matrices_of_over_two_billion_elements(op):
    n = 46400
    x = torch.ones(n, n, dtype=torch.bool, device=DEVICE)
    with launches(1):
        result = tritonops.triu(x) if op == "triu" else tritonops.diag_fill(x, False)
    assert result.count_nonzero() == (n * (n + 1) // 2 if op == "triu" else n * n - n)
    assert result[-2, -3:].tolist() == (
        [False, True, True] if op == "triu" else [True, False, True]
    )


@pytest.mark.slow
def test_in_place_bands_traces_and_foreach_past_two_billion_elements():
    x = torch.ones(HUGE // 2**20 + 1, 1024, 1024, dtype=torch.int8, device=DEVICE)
    x[-1] = 3
    with launches(3):
        tritonops.tril_(x)
        tritonops.add_.foreach([x, x.new_empty(0)], 1)
        traces = tritonops.trace(x)
    assert (traces[:-1] == 2048).all() and traces[-1] == 4096
    assert_same(x[-1], torch.full((1024, 1024), 3, dtype=torch.int8).tril() + 1)
