"""What holds for every pointwise op: its forms, its gradient, and the ops that OpInfo lacks."""

import re

import mpmath
import pytest
import torch
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice

import tritonops
from tests.support import DEVICE, ROOT, assert_same, launches
from tools.samples import arguments, sample
from tritonops.dispatch.aten import covered
from tritonops.ops.publish import formulas
from tritonops.runtime.torch_state import overloads_of

LEFT_OUT = ("equal", "rrelu", "__xor", "__ixor")
NAMES = sorted(set(formulas) - {"frexp"})
# Together, the long ones would take longer to compile than apart. Complex numbers do not fuse.
LIGHT = [
    n for n in NAMES if formulas[n].function.weight < 5 and "special" not in n and "conj" not in n
]
BACKWARD_OPS = [name for name in formulas if name.endswith("_backward")]


def test_every_op_tagged_pointwise_is_here():
    names = {
        n[6:].split(".")[0] for n in torch._C._dispatch_get_all_op_names() if n[:6] == "aten::"
    }
    tagged = {n for n in names if any(torch.Tag.pointwise in o.tags for o in overloads_of(n))}
    missing = tagged - {*tritonops.__all__, *covered}
    assert len(tagged) > 200 and not {name for name in missing if not name.startswith(LEFT_OUT)}


@pytest.mark.parametrize("first", range(0, len(LIGHT), 16))
def test_every_formula_many_to_a_kernel(first):
    """`fuse` merges them, and so spares most of the compilations."""
    names = LIGHT[first : first + 16]
    calls = {name: sample(name, torch.float32, DEVICE) for name in names}

    def every(calls):
        return {name: getattr(torch.ops.aten, name)(*args) for name, args in calls.items()}

    with launches() as seen:
        found = tritonops.fuse(every)(calls)
    assert len(seen) <= 4
    torch.testing.assert_close(found, every(calls), equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep(every=16, always=["add", "sigmoid"])
def test_out_in_place_and_gradient(name):
    op, args = getattr(tritonops, name), sample(name, torch.float32, DEVICE)
    with launches(2):
        expected = op(*args)
        out = torch.zeros_like(expected)
        assert op(*args, out=out) is out
    assert_same(out, expected)
    assert_same(expected, getattr(torch.ops.aten, name)(*args), exact=False)
    written, *others = args[::-1] if name == "polygamma" else args
    if (in_place := getattr(tritonops, f"{name}_", None)) and expected.dtype == written.dtype:
        first = written.clone()
        with launches(1):
            assert in_place(first, *others) is first
        assert_same(first, expected)
    if expected.is_floating_point():
        floats = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
        if name == "log_sigmoid_backward":
            floats.pop()  # its buffer may not require grad
        inputs = [x.requires_grad_() for x in floats]
        with launches():
            result = op(*args)
        torch.testing.assert_close(result, expected)
        twin = getattr(torch.ops.aten, name)(*args)
        assert result.requires_grad == twin.requires_grad
        if twin.requires_grad:
            assert_same_gradients(result, twin, inputs)


def assert_same_gradients(result, twin, inputs):
    grad = torch.randn_like(twin)
    for x in inputs:
        try:
            expected = torch.autograd.grad(twin, x, grad, retain_graph=True, allow_unused=True)
        except RuntimeError as error:  # PyTorch has no such derivative
            with pytest.raises(type(error), match="not implemented"):
                torch.autograd.grad(result, x, grad, retain_graph=True)
        else:
            found = torch.autograd.grad(result, x, grad, retain_graph=True, allow_unused=True)
            torch.testing.assert_close(found, expected)


VARIANTS = {
    "gelu_backward": [{}, {"approximate": "tanh"}],
    "logit_backward": [{}, {"eps": 0.2}],
}


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(d, marks=pytest.mark.slow) for d in (torch.half, torch.double))],
)
@pytest.mark.parametrize("name", BACKWARD_OPS)
def test_backward_ops(name, dtype):
    edges = [0, -0.0, 0.5, -0.5, 1, 3, -3, 25, -25, 1e4, -1e4]
    args = arguments(name, dtype, DEVICE)
    x = torch.tensor([*edges, *torch.randn(13).tolist()], dtype=dtype, device=DEVICE)
    if name != "native_dropout_backward":
        args[-1 if name == "elu_backward" else 1] = x
    if name == "log_sigmoid_backward":
        args[2] = x.abs().neg().exp()
    wide = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    if name == "log_sigmoid_backward":
        wide[2] = x.double().abs().neg().exp()
    for options in VARIANTS.get(name, [{}]):
        with launches(1):
            found = getattr(tritonops, name)(*args, **options)
        expected = getattr(torch.ops.aten, name)(*wide, **options)
        assert_same(found, expected.to(dtype), exact=False)


