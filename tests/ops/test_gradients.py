import pytest
import torch
import triton.language as tl
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import tritonops
from tests.support import assert_same, launches, rand

# name → the op, and the shapes of its differentiable arguments
OPS = {
    "diag_fill": (lambda x, v: tritonops.diag_fill(x, v, 1), (2, 3, 3), (2, 2)),
    "diag_fill shared": (tritonops.diag_fill, (2, 3, 2), (1,)),
    "diag_fill number": (lambda x: tritonops.diag_fill(x, 2.0), (3, 3)),
    "diag_fill_": (lambda x, v: tritonops.diag_fill_(x.clone(), v, -1), (2, 3, 3), (2,)),
    "diag_fill_ number": (lambda x: tritonops.diag_fill_(x.clone(), 2.0), (3, 3)),
    "diag_add": (lambda x, v: tritonops.diag_add(x, v, -1), (2, 3, 3), ()),
    "diag_add_": (lambda x, v: tritonops.diag_add_(x.clone(), v), (2, 3, 2), (2, 2)),
    "diag_fill_band": (lambda x, s: tritonops.diag_fill_band(x, s, 0, 0), (2, 2, 3), (2,)),
    "diag_fill_band column": (lambda x, s: tritonops.diag_fill_band(x, s, 1, -1), (4, 2), (4,)),
    "batch_diag": (lambda x: tritonops.batch_diag(x, 1), (2, 3, 3)),
    "band_part": (lambda x: tritonops.band_part(x, 1, 0), (2, 3, 3)),
    "trace": (tritonops.trace, (2, 2, 3)),
    "diag": (tritonops.diag, (3,)),
    "diag of a matrix": (tritonops.diag, (3, 2)),
    "diag_embed": (lambda v: tritonops.diag_embed(v, 1), (2, 2)),
    "diagonal_copy": (tritonops.diagonal_copy, (3, 2, 2)),
    "diagonal_scatter": (lambda x, v: tritonops.diagonal_scatter(x, v.to(x)), (3, 3), (3,)),
    "fill_diagonal_": (lambda x: tritonops.fill_diagonal_(x.clone(), 3), (3, 2)),
    "fill_diagonal_ wrap": (lambda x: tritonops.fill_diagonal_(x.clone(), 3, True), (7, 2)),
    "tril": (tritonops.tril, (3, 3)),
    "triu_": (lambda x: tritonops.triu_(x.clone(), 1), (3, 3)),
    "add": (lambda x, y: tritonops.add(x, y, alpha=2), (2, 3), (3,)),
    "mul": (tritonops.mul, (2, 1), (3,)),
    "copy_": (lambda y: tritonops.copy_(y.new_zeros(2, 3), y), (2, 3)),
}


@pytest.mark.parametrize("kinds", ["real", "complex", "complex matrix, real values"])
@pytest.mark.parametrize("name", OPS)
@pytest.mark.sweep(every=8)
def test_gradcheck(name, kinds):
    op, *shapes = OPS[name]
    dtypes = [torch.float64 if kinds == "real" else torch.complex128]
    dtypes += [torch.complex128 if kinds == "complex" else torch.float64]
    args = [rand(*s, dtype=d, requires_grad=True) for s, d in zip(shapes, dtypes, strict=False)]
    with launches():
        op(*args)
    assert gradcheck(op, args, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(op, args, check_fwd_over_rev=True, fast_mode=True)


def test_one_launch_each_way_and_values_read_only_the_diagonal():
    x, values, grad = rand(4, 32, 32), rand(4, 32, requires_grad=True), rand(4, 32, 32)
    with launches(1):
        result = tritonops.diag_fill(x, values)
    with launches(1) as grids:
        result.backward(grad)
    assert grids == [(1, 1, 1)]  # one tile, where the matrices would take several
    assert_same(values.grad, grad.diagonal(0, -2, -1))


def test_scatter_keeps_the_gradient_of_the_matrix():
    x = rand(5, 5, requires_grad=True)
    with launches(1):
        tritonops.diagonal_scatter(x, rand(5)).sum().backward()
    assert x.grad.sum() == 20


def test_a_cpu_scalar_gets_its_gradient():
    jitter = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    with launches(2):
        tritonops.diag_add(rand(2, 3, 3), jitter).sum().backward()
    assert jitter.grad == 6


def gated_backward(grad, x, gate, shift):
    s = 1 / (1 + tl.exp(-gate))
    return grad * s, grad * x * s * (1 - s), None


@tritonops.elementwise(backward=gated_backward)
def gated(x, gate, shift):
    return x / (1 + tl.exp(-gate)) + shift


def test_users_backward_is_one_kernel_with_sums_for_broadcasts():
    x, gate = rand(3, 4, dtype=torch.float64), rand(4, dtype=torch.float64)
    x, gate, shift = x.requires_grad_(), gate.requires_grad_(), rand(1, requires_grad=True)
    assert gradcheck(lambda x, gate: gated(x, gate, 0.5), (x, gate))
    with launches(2):
        gated(x, gate, shift).sum().backward()
    assert shift.grad is None
    assert_same(gate.grad, torch.autograd.grad((x * gate.sigmoid()).sum(), gate)[0], exact=False)


def test_sums_of_narrow_gradients_are_taken_before_rounding():
    def backward(grad, x, y):
        return grad * y, grad * x

    @tritonops.elementwise(backward=backward)
    def product(x, y):
        return x * y

    x, y = rand(1, dtype=torch.bfloat16, requires_grad=True), rand(4096, dtype=torch.bfloat16)
    with launches(2):
        product(x, y).backward(y)
    assert_same(x.grad, y.double().square().sum(0, keepdim=True).bfloat16())


def test_users_backward_with_several_outputs_and_one_input():
    def backward(of_square, of_sign, x):
        return 2 * x * of_square

    @tritonops.elementwise(outputs=2, out_dtypes=[None, torch.bool], backward=backward)
    def square_and_sign(x):
        return x * x, x > 0

    x = rand(5, requires_grad=True)
    with launches(2):
        square_and_sign(x)[0].sum().backward()
    assert_same(x.grad, 2 * x)


def test_users_backward_is_first_order():
    x = rand(4, requires_grad=True)
    (grad,) = torch.autograd.grad(gated(x, x, 0).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first-order"):
        grad.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gated(forward_ad.make_dual(rand(4), rand(4)), 1, 0)


def test_backward_must_match_the_function():
    with pytest.raises(TypeError, match=r"1 gradient.* the 3 input"):
        tritonops.elementwise(backward=gated.__wrapped__)(gated.__wrapped__)
