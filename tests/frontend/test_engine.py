"""Whole programs: the compile backend and `Engine`."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.support import DEVICE, assert_same, launches, rand
from tritonops import Engine, simulator
from tritonops.frontend.backend import compile_graph


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16, device=DEVICE), nn.Linear(16, 4, device=DEVICE)
        self.register_buffer("scale", rand(16))

    def forward(self, x, shift):
        hidden = F.silu(self.up(x)) * self.scale + 1
        return {"hidden": hidden, "score": (self.down(hidden) + shift).tanh().to(torch.float64)}


@pytest.fixture(scope="module")
def exported():
    batch, net = Dim("batch", max=100), Net()
    return net, export(net, (rand(3, 8), rand(3, 1)), dynamic_shapes=[{0: batch}, {0: batch}])


def test_signature_calls_and_report(exported):
    (net, program), x, shift = exported, rand(5, 8), rand(5, 1)
    engine, before = Engine(program), str(program.graph)
    assert (engine.input_names, engine.output_names) == (["x", "shift"], ["hidden", "score"])
    with launches(6):
        for found in [engine(x, shift), engine(x, shift=shift), engine.run([x, shift])]:
            torch.testing.assert_close(found, net(x, shift))
    assert "region 0: silu, mul, add\n" in str(engine) and "bytes saved: " in str(engine)
    assert str(program.graph) == before


def test_fetch_computes_only_what_it_names(exported):
    (net, program), x = exported, rand(1, 8)
    with launches(1):
        found = Engine(program).run({"x": x}, fetch=["hidden"])
    torch.testing.assert_close(found, {"hidden": net(x, 0)["hidden"]})


def test_engines_share_parameters_and_threads_share_an_engine(exported, tmp_path):
    net, x, shift = copy.deepcopy(exported[0]), rand(4, 8), rand(4, 1)
    torch.export.save(exported[1], tmp_path / "net.pt2")
    params = dict(net.named_parameters())
    engines = [Engine(exported[1], params), Engine(tmp_path / "net.pt2", params, DEVICE)]
    net.up.weight.data.mul_(2)
    params["down.bias"] = net.down.bias = nn.Parameter(rand(4))
    with launches(32), ThreadPoolExecutor(8) as pool:
        for found in pool.map(lambda engine: engine(x, shift), engines * 8):
            torch.testing.assert_close(found, net(x, shift))


def test_another_device_leaves_the_program_alone(exported):
    found = Engine(exported[1], device="meta")(rand(2, 8).to("meta"), rand(2, 1).to("meta"))
    assert found["score"].is_meta and exported[1].state_dict["up.bias"].device.type == DEVICE


def test_state_constants_and_unnamed_outputs():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, device=DEVICE))
            self.offset = torch.arange(3.0, device=DEVICE)

        def forward(self, x, factor):
            self.total.add_(x * factor)
            y = self.total + self.offset
            return y, y

    x = torch.ones(3, device=DEVICE)
    engine = Engine(export(Counter(), (x, 2)))
    with launches(2):
        results = [engine(x, 2) for _ in range(2)]
    assert [[y.tolist() for y in r.values()] for r in results] == [[[2, 3, 4]] * 2, [[4, 5, 6]] * 2]
    with pytest.raises(ValueError, match="'factor' was exported as 2"):
        engine(x, 3)


X, SHIFT = rand(3, 8), rand(3, 1)
BAD_CALLS = {
    "input 'shift' is missing": lambda p, w: Engine(p)(X),
    "unknown input 'y'": lambda p, w: Engine(p)(X, SHIFT, y=X),
    "'x' is given twice": lambda p, w: Engine(p)(X, x=X),
    "got 3 values": lambda p, w: Engine(p)(X, X, X),
    "dimension 1 of input 'x' is 7": lambda p, w: Engine(p)(X[:, 1:], SHIFT),
    "dimension 0 of input 'shift' is 1, but must be 3": lambda p, w: Engine(p)(X, SHIFT[:1]),
    "is 101, but must be in": lambda p, w: Engine(p)(rand(101, 8), rand(101, 1)),
    "input 'x' is torch.float64": lambda p, w: Engine(p)(X.double(), SHIFT),
    "'shift' must be a tensor": lambda p, w: Engine(p)(X, 1.0),
    "unknown output 'loss'": lambda p, w: Engine(p).run([X, SHIFT], ["loss"]),
    "parameter 'up.weight' is missing": lambda p, w: Engine(p, {}),
    "unknown parameter 'extra'": lambda p, w: Engine(p, w | {"extra": X}),
    "dimension 0 of parameter 'up.bias'": lambda p, w: Engine(p, w | {"up.bias": X[0]}),
    "must be an ExportedProgram": lambda p, w: Engine(Net()),
    "missing.pt2": lambda p, w: Engine("missing.pt2"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors_name_the_cause(message, exported):
    with launches(0), pytest.raises((KeyError, TypeError, ValueError, OSError), match=message):
        BAD_CALLS[message](exported[1], dict(exported[0].named_parameters()))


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
        x[1:].mul_(rate).add_(y.exp())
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
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = compiled(x, weight)
        found = torch.autograd.grad(y, (x, weight), grad)
    assert sum(launch.dram_bytes for launch in recorded) <= 7.2 * x.nbytes
    assert sorted(t.numel() for t in saved if t.numel() > 256) == [x.numel()]
    with mock.patch.object(F, "dropout", lambda h, p: h * (y != 0) * 2):
        expected = block(x, weight)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected, (x, weight), grad))
    assert ("graph 0", "randint") in {key[:2] for key in report.left}
    assert {place.partition(",")[0] for place, _ in report.fused} == {"graph 0", "graph 1"}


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


def test_an_engine_fuses_norms_and_views_at_any_size():
    class Normed(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x[:, 1:]).softmax(-1).mT.flatten(1) * 2

    module, sizes = Normed(8, device=DEVICE), [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    engine = Engine(export(module, (rand(3, 5, 8),), dynamic_shapes=sizes))
    for x in (rand(3, 5, 8), rand(2, 7, 8)):
        with launches(1):
            torch.testing.assert_close(*engine(x).values(), module(x))
    assert "left" not in str(engine)


@pytest.mark.parametrize("budget", [0.0, 0.01])
def test_a_small_memory_budget_draws_nothing_twice(budget):
    def function(x, weight):
        return F.dropout(x @ weight, 0.5) * torch.randn_like(x)

    torch.compiler.reset()
    x, identity = rand(8, 8, requires_grad=True), torch.eye(8, device=DEVICE)
    with torch._functorch.config.patch(activation_memory_budget=budget), launches():
        found = torch.compile(function, backend=compile_graph)(x, identity)
        found.sum().backward()
    torch.testing.assert_close(x.grad * x, found)