def test_a_factor_that_is_not_1_counts():
    x, y = sample("add", torch.float32, DEVICE)[:2]
    with launches(1):
        assert_same(tritonops.add(x, y, alpha=4), x + 4 * y)


def test_cases_that_broke_other_libraries():
    def tensor(*values, **options):
        return torch.tensor(values, device=DEVICE, **options)

    nan = tensor(torch.nan, 0.0)
    with launches(7):
        assert tritonops.floor_divide(tensor(-7), 2).item() == -4
        assert tritonops.maximum(nan, nan.flip(0)).isnan().all()
        assert tritonops.clamp(nan, 0, 1)[0].isnan()
        assert tritonops.pow(tensor(0, 1, 2), tensor(-1)).tolist() == [0, 1, 0]
        assert tritonops.mul(tensor(1.0, dtype=torch.float64), 1 / 3).item() == 1 / 3
        assert tritonops.fmod(tensor(1e10), 3).item() == 1
        assert tritonops.neg(tensor(0.0)).signbit().item()


@pytest.mark.parametrize(
    "dtype, fits, overflows",
    [
        (torch.half, 2.0, 1e6),
        (torch.int8, 2, 300),
        (torch.float32, 2 + 0j, 1j),
        (torch.int64, torch.tensor(2.0).half(), torch.tensor(torch.inf).half()),
    ],
)
def test_a_0_dim_tensor_that_pytorch_reads_as_a_number_has_its_range_checked(
    dtype, fits, overflows
):
    x = torch.ones(4, dtype=dtype, device=DEVICE)
    fits, overflows = (torch.as_tensor(value, device=DEVICE) for value in (fits, overflows))
    assert_same(tritonops.masked_fill(x, x > 0, fits), 2 * x)
    with pytest.raises(RuntimeError, match="without overflow"):
        tritonops.masked_fill_(x, x > 0, overflows)
    with launches(2):  # these take any value
        assert_same(tritonops.masked_fill(x, x > 0, x[0] + 1), 2 * x)
        assert_same(tritonops.where(x > 0, x, overflows), torch.where(x > 0, x, overflows))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_finite_result_does_not_overflow_on_the_way(dtype):
    top = torch.tensor([1, -1], dtype=dtype, device=DEVICE) * torch.finfo(dtype).max
    one = torch.ones_like(top)
    with launches(4):
        assert_same(tritonops.hypot(top, one), top.abs())
        assert_same(tritonops.hypot(one, top), top.abs())
        assert_same(tritonops.abs(torch.complex(top, one)), top.abs())
        assert_same(tritonops.addcmul(-top, top, 2 * one), top)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize("exponent_dtype", [torch.int32, torch.float32])
def test_ldexp_overflows_where_pytorch_does(dtype, exponent_dtype):
    x = torch.tensor([0, 1, 100, 100], device=DEVICE).to(dtype)
    exponent = torch.tensor([128, 128, -152, 3], device=DEVICE).to(exponent_dtype)
    expected = torch.ldexp(x, exponent)
    with launches(1):
        assert_same(tritonops.ldexp(x, exponent), expected)


