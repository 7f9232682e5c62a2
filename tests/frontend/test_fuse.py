import math
import pickle
import random
from fractions import Fraction

import pytest
import torch
import triton.language as tl
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.support import (
    DEVICE,
    assert_matches_eager,
    assert_same,
    assert_same_storage,
    check,
    compilations,
    launches,
    leaves,
    rand,
    saved_tensors,
    scattered,
    twin_of,
)
from tritonops import fuse, fused, simulator

f64 = torch.float64


@fuse
def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.simulator
def test_gelu_moves_the_least_bytes_and_saves_only_its_input():
    (x,), grad = leaves((64, 1000), dtype=torch.float32), rand(64, 1000)
    with simulator.record() as recorded:
        with saved_tensors() as saved:
            y = gelu(x)
        y.backward(grad)
    assert [launch.dram_bytes for launch in recorded] == [2 * x.nbytes, 3 * x.nbytes]
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]
    assert min(launch.bytes_per_request for launch in recorded) >= 500


UNARY = [
    *[torch.sin, torch.tanh, torch.sigmoid, torch.abs, torch.neg, torch.erf, torch.square],
    *[F.relu, F.silu, F.gelu, F.softplus, F.elu, F.mish, F.logsigmoid, F.hardswish, F.leaky_relu],
    lambda x: x.clamp(-0.5, 0.7),
    lambda x: (x * x + 1).log(),
    lambda x: (x * x + 0.1).rsqrt(),
    lambda x: (x.abs() + 1) ** 0.3,
    lambda x: 2 - x / 3,
    lambda x: x.masked_fill(x > 1, 0.25),
    lambda x: x.clone().mul_(3).add_(1),
    lambda x: x.detach() * x,
]
BINARY = [
    *[torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.logaddexp],
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(a > b + 0.01, a, 2 * b),
    lambda a, b: torch.lerp(a, b, 0.3),
    lambda a, b: torch.addcmul(a, a, b, value=0.5),
    lambda a, b: torch.atan2(a, b * b + 1),
    lambda a, b: a * (b > 0),
]


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.sweep(every=150)
def test_random_graphs(seed):
    def function(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(rng.randint(3, 12)):
            op = rng.choice(UNARY + 2 * BINARY)
            values.append(op(*rng.choices(values[-5:], k=1 if op in UNARY else 2)))
        return values[-1] * values[0], values[-2].sin() + values[0]

    rng = random.Random(seed)
    shapes = [(3, 5, 8), rng.choice([(3, 5, 8), (8,), (5, 1)]), rng.choice([(), (3, 1, 8)])]
    args = (scattered(rng, shape, f64).requires_grad_() for shape in shapes)
    check(function, *args, backward=None)


@pytest.mark.parametrize("seed", range(2))
def test_layouts_and_out(seed):
    rng = random.Random(seed)
    x, out = scattered(rng, (5, 17, 8)), scattered(rng, (5, 17, 8))
    expected = twin_of(out).copy_(gelu.__wrapped__(x))
    with launches(3):
        assert_same(gelu(x), gelu.__wrapped__(x), exact=False, strides=True)
        assert gelu(x, out=out) is out
        assert_same(gelu(x, out=x), out)
    assert_same_storage(out, expected, exact=False)


def test_sizes_and_floats_that_feed_ops_do_not_retrace(traces):
    def function(x, s, t):
        y = torch.add(s * x, x, alpha=1 - t).clamp(max=s) / (s + t) + x.abs() ** s
        y = F.hardtanh(y, -abs(t) - 1, 5 + t)
        return torch.where(x > t, F.leaky_relu(y, s), -s)

    op = fuse(function)
    op(rand(4, 8), 0.5, 0.1)
    with compilations() as new:
        for shape, s in [((8, 8), 2.0), ((3, 400), -1 / 3), ((1, 12), 1e-3)]:
            assert_matches_eager(op, function, rand(*shape), s, s / 7)
    assert traces.call_count == 1 and not new


USES_OF_VALUES = {
    "math": lambda x, s: x * math.sqrt(s),
    "size": lambda x, s: x / x.shape[-1],
    "numel": lambda x, s: x * x.numel() + len(x),
    "branch": lambda x, s: x.sin() if s > 1 else x.cos(),
    "type": lambda x, s: x * s if isinstance(s, float) else x,
    "method": lambda x, s: x * 3 if s.is_integer() else x * 2,
    "library": lambda x, s: x * float(Fraction(s)),
    "tensor": lambda x, s: x * torch.tensor(s),
    "rounded": lambda x, s: x.new_tensor(s).half() + x * s + torch.tensor(s, dtype=torch.int64),
    "derived by PyTorch": lambda x, s: F.celu(x, s) + (x * x) ** s,
    "strides": lambda x, s: x * (2 if x.is_contiguous() else 3),
}


@pytest.mark.parametrize("use", USES_OF_VALUES)
def test_other_uses_of_sizes_and_floats_are_never_frozen(use):
    op = fuse(function := USES_OF_VALUES[use])
    for x, s in [(rand(2, 4, dtype=f64), 0.5), (rand(8, 4, dtype=f64).T, 4.0)] * 2:
        assert_matches_eager(op, function, x.requires_grad_(), s)


def test_contiguous_holds_for_a_layout_that_comes_later():
    op, x = fuse(lambda x: x.sin().contiguous()), rand(4, 8)
    with launches(2):
        assert op(x).is_contiguous() and op(x.T).is_contiguous()


def test_a_retrace_for_a_value_compiles_nothing():
    op, x = fuse(lambda x, s, n: x * math.sqrt(s) + n), rand(8)
    op(x, 2.0, 3)
    with compilations() as new, launches(1):
        assert_same(op(x, 9.0, 4), x * 3 + 4, exact=False)
    assert not new


DTYPE_CASES = {
    "integer times float": (lambda x, s: x * s, torch.int32),
    "integers": (lambda x, s: (x // 7 + x % 3) << 2, torch.int8),
    "bools": (lambda x, s: (x + x, ~x | x, x * s), torch.bool),
    "casts": (lambda x, s: ((x * s).half().double(), x.int(), x.bool()), torch.float32),
    "constants": (lambda x, s: torch.ones_like(x) * torch.tensor(2.0) - 0.0, torch.float16),
    "special numbers": (lambda x, s: (x.clamp(max=math.inf), x.copysign(-0.0)), torch.float32),
    "two results": (lambda x, s: tuple(torch.frexp(x)), torch.float32),
    "float64": (lambda x, s: x * (1 / 3) * s, f64),
}


@pytest.mark.parametrize("case", DTYPE_CASES)
def test_dtypes_are_eagers(case):
    function, dtype = DTYPE_CASES[case]
    x = rand(40, dtype=dtype)
    with launches(1):
        torch.testing.assert_close(fuse(function)(x, 0.1), function(x, 0.1), rtol=0, atol=0)


def test_narrow_floats_round_once_unless_cast():
    x = rand(1000, dtype=torch.bfloat16)
    with launches(3):
        assert_same(fuse(lambda x: (x + 64) - 64)(x), ((x.float() + 64) - 64).bfloat16())
        assert_same(fuse(lambda x: (x.float() + 64).bfloat16() - 64)(x), (x + 64) - 64)
        assert_same(fuse(lambda x: x + 64 > 64)(x), x + 64 > 64)


def test_structures_keywords_and_numpy_numbers():
    np = pytest.importorskip("numpy")

    def function(x, scale=2.0, *, how="up", dtype=None):
        y = x * scale if how == "up" else x / scale
        return {"y": y.to(dtype or x.dtype), "more": [x + 1]}

    op, (x,) = fuse(function), leaves((4,))
    for options in [{}, {"scale": np.float32(4)}, {"how": "down", "dtype": torch.half}]:
        for tensor in (x, x.detach()):
            with launches(1):
                torch.testing.assert_close(op(tensor, **options), function(tensor, **options))


def test_results_of_two_shapes():
    check(lambda x, b: (x * b, b.exp()), *leaves((3, 4), (4,)), forward=2, backward=1)


def test_gradients_that_need_no_kernel_or_share_one_store():
    check(lambda x, b: x + b, *leaves((3, 4), (3, 4)), backward=0)
    x, y = leaves((4,), (4,))
    fuse(lambda x, y: (x + y).sin())(x, y).sum().backward()
    assert x.grad.data_ptr() != y.grad.data_ptr()
    check(lambda x, y: x * y.cos(), x, x)
    check(lambda x, y: x.sin(), x, y)


def test_mixed_precision_gradients_are_summed_before_they_are_rounded():
    x, scale = rand(4096, requires_grad=True), rand(1, dtype=torch.bfloat16, requires_grad=True)
    with launches(2):
        fuse(lambda x, s: x * s)(x, scale).sum().backward()
    assert_same(scale.grad, x.sum(0, keepdim=True).bfloat16())


def test_higher_derivatives_and_transforms():
    (x,) = leaves((5,))
    assert gradcheck(gelu, [x], check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(gelu, [x])
    torch.testing.assert_close(torch.vmap(gelu)(x), gelu(x))
    with launches(0):
        compiled = torch.compile(lambda x: gelu(x), fullgraph=True, backend="aot_eager")(x)
        assert gelu(x.to("meta")).is_meta
    torch.testing.assert_close(compiled, gelu(x))


def test_a_derivative_written_in_python_is_kept():
    class Centred(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad - grad.sum(-1, keepdim=True))

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, grad: -grad)

    for function in (lambda x: Centred.apply(x).sin(), lambda x: Reversed.apply(x * 2).sin()):
        check(function, *leaves((3, 4)), forward=2, backward=None)  # one on each side of it
        check(function, rand(3, 4, dtype=f64))


def test_derivatives_that_make_constants():
    check(lambda x, y, w: torch.lerp(x, y.tanh().atanh(), w).addcdiv(x, w), *leaves(*[(4,)] * 3))


def scaled_cube_backward(grad, x, a):
    return 3 * a * x * x * grad, x * x * x * grad


@tritonops.elementwise(backward=scaled_cube_backward)
def scaled_cube(x, a):
    return a * x * x * x


@pytest.mark.parametrize("a", [0.3, *leaves((4,))])
def test_users_ops_fuse_too(a):
    op = fuse(lambda x, a: scaled_cube(x.sin(), a) + 1)
    assert_matches_eager(op, lambda x, a: a * x.sin() ** 3 + 1, *leaves((3, 4)), a)


def test_closures_from_one_factory_stay_apart():
    def adding(n):
        n = tl.constexpr(n)

        @tritonops.elementwise
        def op(x):
            return x + n

        return op

    one, two, x = adding(1), adding(2), rand(4)
    with launches(4):
        assert_same(fuse(lambda x: one(x) * two(x))(x), (x + 1) * (x + 2))
        assert_same(fuse(lambda x: -one(x))(x), -(x + 1))
        assert_same(fuse(lambda x: -two(x))(x), -(x + 2))


def test_checkpointing_autocast_and_inference_mode():
    function = lambda x: x.exp() ** 2  # noqa: E731
    op, (x,) = fuse(function), leaves((8,), dtype=torch.bfloat16)
    with launches(2):  # recomputing stops once the input is saved
        checkpoint(op, x, use_reentrant=False).sum().backward()
    with launches(1), torch.autocast(DEVICE, torch.bfloat16):
        assert op(x).dtype == function(x).dtype
    with launches(1), torch.inference_mode():
        fuse(function)(rand(3))


def test_foreach():
    op = fuse(lambda x, s, n: (x * s + n, x * math.sqrt(s)))
    xs, factors = [rand(4), rand(4), rand(4), rand(9)], [1.0, 4.0, 9.0, 1.0]
    for _ in range(2):
        with launches(1):
            sums, roots = op.foreach(xs, factors, [1, 2, 3, 4])
        torch.testing.assert_close(roots, [x * s**0.5 for x, s in zip(xs, factors, strict=True)])
        torch.testing.assert_close(sums[2], xs[2] * 9 + 3)
    expected = [gelu(x) for x in xs]
    with launches(1):
        gelu.foreach(xs, out=xs)
    torch.testing.assert_close(xs, expected)


WEIGHT = rand(4)
REFUSED = {
    r"test_fuse.py, line \d+ .*x @ x.*aten.dot": lambda x: (x @ x).sin(),
    "aten.cummax": lambda x: x - x.cummax(0)[0],
    "aten.poisson": lambda x: x * torch.poisson(x),
    r"test_fuse.py, line \d+ .*torch.where": lambda x: x if x[0] > 0 else -x,
    r"line \d+ .*nonzero": lambda x: x.nonzero() + 1,
    "over 4,000 calls": lambda x: sum([x] * 4_001),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_fuse_is_named(message):
    x = rand(4)
    before = x.clone()
    with launches(0), pytest.raises((RuntimeError, TypeError), match=message):
        fuse(REFUSED[message], strict=True)(x)
    assert_same(x, before)


def test_writes_to_an_argument_or_a_view_are_eagers():
    def to_an_argument(x):
        return x.add_(1).sin_() * 2

    def to_a_view(x):
        y = x * 2
        y[0].zero_()
        return y + x

    for function, count in [(to_an_argument, 1), (to_a_view, 2)]:
        x = rand(4, 8)
        twin, address = x.clone(), x.data_ptr()
        with launches(count):
            found = fuse(function)(x)
        torch.testing.assert_close((found, x), (function(twin), twin))
        assert (x._version, x.data_ptr()) == (twin._version, address)


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy's memory is the host's")
def test_an_argument_that_is_not_pytorchs_is_read_before_it_is_written():
    x = torch.from_numpy(torch.ones(4).numpy())
    with launches(1):
        assert fuse(lambda x: (x * 2, x.zero_())[0])(x).tolist() == [2] * 4


def test_a_checkpoint_inside_a_function_of_another():
    (x,) = leaves((8,))
    outer = fuse(lambda x: checkpoint(gelu, x * 2, use_reentrant=False).sin())
    assert_matches_eager(outer, lambda x: gelu.__wrapped__(x * 2).sin(), x, forward=3, backward=3)


def test_a_function_may_print(capsys):
    x = torch.ones(2, device=DEVICE)
    with launches(2):
        assert fuse(lambda x: print(y := x * 2) or y + 1)(x).tolist() == [3, 3]
    assert "[2., 2.]" in capsys.readouterr().out


def test_a_result_that_is_a_view_is_one():
    with launches(1):
        whole, part = fuse(lambda x: (y := x * 2, y[1:]))(rand(4))
    assert part._base is whole


def test_bad_arguments():
    with pytest.raises(TypeError, match="must return tensors"):
        fuse(lambda x: 3)(rand(3), out=rand(3))
    op = fuse(lambda x, y: x + y)
    op(rand(3), rand(3))
    with pytest.raises(RuntimeError, match="must match the size"):
        op(rand(3), rand(4))
    with pytest.raises(TypeError, match="unsupported operand"):
        op(rand(3), [1])
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        op(*leaves((3,), (3,)), out=rand(3))
    with pytest.raises(TypeError, match="out must be a tensor"):
        op(rand(3), 1.0, out=(rand(3), rand(3)))
    z = rand(3, dtype=torch.complex64)
    assert_same(op(z, 1.0), z + 1)


def test_pickle():
    assert pickle.loads(pickle.dumps(gelu)) is gelu
    assert_same(pickle.loads(pickle.dumps(fuse(torch.neg)))(x := rand(3)), -x)


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def lstm_cell(gates, c):
    eye = torch.eye(gates.shape[-1], dtype=f64, device=DEVICE)
    return tuple(torch.lstm_cell(gates, (c, c), eye, 0 * eye[:, : c.shape[-1]]))


@pytest.mark.parametrize(
    "op, eager, shapes",
    [
        (fused.swiglu, lambda gate, up: F.silu(gate) * up, [(3, 8), (3, 8)]),
        (fused.geglu, lambda gate, up: F.gelu(gate) * up, [(3, 8), (3, 8)]),
        (fused.bias_gelu, lambda x, bias: F.gelu(x + bias), [(3, 8), (8,)]),
        (fused.rope, rope, [(2, 3, 5, 8), (5, 8), (2, 1, 5, 8)]),
        (fused.rope, rope, [(3, 2), (2,), (2,)]),
        (fused.lstm_cell, lstm_cell, [(3, 20), (3, 5)]),
    ],
)
@pytest.mark.sweep(every=3)
def test_ready_made_ops(op, eager, shapes):
    assert_matches_eager(op, eager, *leaves(*shapes), backward=None if op is fused.rope else 1)
    torch.testing.assert_close(
        torch.compile(op, fullgraph=True, backend="eager")(*(args := leaves(*shapes))), eager(*args)
    )


def test_rope_keeps_the_layout_of_heads_and_lstm_needs_no_gradient_for_h():
    x, cos = rand(2, 5, 3, 8).transpose(1, 2), rand(5, 8)
    assert_same(fused.rope(x, cos, cos), x * cos + rope(x, 0, cos), exact=False, strides=True)
    only_c = lambda cell: lambda *args: cell(*args)[1]  # noqa: E731
    assert_matches_eager(only_c(fused.lstm_cell), only_c(lstm_cell), *leaves((3, 8), (3, 2)))
    for op, args in [(fused.rope, (x, cos, cos[:, :4])), (fused.lstm_cell, (cos, cos))]:
        with pytest.raises(RuntimeError, match="must end in"):
            op(*args)


def test_the_switch_and_builtins_inside_a_fused_function():
    for _ in range(3):  # so that it has a fast path
        tritonops.add(WEIGHT, WEIGHT)
    op = fuse(lambda x: tritonops.add(gelu(x), x))
    with tritonops.enabled(include="all"), launches(1):
        result = op(WEIGHT)
    torch.testing.assert_close(result, gelu(WEIGHT) + WEIGHT)
