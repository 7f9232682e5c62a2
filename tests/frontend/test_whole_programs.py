"""Real models under the switch, the compile backend and the engine."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tritonops
from perf.case import distinct_bytes
from tests import models
from tests.support import DEVICE, launches
from tritonops import simulator
from tritonops.frontend.backend import compile_graph

pytest.importorskip("transformers")
SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01, foreach=True)


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@tritonops.fuse_under
class Pointwise(TorchDispatchMode):
    """What PyTorch itself takes for pointwise, so that an op we lack counts against us."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes, self.reduced_bytes = [], 0, 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.Tag.pointwise in func.tags or func is torch.ops.aten._to_copy.default:
            self.names.append(func.overloadpacket.__name__)
            self.bytes += distinct_bytes(tree_leaves((args, result)))
        elif any(word in func.name() for word in ("norm", "softmax", "nll_loss", "::sum")):
            self.reduced_bytes += distinct_bytes(tree_leaves((args, result)))
        return result


def exact_history(make):
    return models.train(models.in_float64(make), SGD)() if make is models.llama else None


@pytest.mark.parametrize("make", [models.gpt2, models.llama, models.t5, models.resnet, models.lstm])
@pytest.mark.sweep(every=5)
def test_training_with_the_switch(make, record_property):
    run = models.train(make, SGD)
    with Pointwise() as seen:
        expected = run()
    run = models.train(make, SGD)
    with tritonops.enabled(include="all") as report, launches():
        found = run()
    models.assert_same_history(found, expected, exact_history(make))
    known = {*report.kernel_calls, *(op for op, _ in report.fallbacks), "clone", "_to_copy"}
    missed = report.fallbacks.total() + sum(name not in known for name in seen.names)
    share = report.kernel_calls.total() / (report.kernel_calls.total() + missed)
    record_property("share", share)
    assert share >= 0.99, f"{report}\n{set(seen.names) - known}"


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend=compile_graph)


@pytest.mark.parametrize("make", [models.gpt2, models.llama])
@pytest.mark.slow
def test_training_under_the_backend(make):
    expected = models.train(make, SGD)()
    with launches():
        found = models.train(make, SGD, wrap=compiled)()
    models.assert_same_history(found, expected, exact_history(make))


@pytest.mark.simulator
@pytest.mark.slow
def test_the_backend_quarters_the_pointwise_bytes_of_gpt2(record_property):
    model, loss_of = models.gpt2()
    with Pointwise() as eager:
        loss_of(model).backward()
    model = compiled(model)
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    loss_of(model).backward()
    model.zero_grad()
    with simulator.record() as recorded, Pointwise() as left:
        loss_of(model).backward()
    taken = eager.reduced_bytes - left.reduced_bytes  # our kernels do that work as well
    share = (sum(launch.dram_bytes for launch in recorded) + left.bytes - taken) / eager.bytes
    record_property("share", share)
    assert recorded and share <= 0.25
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


@pytest.mark.parametrize("make", [models.gpt2, lambda: models.llama(torch.float32)])
@pytest.mark.sweep(every=2)
def test_exported_models(make):
    model, tokens = make()[0].eval(), torch.randint(96, (2, 16), device=DEVICE)
    program = torch.export.export(model, (tokens,))
    engine = tritonops.Engine(program, dict(model.named_parameters()))
    with launches():
        found = engine(input_ids=tokens)
    torch.testing.assert_close(found, {"logits": model(tokens).logits})
