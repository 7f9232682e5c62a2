"""Whatever reduces each row of a head's logits does so by chunks, wherever it is written."""

import copy
import gc
import itertools
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests.fusion.test_whole_gradients import asked_with_the_inputs, hooked, retained, twice
from tests.support import DEVICE, Ops, is_lazy, launches
from tritonops.fusion.chunks import executor

SPARED = "linear, with no logits stored"
CLASSES, WIDTH, ROWS = 11, 6, (2, 8)
MATMUL = math.prod(ROWS) * CLASSES * WIDTH


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(executor, "CHUNK_ROWS", 8), monkeypatch.setattr(executor, "CHUNK_BYTES", 1)


class Model(nn.Module):
    def __init__(self, seed=0, classes=CLASSES, width=WIDTH):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(classes, width), nn.Linear(width, classes)
        self.head.weight = self.embed.weight
        self.to(DEVICE, torch.float64)

    def forward(self, tokens, then=lambda logits: logits):
        return then(self.head(self.embed(tokens)))


generator = torch.Generator().manual_seed(0)
X, Y = (torch.randint(CLASSES, ROWS, generator=generator).to(DEVICE) for _ in range(2))
WEIGHTS = torch.rand(ROWS, generator=generator, dtype=torch.float64).to(DEVICE)
STORED = torch.randn(*ROWS, CLASSES, generator=generator, dtype=torch.float64).to(DEVICE)


def cross_entropy(logits, target=Y, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), target.reshape(-1), **options)


def picked(logits):
    return logits[:, :-1].log_softmax(-1).gather(-1, Y[:, 1:, None]).squeeze(-1)


def with_accuracy(logits):
    loss = cross_entropy(logits, label_smoothing=0.1)
    return loss, (logits.argmax(-1) == Y).double().mean()


def accuracy_without_gradients(logits):
    with torch.no_grad():
        right = logits[:, :-1].contiguous().max(2).indices == Y[:, 1:]
    return cross_entropy(logits[:, :-1], Y[:, 1:]), right


def entropy_by_hand(logits):
    logs = logits - logits.logsumexp(-1, keepdim=True)
    return -(logs.exp() * logs).sum(-1)


def norm_that_is_held(logits):
    norm = logits.logsumexp(-1, keepdim=True)
    return norm, (logits - norm).exp().square().sum(2)


USES = {
    "mean": cross_entropy,
    "weights": lambda z: (cross_entropy(z, reduction="none") * WEIGHTS.flatten()).sum(),
    "classes second": lambda z: F.cross_entropy(z.transpose(1, 2), Y, ignore_index=3),
    "soft targets": lambda z: F.cross_entropy(z.view(-1, CLASSES), STORED.flatten(0, 1).abs()),
    "nll_loss": lambda z: F.nll_loss(
        z.flatten(0, 1).log_softmax(1), Y.flatten(), STORED[0, 0].abs()
    ),
    "z-loss": lambda z: cross_entropy(z) + 1e-2 * z.logsumexp(-1).square().mean(),
    "chosen tokens": picked,
    "tempered and masked": lambda z: picked(z / 0.7 + WEIGHTS[..., None] * STORED[:1, :1]),
    "a stored teacher": lambda z: F.kl_div(
        z.log_softmax(-1), STORED.softmax(-1), reduction="batchmean"
    ),
    "squares": lambda z: F.mse_loss(z, STORED) + z.square().mean() + z.abs().sum((1, 2)),
    "some classes": lambda z: z[..., :9].softmax(-1).std(-1),
    "masked rows": lambda z: cross_entropy((z * WEIGHTS[..., None])[Y > 3], X[Y > 3]),
    "one position": lambda z: cross_entropy(z[:, -1], Y[:, 0], reduction="sum"),
}
USES |= {f.__name__: f for f in (with_accuracy, accuracy_without_gradients)}
USES |= {f.__name__: f for f in (entropy_by_hand, norm_that_is_held)}


def outcome(results, *models):
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(x.sin().sum() for x in results if x.requires_grad)
    return results, torch.autograd.grad(loss, [p for m in models for p in m.parameters()])


