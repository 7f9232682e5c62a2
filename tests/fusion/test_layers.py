"""What models other than language models are made of, under `fuse_model`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from examples.gaussian_process import covariance
from tests import models, vision_families
from tests.support import DEVICE, Calls, Ops, check, launches, leaves, rand
from tritonops import fuse, simulator

LAST, FIRST = torch.channels_last, torch.contiguous_format


def outcome(model, *args):
    """All that a step of training gives and changes."""
    result = model(*args)
    inputs = [x for x in (*args, *model.parameters()) if x.requires_grad]
    return result, torch.autograd.grad(result, inputs, result.detach().cos()), [*model.buffers()]


def assert_trains_alike(plain, *args, steps=1):
    """Gives the report."""
    report = tritonops.fuse_model(model := copy.deepcopy(plain))
    for _ in range(steps):
        with launches():
            found = outcome(model, *args)
        torch.testing.assert_close(found, outcome(plain, *args))
    return report


class Residual(nn.Module):
    def __init__(self, norm, width=8):
        super().__init__()
        self.norm, self.conv = norm, nn.Conv2d(width, 2, 1)

    def forward(self, x, skip):
        x = self.norm(x)
        x += skip
        return self.conv(x.relu_())


NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "frozen": lambda: nn.BatchNorm2d(8).eval(),
    "no statistics": lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
}


def images(batch, memory_format, dtype=torch.float64):
    each = (rand(batch, 8, 16, 16, dtype=dtype) + 3 for _ in range(2))
    return [x.contiguous(memory_format=memory_format).requires_grad_() for x in each]


@pytest.mark.parametrize(
    "case",
    [(name, n, layout) for name in NORMS for n in (2, 20) for layout in (FIRST, LAST)],
    ids=str,
)
@pytest.mark.sweep(every=9, always=[("batch", 20, LAST)])
def test_a_norm_joins_its_sum_and_activation(case):
    name, batch, memory_format = case
    model = Residual(NORMS[name]()).to(DEVICE, torch.float64, memory_format=memory_format)
    report = assert_trains_alike(model, *images(batch, memory_format), steps=2)
    assert {"add_", "relu_"} < {*report.kernel_calls}
    assert not any(report.bytes_left[key] > 256 for key in report.left)


@pytest.mark.simulator
def test_a_batch_norm_passes_over_memory_as_seldom_as_it_can():
    model = Residual(nn.BatchNorm2d(8)).to(DEVICE, torch.float64, memory_format=LAST)
    tritonops.fuse_model(model)
    args = images(20, LAST)
    with simulator.record() as recorded, Ops() as ops:
        outcome(model, *args)
    # Forward reads x twice. Backward reads the skip's gradient back, and writes relu's result anew.
    passes = [round(x.dram_bytes / args[0].nbytes) for x in recorded]
    assert [n for n in passes if n] == [1, 3, 5, 3]
    assert "copy_" not in ops.names


@pytest.mark.simulator
def test_the_gradients_of_a_split_are_joined_in_the_kernel():
    def attend(x, weight, bias):
        parts = F.linear(F.layer_norm(x, [8]), weight, bias).view(2, 4, 3, 2, 4)
        return F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4).unbind())

    args = leaves((2, 4, 8), (24, 8), (24,))
    with Ops() as ops:
        tritonops.fuse_model(model := Calls(attend))
        found = outcome(model, *args)
    torch.testing.assert_close(found, outcome(Calls(attend), *args))
    assert not {"stack", "cat"} & {*ops.names}


def test_windows_are_joined_in_the_kernel_that_reads_them():
    def joined(windows, skip):
        return windows.view(2, 2, 4, 4).transpose(1, 2).contiguous().view(8, 8) + skip

    report = assert_trains_alike(Calls(joined), *leaves((4, 16), (8, 8)))
    assert {*report.kernel_calls} == {"contiguous", "add"}


def messages(x, weights, edges):
    sent = x.index_select(0, edges[0]) * weights
    return x.new_zeros(x.shape).scatter_add_(0, edges[1, :, None].expand_as(sent), sent).relu()


def graph(dtype=torch.float64, edges=64):
    return *leaves((8, 16), (edges, 1), dtype=dtype), torch.randint(8, (2, edges), device=DEVICE)


def test_messages_are_summed_and_never_stored():
    with Ops() as ops:
        report = assert_trains_alike(Calls(messages), *graph())
    assert {"index_select", "scatter_add_"} < {*report.kernel_calls}
    assert ops.names.count("index_add") == 1  # the plain model's


@pytest.mark.parametrize("make", [lambda x: x.new_empty(3), torch.empty_like], ids=["new", "like"])
def test_a_tensor_is_made_like_a_deferred_one_without_filling_it(make):
    def function(x):
        y = (x + 1).sin()
        make(y)
        return (y * 2).cos()

    with launches(1), tritonops.fusing():
        found = function(x := rand(4, 8))
    torch.testing.assert_close(found, function(x))


def shares_of_edges(weights, ends):
    totals = weights.new_zeros(8).index_add(0, ends, weights.exp())
    return weights / totals[ends]


@pytest.mark.simulator
def test_backward_does_not_repeat_a_sum_by_index():
    (weights,), ends = leaves((64,)), torch.randint(8, (64,), device=DEVICE)
    result = fuse(shares_of_edges)(weights, ends)
    with simulator.record() as recorded:
        found = torch.autograd.grad(result, weights, weights.detach())
    passes = [x for x in recorded if x.stores.bytes >= weights.nbytes]
    assert len(passes) == 2  # the lookup's gradient, and the result
    expected = torch.autograd.grad(shares_of_edges(weights, ends), weights, weights.detach())
    torch.testing.assert_close(found, expected)


@pytest.mark.simulator
@pytest.mark.parametrize("picks, tables", [(16, 3), (256, 1)])
def test_many_picks_fetch_one_table_for_all_that_it_is_computed_from(picks, tables):
    def pick(a, b, c, index):
        return (a * b + c)[index]

    args = *rand(3, 16, 64), torch.randint(16, (picks,), device=DEVICE)
    with simulator.record() as recorded:
        found = fuse(pick)(*args)
    torch.testing.assert_close(found, pick(*args))
    assert recorded[-1].loads.bytes // found.nbytes == tables


def test_deterministic_mode_leaves_sums_by_index_to_pytorch():
    torch.use_deterministic_algorithms(True)
    try:
        with Ops() as ops:
            tritonops.fuse_model(model := Calls(messages))
            found = outcome(model, *(args := graph()))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, outcome(Calls(messages), *args))
    assert {"index_add", "scatter_add_"} < {*ops.names}


def test_a_lookup_that_would_lose_is_left():
    report = tritonops.fuse_model(model := Calls(lambda x, w, edges: x[edges[0]] * w + 1))
    model(*graph(torch.bfloat16, 8))
    assert [op for _, op, reason in report.left if "float32" in reason] == ["index"]


def by_rows(table, index):
    return F.embedding(index, table, padding_idx=1).sin() + table[index - 3]


def test_the_gradients_of_lookups_are_kernels():
    with Ops() as ops:
        check(by_rows, *leaves((8, 16)), torch.randint(8, (4, 6), device=DEVICE), backward=None)
    assert ops.names.count("embedding_dense_backward") == 1  # the plain function's


class Quantised(torch.autograd.Function):
    """As torchao's float8 linear, which scales in both passes."""

    @staticmethod
    def forward(context, x):
        return (x * (448 / x.abs().max())).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)

    @staticmethod
    def backward(context, grad):
        if grad.isnan().any():
            raise ValueError("no gradient")
        return (grad * (2 / grad.abs().max())).clamp(-1, 1)