@pytest.mark.parametrize("kind", "tuvw")
@pytest.mark.sweep(every=4)
def test_a_chebyshev_polynomial_of_a_huge_degree(kind):
    x = torch.tensor([-1, -0.3, 0.7, 1], dtype=torch.float64, device=DEVICE)
    name, degree = f"special_chebyshev_polynomial_{kind}", torch.full_like(x, 2**21 + 1)
    with launches(1):
        found = getattr(tritonops, name)(x, degree)
    assert_same(found, getattr(torch.ops.aten, name)(x, degree), exact=False)


def test_zeta_far_below_zero():
    q = torch.tensor([-25.3, -(2**21) - 0.25, -40.5], dtype=torch.float64, device=DEVICE)
    x = torch.tensor([2.0, 2.0, 3.0], dtype=torch.float64, device=DEVICE)
    with launches(1):
        assert_same(tritonops.special_zeta(x, q), torch.special.zeta(x, q), exact=False)


def lower_gamma(a, x):
    return mpmath.gammainc(a, 0, x, regularized=True) if x < a else 1 - upper_gamma(a, x)


def upper_gamma(a, x):
    return mpmath.gammainc(a, x, regularized=True)


SHAPES = [1e-6, 0.3, 1, 7.5, 300, 9000, 2e4]
GAMMAS = [(a, x) for a in SHAPES for x in (1e-3, a * 0.9, a, a * 1.01, a * 1.1 + 2)]
EXACTLY = {
    "igamma": (lower_gamma, GAMMAS),
    "igammac": (upper_gamma, GAMMAS),
    "special_airy_ai": (mpmath.airyai, [(x,) for x in (-60, -7.2, -6.9, -1, 0, 1.9, 2.1, 9, 60)]),
    "polygamma": (mpmath.polygamma, [(3, x) for x in (-4.3, 1e-3, 0.5, 6, 1e5)]),
}


@pytest.mark.parametrize("name", EXACTLY)
@pytest.mark.sweep(every=2)
def test_a_long_series_in_each_of_its_regions(name):
    exact, points = EXACTLY[name]
    args = list(torch.tensor(points, dtype=torch.float64, device=DEVICE).T.contiguous())
    with launches(1):
        found = getattr(tritonops, name)(*([3, args[1]] if name == "polygamma" else args))
    with mpmath.workdps(40):
        expected = found.new_tensor([float(exact(*point)) for point in points])
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=0)


def test_every_math_function_is_in_both_vendors_libraries():
    sources = "".join(path.read_text() for path in (ROOT / "tritonops").rglob("*.py"))
    names = {*re.findall(r"\blibdevice\.(\w+)\(", sources)}
    assert "erf" in names and not names - ({*vars(cuda_libdevice)} & {*vars(hip_libdevice)})


def test_polygamma_refuses_a_negative_order():
    with pytest.raises(RuntimeError, match="negative n"):
        tritonops.polygamma(-1, torch.ones(3, device=DEVICE))


@pytest.mark.parametrize("name", ["igamma", "igammac"])
def test_the_incomplete_gammas_limits_are_pytorchs(name):
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, 0, 1, -1])
    a, x = torch.cartesian_prod(values, values).T.contiguous()
    with launches(1):
        found = getattr(tritonops, name)(a.to(DEVICE), x.to(DEVICE))
    assert_same(found, getattr(torch, name)(a, x), exact=False)


@pytest.mark.parametrize("name", ["add", "sub"])
def test_a_complex_sum_with_an_infinity_is_pytorchs(name):
    x = torch.tensor([1 + 2j, complex(torch.inf, 1), complex(1, -torch.inf)], device=DEVICE)
    with launches(1):
        found = getattr(tritonops, name)(x[:, None], x)
    expected = getattr(torch, name)(x[:, None], x)
    torch.testing.assert_close(*map(torch.view_as_real, (found, expected)), equal_nan=True)
