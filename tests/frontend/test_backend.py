"""The `torch.compile` backend."""

import contextlib
import copy
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tritonops
from tests.support import DEVICE, assert_same, is_lazy, launches, rand
from tritonops import simulator
from tritonops.frontend.backend import compile_graph


def norm_and_reshape(x, weight):
    scaled = x.mT * torch.rsqrt(x.mT.square().mean(-1, keepdim=True) + 1e-6) * weight
    return torch.where(scaled > 0, scaled / x.shape[0], 0.0).mT.view(-1).cumsum(0).sin()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sweep(every=2)
def test_the_backend_forward_and_backward(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(norm_and_reshape, backend=compile_graph, dynamic=dynamic)
    for rows in (4, 6):
        args = [
            rand(*shape, dtype=torch.float64, requires_grad=True) for shape in [(rows, 5), (rows,)]
        ]
        with launches():
            found = compiled(*args)
        with launches():
            gradients = torch.autograd.grad(found.sum(), args)
        expected = norm_and_reshape(*args)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), args))


def test_the_backend_keeps_mutation_aliases_and_changing_floats():
    def step(x, y, rate):
        x[1:].mul_(rate).add_(y.exp() * rate)
        return x.detach(), (y * 1j).abs() + 1

    torch.compiler.reset()
    compiled, y = torch.compile(step, backend=compile_graph), rand(4)
    for rate in (0.5, 0.25, 3.0):
        x = rand(3, 4)
        expected = step(x.clone(), y, rate)
        with launches():
            found = compiled(x, y, rate)
        torch.testing.assert_close(found, expected)
        assert found[0].data_ptr() == x.data_ptr()


@tritonops.elementwise
def doubled(x):
    return 2 * x


def test_the_backend_fuses_users_ops():
    compiled, x = torch.compile(lambda x: doubled(x + 1).abs(), backend=compile_graph), rand(4)
    with launches(1):
        assert_same(compiled(x), (2 * (x + 1)).abs())


def test_regions_off_the_device_run_as_they_were():
    compiled = torch.compile(lambda x: x.sin() + 1, backend=compile_graph)
    with launches(0):
        assert compiled(rand(3).to("meta")).is_meta
    with launches(1):
        assert_same(compiled(x := rand(3)), x.sin() + 1, exact=False)


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"options": {"max_autotune": 1}}])
def test_the_backend_takes_inductors_settings(settings):
    torch.compiler.reset()
    x, function = rand(8), torch.compile(lambda x: x * x + 1, backend=compile_graph, **settings)
    with pytest.warns(UserWarning, match="ignores .*max.autotune"), launches(1):
        torch.testing.assert_close(function(x), x * x + 1)


def block(x, weight):
    h = x.float()
    h = weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    return F.dropout(h.view(len(x), 2, -1).flip(1).flatten(1), 0.5)


@pytest.mark.simulator
def test_the_backend_fuses_reductions_views_and_dropout():
    torch.compiler.reset()
    x, weight = (rand(*shape, requires_grad=True) for shape in [(128, 256), (256,)])
    compiled, grad, saved = torch.compile(block, backend=compile_graph), rand(128, 256), []
    compiled(x, weight).backward(grad)
    with simulator.record() as recorded, tritonops.backend_report() as report:
        pack = tritonops.fuse_under(lambda t: saved.append(t) or t)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            y = compiled(x, weight)
        found = torch.autograd.grad(y, (x, weight), grad)
    assert sum(launch.dram_bytes for launch in recorded) <= 7.2 * x.nbytes
    assert sorted(t.numel() for t in saved if t.numel() > 256) == [x.numel()]
    with mock.patch.object(F, "dropout", lambda h, p: h * (y != 0) * 2):
        expected = block(x, weight)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected, (x, weight), grad))
    assert ("graph 0", "dropout") in report.fused and not report.left


def test_the_report_shows_what_a_graph_break_left_to_eager():
    def inner(x):
        torch._dynamo.graph_break()
        return x.sin() * 2

    torch.compiler.reset()
    step = torch.compile(lambda x: checkpoint(inner, x, use_reentrant=False), backend=compile_graph)
    with tritonops.backend_report() as report:
        step(rand(1000, requires_grad=True))
    assert report.left["outside any graph", "sin", "8,000 bytes"] == 1
    assert "no graph of the tritonops backend ran" in str(report) and "graph break: " in str(report)


def test_a_checkpoint_keeps_its_mask_and_saves_only_its_input():
    def body(x):
        return F.dropout((x @ x.T).sin() * 2, 0.5).cos() + 1

    def function(x):
        return checkpoint(body, x, use_reentrant=False).sum()

    def gradient_and_saved(function):
        saved = []
        torch.manual_seed(0)
        pack = tritonops.fuse_under(lambda x: saved.append(x) or x)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            loss = function(x)
        return torch.autograd.grad(loss, x), {t.data_ptr() for t in saved if t.numel()}

    torch.compiler.reset()
    x, compiled = (
        rand(16, 4, requires_grad=True),
        torch.compile(function, backend=compile_graph, fullgraph=True),
    )
    compiled(x)
    with launches():
        found, saved = gradient_and_saved(compiled)
    torch.testing.assert_close(found, gradient_and_saved(function)[0])
    assert saved == {x.data_ptr()}


