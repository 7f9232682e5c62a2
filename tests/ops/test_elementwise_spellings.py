"""`elementwise` functions that are spelled as in PyTorch or Python, and that read globals."""

import math
import re
import sys
import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import tanh
from torch.nn import functional as F

import tritonops
from tests.support import assert_same, compilations, launches, rand, run_python
from tritonops.frontend.backend import compile_graph
from tritonops.ops.elementwise.translation import Translation

SCALE = 2.0
SHIFT = tl.constexpr(1.0)
TERMS = (0.5, -2, np.float32(3))
CONFIG = types.SimpleNamespace(eps=0.25, bounds={"top": 1.5})
WEIGHTS = [1.0, 2.0]
TABLE = torch.ones(3)
HERE = sys.modules[__name__]


def powers(x, y):
    z = x**2 + y**x + 2**x + y**-0.5 + y**1.7 + 2**-3 + pow(x, 3)
    z **= 2
    return z


def functions(x, y):
    z = torch.exp(x) + F.silu(x) + F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.1) + tanh(y)
    z += torch.where(x > 0, x, 0.1) + torch.clamp(x, min=-0.3) + torch.special.expit(x) + abs(x)
    return z + F.softplus(x, beta=2) + torch.atan2(x, y) + torch.add(x, y, alpha=3)


def methods(x, y):
    z = x.exp() + x.tanh().pow(2) + (x * y).clamp(-1, max=0.5) + x.where(x > y, y) + y.log1p()
    return z + x.isnan().to(torch.float32) + x.to(torch.int32).sin()


