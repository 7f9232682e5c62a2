"""A checkpoint's gradients are the plain model's, however its two runs differ in what fuses."""

import contextlib
import functools
import gc
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import (
    CheckpointError,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import tritonops
from tests import models
from tests.capture.test_thread_states import Logs
from tests.support import DEVICE, Calls, Ops, assert_as_exact_as, is_lazy, launches, leaves, rand
from tritonops.compat.checkpoint import saving_hooks

aten = torch.ops.aten


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


def offloaded(function, *args):
    with torch.autograd.graph.save_on_cpu():
        return checkpoint(function, *args, use_reentrant=False)


plainly = functools.partial(checkpoint, use_reentrant=False)
KINDS = {
    "by position": plainly,
    "to the end": functools.partial(plainly, early_stop=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "saving matmuls": selective([aten.addmm.default, aten.mm.default]),
    "saving what we fuse": selective(
        [aten.addmm.default, aten.gelu.default, aten.view.default, aten.t.default]
    ),
    "offloaded": offloaded,
    "nested": lambda function, x: plainly(lambda x: plainly(function, x.sin()).cos(), x),
}


class Block(nn.Module):
    """Its regions save what eager does not: an input of a sum, and a row's statistics."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)
        self.watched, self.drop = nn.GELU(), nn.Dropout(0.25)

    def forward(self, x):
        h = x + self.down(self.watched(self.up(self.norm(x * 2 + 1))))
        return self.drop(h.sin() * 2).relu_() * h.tanh()


def mlp():
    layers = nn.Linear(8, 32, bias=False), nn.GELU(), nn.Linear(32, 8, bias=False)
    model = nn.Sequential(*layers)
    vars(model)["watched"] = layers[1]
    return model


@contextlib.contextmanager
def hooked(module, hook):
    with module.register_forward_hook(lambda _, inputs, output: (hook(output), None)[1]):
        yield


@contextlib.contextmanager
def a_mode_inside(model, kept):
    mode = Logs()
    with (
        model.watched.register_forward_pre_hook(lambda *_: (mode.__enter__(), None)[1]),
        model.watched.register_forward_hook(
            lambda *_: (mode.__exit__(None, None, None), None)[1], always_call=True
        ),
    ):
        yield


def keeping(read):
    return lambda model, kept: hooked(model.watched, lambda x: kept.append(read(x)))


OBSERVERS = {
    "a hook that keeps": keeping(torch.Tensor.detach),
    "a hook that holds": keeping(lambda x: x),
    "a hook that logs": keeping(lambda x: x.detach().mean().item()),
    "a mode": lambda model, kept: Logs(),
    "a mode inside": a_mode_inside,
    "a pause": lambda model, kept: tritonops.paused(),
}


def gradients(make, kind, is_fused, in_forward=None, in_backward=None, rows=8, between=None):
    torch.manual_seed(0)
    model, (x,), kept = make().to(DEVICE, torch.float64), leaves((rows, 8)), []
    report = tritonops.fuse_model(model) if is_fused else None
    with in_forward(model, kept) if in_forward else contextlib.nullcontext():
        y = KINDS[kind](model, x)
    if between and is_fused:
        between(model, report)
    with in_backward(model, []) if in_backward else contextlib.nullcontext():
        (y * y).sum().backward()
    return y, kept, x.grad, [p.grad for p in model.parameters()]


def assert_as_plain(make, kind, **options):
    with launches(any_number=True) as seen:
        found = gradients(make, kind, True, **options)
    torch.testing.assert_close(found, gradients(make, kind, False, **options))
    return len(seen)


@pytest.mark.parametrize("kind", KINDS)
def test_both_runs_fuse(kind):
    torch.manual_seed(0)
    report, (x,) = tritonops.fuse_model(model := Block().to(DEVICE, torch.float64)), leaves((8, 8))
    with launches():
        y = KINDS[kind](model, x)
    before = report.fused["norm", "layer_norm"]
    with launches(), Ops() as ops:
        y.sum().backward()
    assert report.fused["norm", "layer_norm"] > before > 0
    assert not {"native_layer_norm_backward", "gelu_backward"} & {*ops.names}
    assert assert_as_plain(Block, kind)


@pytest.mark.parametrize("run", ["in_forward", "in_backward"])
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_observer_of_one_run(kind, observer, run):
    try:
        gradients(Block, kind, False, **{run: OBSERVERS[observer]})
    except RuntimeError as error:  # a selective checkpoint may refuse an op that is new to it
        assert "encountered during backward" in str(error)
        with pytest.raises(RuntimeError, match="encountered during backward"):
            gradients(Block, kind, True, **{run: OBSERVERS[observer]})
        return
    count = assert_as_plain(Block, kind, **{run: OBSERVERS[observer]})
    assert count or (run == "in_forward" and observer in ("a mode", "a pause"))


@pytest.mark.parametrize("rows", [5, 8])
@pytest.mark.parametrize("name", [*OBSERVERS, "FlopCounterMode"])
def test_an_mlp_whose_saved_tensors_could_be_mistaken_for_one_another(name, rows):
    observer = OBSERVERS.get(name, lambda model, kept: FlopCounterMode(display=False))
    assert_as_plain(mlp, "by position", in_forward=observer, rows=rows)
    assert assert_as_plain(mlp, "by position", in_backward=observer, rows=rows)


CHANGES = {
    "undone": lambda model, report: report.undo(),
    "fused again, in part": lambda model, report: tritonops.fuse_model(model, exclude="watched"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_fusing_before_backward(kind, change):
    assert assert_as_plain(Block, kind, between=CHANGES[change])


def test_a_model_is_plain_again_after_the_recomputation():
    report, (x,) = tritonops.fuse_model(model := mlp().to(DEVICE, torch.float64)), leaves((8, 8))
    y = plainly(model, x)
    report.undo()
    with launches():
        y.sum().backward()
    assert all("forward" not in vars(module) for module in model.modules())
    with launches(0):
        plainly(model, x).sum().backward()


@pytest.mark.parametrize("early", [[], [0], [1]])
@pytest.mark.parametrize("kind", ["by position", "saving what we fuse"])
def test_a_module_that_is_fused_only_after_forward(kind, early):
    def outcome(fuses):
        torch.manual_seed(0)
        parts, (x,) = [Block().to(DEVICE, torch.float64) for _ in range(3)], leaves((8, 8))
        [tritonops.fuse_model(parts[n]) for n in early if fuses]
        y = KINDS[kind](model := nn.Sequential(*parts), x)
        [tritonops.fuse_model(parts[n]) for n in range(2) if fuses and n not in early]
        return torch.autograd.grad(y.sum(), [x, *model.parameters()])

    with launches(any_number=not early):
        found = outcome(True)
    torch.testing.assert_close(found, outcome(False))


def test_a_block_that_fuses_only_in_the_recomputation():
    def forward(x):
        with next(blocks)():
            h = x.sin().cos()
        return inner(h.sort().values)

    blocks, (x,) = iter([contextlib.nullcontext, tritonops.fusing]), leaves((8,))
    tritonops.fuse_model(inner := Calls(lambda x: x.sin() * 2))
    with launches():
        found = torch.autograd.grad(plainly(forward, x).sum(), x)
    expected = torch.autograd.grad((x.sin().cos().sort().values.sin() * 2).sum(), x)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("run", ["in_forward", "in_backward"])
def test_offloading_inside_a_selective_checkpoint(run):
    class Offloads(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.watched = Block(), Block()

        def forward(self, x):
            with torch.autograd.graph.save_on_cpu():
                h = self.inner(x)
            return self.watched(h)

    count = assert_as_plain(Offloads, "saving what we fuse", **{run: OBSERVERS["a pause"]})
    assert count or run == "in_forward"  # after a paused forward pass, PyTorch has the gradients


@pytest.mark.parametrize("kind", ["by position", "to the end", "saving matmuls"])
@pytest.mark.parametrize(
    "write", [torch.Tensor.add_, lambda total, y: torch.add(y, total, out=total)]
)
def test_a_write_after_the_last_saved_tensor_is_repeated_only_as_in_eager(kind, write):
    def outcome(is_fused):
        def forward(x):
            before.add_(1)
            y = x.sin() * 2
            write(after, y.detach())
            return y

        torch.manual_seed(0)
        (x,), module = leaves((8,)), Calls(forward)
        before, after = torch.zeros_like(x), torch.zeros_like(x)
        is_fused and tritonops.fuse_model(module)
        KINDS[kind](module, x).sum().backward()
        return before, after, x.grad

    with launches():
        found = outcome(True)
    torch.testing.assert_close(found, outcome(False))


def test_a_gradient_inside_is_right_or_refused_by_name():
    def outcome(is_fused, reads_in_forward):
        def forward(x):
            h = x.sin() * 2
            h.data_ptr() if next(reads, False) else None
            return torch.autograd.grad((h.sin() * 2).sum(), x, create_graph=True)[0] * h

        module, reads = Calls(forward), iter([reads_in_forward])
        is_fused and tritonops.fuse_model(module)
        return torch.autograd.grad(plainly(module, x).sum(), x)

    (x,) = leaves((8,))
    with launches():
        torch.testing.assert_close(outcome(True, False), outcome(False, False))
    with pytest.raises(CheckpointError, match="Keep those the same in both runs") as raised:
        outcome(True, True)
    # When a checkpointed function raises, torch 2.11 leaves its hook in force until the frame is
    # freed. If another thread's collection frees it, this thread has the hook for good.
    traceback.clear_frames(raised.tb)
    assert saving_hooks() is None


def test_a_loss_that_only_forwards_hook_collects():
    """The recomputation drops that branch, and must make it all the same."""

    def outcome(wrap):
        def forward(x):
            branch = (x + 1).sin() * 3
            losses.extend([branch] if is_collecting else [])
            return (x * 2).cos()

        (x,), losses, is_collecting = leaves((8,)), [], True
        y = plainly(wrap(Calls(forward)), x)
        is_collecting = False
        return torch.autograd.grad(y.sum() + losses[0].sum(), x)

    torch.manual_seed(0)
    with launches():
        found = outcome(lambda module: (tritonops.fuse_model(module), module)[1])
    torch.manual_seed(0)
    torch.testing.assert_close(found, outcome(lambda module: module))


@pytest.mark.parametrize("observer", [None, "a hook that holds", "a hook that logs"])
def test_a_second_derivative_and_a_second_pass(observer):
    def outcome(is_fused):
        torch.manual_seed(0)
        model, (x,) = Block().to(DEVICE, torch.float64), leaves((8, 8))
        is_fused and tritonops.fuse_model(model)
        y = plainly(model, x)
        with OBSERVERS[observer](model, []) if observer else contextlib.nullcontext():
            (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            curvature = torch.autograd.grad(slope.square().sum(), x, retain_graph=True)
        return slope, curvature, torch.autograd.grad(y.sum(), x)

    with launches():
        found = outcome(True)
    torch.testing.assert_close(found, outcome(False))


@pytest.mark.parametrize("run", [0, 1])
@pytest.mark.parametrize("state", [tritonops.paused, lambda: FlopCounterMode(display=False)])
def test_a_fused_function_and_a_loss_by_chunks(state, run):
    def outcome(norm, loss):
        contexts = [contextlib.nullcontext(), contextlib.nullcontext()]
        contexts[run] = state()
        with contexts[0]:
            total = plainly(lambda x, w: loss(norm(x.sin(), w[0]), w, target).exp(), x, weight)
        with contexts[1]:
            return torch.autograd.grad(total, (x, weight))

    def norm(x, w):
        return (x + w) * (x * x).mean(-1, True).rsqrt()

    (x, weight), target = leaves((8, 8), (8, 8)), torch.arange(8, device=DEVICE)
    expected = outcome(norm, lambda x, w, target: F.cross_entropy(x @ w.T, target))
    with launches(any_number=state is tritonops.paused and run == 0):
        found = outcome(tritonops.fuse(norm), tritonops.fused.linear_cross_entropy)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", ["by position", "saving matmuls"])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_whole_llama_with_a_hook_in_forward(kind, is_autocast):
    def outcome(is_fused, is_autocast):
        torch.manual_seed(0)
        model, loss_of = models.llama(torch.float32)
        is_fused and tritonops.fuse_model(model)
        with (
            hooked(model.model.layers[0].post_attention_layernorm, torch.Tensor.data_ptr),
            torch.autocast(DEVICE, torch.bfloat16, enabled=is_autocast),
        ):
            loss = KINDS[kind](lambda _: loss_of(model), rand(1))
        return torch.autograd.grad(loss, [*model.parameters()])

    with launches():
        found = outcome(True, is_autocast)
    if is_autocast:
        assert_as_exact_as(found, outcome(False, True), outcome(False, False))
    else:
        torch.testing.assert_close(found, outcome(False, False))


def test_matmuls_are_recomputed_no_more_than_in_eager():
    def products(kind, is_fused):
        model, (x,) = mlp().to(DEVICE, torch.float64), leaves((8, 8))
        is_fused and tritonops.fuse_model(model)
        with Ops() as ops:
            KINDS[kind](model, x).sum().backward()
        return ops.products

    for kind in ("by position", "saving matmuls"):
        with launches():
            assert products(kind, True) == products(kind, False)
    assert products("saving matmuls", True) < products("by position", True)


def test_a_recomputation_that_eager_refuses_is_refused():
    def forward(x):
        runs.append(None)
        return x.sin().cos() if len(runs) == 1 else x * 2

    runs, (x,) = [], leaves((8,))
    tritonops.fuse_model(module := Calls(forward))
    with pytest.raises(CheckpointError), launches():
        plainly(module, x).sum().backward()


@pytest.mark.parametrize("observer", [None, "a hook that logs"])
def test_nothing_outlives_backward(observer):
    def step():
        (x,) = leaves((8, 8))
        y = plainly(model, h := x * 1)
        with OBSERVERS[observer](model, []) if observer else contextlib.nullcontext():
            y.sum().backward()
        return weakref.ref(h.untyped_storage())

    tritonops.fuse_model(model := Block().to(DEVICE, torch.float64))
    step(), gc.collect(), gc.disable()
    try:
        with launches():
            assert step()() is None
    finally:
        gc.enable()


class CheckpointsItself(torch.nn.Module):
    """As transformers' layers do."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, torch.nn.LayerNorm(8, device=DEVICE)

    def forward(self, x):
        return checkpoint(self.function, self.norm, x, use_reentrant=False)


def test_a_checkpoint_inside_a_forward_fuses_across_its_modules_in_both_runs():
    def layer(norm, x):
        return norm(x.sin() + x).cos()

    model, x = CheckpointsItself(layer), rand(4, 8, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), x)
    report = tritonops.fuse_model(model)
    with launches(1):
        y = model(x)
    with launches():
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
    assert not report.left


def test_an_error_in_a_checkpointed_function_closes_its_scope():
    def fails(norm, x):
        raise KeyError(norm(x.sin()).shape)

    model, x = CheckpointsItself(fails), rand(4, 8, requires_grad=True)
    tritonops.fuse_model(model)
    with pytest.raises(KeyError):
        model(x)
    assert not is_lazy(x.sin() * 2)