def test_a_selective_checkpoint_keeps_its_policy():
    def context():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def function(x):
        return checkpoint(lambda x: (x @ x).sin() * x, x, use_reentrant=False, context_fn=context)

    torch.compiler.reset()
    x = rand(8, 8, requires_grad=True)
    with launches():
        y = torch.compile(function, backend=compile_graph, fullgraph=True)(x)
    with FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(function(x).sum(), x))
    assert counter.get_total_flops() == 2 * (2 * 8**3)  # the two gradients, and no recomputation


class TinyLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(96, 8, device=DEVICE), nn.Linear(8, 96, device=DEVICE)

    def forward(self, tokens, returns_logits=False):
        logits = self.head(F.rms_norm(self.embed(tokens), [8]))
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        return {"loss": loss} | ({"logits": logits} if returns_logits else {})


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_head_runs_by_chunks_unless_its_logits_are_returned(returns_logits):
    torch.compiler.reset()
    model, tokens = TinyLanguageModel(), torch.randint(96, (4, 16), device=DEVICE)
    with launches(), tritonops.backend_report() as report:
        found = torch.compile(model, backend=compile_graph)(tokens, returns_logits)
    assert (("graph 0", "linear, with no logits stored") in report.fused) != returns_logits
    assert not report.left
    expected = model(tokens, returns_logits)
    gradients = (torch.autograd.grad(x["loss"], [*model.parameters()]) for x in (found, expected))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)


def test_the_backend_fuses_what_a_model_does():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", device=DEVICE), rand(4, 2, 16)
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(layer), backend=compile_graph)
    with tritonops.backend_report():
        compiled(x)
    with tritonops.backend_report() as by_backend:  # which counts its own block alone
        compiled(x)
    by_model = tritonops.fuse_model(layer)
    layer(x)
    assert by_backend.kernel_calls == by_model.kernel_calls and by_model.kernel_calls
    assert by_backend.bytes_saved == by_model.bytes_saved > 0


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend=compile_graph, fullgraph=True)


def test_no_result_of_a_graph_is_lazy():
    model, tokens = TinyLanguageModel(), torch.randint(96, (4, 16), device=DEVICE)
    assert not is_lazy(compiled(lambda x: model.head(model.embed(x))[..., :90])(tokens))


class SavesItsResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := (2 * x).exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_an_autograd_function_fuses_both_ways_and_saves_as_in_eager():
    x, function = rand(8, requires_grad=True), compiled(lambda x: SavesItsResult.apply(x))
    function(x)  # PyTorch checks a first call under a dispatch mode
    with launches(2):
        (found,) = torch.autograd.grad(y := function(x), x, torch.ones_like(x))
    torch.testing.assert_close(found, 2 * (2 * x).exp())
    storage = weakref.ref(y.untyped_storage())
    del y
    assert storage() is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        function(x).add_(1).sum().backward()
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(function(x).square().sum(), x, create_graph=True)[0].sum().backward()


def test_a_result_that_feeds_another_has_its_whole_gradient_beside_a_function():
    def function(x):
        hidden = SavesItsResult.apply(x)
        return hidden, (hidden.sin() * 2).sum()

    def gradient(function):
        hidden, loss = function(x)
        return torch.autograd.grad(loss + hidden.sum(), hidden)

    x = rand(8, requires_grad=True)
    with launches():
        torch.testing.assert_close(gradient(compiled(function)), gradient(function))


def test_a_memory_budget_repeats_no_random_op():
    def function(x, weight):
        return SavesItsResult.apply(F.dropout(x @ weight, 0.5) * torch.randn_like(x))

    x, identity = rand(8, 8, requires_grad=True), torch.eye(8, device=DEVICE)
    with torch._functorch.config.patch(activation_memory_budget=0.0), launches():
        found = compiled(function)(x, identity)
        found.sum().backward()
    torch.testing.assert_close(x.grad * x, found * found.log(), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_may_write_a_buffer():
    norm, x = nn.BatchNorm1d(8, device=DEVICE), rand(4, 8, requires_grad=True)
    plain, grad = copy.deepcopy(norm), rand(4, 8)
    with launches():
        y = compiled(lambda x: checkpoint(norm, x, use_reentrant=False))(x)
        found = torch.autograd.grad(y, x, grad)
    torch.testing.assert_close(found, torch.autograd.grad(plain(x), x, grad), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(norm.state_dict(), plain.state_dict())


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() * 2, (x * 2 + 1,))


@pytest.mark.parametrize("way", ["backend", "block"])
def test_a_higher_order_op(way):
    x, function = rand(8, requires_grad=True), branching if way == "block" else compiled(branching)
    function(x)
    with launches(), tritonops.fusing() if way == "block" else contextlib.nullcontext():
        found = function(x)
    expected = branching(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


def test_compiled_autograd():
    def step(x):
        F.layer_norm(x, [8]).sin().square().sum().backward()

    x = rand(4, 8, requires_grad=True)
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True), launches():
        for _ in range(2):
            x.grad = None
            torch.compile(step, backend=compile_graph)(x)
    found, x.grad = x.grad, None
    step(x)
    torch.testing.assert_close(found, x.grad)


class DoublesCosines(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is torch.cos else result


def test_a_function_mode_is_applied_once():
    x = rand(8)
    with launches(1), DoublesCosines():
        found = compiled(lambda x: torch.cos(x) + 1)(x)
    torch.testing.assert_close(found, 2 * x.cos() + 1)


def test_an_error_inside_a_block_ends_the_block():
    def function(x):
        with torch.no_grad(), torch.autocast(DEVICE):
            return torch.linalg.cholesky(x)

    with pytest.raises(RuntimeError, match="positive-definite"):
        compiled(function)(-torch.eye(2, device=DEVICE))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(DEVICE)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