def constants(x, y):
    return x * SCALE + np.pi * y + math.sqrt(2 / math.pi) + CONFIG.bounds["top"] + TERMS[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", [powers, functions, methods, constants])
def test_a_function_computes_what_it_does_in_pytorch(function, dtype):
    x, y = rand(3, 40, dtype=dtype), rand(40, dtype=dtype).abs() + 0.5
    with launches(1):
        found = tritonops.elementwise(function)(x, y)
    is_double = dtype == torch.float64 and function is not methods  # whose sine is a float32
    tolerance = 1e-12 if is_double else 2e-5
    torch.testing.assert_close(found, function(x, y), rtol=tolerance, atol=tolerance)


def test_math_and_numpy_take_elements():
    @tritonops.elementwise
    def mixed(x, power):
        total = math.exp(x) + np.maximum(x, 0) + math.fabs(x) ** power + np.sqrt(2.0)
        for n in tl.static_range(len(TERMS)):
            total += TERMS[n] * x
        return total + math.pow(x, 2) + math.gamma(4)

    x = rand(50)
    with launches(1):
        found = mixed(x, 1.5)
    assert_same(
        found, x.exp() + x.relu() + x.abs() ** 1.5 + 2**0.5 + 1.5 * x + x * x + 6, exact=False
    )


def test_powers_of_integers_are_exact():
    @tritonops.elementwise
    def cubed(x):
        return x**3

    x = rand(40, dtype=torch.int64) + 2**20
    with launches(1):
        assert_same(cubed(x), x**3)


@triton.jit
def helper(x):
    return x**2 * SCALE


def scaled_backward(grad, x):
    return grad * 2 * x * SCALE


@tritonops.elementwise(backward=scaled_backward)
def scaled(x):
    return helper(x) + SHIFT + CONFIG.eps


def compiled(backend):
    torch.compiler.reset()
    return torch.compile(lambda x: scaled(x), fullgraph=True, backend=backend)


WAYS = {
    "plain": lambda: scaled,
    "foreach": lambda: lambda x: scaled.foreach([x])[0],
    "fuse": lambda: tritonops.fuse(lambda x: scaled(x)),
    "compile": lambda: compiled("aot_eager"),
    "backend": lambda: compiled(compile_graph),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_changed_global_is_followed(way, monkeypatch):
    op, x = WAYS[way](), rand(20).round()
    changes = [
        (HERE, "SCALE", 2.0),
        (HERE, "SCALE", 3.0),
        (HERE, "SCALE", 5.0),
        (HERE, "SHIFT", tl.constexpr(4.0)),
        (CONFIG, "eps", 0.5),
    ]
    for change in changes:
        monkeypatch.setattr(*change)
        for _ in range(4):  # by the last, C++ has the plan
            with launches(1):
                assert_same(op(x), x * x * SCALE + SHIFT.value + CONFIG.eps)


def test_a_call_keeps_the_globals_that_it_saw(monkeypatch):
    def twice(x):
        first = scaled(x)
        monkeypatch.setattr(HERE, "SCALE", SCALE + 5)
        return scaled(x) - first

    x = rand(20).round().requires_grad_()
    for function in (twice, tritonops.fuse(twice)):
        with launches():
            found = function(x)
        assert_same(found, 5 * x * x)
        assert_same(*torch.autograd.grad(found.sum(), x), 10 * x)


def test_closures_are_followed_and_an_equal_value_compiles_nothing():
    @tritonops.elementwise
    def times(x):
        return x * factor

    x = rand(9)
    for factor in (2.0, 0.0, -0.0):
        with launches(1):
            assert_same(times(x), x * factor)
    factor = 2.5
    times(x)
    factor = float("2.5")
    with compilations() as new, launches(1):
        times(x)
    assert not new


SCRIPT = """
import sys, torch, tritonops
from pathlib import Path
from tests.support import launches, rand
from tritonops.runtime.disk import files

files.folder = lambda: Path(__file__).with_name("plans")
FACTOR = float(sys.argv[1])


@tritonops.elementwise
def scaled(x):
    return x**2 * FACTOR


x = rand(64)
with launches(1):
    found = tritonops.fuse(lambda x: scaled(x.abs()) + 1)(x)
torch.testing.assert_close(found, x * x * FACTOR + 1)
"""


def test_the_disk_cache_knows_each_globals_value(tmp_path):
    script, counts = tmp_path / "script.py", []
    script.write_text(SCRIPT)
    for factor in (2, 3, 2):
        run_python(script, factor, TRITONOPS_CACHE_MB="8")
        counts.append(len(list(tmp_path.glob("plans/*.gz"))))
    assert 0 < counts[0] < counts[1] == counts[2]


def plain_helper(x):
    return x + 1


def calls_python(x):
    return plain_helper(x)


def calls_an_op(x):
    return scaled(x)


def reduces(x):
    return torch.softmax(x, 0)


def takes_the_largest(x):
    return torch.max(x, 0)


def casts(x):
    return x.float()


def writes(x):
    return x.exp_()


def asks_to_write(x):
    return F.relu(x, inplace=True)


def reads_a_tensor(x):
    return x * TABLE


def reads_a_list(x):
    return x * len(WEIGHTS)


def reads_nothing(x):
    return x * UNDEFINED  # noqa: F821


def guesses(x):
    return tl.tanh(x)


def gives_integers(x):
    return F.gelu(x.to(tl.int32))


def differs_from_torch(x):
    return math.remainder(x, 2)


def subtracts_the_largest(x):
    return x - x.max()


ARRAY = np.ones(2)


def reads_an_array(x):
    return x * ARRAY


ERRORS = {
    subtracts_the_largest: "`x.max()` is no pointwise op",
    reads_an_array: "`ARRAY` is a ndarray, which cannot be compiled in",
    calls_python: "write `@triton.jit` above `def plain_helper`",
    calls_an_op: "move its body to a `@triton.jit` function",
    reduces: "`torch.softmax` is no pointwise op",
    takes_the_largest: "use torch.maximum",
    casts: "write `.to(tl.float32)`",
    writes: "write `x = x.exp(...)`",
    asks_to_write: "assign its result",
    reads_a_tensor: "`TABLE` is a Tensor, which cannot be compiled in: make it a parameter",
    reads_a_list: "make it a tuple",
    reads_nothing: "name 'UNDEFINED' is not defined",
    guesses: "write `torch.tanh`",
    gives_integers: "PyTorch refuses",
    differs_from_torch: "`math.remainder` is no pointwise op",
}


@pytest.mark.parametrize("function", ERRORS)
def test_an_error_names_the_line_and_the_cure(function):
    line = function.__code__.co_firstlineno + 1
    message = f"{function.__name__}: .*spellings.py, line {line}: .*{re.escape(ERRORS[function])}"
    with launches(0), pytest.raises(TypeError, match=message):
        tritonops.elementwise(function)(rand(4))


def test_an_error_in_a_backward_names_its_line():
    def backward(grad, x):
        # Comments and blank lines count too.

        return grad.float()

    @tritonops.elementwise(backward=backward)
    def copied(x):
        return x

    with pytest.raises(TypeError, match=f"line {backward.__code__.co_firstlineno + 3}: "):
        copied(rand(4, requires_grad=True)).sum().backward()


def grows(x):
    return torch.exp(x)


def root(x):
    return x**0.5


def bends(x):
    return x.tanh()


def length(x):
    return (x * x + 1).sqrt()


def cube_root(x):
    return torch.pow(x, 1 / 3)


def root_of_a_local(x):
    y = x + 1
    return y.sqrt()


@triton.jit
def rooted(x):
    return x.sqrt()


def root_in_a_helper(x):
    return rooted(x) + 1


def grows_by_halves(x):
    return torch.exp(x / 2)


HALF = 0.5


def power_by_a_global(x):
    return x**HALF


def truncated_root(x):
    return torch.sqrt(x).to(tl.int64)


def root_that_is_compared(x):
    return tl.where(x.sqrt() < 100, x.to(tl.float32).sqrt(), 0.0).to(tl.int64)


def whole_root(x):
    return x.to(tl.float32).sqrt().to(tl.int64)


def cast_root(x):
    return x.to(tl.float32).sqrt()


@pytest.mark.parametrize("function", [whole_root, truncated_root, root_that_is_compared, cast_root])
def test_a_function_that_casts_by_itself_takes_integers(function):
    x = rand(20, dtype=torch.int64).abs() % 50
    with launches(1):
        assert_same(tritonops.elementwise(function)(x), x.sqrt().long())


def test_only_a_result_with_no_dtype_of_its_own_is_checked_for_truncation():
    def root_and_square(x):
        return x.sqrt(), x * x

    x = rand(20, dtype=torch.int64).abs() % 50
    with launches(1):
        found = tritonops.elementwise(outputs=2, out_dtypes=[torch.int32, None])(root_and_square)(x)
    assert_same(found[0], x.sqrt().int())
    assert_same(found[1], x * x)
    with pytest.raises(TypeError, match="gives floats"):
        tritonops.elementwise(outputs=2, out_dtypes=[None, torch.int32])(root_and_square)(x)


def test_a_translation_is_named_alike_in_every_process():
    assert "0x" not in repr(Translation(triton.jit(grows)).notes)


@pytest.mark.parametrize(
    "function",
    [grows, root, bends, length, cube_root, grows_by_halves]
    + [root_of_a_local, root_in_a_helper, power_by_a_global],
)
def test_floats_are_not_truncated_unasked(function):
    x, op = rand(20, dtype=torch.int64).abs() % 5, tritonops.elementwise(function)
    for way in (op, tritonops.fuse(lambda x: op(x + 1) + 1)):
        with pytest.raises(TypeError, match=r"line \d+: .* gives floats, .*int_to_float"):
            way(x)
    with launches(2):
        found = tritonops.elementwise(promotion="int_to_float")(function)(x)
        of_floats = op(x.float())
    expected = x.sqrt() + 1 if function is root_in_a_helper else function(x)
    torch.testing.assert_close([found, of_floats], [expected, expected])


NEGATIVE_ZERO = -0.0


def signed_zeros(x):
    return x * -0.0, NEGATIVE_ZERO * x


def test_a_negative_zero_keeps_its_sign():
    x = rand(20, dtype=torch.float64)
    with launches(1):
        found = tritonops.elementwise(outputs=2)(signed_zeros)(x)
    assert all(torch.equal(each.signbit(), ~x.signbit()) for each in found)