def test_an_autograd_function_fuses_both_ways():
    plain, (x,) = Calls(lambda x: Quantised.apply(x.sin()) + 1), leaves((8, 16), dtype=torch.float)
    report = assert_trains_alike(plain, x)
    assert report.kernel_calls["max"] == report.kernel_calls["clamp"] == 2
    tritonops.fuse_model(plain)
    with pytest.raises(ValueError, match="no gradient"):
        plain(x).backward(torch.full_like(x, torch.nan))
    with launches(0):  # so the error has closed the scope
        x.detach().sin().cos().sum().item()


def test_a_reentrant_checkpoint_draws_the_same_again():
    def block(x):
        return F.dropout(inner(x.sin() * 2), 0.5)

    inner = Calls(lambda x: F.dropout(x.exp(), 0.5))
    model = Calls(lambda x: checkpoint(block, x, use_reentrant=True))
    model.inner, (x,) = inner, leaves((256,))
    tritonops.fuse_model(model)
    with launches():
        (result := model(x)).sum().backward()
    torch.testing.assert_close(x.grad, result.detach() * 2 * x.detach().cos())


def test_a_gradient_penalty():
    class Critic(Residual):
        def forward(self, x, skip):
            (slope,) = torch.autograd.grad(super().forward(x, skip).sum(), x, create_graph=True)
            return (slope.flatten(1).norm(dim=1) - 1).square() + self.conv.bias.sum()

    plain = Critic(nn.GroupNorm(2, 8)).to(DEVICE, torch.float64)
    plain.norm.bias.requires_grad_(False)
    x, skip = images(2, FIRST)
    assert "square" in assert_trains_alike(plain, x, skip.detach()).kernel_calls


