"""A fused function gives what the function gives, whatever it reads and however it is called."""

import contextvars
import functools
import pickle
import random
import time
import types

import pytest
import torch
import triton.language as tl
from torch.nn import functional as F

import tritonops
from tests.support import (
    DEVICE,
    assert_matches_eager,
    assert_same,
    check,
    compilations,
    launches,
    leaves,
    rand,
)
from tritonops import fuse
from tritonops.compiler.schedule import sizing

SCALE = 2.0
config = types.SimpleNamespace(scale=2.0)
settings = {"scale": 2.0}
variable = contextvars.ContextVar("scale", default=2.0)


def set_scale(value):
    global SCALE
    SCALE = config.scale = settings["scale"] = Scaler.scale = value
    variable.set(value)


def tensor(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def scaled(x):
    return x * SCALE


class Scaler(torch.nn.Module):
    scale = 2.0
    current = property(lambda self: SCALE)

    @fuse
    def forward(self, x):
        return x * self.scale if self.training else x + 1


def with_inner_function(x):
    def inner():
        return SCALE

    return x * inner()


fused_scaled, instance = fuse(scaled), Scaler()
READERS = {
    "global": lambda x: x * SCALE,
    "helper": lambda x: scaled(x),
    "inner function": with_inner_function,
    "comprehension": lambda x: [y * SCALE for y in [x]].pop(),
    "partial": functools.partial(lambda by, x: x * by.scale, config),
    "nested fused op": lambda x: fused_scaled(x),
    "attribute": lambda x: x * config.scale,
    "class attribute": lambda x: x * instance.scale,
    "property": lambda x: x * instance.current,
    "item": lambda x: x * settings["scale"],
    "module": Scaler(),
    "context variable": lambda x: x * variable.get(),
    "name in a string": lambda x: x * globals()["SCALE"],
}


@pytest.mark.parametrize("reader", READERS)
def test_a_changed_number_is_followed_with_no_new_kernel(reader, traces):
    op, (x,) = fuse(READERS[reader]), leaves((8,))
    set_scale(2.0)
    op(x).backward(x)
    traces.reset_mock()
    with compilations() as new:
        for value in (3.0, 3.0, -0.5, 7):
            set_scale(value)
            with launches(2):
                y = op(x)
                set_scale(100.0)  # which backward must not see
                (grad,) = torch.autograd.grad(y, x, x)
            assert_same(y, x * value), assert_same(grad, x * value)
            assert traces.call_count == 2 * (type(value) is int)
    assert not new


def test_a_closure_that_was_none_at_first_and_a_helper_that_is_replaced():
    scale, helper, x = None, torch.neg, rand(8)
    op = fuse(lambda x: helper(x if scale is None else x * scale))
    with launches(4):
        assert_same(op(x), -x), assert_same(op(x), -x)
        scale = 3.0
        assert_same(op(x), -3 * x)
        helper = torch.abs
        assert_same(op(x), 3 * x.abs())


def test_a_helper_that_is_edited_in_place_as_by_a_reloader():
    def helper(x, a=2.0, *, b=1.0):
        return x * a + b

    op, x = fuse(lambda x: helper(x)), rand(8)
    for edit in (
        lambda: None,
        lambda: setattr(helper, "__defaults__", (3.0,)),
        lambda: helper.__kwdefaults__.update(b=5.0),
        lambda: setattr(helper, "__code__", (lambda x, a, *, b: x * b + a).__code__),
    ):
        edit()
        with launches(4):  # enough for the fast path to take over
            for _ in range(4):
                assert_same(op(x), helper(x))


def test_side_effects_and_clocks():
    calls, x = [], rand(8, dtype=torch.float64)
    op = fuse(lambda x: calls.append(time.time()) or x * calls[-1])
    for n in range(3):
        with launches(1):
            assert_same(op(x), x * calls[n])
    assert len(calls) == 3


def test_methods():
    module, x = Scaler(), rand(8)
    module.scale = 5.0
    with launches(4):
        assert_same(module(x), 5 * x)
        assert_same(pickle.loads(pickle.dumps(module))(x), 5 * x)
        assert_same(module.forward.foreach([x, x])[1], 5 * x)
        assert_same(module.eval()(x), x + 1)


def test_an_op_that_a_class_holds_is_no_method():
    holder, x = type("Holder", (), {"negated": fuse(lambda x: -x)})(), rand(8)
    with launches(1):
        assert_same(holder.negated(x), -x)


def test_lists_tuples_and_captured_tensors():
    x, y, weight = leaves((8,), (8,), (8,))
    function = lambda pair, terms: pair[0] * pair[1] + terms["y"][0] * weight  # noqa: E731
    op = fuse(function)
    for _ in range(2):
        with launches(2):
            found = torch.autograd.grad(op((x, 2.5), {"y": [y]}), (x, y, weight), x)
        expected = torch.autograd.grad(function((x, 2.5), {"y": [y]}), (x, y, weight), x)
        torch.testing.assert_close(found, expected)
        (weight,) = leaves((8,))


def test_a_tensor_that_the_function_keeps_is_real():
    kept, x = types.SimpleNamespace(), rand(8)

    @fuse
    def keeping(x):
        kept.last = x * 2
        return kept.last + 1

    with launches(1):
        assert_same(keeping(x), x * 2 + 1)
    assert_same(kept.last, x * 2)
    expected = x * 2
    with launches(2):
        assert_same(keeping(x, out=x), expected + 1)
    assert_same(kept.last, expected)


def without_gradient(a, b, s):
    with torch.no_grad():
        c = a * 2
    return c * a


FACTS = {
    "identity": lambda a, b, s: a * 2 if a is b else a * b,
    "requires_grad": lambda a, b, s: a * 2 if (a + 1).requires_grad else a * 3,
    "grad mode": lambda a, b, s: a * 2 if torch.is_grad_enabled() else a * 3,
    "type": lambda a, b, s: a * 2 if type(s) is float else a * 3,
    "parameter": lambda a, b, s: a * 2 if isinstance(b, torch.nn.Parameter) else a * 3,
    "size of a result": lambda a, b, s: a * (a + b).numel(),
    "no_grad inside": without_gradient,
}


@pytest.mark.parametrize("fact", FACTS)
def test_no_fact_is_frozen(fact):
    op, (x, y) = fuse(function := FACTS[fact]), leaves((8,), (8,))
    calls = [(x, y, 1.0), (x, x, 1.0), (x.detach(), y.detach(), 1.0), (x, y, 1)]
    for args in [*calls, (x, torch.nn.Parameter(y), 1.0), (x[:4], y[:4], 1.0)] * 2:
        assert_matches_eager(op, function, *args)
        with torch.no_grad(), launches(1):
            assert_same(op(*args), function(*args))


def test_what_did_nothing_in_the_first_call():
    a, b = leaves((4, 8), (4, 8))
    function = lambda a, b: torch.broadcast_tensors(a, b)[0] * 2  # noqa: E731
    op = fuse(function)
    assert_matches_eager(op, function, a, b)
    assert_matches_eager(op, function, a[:1], b)
    for function in (lambda a, b: a.sum_to_size(b.shape) * b, lambda a, b: a.sum_to_size(1, 8) * 2):
        op = fuse(function)
        assert_matches_eager(op, function, a[:1], b[:1])
        assert_matches_eager(op, function, a, b[:1], backward=None)


def test_a_detached_result_requires_no_gradient():
    with launches(1):
        results = fuse(lambda x: (x.sin(), x.cos().detach(), x > 0))(*leaves((8,)))
    assert [result.requires_grad for result in results] == [True, False, False]
    with launches(1):
        assert not fuse(lambda x: x.detach() * 2)(*leaves((8,))).requires_grad


def clipped_backward(grad, x):
    return tl.minimum(grad, 1)


@tritonops.elementwise(backward=clipped_backward)
def clipped(x):
    return x


def hooked(w):
    (w := w * 1).register_hook(lambda grad: grad.clamp(max=1))
    return w


@pytest.mark.parametrize("clip, count", [(clipped, 2), (hooked, 4)])
def test_a_non_linear_derivative_comes_after_the_sum(clip, count):
    x, w = torch.ones(8, 4, device=DEVICE), torch.ones(4, device=DEVICE, requires_grad=True)
    with launches(count):
        fuse(lambda x, w: x * clip(w))(x, w).sum().backward()
    assert w.grad.tolist() == [1] * 4


def test_an_infinite_gradient_of_a_broadcast_operand():
    x, w = tensor([2, 2], [-1, 0]), tensor(0, 0).requires_grad_()
    with launches(2):
        fuse(lambda x, w: x * w.sqrt())(x, w).sum().backward()
    assert w.grad.tolist() == [torch.inf] * 2


def test_the_uses_of_one_broadcast_operand_share_a_launch_and_a_sum():
    check(lambda x, w: (x * w).sin() * (1 + w.double()) - w, *leaves((3, 4), (4,)))


def test_products_are_rounded_before_they_are_added():
    x = tensor(1.2345678e10, 3.3e12)
    with launches(1):
        assert fuse(lambda x, m, s: torch.exp(x * s - m * s))(x, x.clone(), 0.1147).tolist() == [
            1,
            1,
        ]


STEPS = {
    "%": lambda x: x % 1.3,
    "fmod": lambda x: torch.fmod(x, 1.3),
    "number % tensor": lambda x: 100.3 % x,
    "pow": lambda x: x**1.3,
    "overflow": lambda x: torch.nan_to_num(x * 3e36 * 3),
    "overflow, then a cast": lambda x: (x * 3.4e36).float().isinf(),
    "floor": lambda x: (x * 0.999).floor(),
    "truncation": lambda x: (x * 0.999).int(),
    "quotient": lambda x: torch.div(x * 0.999, 13, rounding_mode="floor"),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_falls_where_it_does_in_eager(name):
    x = tensor(13, 26, 100, dtype=torch.bfloat16)
    with launches(1):
        assert_same(fuse(STEPS[name])(x), STEPS[name](x))


def test_float16_overflow_and_the_plain_ops_numbers():
    x = tensor(13, 26, 100, dtype=torch.bfloat16)
    with launches(3):
        assert fuse(lambda x: torch.nan_to_num(x * 2))(tensor(60000, dtype=torch.half)) == 65504
        for op in (tritonops.remainder, tritonops.fmod):
            assert op(x, 1.3).tolist() == [0.03125, 0.0625, 0.140625]


def grown(a, b):
    y = a * 2
    y += b
    return y


ERRORS = {
    "bool": (lambda x, s: 1 - (x > 0), None, 0),
    "growth": (lambda x, s: grown(x, s), "same", "larger"),
    "fill": (lambda x, s: x.char().masked_fill(x > 0, s), 3, 300),
    "alpha": (lambda x, s: torch.add(x.char(), 1, alpha=s), 3, 300),
    "power": (lambda x, s: x.int() ** s, 2, -1),
    "bounds": (lambda x, s: F.hardtanh(x, s, 1.0), 0.5, 2.0),
    "float into integer": (lambda x, s: x.int().mul_(s), 2, 2.5),
}


@pytest.mark.parametrize("name", ERRORS)
def test_eagers_errors_are_raised(name):
    function, *arguments = ERRORS[name]
    op, x = fuse(function), rand(1, 8)
    good, bad = ({"same": x + 1, "larger": rand(4, 8)}.get(value, value) for value in arguments)
    if good is not None:
        assert_matches_eager(op, function, x, good)
    with pytest.raises(Exception) as expected:
        function(x, bad)
    for fused in (op, fuse(function)):
        with pytest.raises(expected.type) as found:
            fused(x, bad)
        assert str(found.value) == str(expected.value)


def test_a_bound_past_the_dtype_is_an_error_only_where_it_is_in_eager():
    """It is one on the CPU. A GPU's kernel takes the bound in float32."""

    def outcome(function):
        try:
            return function(x, 1e6).tolist()
        except RuntimeError as error:
            return str(error)

    def clamped(x, bound):
        return x.half().clamp(max=bound)

    op, x = fuse(clamped), rand(1, 8)
    assert_matches_eager(op, clamped, x, 3.0)
    assert outcome(op) == outcome(fuse(clamped)) == outcome(clamped)


def test_long_arithmetic_on_a_number_and_a_step_counter_trace_once(traces):
    def function(x, s, step):
        for _ in range(1000):
            s = s * 0.999 + s * 0.0001
        return x * s / (step + 1)

    op, x = fuse(function), rand(8)
    for step in range(2, 201):
        assert_matches_eager(op, function, x, step / 7, step)
    assert traces.call_count == 1


def test_an_op_that_keeps_tracing_says_why_once():
    op, x = fuse(lambda x, bias, width: F.celu(x + bias, width)), leaves((8,))[0]
    with pytest.warns(UserWarning, match="a scalar of celu keeps changing") as caught:
        for n in range(40):
            op(x, 1.0, n + 1.5).sum().backward()
    assert len(caught) == 1


def test_a_long_function_is_cut_into_kernels_of_bounded_size(monkeypatch):
    def repeated(count):
        return lambda x: functools.reduce(lambda x, _: x.neg() * 0.75 - 0.5, range(count), x)

    monkeypatch.setattr(sizing, "WEIGHT_LIMIT", 12)
    (x,) = leaves((8,))
    check(repeated(16), x, forward=4, backward=None)
    with compilations() as new:
        check(repeated(160), x, forward=40, backward=None)
    assert len(new) <= 4, "the pieces of a repetition share their kernels"
    with launches(8):
        results = fuse(repeated(16)).foreach([x.detach()] * 2)
    assert_same(results[1], repeated(16)(x))


TERMS = [
    lambda a, b, s: a * scaled(b),
    lambda a, b, s: a + b * config.scale,
    lambda a, b, s: a - b / (s * s + 1),
    lambda a, b, s: a * 2 if a is b else torch.maximum(a, b),
    lambda a, b, s: a * b if b.requires_grad else a + b,
    lambda a, b, s: a * variable.get() if SCALE > 1 else b.abs(),
    lambda a, b, s: a * b.detach(),
    lambda a, b, s: a / b.shape[-1] + b,
    lambda a, b, s: torch.where(a > s, a, b * s),
    lambda a, b, s: a * s if type(s) is float else a + s,
    lambda a, b, s: torch.broadcast_tensors(a, b)[0] * 3,
    lambda a, b, s: fused_scaled(a) * (b * b + 1).sqrt(),
    lambda a, b, s: (a * b).add_(s),
]


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.sweep(every=50)
def test_random_functions_under_changing_state(seed):
    rng = random.Random(seed)
    terms = [(rng.choice(TERMS), rng.randrange(n + 2), rng.randrange(n + 2)) for n in range(4)]

    def function(x, y, s):
        values = [x, y]
        for term, a, b in terms:
            values.append(term(values[a], values[b], s))
        return values[-1] * x + values[-2] * y

    op = fuse(function)
    for _ in range(6):
        set_scale(rng.choice([0.5, 3.0, 2]))
        x, y = leaves((3, 8), rng.choice([(3, 8), (3, 8), (8,)]))
        x, y = (tensor.requires_grad_(rng.random() < 0.8) for tensor in (x, y))
        args = x, rng.choice([x, y, y]), rng.choice([0.25, -1.5, 3])
        inputs = [arg for arg in args[:2] if arg.requires_grad]
        with launches():
            found = op(*args)
        expected = function(*args)
        set_scale(-9.0)
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad
        if inputs:
            with launches():
                grads = torch.autograd.grad(found, inputs, expected.detach())
            wanted = torch.autograd.grad(expected, inputs, expected.detach())
            torch.testing.assert_close(grads, wanted)
