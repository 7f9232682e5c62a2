"""`fuse` leaves an op that it has no kernel for to PyTorch, and fuses the rest."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

from tests.support import DEVICE, assert_matches_eager, launches, leaves, rand
from tritonops import fuse, fused

ROWS = torch.tensor([2, 0], device=DEVICE)


def added_by_mask(x):
    y = x.sin() * 2
    y[y > 0] += 1
    return y.cos() * 3


def scanned_in_place(x):
    return (x.sin() * 2).cumsum_(0).cos() * 3


def solved(x):
    matrix = x.sin() + 8 * torch.eye(4, device=x.device)
    return torch.linalg.solve(matrix, x).cos() * 3


def sorted_rows(x):
    return (x.sin() * 2).sort().values.cos() * 3


def branched(x):
    y = x.sin() * 2
    return y.cos() * 3 if y.sum() > 0 else y.tanh() * 3


def attended(x):
    y = (x.sin() * 2)[None, None]
    return F.scaled_dot_product_attention(y, y, y).cos() * 3


# With the op that PyTorch runs, and a part of its line.
LEFT = {
    added_by_mask: ("index", "y[y > 0] += 1"),
    scanned_in_place: ("cumsum_", ".cumsum_(0)"),
    solved: ("linalg_solve", "torch.linalg.solve(matrix, x)"),
    sorted_rows: ("sort", ".sort()"),
    branched: ("is_nonzero", "if y.sum() > 0"),
    attended: ("scaled_dot_product_attention", "F.scaled_dot_product_attention(y"),
}


@pytest.mark.parametrize("function", LEFT)
def test_the_rest_is_fused_and_explain_names_the_op_and_its_line(function):
    # A GPU has no attention kernel for float64, and PyTorch then calls other ops instead.
    (x,) = leaves((4, 4), dtype=torch.float32 if function is attended else torch.float64)
    op = fuse(function)
    name, line = LEFT[function]
    assert_matches_eager(op, function, x, forward=None, backward=None)
    for _ in range(2):  # the second counts no more than the first
        report = op.explain(x)
        ((reason, count),) = ((key[2], n) for key, n in report.left.items() if key[1] == name)
        assert count == 1 and "test_any_code.py, line " in reason and line in reason
        assert report.kernel_calls["sin"] == 1 and reason in str(report)


@pytest.mark.parametrize("function", LEFT)
def test_a_strict_function_raises(function):
    with pytest.raises(RuntimeError, match=r"cannot be fused: .*test_any_code.py, line \d+"):
        fuse(function, strict=True)(rand(4, 4))


def test_a_sum_by_index_is_one_region():
    @fuse(strict=True)
    def added_by_index(x, v):
        y = x.sin()
        y[ROWS] += v
        return y

    inputs = leaves((4, 8), (2, 8))
    assert_matches_eager(
        added_by_index, added_by_index.function, *inputs, forward=None, backward=None
    )


def test_out_and_foreach():
    op, xs, out = fuse(sorted_rows), [rand(4, 4), rand(3, 5)], rand(4, 4)
    with launches():
        assert op(xs[0], out=out) is out
        found = op.foreach(xs)
    torch.testing.assert_close([out, *found], [sorted_rows(x) for x in (xs[0], *xs)])


def test_a_loss_with_such_an_op_stores_its_logits():
    def loss(logits):
        return logits.sort().values[:, -2:].sum(-1).sin()

    x, weight = leaves((6, 8), (16, 8))
    torch.testing.assert_close(fused.linear_loss(loss, x, weight), loss(x @ weight.T))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
def test_a_copy_is_as_strict(copied):
    x = rand(4, 4)
    torch.testing.assert_close(copied(fuse(torch.msort))(x), x.msort())
    with pytest.raises(RuntimeError, match="cannot be fused"):
        copied(fuse(torch.msort, strict=True))(x)


def test_none_is_no_function():
    with pytest.raises(TypeError, match="needs a function"):
        fuse(None)


def test_explain_names_only_the_write_that_is_left():
    def twice(x):
        x.mul_(2).add_(1)

    def normalised(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True).relu() * 2

    report = fuse(lambda x: (twice(x), x)[1]).explain(rand(8))
    assert report.fused and not report.left, report
    report = fuse(normalised).explain(rand(4, 3), rand(6)[::2], rand(3).abs())
    assert [key[1] for key in report.left] == ["batch_norm"], report
