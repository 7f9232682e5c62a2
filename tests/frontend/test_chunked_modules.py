"""`fuse_model(chunk=...)` calls a module once for each chunk of rows, or says why it cannot."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.support import DEVICE, assert_as_exact_as, launches, rand
from tritonops.frontend.chunked.module import BY_CHUNKS

pytestmark = pytest.mark.usefixtures("small_stretches")
WIDTH, WIDE, ROWS = 8, 24, (2, 16)
row_counts = []  # of each call of an opaque layer


class OpaqueMatmul(torch.autograd.Function):
    """As a quantised layer's: its weight is frozen, and is not saved through autograd."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        row_counts.append(x.shape[:-1].numel())
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight, None


class Adapted(nn.Module):
    def __init__(self, width, columns, p):
        super().__init__()
        self.register_buffer("weight", torch.randn(columns, width) / width**0.5)
        self.adapter = nn.Sequential(nn.Dropout(p), nn.Linear(width, 2), nn.Linear(2, columns))

    def forward(self, x):
        return OpaqueMatmul.apply(x, self.weight) + self.adapter(x)


class MLP(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.gate, self.up = Adapted(WIDTH, WIDE, p), Adapted(WIDTH, WIDE, p)
        self.down = Adapted(WIDE, WIDTH, p)

    def forward(self, x, scale=1.0, residual=0.0):
        return self.down(F.silu(self.gate(x)) * self.up(x)) * scale + residual


class Layer(nn.Module):
    def __init__(self, mlp=MLP, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.mlp = nn.RMSNorm(WIDTH), mlp()
        self.to(DEVICE, dtype)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Modulated(Layer):
    def forward(self, x):
        return self.mlp(self.norm(x), x.mean(1, keepdim=True), residual=x)


CALLS = {
    "no checkpoint": lambda model, x: model(x),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
}


def step(model, call=CALLS["checkpoint"], rows=ROWS, before_backward=lambda: None):
    torch.manual_seed(1)
    x, grad = (rand(*rows, WIDTH, dtype=torch.bfloat16).to(model.norm.weight.dtype) for _ in "xg")
    model.zero_grad()
    y = call(model, x.requires_grad_())
    before_backward()
    y.backward(grad)
    return y, x.grad, *(each.grad for each in model.parameters())


def chunked_copy(model):
    fused = copy.deepcopy(model)
    return fused, tritonops.fuse_model(fused, chunk="mlp")


def opaque_rows(run):
    row_counts.clear()
    run()
    return list(row_counts)


@pytest.mark.parametrize("kind", [Layer, Modulated])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_opaque_layers_see_chunks_only(kind, call):
    plain = kind()
    fused, report = chunked_copy(plain)
    with launches():
        torch.testing.assert_close(step(fused, call), step(plain, call))
    assert set(opaque_rows(lambda: step(fused, call))) == {8}
    assert report.fused["mlp", BY_CHUNKS]


def test_a_checkpoint_calls_each_layer_on_no_more_rows_than_it_would():
    plain = Layer()
    fused, _ = chunked_copy(plain)
    step(fused)
    assert sum(opaque_rows(lambda: step(fused))) == sum(opaque_rows(lambda: step(plain)))


@pytest.mark.parametrize("autocasts", [False, True])
def test_bfloat16_is_as_exact_as_eager(autocasts):
    def call(model, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
            return model(x)

    def mlp():
        return nn.Sequential(nn.Linear(WIDTH, WIDE), nn.GELU(), nn.Linear(WIDE, WIDTH))

    plain = Layer(mlp, torch.bfloat16).to(torch.float32 if autocasts else torch.bfloat16)
    fused, report = chunked_copy(plain)
    rows, exact = (4, 64), copy.deepcopy(plain).double()
    found = step(fused, call, rows)
    assert_as_exact_as(found, step(plain, call, rows), step(exact, CALLS["checkpoint"], rows))
    assert report.fused["mlp", BY_CHUNKS]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_backward_repeats_each_chunks_dropout(call):
    """Even if the model has been put in evaluation since, unless a checkpoint recomputes it."""
    plain = Layer(lambda: MLP(p=0.5))
    fused, _ = chunked_copy(plain)

    def by_hand(model, x):
        parts = model.norm(x).view(4, 1, 8, WIDTH)
        return x + torch.cat([model.mlp(part) for part in parts]).view(x.shape)

    expected, next_number = step(plain, by_hand), torch.rand(1, device=DEVICE)
    before_backward = fused.eval if call is CALLS["no checkpoint"] else fused.train
    torch.testing.assert_close(step(fused, call, before_backward=before_backward), expected)
    assert torch.rand(1, device=DEVICE) == next_number


def test_a_parameters_hooks_fire_once_with_its_whole_gradient():
    def with_hooks(model):
        seen, weight = [], model.mlp.up.adapter[1].weight
        weight.register_hook(seen.append)
        weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad))
        step(model)
        return seen

    plain = Layer()
    fused, report = chunked_copy(plain)
    torch.testing.assert_close(with_hooks(fused), with_hooks(plain))
    assert report.fused["mlp", BY_CHUNKS]


def test_a_hook_inside_stops_the_chunks_and_one_on_the_module_does_not():
    fused, report = chunked_copy(Layer())
    shapes = set()
    fused.mlp.register_forward_hook(lambda module, args, y: shapes.add(y.shape[:-1]))
    step(fused)
    assert report.fused["mlp", BY_CHUNKS] and not report.left["mlp", BY_CHUNKS]
    fused.mlp.up.register_forward_hook(lambda module, args, y: shapes.add(y.shape[:-1]))
    assert set(opaque_rows(lambda: step(fused))) == {32}
    assert shapes == {ROWS}
    assert "a hook inside it" in str(report)


def test_a_recomputation_follows_forward_after_a_hook_or_an_undo():
    plain = Layer()
    fused, report = chunked_copy(plain)
    torch.testing.assert_close(step(fused, before_backward=report.undo), step(plain))
    fused, _ = chunked_copy(plain)
    found = step(fused, before_backward=lambda: fused.mlp.up.register_forward_hook(print))
    torch.testing.assert_close(found, step(plain))


def test_few_rows_and_a_pause_leave_it_whole():
    fused, _ = chunked_copy(Layer())
    assert set(opaque_rows(lambda: step(fused, rows=(3, 5)))) == {15}
    with tritonops.paused():
        assert set(opaque_rows(lambda: step(fused))) == {32}


def test_a_second_derivative():
    def penalty(model):
        torch.manual_seed(1)
        x = rand(*ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return grad, *torch.autograd.grad(grad.square().sum(), [x, *model.parameters()])

    plain = Layer()
    fused, report = chunked_copy(plain)
    torch.testing.assert_close(penalty(fused), penalty(plain))
    assert report.fused["mlp", BY_CHUNKS]


def test_backward_reads_the_tensors_that_forward_read():
    plain = Layer()
    others = {name: 2 * x.detach() for name, x in plain.state_dict().items()}

    def call(model, x):
        return torch.func.functional_call(model, others, x)

    fused, _ = chunked_copy(plain)
    torch.testing.assert_close(step(fused, call), step(plain, call))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(fused, CALLS["no checkpoint"], before_backward=fused.mlp.up.weight.zero_)


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm1d(WIDTH)
        self.losses = []
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def keeps_a_loss(module, x):
    module.loss = x.square().mean()
    return x.sin()


OUTSIDE = torch.ones((), dtype=torch.float64, device=DEVICE, requires_grad=True)
REFUSED = {
    "attention": (lambda m, x: F.scaled_dot_product_attention(x, x, x), "mixes rows"),
    "a faint sum": (lambda m, x: x + 1e-9 * x.cumsum(1), "mixes rows"),
    "other samples": (lambda m, x: x + x.flip(0), "mixes rows"),
    "a batch norm": (lambda m, x: m.norm(x.flatten(0, 1)).view(x.shape), "updates a buffer"),
    "positions": (lambda m, x: x * torch.arange(x.shape[1]).to(x)[:, None], "its position"),
    "faint positions": (
        lambda m, x: x + 0.01 * torch.arange(x.shape[1]).to(x)[:, None].sin(),
        "position",
    ),
    "a sample's index": (lambda m, x: x * torch.arange(len(x)).to(x)[:, None, None], "position"),
    "a capacity": (lambda m, x: x * ((x > 0).cumsum(1) < 6), "other rows"),
    "drop path": (lambda m, x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.999), "random numbers"),
    "a fixed length": (lambda m, x: x + x.new_ones(ROWS[1], WIDTH), "fails on a part of its rows"),
    "a list of losses": (lambda m, x: m.losses.append(x.mean()) or x, "keeps a tensor"),
    "a counter": (lambda m, x: x + 0 * m.count.add_(1), "updates a buffer"),
    "a kept loss": (keeps_a_loss, "keeps a tensor"),
    "in place": (lambda m, x: x.relu_(), "overwrites its input"),
    "a tuple": (lambda m, x: (x, x), "returns a tuple"),
    "pooling": (lambda m, x: x.mean(1), "a row for each row"),
    "a closure": (lambda m, x: x * OUTSIDE, "neither its own nor given"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_module_that_does_not_go_row_by_row_is_refused_by_name(name):
    function, reason = REFUSED[name]
    plain = Layer(lambda: Does(function))
    fused, _ = chunked_copy(plain)
    with pytest.raises(ValueError, match=f"'mlp' cannot be in `chunk`, since .*{reason}"):
        step(fused)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    assert not fused.mlp.losses


def test_a_batch_of_one_does_not_hide_that_samples_are_mixed():
    fused, _ = chunked_copy(Layer(lambda: Does(lambda m, x: x + x.flip(0))))
    step(fused, rows=(1, 16))
    with pytest.raises(ValueError, match="mixes rows"):
        step(fused)


def test_backward_finds_the_attributes_that_forward_found():
    def changed_afterwards(model):
        def change():
            model.mlp.factor, model.mlp.losses[0] = 5.0, 7.0
            model.mlp.norm.register_forward_hook(lambda module, args, y: -y)

        model.mlp.factor, model.mlp.losses = 2.0, [3.0]
        model.mlp.norm = nn.LayerNorm(WIDTH, device=DEVICE, dtype=torch.float64)
        found = step(model, CALLS["no checkpoint"], before_backward=change)
        assert (model.mlp.factor, model.mlp.losses) == (5.0, [7.0])
        return found

    plain = Layer(lambda: Does(lambda m, x: m.norm(x.sin() * m.factor) * m.losses[0]))
    fused, report = chunked_copy(plain)
    torch.testing.assert_close(changed_afterwards(fused), changed_afterwards(plain))
    assert report.fused["mlp", BY_CHUNKS]


def test_a_cached_parametrization_gets_its_gradient():
    plain = Layer(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)))
    fused, report = chunked_copy(plain)
    found = []
    for model in (fused, plain):
        with nn.utils.parametrize.cached():
            found.append(step(model, CALLS["no checkpoint"]))
    torch.testing.assert_close(*found)
    assert report.fused["mlp", BY_CHUNKS]


def test_it_stays_whole_where_float32_sums_would_cost_more():
    def mlp():
        return nn.Sequential(nn.Linear(WIDTH, WIDE), nn.GELU(), nn.Linear(WIDE, WIDTH))

    fused, report = chunked_copy(Layer(mlp, torch.bfloat16))
    step(fused, CALLS["no checkpoint"], rows=(1, 16))
    assert "float32 sums" in str(report) and not report.fused["mlp", BY_CHUNKS]


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="chunk names 'ffn'"):
        tritonops.fuse_model(Layer(), chunk="ffn")


def test_a_copy_and_a_pickle_run_by_chunks_too():
    fused, _ = chunked_copy(Layer())
    torch.save(fused, file := io.BytesIO())
    for other in copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        step(other)
        assert set(opaque_rows(lambda other=other: step(other))) == {8}
