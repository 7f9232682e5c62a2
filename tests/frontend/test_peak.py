"""`report.measuring_peak()`. Sizes are multiples of 512 bytes, to which CUDA's allocator rounds."""

import contextlib
import gc
import weakref
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint

import tritonops
from perf.memory import peak_bytes
from tests import models
from tests.support import DEVICE, Calls, Ops, assert_same, is_lazy, launches, rand

ROWS, WIDTH, WIDE = 256, 16, 128
NARROW_BYTES, WIDE_BYTES, WEIGHT_BYTES = 4 * ROWS * WIDTH, 4 * ROWS * WIDE, 4 * WIDTH * WIDE
UP, ACT, DOWN = (f"layers.*.mlp.{name}" for name in ("up", "act", "down"))
OTHER = "other memory from before"


class Layer(nn.Module):
    def __init__(self, name, wide):
        super().__init__()
        up, down = nn.Linear(WIDTH, wide, bias=False), nn.Linear(wide, WIDTH, bias=False)
        self.add_module(name, nn.Sequential(OrderedDict(up=up, act=nn.Tanh(), down=down)))

    def forward(self, x):
        return next(self.children())(x)


class Stack(nn.Module):
    def __init__(self, depth=3, reentrant=None, name="mlp", wide=WIDE):
        super().__init__()
        self.layers = nn.ModuleList(Layer(name, wide) for _ in range(depth))
        self.reentrant = reentrant

    def forward(self, x):
        for layer in self.layers:
            if self.reentrant is None:
                x = layer(x)
            else:
                x = checkpoint(layer, x, use_reentrant=self.reentrant, preserve_rng_state=False)
        return x


def stack(rows=ROWS, **options):
    """With nothing fused, so that the sizes are those of eager PyTorch."""
    model, x = Stack(**options).to(DEVICE), rand(rows, WIDTH, requires_grad=True)
    report, gradient = tritonops.fuse_model(model, exclude=Stack), rand(rows, WIDTH)
    return model, report, lambda: model(x).backward(gradient)


def without_other_memory():
    """On a GPU, cuBLAS's workspaces take 65 MiB, beside which these models need no advice."""
    return mock.patch.object(torch.cuda, "memory_allocated", return_value=0)


@pytest.fixture(autouse=True, scope="module")
def workspaces():
    """cuBLAS allocates them at its first call on each thread, which must not be one we measure."""
    nn.Linear(WIDTH, WIDTH, device=DEVICE)(rand(ROWS, WIDTH)).sum().backward()


def measure(report, step, **options):
    gc.collect()
    with without_other_memory(), report.measuring_peak(**options):
        step()
    return report.peak


def of_kind(peak, kind):
    return {module: size for (module, x), size in peak.alive.items() if x == kind}


def advises(peak, words):
    return any(words in line for line in peak.advice)


def run_out_of_memory(*_):
    torch.empty(2**50, device=DEVICE)


def installed():
    hooks = modules._global_forward_pre_hooks, modules._global_forward_hooks
    hooks += optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    return [len(each) for each in hooks], torch.autograd._profiler_enabled()