class Lit(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, device=DEVICE)

    def training_step(self, batch, number):
        return F.mse_loss(F.gelu(self.layer(batch)), batch)


def test_a_training_step_fuses_with_its_loss():
    model, x = Lit(), rand(4, 8)
    expected, report = model.training_step(x, 0), tritonops.fuse_model(model)
    for each in (model, pickle.loads(pickle.dumps(model))):
        with launches(1):
            torch.testing.assert_close(each.training_step(x, 0), expected)
    report.undo()
    assert "mse_loss" in report.kernel_calls and "training_step" not in vars(model)


@pytest.mark.slow
def test_lightnings_trainer():
    lightning = pytest.importorskip("lightning")

    class Module(Lit, lightning.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    plain, batches = Module(), [*rand(3, 4, 8)]
    report = tritonops.fuse_model(model := copy.deepcopy(plain))
    for each in (model, plain):
        lightning.Trainer(max_epochs=1, devices=1, barebones=True).fit(each, iter(batches))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert report.kernel_calls["mse_loss"] == 3


@pytest.mark.slow
@pytest.mark.simulator
def test_torchaos_float8_linear():
    float8 = pytest.importorskip("torchao.float8")
    plain = nn.Sequential(nn.ReLU(), nn.Linear(32, 16, bias=False))
    float8.convert_to_float8_training(plain, config=float8.Float8LinearConfig(emulate=True))
    report = assert_trains_alike(plain, *leaves((16, 32), dtype=torch.float32))
    assert report.kernel_calls["max"] == 6 and "relu" in report.kernel_calls


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generalized", "distance", "complete"])
def test_torchvisions_box_losses(name):
    loss = getattr(pytest.importorskip("torchvision.ops"), f"{name}_box_iou_loss")
    boxes = [rand(20, 2, 2).abs().cumsum(1).view(20, 4).requires_grad_() for _ in range(2)]
    report = assert_trains_alike(Calls(lambda a, b: loss(a, b, "sum")), *boxes)
    assert report.kernel_calls.total() > 3 * report.fallbacks.total()


@pytest.mark.slow
@pytest.mark.parametrize("name", vision_families.names())
def test_timms_architectures(name):
    found = models.outcome_or_skip(vision_families, name)
    assert not found["differing"] and found["launches"]


def test_a_gaussian_processes_matrix_is_one_pass():
    x, length, noise = leaves((40,), (), ())
    expected = covariance.__wrapped__(x, length, noise)
    with launches(1):
        torch.testing.assert_close(covariance(x, length, noise), expected)


def test_normal_draws_and_even_steps():
    @fuse
    def noisy(x):
        return x * torch.randn_like(x), x * torch.linspace(-1, 2, len(x), device=x.device)

    (x,) = leaves((20_000,), dtype=torch.float32)
    with launches(1):
        noise, steps = noisy(x)
    (draws,) = torch.autograd.grad(noise.sum(), x)
    torch.testing.assert_close((noise, steps), (x * draws, x * torch.linspace(-1, 2, len(x)).to(x)))
    moments = torch.stack([draws.pow(n).mean() for n in (1, 2, 3, 4)]).cpu()
    torch.testing.assert_close(moments, torch.tensor([0.0, 1, 0, 3]), atol=0.1, rtol=0.03)


def test_the_report_puts_the_costliest_first():
    first = Calls(lambda x: x[:1].sort()[0].expand(64, 8))
    model = nn.Sequential(first, nn.LazyLinear(8, device=DEVICE), nn.ReLU(inplace=True))
    report = tritonops.fuse_model(model)
    model(rand(64, 8))
    assert str(report).splitlines()[1:4] == [
        "  2 (ReLU): relu_: it is alone, and one pass in PyTorch too (4,096 bytes)",
        "  uniform_ x 2: it must give PyTorch's own random numbers (576 bytes)",
        "  0 (Calls): sort: no kernel of ours does that (128 bytes)",
    ]
