"""An MLP, or any other stretch that widens rows and narrows them again, runs by chunks of rows."""

import contextlib
import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.support import DEVICE, Ops, assert_as_exact_as, launches, rand
from tritonops.fusion.stretches.sizes import row_ranges
from tritonops.fusion.stretches.steps import BY_CHUNKS

pytestmark = pytest.mark.usefixtures("small_stretches")
WIDTH, WIDE, RANK = 8, 24, 2
ROWS = 2, 16
ACTIVATIONS = "silu", "gelu", "glu", "sigmoid", "relu", "threshold"


class Block(nn.Module):
    """A norm, then `function(self, normed, x)`."""

    def __init__(self, function, dtype=torch.float64, bias=False):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.norm, self.last_norm = function, nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.gate, self.up = (nn.Linear(WIDTH, WIDE, bias) for _ in range(2))
        self.both, self.down = nn.Linear(WIDTH, 2 * WIDE, bias), nn.Linear(WIDE, WIDTH, bias)
        self.act = nn.SiLU()
        sizes = [(WIDTH, RANK), (RANK, WIDE), (WIDE, RANK), (RANK, WIDTH)]
        self.adapters = nn.ModuleList(nn.Linear(*each, bias=False) for each in sizes)
        self.per_sample = nn.Parameter(torch.randn(ROWS[0], 1, WIDTH))
        self.per_position = nn.Parameter(torch.randn(ROWS[1], WIDE))
        self.to(DEVICE, dtype)

    def forward(self, x):
        return self.function(self, self.norm(x), x)


def swiglu(m, h, x):
    return x + m.down(m.act(m.gate(h)) * m.up(h))


def one_projection(m, h, x):
    gate, up = m.both(h).chunk(2, dim=2)
    return x + m.down(F.gelu(gate, approximate="tanh") * up)


def interleaved(m, h, x):
    both = m.both(h)
    return m.down(both[..., ::2].clamp(max=1).sigmoid() * (both[..., 1::2] + 1))


def as_matrices(m, h, x):
    wide = torch.addmm(m.up.weight[:, 0], h.view(-1, WIDTH), m.up.weight.T).view(*x.shape[:2], -1)
    return x + (F.relu(wide).square().view(-1, WIDE) @ m.down.weight.T).view(x.shape)


def lora(m, h, x, p=0.0):
    up_a, up_b, down_a, down_b = m.adapters
    wide = F.gelu(m.up(h) + up_b(up_a(F.dropout(h, p))) * 2)
    return x + m.down(wide) + down_b(down_a(F.dropout(wide, p))) * 2


def with_dropout(m, h, x):
    return x + F.dropout(m.down(F.dropout(F.gelu(m.up(h)), 0.3)), 0.3)


MLPS = {
    "swiglu": swiglu,
    "one projection": one_projection,
    "interleaved": interleaved,
    "as matrices": as_matrices,
    "lora": lora,
    "glu": lambda m, h, x: m.down(F.glu(m.both(h))),
    "no norm before": lambda m, h, x: m.down(F.gelu(m.up(x))),
    "a norm inside": lambda m, h, x: m.down(F.layer_norm(F.gelu(m.up(h)), [WIDE])),
    "a norm after": lambda m, h, x: m.last_norm(swiglu(m, h, x)),
    "a gate for each sample": lambda m, h, x: x + m.per_sample * m.down(F.gelu(m.up(h))),
    "a bias for each position": lambda m, h, x: m.down(F.gelu(m.up(h) + m.per_position)),
    "a shared weight": lambda m, h, x: F.gelu(m.up(h)) @ m.up.weight,
    "a parallel branch": lambda m, h, x: F.linear(x.sin(), m.up.weight[:WIDTH]) + swiglu(m, h, x),
    "two in a row": lambda m, h, x: swiglu(m, m.norm(y := swiglu(m, h, x)), y),
}
DROPOUTS = {"dropout": with_dropout, "lora": lambda m, h, x: lora(m, h, x, 0.3)}


