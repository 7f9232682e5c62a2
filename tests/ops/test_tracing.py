"""Compilers, transforms, modes and stand-in tensors."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.support import DEVICE, assert_same, launches, rand


def scaled_square_backward(grad, x, y, scale):
    return 2 * grad * scale * x, grad, None


@tritonops.elementwise(name="tests.scaled_square", backward=scaled_square_backward)
def scaled_square(x, y, scale):
    return scale * x * x + y


@tritonops.elementwise
def anonymous(x):
    return x + 1


def family(x, v):
    """Every diagonal op, on (..., n, n) and (..., n)."""
    y = tritonops.diag_add(tritonops.diag_fill(x, v), 0.5, 1) + tritonops.diag_embed(v)
    y = tritonops.band_part(y, 2, 1) + tritonops.tril(x) + tritonops.triu_(x.clone(), 1)
    y = tritonops.diag_add_(tritonops.diag_fill_(y, 2.0, -1), v)
    y = tritonops.diag_fill_band(y, v, 0, 1) + tritonops.diagonal_scatter(x, v, 0, -2, -1)
    y = tritonops.add(y, tritonops.eye(x.shape[-1], device=x.device), alpha=3)
    return (
        tritonops.mul(y, tritonops.batch_diag(y)[..., None]) + tritonops.trace(y)[..., None, None]
    )


def own(x, v):
    return scaled_square(x.mT, v[..., None], 0.25).sin()


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, v):
        return self.function(x, v)


def inputs(batch=2, n=4, requires_grad=False):
    return rand(batch, n, n, requires_grad=requires_grad), rand(
        batch, n, requires_grad=requires_grad
    )


def with_gradients(function, args):
    result = function(*args)
    return result, *torch.autograd.grad(result.square().sum(), args)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [family, own])
@pytest.mark.sweep(every=3)
def test_compile_with_dynamic_shapes(function, backend):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for n, stance in [(6, "default"), (9, "fail_on_recompile")]:
        args = inputs(n - 2, n, requires_grad=True)
        with launches():
            expected = with_gradients(function, args)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(
                with_gradients(compiled, args), expected, rtol=1e-4, atol=1e-4
            )


def test_compiled_user_ops_run_their_kernel_and_take_out():
    def step(x):
        return anonymous(anonymous(x), out=x)

    x = rand(5).round()
    expected = x + 2
    with launches(2):
        torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    assert_same(x, expected)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("function", [family, own])
def test_export(function, strict):
    dynamic = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        Model(function), inputs(), dynamic_shapes=[dynamic] * 2, strict=strict
    )
    assert ("tritonops.elementwise" in program.graph_module.code) == (function is own)
    torch.export.save(program, saved := io.BytesIO())
    args = inputs(5)
    assert_same(torch.export.load(saved).module()(*args), function(*args), exact=False)


def test_export_needs_a_name():
    with pytest.raises(RuntimeError, match="give it a name"):
        torch.export.export(Model(lambda x, v: anonymous(x)), inputs())


def test_opcheck():
    tensors = [rand(3, 4, requires_grad=True).T, rand(3, dtype=torch.bfloat16, requires_grad=True)]
    arguments = (
        scaled_square._user.key,
        [],
        "ttf",
        [t.detach().requires_grad_() for t in tensors],
        [0.5],
        [],
    )
    with launches():
        torch.library.opcheck(torch.ops.tritonops.elementwise, arguments)


@pytest.mark.parametrize("function", [family, own])
def test_fake_and_meta_tensors(function):
    args = inputs()
    expected = function(*args)
    with launches(0):
        results = [function(*(arg.to("meta") for arg in args))]
        with FakeTensorMode() as mode:
            results += [function(*map(mode.from_tensor, args))]
    for result in results:
        assert (result.shape, result.stride()) == (expected.shape, expected.stride())


@pytest.mark.parametrize("function", [family, own])
def test_tracers_of_real_tensors_see_the_ops(function):
    args = inputs()
    assert_same(make_fx(function)(*inputs())(*args), function(*args), exact=False)
    assert_same(
        make_fx(function, pre_dispatch=True)(*inputs())(*args), function(*args), exact=False
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("function", [family, own])
def test_vmap_and_grad(function):
    x, v = inputs(3, requires_grad=True)
    result, *gradients = with_gradients(function, (x, v))
    per_sample = torch.func.grad(lambda x, v: function(x, v).square().sum(), (0, 1))
    torch.testing.assert_close(torch.vmap(function)(x, v), result)
    torch.testing.assert_close(torch.vmap(per_sample)(x, v), gradients, rtol=1e-4, atol=1e-4)


def test_vmap_over_values_alone():
    x, v = rand(4, 4), rand(4, 3)
    expected = tritonops.diag_fill(x.expand(3, 4, 4), v.T)
    assert_same(torch.vmap(tritonops.diag_fill, (None, 1))(x, v), expected)


def test_vmap_keeps_zero_dim_members_weak():
    x, scales = rand(4, dtype=torch.half), rand(3, dtype=torch.float64).round()
    with launches(1):
        result = torch.vmap(lambda scale: scaled_square(x, 1, scale))(scales)
    assert_same(result, torch.stack([scaled_square(x, 1, scale) for scale in scales]))


@pytest.mark.parametrize("function", [family, own])
def test_autocast_and_inference_mode_keep_the_kernels(function):
    args = inputs()
    with launches() as plain:
        expected = function(*args)
    for mode in [torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode()]:
        with mode, launches(len(plain)):
            assert_same(function(*args), expected)


def test_subclasses_get_the_definition_and_parameters_the_kernel():
    class Tagged(torch.Tensor):
        pass

    x, v = inputs()
    with launches(1):  # eye, which takes no tensor
        result = family(x.as_subclass(Tagged), v.as_subclass(Tagged))
    assert type(result) is Tagged
    with launches(1):
        tritonops.diag_fill(torch.nn.Parameter(x), v)
    with launches(1):
        assert type(anonymous(x.as_subclass(Tagged))) is Tagged


def test_an_eager_call_does_no_hidden_work():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__)
            return func(*args, **kwargs or {})

    seen, x, v = set(), rand(5, 5, dtype=torch.half).T, rand(10)[::2]
    with Recorder(), launches(4):
        tritonops.add(x, v), tritonops.diag_fill(x, v), tritonops.tril(x), scaled_square(x, v, 2)
    assert seen <= {"empty_strided.default", "empty_like.default", "promote_types.default"}
