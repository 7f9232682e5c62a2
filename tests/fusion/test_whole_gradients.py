"""Every tensor that a user can hold has its whole gradient, however it is looked at."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests import models
from tests.support import DEVICE, launches, leaves
from tritonops import fuse, fused, simulator
from tritonops.frontend.backend import compile_graph


def asked(loss, held, inputs):
    return torch.autograd.grad(loss, held)


def asked_with_the_inputs(loss, held, inputs):
    return torch.autograd.grad(loss, [held, *inputs], allow_unused=True)


def retained(loss, held, inputs):
    held.retain_grad()
    loss.backward()
    return held.grad, [x.grad for x in inputs]


def hooked(loss, held, inputs):
    seen = []
    held.register_hook(lambda grad: seen.append(grad) or grad * 3)
    return torch.autograd.grad(loss, inputs, allow_unused=True), seen


def hooked_at_its_node(loss, held, inputs):
    seen, place = [], held.output_nr
    held.grad_fn.register_prehook(lambda grads: seen.append(grads[place]))
    loss.backward()
    return seen


def twice(loss, held, inputs):
    (first,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
    return torch.autograd.grad(first.square().sum(), [held, inputs[0]])


def unseen(loss, held, inputs):
    return torch.autograd.grad(loss, inputs, allow_unused=True)


LOOKS = [asked, asked_with_the_inputs, retained, hooked, hooked_at_its_node, twice, unseen]
each_look = pytest.mark.parametrize("look", LOOKS)


def assert_alike(look, ours, eager, *shapes):
    """For each result but the last, which the loss reads with all the others."""

    def outcome(function, place):
        torch.manual_seed(0)
        inputs = leaves(*shapes)
        results = function(*inputs)
        return look(sum(x.sin().sum() for x in results), results[place], inputs)

    for place in range(len(eager(*leaves(*shapes))) - 1):
        with launches():
            found = outcome(ours, place)
        torch.testing.assert_close(found, outcome(eager, place))


def chain(x, w):
    h = x * w
    g = h.sin() + x
    return h, g, g.cos() * h


@each_look
def test_fuse(look):
    assert_alike(look, fuse(chain), chain, (3, 8), (3, 8))


def saving_their_results(x, w):
    h = (x * w).tanh()
    g = h.softmax(-1)
    return h, g, (g * h).exp()


@pytest.mark.parametrize("function", [saving_their_results, lambda x, w: ((x * w).tanh(), x * w)])
def test_a_second_derivative_goes_through_the_results_that_the_first_read(function):
    assert_alike(twice, fuse(function), function, (3, 8), (3, 8))


def written_in_place(x, w):
    h = x * 2
    h.add_(w)
    return h, h.sin()


def given_twice(x, w):
    h = x * w
    return h, h, x, (h * x).sin()


@pytest.mark.parametrize("function", [written_in_place, given_twice])
def test_results_that_are_written_or_repeated(function):
    assert_alike(asked_with_the_inputs, fuse(function), function, (3, 8), (3, 8))


@each_look
def test_add_rms_norm(look):
    def eager(x, residual, weight):
        total = x + residual
        return total, F.rms_norm(total, [8], weight, 1e-6)

    assert_alike(look, lambda *args: fused.add_rms_norm(*args)[::-1], eager, (3, 8), (3, 8), (8,))


@pytest.mark.parametrize("look", [asked, hooked, twice, unseen])
def test_linear_loss(look):
    def loss(logits):
        plain = logits.sin().logsumexp(-1)
        return plain, plain.square() + logits.sum(-1)

    assert_alike(
        look,
        lambda x, weight: fused.linear_loss(loss, x, weight, chunk_bytes=352),
        lambda x, weight: loss(x @ weight.T),
        (2, 4, 6),
        (11, 6),
    )


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_backend(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(chain, backend=compile_graph, dynamic=dynamic)
    assert_alike(asked_with_the_inputs, compiled, chain, (3, 8), (3, 8))


class Block(nn.Module):
    def forward(self, x, residual, weight):
        total = x + residual
        rows = total.view(-1, 4)
        return total, rows, F.rms_norm(total, [8], weight), rows.sin() * 2


@each_look
def test_fuse_model(look):
    tritonops.fuse_model(block := Block())
    assert_alike(look, block, Block(), (3, 8), (3, 8), (8,))


@pytest.mark.parametrize("look", [asked, retained, hooked])
@pytest.mark.parametrize("name", ["hidden_states", "logits"])
def test_a_llama(name, look):
    def outcome(change):
        torch.manual_seed(0)
        model, tokens = models.llama(torch.float32)[0], torch.randint(96, (2, 16)).to(DEVICE)
        change(model)
        outputs = model(tokens, labels=tokens, output_hidden_states=True)
        held = outputs.logits if name == "logits" else outputs.hidden_states[1]
        return look(outputs.loss, held, [*model.parameters()])

    with launches():
        found = outcome(tritonops.fuse_model)
    torch.testing.assert_close(found, outcome(lambda _: None))


def test_a_second_derivative_of_a_models_loss_reaches_its_logits():
    def outcome(change):
        torch.manual_seed(0)
        model = Head().to(DEVICE, torch.float64)
        change(model)
        (x,) = leaves((8, 6))
        logits, loss = model(x, torch.arange(8, device=DEVICE))
        return twice(loss, logits, [x])

    with launches():
        found = outcome(tritonops.fuse_model)
    torch.testing.assert_close(found, outcome(lambda _: None))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)

    def forward(self, x, target):
        logits = self.head(x)
        return logits, F.cross_entropy(logits, target)


def test_a_loss_that_is_kept_keeps_no_activation_after_backward():
    tritonops.fuse_model(model := Head().to(DEVICE, torch.float64))
    x = leaves((8, 6))[0] * 2
    loss, memory = model(x, torch.arange(8, device=DEVICE))[1], weakref.ref(x.untyped_storage())
    del x
    loss.backward()
    gc.collect()
    assert memory() is None


@pytest.mark.simulator
@pytest.mark.parametrize("finish", [lambda loss, _: loss.backward(), torch.autograd.grad])
def test_backward_is_one_kernel_when_nobody_looks(finish):
    inputs, op = leaves((3, 8), (3, 8)), fuse(chain)
    loss = sum(x.sum() for x in op(*inputs))
    with simulator.record() as recorded:
        finish(loss, inputs)
    (launch,) = recorded
    assert launch.stores.bytes == 2 * inputs[0].nbytes


def test_a_checkpoint_recomputes_once_for_all_stages():
    def outcome(function):
        torch.manual_seed(0)
        inputs = leaves((3, 8), (3, 8))
        h, _, y = checkpoint(function, *inputs, use_reentrant=False)
        return retained(y.sum(), h, inputs)

    with launches():
        found = outcome(fuse(chain))
    torch.testing.assert_close(found, outcome(chain))


def test_a_step_leaves_no_tensor_for_the_garbage_collector():
    def count():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    model, loss_of = models.llama()
    tritonops.fuse_model(model)
    for _ in range(3):
        loss_of(model).backward()
    gc.collect(), gc.disable()
    try:
        before = count()
        with launches():
            loss_of(model).backward()
        assert count() == before
    finally:
        gc.enable()


def test_a_tensor_that_is_multiplied_by_itself_in_place_raises_in_backward():
    (x,) = leaves((4, 8))
    with launches(), tritonops.fusing():
        y = x.sin() * 2 + 1
        y.mul_(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_write_spoils_only_the_gradients_that_need_what_it_wrote():
    """As when one optimiser has stepped, and the next asks for its own weights' gradients."""
    x, scale, weight = leaves((4, 8), (8,), (8, 8))

    def forward():
        h = x + 1
        return h, F.linear(h * scale, weight)

    (expected,) = torch.autograd.grad(forward()[1].sum(), weight)
    with launches(), tritonops.fusing():
        _h, y = forward()
    scale.detach().mul_(2)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight, retain_graph=True)[0], expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x)