@tritonops.fuse_under
class WideRows(Ops):
    """The most rows that a matmul has made wide."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.names[-1] in ("mm", "addmm") and result.shape[1] >= WIDE:
            self.most = max(self.most, len(result))
        return result


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


def step(model, call=checkpointed, rows=ROWS, in_backward=contextlib.nullcontext):
    torch.manual_seed(1)
    dtype = model.up.weight.dtype
    x, grad = (rand(*rows, WIDTH, dtype=torch.bfloat16).to(dtype) for _ in range(2))
    y = call(model, x.requires_grad_())
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    with in_backward():
        return y, *torch.autograd.grad(y, leaves, grad.to(y.dtype), allow_unused=True)


def fused_copy(model):
    fused = copy.deepcopy(model)
    return fused, tritonops.fuse_model(fused)


@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_is_never_whole_and_takes_no_more_matmuls(name):
    plain = Block(MLPS[name], bias="norm" in name)
    fused, report = fused_copy(plain)
    with WideRows() as theirs:
        expected = step(plain)
    with WideRows() as ours, launches():
        found = step(fused)
    torch.testing.assert_close(found, expected)
    assert (ours.most, theirs.most) == (8, 32)
    # A stage that has no kernels would leave its activation to PyTorch.
    activations = {name for name in theirs.names if name.startswith(ACTIVATIONS)}
    assert activations and activations.isdisjoint(ours.names)
    assert ours.products <= theirs.products
    assert report.kernel_calls[BY_CHUNKS]


@pytest.mark.parametrize("name", ["swiglu", "lora", "a norm after", "a gate for each sample"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_bfloat16_is_as_exact_as_eager(name, autocasts):
    def call(model, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
            return checkpointed(model, x)

    plain = Block(MLPS[name], torch.bfloat16, bias=True)
    plain.to(torch.float32 if autocasts else torch.bfloat16)
    fused, report = fused_copy(plain)
    exact = step(copy.deepcopy(plain).double())
    assert_as_exact_as(step(fused, call), step(plain, call), exact)
    assert report.kernel_calls[BY_CHUNKS]


def test_a_weights_gradient_is_summed_in_float32():
    """In bfloat16, each of the small chunks' gradients would be lost beside the first one's."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDE), nn.ReLU(), nn.Linear(WIDE, WIDTH))
    model.to(DEVICE, torch.bfloat16)
    x, grad = (torch.ones(1024, WIDTH, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    grad[8:] = 2**-9
    fused, report = fused_copy(model)
    exact = copy.deepcopy(model).double()
    found = [
        torch.autograd.grad(checkpointed(each, own), list(each.parameters()), grad.to(own.dtype))
        for each, own in [(fused, x), (model, x), (exact, x.double())]
    ]
    assert_as_exact_as(*found)
    assert report.kernel_calls[BY_CHUNKS] == 2


@pytest.mark.parametrize("rows", [(1, 37), (5, 7), (16, 1), (2, 3, 5), (19,)])
def test_any_shape_of_rows(rows):
    def gated_by_sample(m, h, x):
        return swiglu(m, h, x) * x.sum(tuple(range(1, x.ndim)), keepdim=True).detach()

    plain = Block(gated_by_sample)
    fused, report = fused_copy(plain)
    torch.testing.assert_close(step(fused, rows=rows), step(plain, rows=rows))
    assert report.kernel_calls[BY_CHUNKS]


@pytest.mark.parametrize("trained", ["adapters", "down", "norm"])
def test_frozen_weights(trained):
    plain = Block(lora, bias=True).requires_grad_(False)
    getattr(plain, trained).requires_grad_()
    fused, _ = fused_copy(plain)
    with WideRows() as theirs:
        expected = step(plain)
    with WideRows() as ours:
        torch.testing.assert_close(step(fused), expected)
    assert ours.most == 8 and ours.products <= theirs.products


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradient_it_needs_no_checkpoint(mode):
    plain = Block(lora)
    fused, _ = fused_copy(plain)
    x = rand(*ROWS, WIDTH, dtype=torch.float64)
    with mode(), WideRows() as ours:
        found = fused(x)
    torch.testing.assert_close(found, plain(x))
    assert ours.most == 8


WHOLE = {
    "no checkpoint": (swiglu, lambda model, x: model(x), ROWS),
    "attention after it": (
        lambda m, h, x: F.scaled_dot_product_attention(*[swiglu(m, h, x)] * 3),
        checkpointed,
        ROWS,
    ),
    "a scan after it": (lambda m, h, x: swiglu(m, h, x).cumsum(1).sin(), checkpointed, ROWS),
    "few rows": (swiglu, checkpointed, (3, 5)),
    "a sum over rows": (lambda m, h, x: m.down(m.up(h).cumsum(1)), checkpointed, ROWS),
    "rolled rows": (lambda m, h, x: m.down(m.up(h).roll(1, 0).sin()), checkpointed, ROWS),
    "flipped rows": (lambda m, h, x: m.down(m.up(h).flip(1).sin()), checkpointed, ROWS),
    "transposed rows": (
        lambda m, h, x: m.down(m.up(h).transpose(0, 1).sin()).transpose(0, 1),
        checkpointed,
        (4, 4),
    ),
    "a norm over rows": (
        lambda m, h, x: m.down(F.layer_norm(m.up(h), [ROWS[1], WIDE])),
        checkpointed,
        ROWS,
    ),
    "a mean of all": (
        lambda m, h, x: m.down((wide := m.up(h)) * wide.mean()),
        checkpointed,
        ROWS,
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_what_stays_whole(name):
    function, call, rows = WHOLE[name]
    plain = Block(function)
    fused, report = fused_copy(plain)
    torch.testing.assert_close(step(fused, call, rows), step(plain, call, rows))
    assert not report.kernel_calls[BY_CHUNKS]


@pytest.mark.parametrize("runs", [{0}, {1}, {0, 1}], ids=["forward", "recomputation", "both"])
def test_a_hook_sees_whole_tensors_in_either_run(runs):
    def with_hook(model):
        seen, counter = [], iter(range(2))

        def keep(module, args, result):
            if next(counter) in runs:
                seen.append(result.detach().clone())

        model.act.register_forward_hook(keep)
        return *step(model), *seen

    plain = Block(swiglu)
    fused, _ = fused_copy(plain)
    torch.testing.assert_close(with_hook(fused), with_hook(plain))


def test_a_hook_sees_a_whole_gradient_once():
    def with_hooks(model):
        seen = []
        model.act.register_forward_hook(lambda m, args, y: y.register_hook(seen.append) and None)
        return *step(model), *seen

    def with_weight_hook(model):
        seen = []
        model.up.weight.register_hook(seen.append)
        return *step(model), *seen

    for run in (with_hooks, with_weight_hook):
        plain = Block(swiglu)
        fused, report = fused_copy(plain)
        torch.testing.assert_close(run(fused), run(plain))
        assert bool(report.kernel_calls[BY_CHUNKS]) == (run is with_weight_hook)


def test_a_second_backward_pass_and_a_second_derivative():
    def penalty(model):
        torch.manual_seed(1)
        x = rand(*ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
        loss = checkpointed(model, x).square().sum()
        (first,) = torch.autograd.grad(loss, x, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, again, *torch.autograd.grad(again.square().sum(), [x, model.up.weight])

    plain = Block(swiglu)
    fused, report = fused_copy(plain)
    torch.testing.assert_close(penalty(fused), penalty(plain))
    assert report.kernel_calls[BY_CHUNKS]


class Unknown(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def recomputed_under(context):
    def call(model, x):
        contexts = contextlib.nullcontext(), context()
        return checkpoint(model, x, use_reentrant=False, context_fn=lambda: contexts)

    return call


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("context", [contextlib.nullcontext, tritonops.paused, Unknown])
def test_dropout_has_the_masks_of_the_whole_however_it_is_recomputed(name, context):
    """The square needs the recomputed result, and so all its masks."""
    fused, report = fused_copy(Block(lambda *args: DROPOUTS[name](*args).square()))
    expected = step(fused, lambda model, x: model(x))
    assert not report.kernel_calls[BY_CHUNKS]
    torch.testing.assert_close(step(fused, recomputed_under(context)), expected)
    assert report.kernel_calls[BY_CHUNKS]


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_takes_no_more_matmuls(name):
    plain = Block(DROPOUTS[name])
    fused, _ = fused_copy(plain)
    with WideRows() as theirs:
        step(plain)
    with WideRows() as ours:
        step(fused)
    assert ours.most == 8 and ours.products <= theirs.products


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_under_two_checkpoints_is_pytorchs(is_reentrant):
    def gradients(model):
        torch.manual_seed(1)
        x = rand(*ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
        y = checkpoint(lambda x: checkpointed(model, x).square(), x, use_reentrant=is_reentrant)
        y.sum().backward()
        return y, x.grad, model.up.weight.grad

    plain = Block(with_dropout)
    torch.testing.assert_close(gradients(fused_copy(plain)[0]), gradients(plain))


@tritonops.fuse_under
class RunsOutOfMemory(TorchDispatchMode):
    def __init__(self, matmuls):
        super().__init__()
        self.matmuls = matmuls

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.matmuls -= func is torch.ops.aten.mm.default
        if self.matmuls < 0:
            raise torch.OutOfMemoryError("out of memory")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("matmuls", [4, 20], ids=["forward", "backward"])
def test_a_smaller_batch_runs_after_an_out_of_memory_error(matmuls):
    plain = Block(swiglu)
    fused, report = fused_copy(plain)
    with pytest.raises(torch.OutOfMemoryError), RunsOutOfMemory(matmuls):
        step(fused)
    before = report.kernel_calls[BY_CHUNKS]
    torch.testing.assert_close(step(fused, rows=(1, 16)), step(plain, rows=(1, 16)))
    assert report.kernel_calls[BY_CHUNKS] > before


def test_chunks_cover_the_rows_in_order_and_stay_under_twice_the_least():
    rng = random.Random(0)
    for _ in range(300):
        leading, least = [rng.randint(1, 24) for _ in range(rng.randint(1, 3))], rng.randint(2, 20)
        numbers = torch.arange(math.prod(leading)).view(leading)
        ranges = list(row_ranges(leading, least))
        chunks = [numbers[rows.slices].flatten() for rows in ranges]
        assert torch.equal(torch.cat(chunks), numbers.flatten())
        assert [rows.first for rows in ranges] == [chunk[0] for chunk in chunks]
        assert max(map(len, chunks)) < 2 * least
