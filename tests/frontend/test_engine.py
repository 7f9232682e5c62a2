"""`Engine`, which runs an exported program."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional as F

from tests.frontend.test_backend import TinyLanguageModel
from tests.support import DEVICE, is_lazy, launches, rand
from tritonops import Engine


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
    assert all(x in str(engine) for x in ("silu x 3", "mul x 3", "add x 6", "bytes saved: "))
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
        found = list(pool.map(lambda engine: engine(x, shift), engines * 8))
    # Only now, since waiting for a GPU launches what the other threads have deferred so far.
    torch.testing.assert_close(found, [net(x, shift)] * 16)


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


def test_an_engine_stores_no_logits_that_are_not_fetched():
    model, tokens = TinyLanguageModel(), torch.randint(96, (4, 16), device=DEVICE)
    engine = Engine(export(model, (tokens, True)))
    with launches():
        found = engine.run([tokens, True], fetch=["loss"])
    torch.testing.assert_close(found["loss"], model(tokens)["loss"])
    assert "linear, with no logits stored" in str(engine)
    assert not is_lazy(engine(tokens, True)["logits"])