def assert_spared(report, count=1):
    heads = {key: n for key, n in (report.fused + report.left).items() if "linear" in key[1]}
    assert sum(heads.values()) == count and {key[1] for key in heads} == {SPARED}, str(report)


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.sweep(every=3, always=["with_accuracy"])
def test_a_use_of_the_logits(name, place):
    report, use = tritonops.fuse_model(model := Model()), USES[name]
    with launches():
        found = outcome(model(X, use) if place == "inside" else use(model(X)), model)
    torch.testing.assert_close(found, outcome((plain := Model())(X, use), plain))
    assert_spared(report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    report = tritonops.fuse_model(model := Model())
    with mode(), launches():
        logits = model(X)
        torch.testing.assert_close(with_accuracy(logits), Model()(X, with_accuracy))
    assert is_lazy(logits)
    assert_spared(report)


@pytest.mark.parametrize("name, count", [("with_accuracy", 3), ("z-loss", 4)])
def test_several_uses_share_a_pass(name, count):
    tritonops.fuse_model(model := Model())
    with Ops() as ops:
        outcome(USES[name](model(X)), model)
    assert ops.products / MATMUL == count


@pytest.mark.parametrize("reduction, count", [("mean", 3), ("none", 4)])
def test_ignored_rows_cost_no_matmul(reduction, count):
    def use(logits):
        target = Y.masked_fill(torch.arange(8, device=DEVICE) % 2 > 0, -100)
        return cross_entropy(logits, target, reduction=reduction)

    tritonops.fuse_model(model := Model())
    with Ops() as ops:
        found = outcome(model(X, use), model)
    torch.testing.assert_close(found, outcome((plain := Model())(X, use), plain))
    assert ops.products / MATMUL == count / 2


def distilled(student, teacher):
    logits = student(X)
    with torch.no_grad():
        wanted = (teacher(X)[:, 1:] / 2).softmax(-1)
    gap = F.kl_div((logits[:, :-1] / 2).log_softmax(-1), wanted, reduction="none")
    return (gap.sum(-1) * WEIGHTS[:, 1:]).sum()


def test_a_teacher_that_changes_before_backward():
    def trained(student, teacher):
        (loss := distilled(student, teacher)).item()
        nn.init.zeros_(teacher.head.weight)
        return outcome(loss, student)

    pair = Model(), Model(1, width=4)
    plain, reports = copy.deepcopy(pair), [*map(tritonops.fuse_model, pair)]
    with launches():
        torch.testing.assert_close(trained(*pair), trained(*plain))
    assert_spared(reports[0]), assert_spared(reports[1])


@pytest.mark.parametrize(
    "look, place", [*itertools.product([asked_with_the_inputs, retained, hooked, twice], range(3))]
)
@pytest.mark.sweep(every=4)
def test_all_that_is_held_has_its_whole_gradient(look, place):
    def looked_at(model):
        logits = model(X)
        logs = (logits * 2).log_softmax(-1)
        norm = logits.logsumexp(-1, keepdim=True)
        loss = cross_entropy(logs) + (logits - norm).exp().square().sum() + norm.sum()
        loss.item()
        return look(loss, (logits, logs, norm)[place], [*model.parameters()])

    tritonops.fuse_model(model := Model())
    with launches():
        torch.testing.assert_close(looked_at(model), looked_at(Model()))


REASONS = {
    "topk read them": lambda z: z.topk(2).values,
    "they were read": lambda z: z.sum() * bool(z.data_ptr()),
    "softmax does not take them row by row": lambda z: z.softmax(0).sum(-1),
    "something watches their gradient": lambda z: (z.register_hook(torch.neg), z.sum(-1))[1],
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_report_names_what_stored_the_logits(reason):
    report = tritonops.fuse_model(model := Model())
    found = outcome(model(X, REASONS[reason]), model)
    torch.testing.assert_close(found, outcome((plain := Model())(X, REASONS[reason]), plain))
    assert report.left["head", "linear", f"its logits were stored, since {reason}"] == 1
    assert SPARED not in str(report)


def test_the_report_changes_when_logits_are_read_after_all():
    report = tritonops.fuse_model(model := Model())
    logits, _ = model(X, lambda logits: (logits, cross_entropy(logits)))
    assert_spared(report)
    before = report.bytes_saved
    logits.tolist()
    assert SPARED not in str(report) and before - report.bytes_saved == logits.nbytes


@pytest.mark.parametrize("then", ["forward", "write"])
def test_a_loss_that_is_never_read_does_not_keep_the_heads_input(then):
    tritonops.fuse_model(model := Model())
    inputs = []
    model.embed.register_forward_hook(
        lambda *args: inputs.append(weakref.ref(args[2].untyped_storage()))
    )
    with torch.no_grad():
        loss = cross_entropy(model(X))
        assert is_lazy(loss)
        model(X) if then == "forward" else model.head.weight.zero_()
    gc.collect()
    assert not is_lazy(loss) and inputs[0]() is None
    torch.testing.assert_close(loss, Model()(X, cross_entropy))


def test_logits_that_are_less_than_their_weight_are_made_before_it_changes():
    tritonops.fuse_model(model := Model(classes=512, width=32))
    few, many = model(X), model(X.repeat(4, 1))
    nn.init.zeros_(model.head.weight)
    assert not is_lazy(few) and is_lazy(many)
    torch.testing.assert_close((few, many[:2]), (Model(classes=512, width=32)(X),) * 2)


def test_logits_outlive_a_dispatch_mode():
    tritonops.fuse_model(model := Model())
    with Ops():
        logits = model(X)
    torch.testing.assert_close(logits, Model()(X))


def test_an_ordinary_loop_never_copies_the_heads_weight():
    tritonops.fuse_model(model := Model())
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with Ops() as ops:
        for _ in range(2):
            first = cross_entropy(model(X))
            (first + model(X, cross_entropy)).backward()
            ops.names.clear(), optimiser.step()
            assert "clone" not in ops.names
        ops.names.clear()
        _ = model(X, cross_entropy), model(X, cross_entropy)
    assert ops.names.count("clone") == 2  # of the bias's gradient


@pytest.mark.parametrize("holds_logits", [False, True])
@pytest.mark.parametrize("use", ["detached", "in a sum that is not used"])
def test_a_head_that_no_gradient_reaches_gets_none(use, holds_logits):
    student, teacher = Model(), Model(seed=1)
    reports = [tritonops.fuse_model(model) for model in (student, teacher)]
    with launches():
        logits = student(X), teacher(X)
        loss = (logits[0].log_softmax(-1) * logits[1].detach().softmax(-1)).sum()
        unused = logits[1].logsumexp(-1).sum() if use != "detached" else None
        logits = logits if holds_logits else None
        loss.backward()
    assert all(p.grad is None for p in teacher.parameters()), unused
    assert all(p.grad is not None for p in student.parameters())
    for report in reports:
        assert_spared(report)


@pytest.mark.parametrize(
    "use", [lambda z: z[..., 3].mean(), lambda z: (z[:, -1, 3] - z[:, -1, 5]).sum()]
)
def test_the_logits_of_one_class(use):
    report = tritonops.fuse_model(model := Model())
    torch.testing.assert_close(
        outcome(use(model(X)), model), outcome(use((plain := Model())(X)), plain)
    )
    assert "select does not take them row by row" in str(report)