def test_what_is_alive_in_backward():
    _, report, step = stack()
    peak = measure(report, step)
    # The last tanh has the gradient of its result, and has made that of its input.
    assert (peak.phase, peak.module, peak.is_out_of_memory) == ("backward", ACT, False)
    assert of_kind(peak, "temporaries") == {DOWN: WIDE_BYTES, ACT: WIDE_BYTES}
    assert of_kind(peak, "weights") == {UP: 3 * WEIGHT_BYTES, DOWN: 3 * WEIGHT_BYTES}
    assert of_kind(peak, "gradients") == {DOWN: WEIGHT_BYTES}
    # Two layers saved the result of the layer before, and the caller holds the last result.
    saved = {ACT: 3 * WIDE_BYTES, UP: 2 * NARROW_BYTES, DOWN: NARROW_BYTES}
    assert of_kind(peak, "activations") == saved
    assert peak.bytes_before == 6 * WEIGHT_BYTES + peak.by_kind[OTHER]
    assert advises(peak, "Turn on gradient checkpointing")
    assert not any(advises(peak, words) for words in ("Offload", "LoRA", "8-bit", "logits"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_and_its_backward_pass_belong_to_their_modules(reentrant):
    _, report, step = stack(reentrant=reentrant)
    peak = measure(report, step)
    assert (peak.phase, peak.module) == ("backward", ACT)
    assert of_kind(peak, "recomputed activations")[ACT] == WIDE_BYTES
    assert of_kind(peak, "temporaries").items() >= {(DOWN, WIDE_BYTES), (ACT, WIDE_BYTES)}
    # A reentrant checkpoint holds its result's gradient throughout, so it peaks a layer later.
    assert of_kind(peak, "activations") == {DOWN: (2 if reentrant else 3) * NARROW_BYTES}
    assert advises(peak, 'chunk="mlp"')
    assert not advises(peak, "checkpoint")


def test_a_peak_in_a_recomputation():
    model, report, step = stack(reentrant=False)
    calls = []

    def allocate_in_the_second_call(*_):
        torch.empty(2**20 * len(calls), device=DEVICE)
        calls.append(None)

    model.layers[1].mlp.act.register_forward_pre_hook(allocate_in_the_second_call)
    peak = measure(report, step)
    assert (peak.phase, peak.module) == ("backward's recomputation", ACT)


def test_chunks_are_advised_only_for_an_mlp():
    _, report, step = stack(reentrant=False, name="attention")
    assert not measure(report, step).advice


@pytest.mark.parametrize("reentrant", [False, True])
def test_many_checkpoints_hold_their_inputs(reentrant):
    _, report, step = stack(depth=12, reentrant=reentrant, wide=WIDTH)
    peak = measure(report, step)
    size = (11 if reentrant else 12) * NARROW_BYTES
    assert advises(peak, f"The checkpoints' inputs take {size:,} bytes. Offload")
    assert not advises(peak, "Turn on")


def test_inference_needs_no_checkpoints():
    model, x = Stack(depth=1).to(DEVICE), rand(ROWS, WIDTH)
    report, kept = tritonops.fuse_model(model, exclude=Stack), []
    with torch.no_grad():
        peak = measure(report, lambda: kept.extend(model(x) for _ in range(16)))
    assert (peak.phase, peak.module) == ("forward", ACT)
    assert of_kind(peak, "temporaries") == {UP: WIDE_BYTES, ACT: WIDE_BYTES}
    assert of_kind(peak, "activations") == {DOWN: 15 * NARROW_BYTES}
    assert not advises(peak, "checkpoint")


@pytest.mark.parametrize("is_first_step", [True, False])
def test_a_peak_in_the_optimisers_step(is_first_step):
    model, report, backward = stack(rows=8)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

    def step():
        backward()
        optimizer.step()
        optimizer.zero_grad()

    if not is_first_step:
        step()
    peak = measure(report, step)
    counts = 3 * 4 if DEVICE == "cpu" else 0  # of steps, which Adam keeps on the host
    assert (peak.phase, peak.module) == ("the optimiser's step", "")
    assert of_kind(peak, "gradients") == {UP: 3 * WEIGHT_BYTES, DOWN: 3 * WEIGHT_BYTES}
    assert of_kind(peak, "optimiser state") == dict.fromkeys([UP, DOWN], 6 * WEIGHT_BYTES + counts)
    assert 0 <= peak.alive["", "temporaries"] - 6 * WEIGHT_BYTES < 512  # square roots, and scalars
    lora, eight_bit, fused = peak.advice
    assert ("LoRA" in lora, "8-bit" in eight_bit, "fused=True" in fused) == (True, True, True)


def test_an_8_bit_optimiser_that_does_not_step():
    model, report, step = stack(rows=8)
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        optimizer.state[weight] = {n: torch.zeros_like(weight, dtype=torch.uint8) for n in range(4)}
    peak = measure(report, step, optimizer=optimizer)
    assert peak.by_kind["optimiser state"] == 6 * WEIGHT_BYTES
    assert not advises(peak, "8-bit")


def test_memory_from_before_that_is_freed_in_the_block():
    _model, report, _ = stack()
    with report.measuring_peak():  # the CPU reports a free only if it profiled the allocation
        held = [torch.empty(2**18, device=DEVICE)]
    with report.measuring_peak():
        torch.empty(2**10, device=DEVICE)
        held.clear()
        torch.empty(2**19, device=DEVICE)
    assert report.peak.bytes_before >= 6 * WEIGHT_BYTES + 2**20
    assert report.peak.bytes == report.peak.bytes_before - 2**20 + 2**21


def test_a_language_model_runs_as_it_does_unmeasured():
    model, loss_of = models.llama(torch.float32)
    report = tritonops.fuse_model(model)

    def run(context):
        fused, left = report.fused, report.left
        with context, launches() as launched:
            gradients = torch.autograd.grad(loss_of(model), list(model.parameters()))
        return gradients, (report.fused - fused, report.left - left, len(launched))

    expected, counts = run(contextlib.nullcontext())
    found, measured_counts = run(report.measuring_peak())
    assert measured_counts == counts
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)

    tokens = torch.randint(96, (8, 32)).to(DEVICE)

    def step():
        model(tokens, labels=tokens).loss.backward()
        model.zero_grad()

    step()
    peak = measure(report, step)
    assert peak.bytes == peak.bytes_before + peak_bytes(step)
    # Each MLP saves its gate and up projections, though the first runs only in the next attention.
    saved = of_kind(peak, "activations")
    assert saved["model.layers.*.mlp.down_proj"] == 2 * 2 * (8 * 32 * 64 * 4)


def test_a_dispatch_mode_sees_no_further_call():
    _, report, step = stack()
    step()
    with Ops() as expected:
        step()
    with report.measuring_peak(), Ops() as found:
        step()
    assert found.names == expected.names


def head():
    model = nn.Sequential(OrderedDict(embed=nn.Embedding(WIDE, WIDTH), head=nn.Linear(WIDTH, WIDE)))
    return model.to(DEVICE), tritonops.fuse_model(model), torch.arange(ROWS).to(DEVICE) % WIDE


def test_logits_stay_lazy_and_their_weight_is_not_copied():
    model, report, tokens = head()
    with report.measuring_peak():
        logits = model(tokens)
    assert is_lazy(logits)
    assert report.peak.bytes == report.peak.bytes_before + NARROW_BYTES


def test_stored_logits_are_named_only_if_this_block_stored_them():
    model, report, tokens = head()
    peak = measure(report, lambda: model(tokens).topk(2).values.sum().backward())
    assert advises(peak, "head: its logits were stored, since ")
    peak = measure(report, lambda: model(tokens).logsumexp(-1).sum().backward())
    assert not advises(peak, "logits")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_out_of_memory_in_forward(reentrant):
    model, report, step = stack(reentrant=reentrant)
    model.layers[2].mlp.act.register_forward_pre_hook(run_out_of_memory)
    before = installed()
    with pytest.raises(RuntimeError, match="allocate"), report.measuring_peak():
        torch.empty(2**22, device=DEVICE)  # an earlier peak, which did fit
        step()
    peak = report.peak
    assert installed() == before
    assert (peak.phase, peak.module, peak.is_out_of_memory) == ("forward", ACT, True)
    if reentrant is None:
        saved = {ACT: 2 * WIDE_BYTES, DOWN: 2 * NARROW_BYTES, UP: WIDE_BYTES}
        assert of_kind(peak, "activations") == saved
    else:
        assert of_kind(peak, "activations") == {DOWN: 2 * NARROW_BYTES}
        assert of_kind(peak, "temporaries") == {UP: WIDE_BYTES}
    assert f"out of memory at {peak.bytes:,} bytes" in str(report)


def test_out_of_memory_in_backward():
    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(run_out_of_memory)

    def fail(x):
        y = Fails.apply(x)
        y.register_hook(torch.clone)  # which hides the node's number from the engine's range
        return y

    model, report, step = stack()
    model.layers[1].mlp.act.forward = fail
    with pytest.raises(RuntimeError, match="allocate"), report.measuring_peak():
        step()
    assert (report.peak.phase, report.peak.module) == ("backward", ACT)
    assert of_kind(report.peak, "gradients") == {UP: WEIGHT_BYTES, DOWN: 2 * WEIGHT_BYTES}


def test_a_failed_allocation_that_was_handled_is_not_the_peak():
    _, report, step = stack()
    with report.measuring_peak():
        with contextlib.suppress(RuntimeError):
            run_out_of_memory()
        step()
    assert (report.peak.phase, report.peak.is_out_of_memory) == ("backward", False)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_leaves_nothing_installed(error):
    def fail(x):
        raise error

    model, before = Calls(fail), installed()
    report = tritonops.fuse_model(model)
    with pytest.raises(error), report.measuring_peak(device=DEVICE):
        model(torch.empty(128, device=DEVICE))
    assert installed() == before
    assert report.peak.bytes == report.peak.bytes_before + 512


def test_it_keeps_nothing_alive():
    model, report, step = stack()
    measure(report, step)
    reference = weakref.ref(model)
    del model, step
    assert reference() is None
    with pytest.raises(ReferenceError, match="has been freed"), report.measuring_peak():
        pass


@pytest.mark.gpu
def test_on_a_gpu_memory_that_is_not_the_models_counts_too():
    _, report, step = stack()
    gc.collect()
    allocated = torch.cuda.memory_allocated()
    with report.measuring_peak():
        step()
    assert report.peak.bytes_before == allocated
    assert report.peak.by_kind[OTHER] == allocated - 6 * WEIGHT_BYTES > 0


def test_a_lazy_module():
    model, x = nn.LazyLinear(WIDE, bias=False, device=DEVICE), rand(ROWS, WIDTH)
    peak = measure(tritonops.fuse_model(model), lambda: model(x))
    assert of_kind(peak, "weights") == {"the model": WEIGHT_BYTES}


def test_the_printed_report():
    _, report, step = stack()
    assert report.peak is None
    assert "peak" not in str(report)
    peak = measure(report, step)
    lines = str(report).splitlines()
    start = lines.index(f"peak: {peak.bytes:,} bytes on {peak.device}, during backward, in {ACT}")
    assert lines[start + 1].startswith("  activations: 442,368 bytes (")
    assert lines[start + 2 : start + 5] == [
        f"    {ACT}: 393,216",
        f"    {UP}: 32,768",
        f"    {DOWN}: 16,384",
    ]
    assert lines[-3:] == ["to lower it:", *(f"  {line}" for line in peak.advice)]


def test_misuse():
    def profiled(step):
        with torch.autograd.profiler.profile(use_kineto=True):
            step()

    _, report, step = stack()
    before = installed()
    with tritonops.fusing() as other, pytest.raises(TypeError, match="only the report of fuse_m"):
        other.measuring_peak()
    with pytest.raises(TypeError, match="must be an Optimizer, got list"):
        measure(report, step, optimizer=[])
    for outer in (report.measuring_peak(), torch.autograd.profiler.profile()):
        with outer, pytest.raises(RuntimeError, match="running already"):
            measure(report, step)
    with pytest.raises(RuntimeError, match=r"[Pp]rofiler"):
        measure(report, lambda: profiled(step))
    assert installed() == before
    assert measure(report, step).phase == "backward"
