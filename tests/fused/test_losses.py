"""The ready-made norms and losses, and losses over a linear layer."""

import dataclasses
import itertools
import math
import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import gradgradcheck
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritonops
from perf.hollow import Hollow
from perf.memory import peak_bytes
from tests.support import (
    DEVICE,
    Ops,
    assert_as_exact_as,
    assert_matches_eager,
    assert_same,
    launches,
    leaves,
    rand,
    widened,
)
from tritonops import fused, simulator
from tritonops.fusion.chunks.weight_sum import add_matmul

bf16, f64 = torch.bfloat16, torch.float64
ANY = {"forward": None, "backward": None}


def targets(*shape, classes=11):
    return torch.randint(classes, shape).to(DEVICE)


NORMS = {
    "rms_norm": lambda op, x, w: op(x, [4, 6], w, 0.1),
    "layer_norm": lambda op, x, w: op(x, (4, 6), w, w * 2),
    "group_norm": lambda op, x, w: op(x, 2, w[:, 0], eps=0.1),
    "softmax": lambda op, x, w: op(x * w, 1),
    "log_softmax": lambda op, x, w: op(x * w, dim=-1, dtype=f64),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.sweep(every=5)
def test_norms(name):
    ours, theirs = (lambda *args, m=m: NORMS[name](getattr(m, name), *args) for m in (fused, F))
    assert_matches_eager(ours, theirs, *leaves((3, 4, 6), (4, 6)), backward=None)


def test_add_rms_norm():
    def eager(x, residual, weight):
        return F.rms_norm(x + residual, [8], weight, 1e-6), x + residual

    assert_matches_eager(fused.add_rms_norm, eager, *leaves((3, 8), (3, 8), (8,)), backward=2)


@pytest.mark.parametrize(
    "reduction, weighted, smoothing, soft, shape",
    [
        *itertools.product(
            ["mean", "sum", "none"], *[[True, False]] * 3, [(5, 11), (11,), (2, 11, 3)]
        )
    ],
)
@pytest.mark.sweep(every=41)
def test_cross_entropy(reduction, weighted, smoothing, soft, shape):
    (x,), dim = leaves(shape), min(len(shape) - 1, 1)
    target = (
        rand(*shape, dtype=f64).softmax(dim) if soft else targets(*shape[:dim], *shape[dim + 1 :])
    )
    options = {"reduction": reduction, "label_smoothing": 0.2 * smoothing}
    options |= {"weight": rand(11, dtype=f64).abs() if weighted else None}
    options |= {} if soft or not dim else {"ignore_index": target.flatten()[0].item()}
    ours, theirs = (lambda x, m=m: m.cross_entropy(x, target, **options) for m in (fused, F))
    assert_matches_eager(ours, theirs, x, **ANY)


@pytest.mark.simulator
@pytest.mark.nvidia
def test_cross_entropy_reads_twice_writes_once_and_overwrites_nothing():
    (x,), target = leaves((4, 50257), dtype=bf16), targets(4, classes=50257)
    x.data[0, :20000], target[0] = -math.inf, 50256
    before = x.clone()
    with simulator.record() as recorded:
        (loss := fused.cross_entropy(x, target)).backward()
    assert sum(launch.dram_bytes for launch in recorded) <= 3.05 * x.nbytes
    for launch in (launch for launch in recorded if launch.dram_bytes > x.nbytes / 2):
        assert launch.bytes_per_request >= 384 and not launch.resources["STACK"]
    expected = F.cross_entropy(before.float(), target)
    assert_same(x, before), assert_same(loss, expected.bfloat16())
    assert_same(x.grad, *torch.autograd.grad(expected, before), exact=False)


def eager_loss(x, weight, target, /, linear_bias=None, softcap=None, **options):
    logits = F.linear(x, weight, linear_bias)
    logits = logits.float() if logits.itemsize < 4 else logits
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    flat = target.flatten(0, x.ndim - 2)
    losses = F.cross_entropy(logits.flatten(0, -2), flat, **options)
    return losses.view(x.shape[:-1]) if losses.ndim else losses


def chunked(x, weight, target, /, **options):
    """In chunks of 4 rows and fewer."""
    return fused.linear_cross_entropy(x, weight, target, chunk_bytes=44 * x.itemsize, **options)


OPTIONS = [
    {},
    {"reduction": "none", "softcap": 2.0},
    {"reduction": "sum", "label_smoothing": 0.1, "ignore_index": 3},
    {"weight": torch.arange(1.0, 12, dtype=f64, device=DEVICE), "label_smoothing": 0.3},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
@pytest.mark.sweep(every=3)
def test_linear_cross_entropy(options):
    x, weight, bias = leaves((6, 11), (11, 6), (11,))
    target = targets(11)  # as many rows as classes, which must not cut the class weights up
    ours, theirs = (
        lambda x, w, b, f=f: f(x.T, w, target, linear_bias=b, **options)
        for f in (chunked, eager_loss)
    )
    assert_matches_eager(ours, theirs, x, weight, bias, **ANY)


def test_a_second_backward_tied_weights_and_probabilities():
    (weight,), ids = leaves((11, 6)), targets(2, 4)
    for target in (ids, rand(2, 4, 11, dtype=f64).softmax(-1)):
        (expected,) = torch.autograd.grad(eager_loss(weight[ids], weight, target) * 3, weight)
        loss, grad = (
            chunked(weight[ids], weight, target),
            torch.tensor(3.0, dtype=f64, device=DEVICE),
        )
        for _ in range(2):
            with launches():
                torch.testing.assert_close(*torch.autograd.grad(loss, weight, grad, True), expected)
        assert grad == 3


def test_second_derivatives_and_checkpointing():
    (x, weight), target = leaves((8, 2), (11, 2)), targets(8)
    with launches():
        assert gradgradcheck(lambda *args: chunked(*args, target), (x, weight), fast_mode=True)
    for reentrant in (False, True):
        x.grad = None
        checkpoint(chunked, x, weight, target, use_reentrant=reentrant).backward()
        torch.testing.assert_close(x.grad, *torch.autograd.grad(eager_loss(x, weight, target), x))
    compiled = torch.compile(chunked, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, weight, target), eager_loss(x, weight, target))


@pytest.mark.parametrize(
    "reduction, trains, count",
    [("mean", "both", 3), ("mean", "input", 2), ("none", "both", 4), ("mean", "", 1)],
)
def test_matrix_products(reduction, trains, count):
    (x, weight), target = leaves((8, 6), (11, 6)), targets(8)
    products = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[1]}
    with (
        FlopCounterMode(display=False, custom_mapping=products) as flops,
        torch.set_grad_enabled(bool(trains)),
        launches(),
    ):
        loss = chunked(x, weight.requires_grad_(trains != "input"), target, reduction=reduction)
        loss.sum().backward() if trains else None
    assert flops.get_total_flops() == count * 2 * 8 * 6 * 11


@pytest.mark.parametrize("has_bias", [False, True])
def test_all_classes_but_the_last_few_are_in_matmuls_with_aligned_sizes(has_bias):
    """cuBLAS takes up to seven times as long over GPT-2's 50,257 classes as over 50,256."""
    inputs = leaves((16, 24), (43, 24), (43,), dtype=bf16)[: 2 + has_bias]
    target = 27 + torch.arange(16, device=DEVICE)  # of which three are among those last few

    def ours(x, weight, bias=None):
        return fused.linear_cross_entropy(x, weight, target, linear_bias=bias)

    def eager(*args):
        return F.cross_entropy(F.linear(*args), target)

    def gradients(loss_of, *args):
        return torch.autograd.grad(loss_of(*args), args)

    with launches(), Ops() as seen:
        found = gradients(ours, *inputs)
    logits = [(16, 24, 3), (16, 24, 40)]
    input_gradient = [(16, 3, 24), (16, 40, 24)]
    weight_gradient = [(3, 16, 24), (40, 16, 24)]
    assert seen.matmuls == logits + input_gradient + weight_gradient
    exact = gradients(eager, *map(widened, inputs))
    assert_as_exact_as(found, gradients(eager, *inputs), exact)


def test_no_target():
    x, weight = leaves((8, 6), (11, 6))
    for loss_of in (chunked, lambda x, w, t: fused.cross_entropy(x @ w.T, t)):
        with launches():
            loss = loss_of(x, weight, torch.full((8,), -100, device=DEVICE))
            assert loss.isnan() and not any(g.any() for g in torch.autograd.grad(loss, (x, weight)))


@pytest.mark.parametrize("kind", ["bfloat16", "autocast", "float16"])
@pytest.mark.sweep(every=3)
def test_the_error_is_no_more_than_eagers(kind):
    dtype, scale = {
        "bfloat16": (bf16, 1),
        "autocast": (torch.float32, 1),
        "float16": (torch.half, 1000),
    }[kind]
    (x, weight), target = leaves((256, 16), (64, 16), dtype=dtype), targets(256, classes=64)

    def outcome(function, *args, **options):
        with torch.autocast(DEVICE, bf16, enabled=kind == "autocast"):
            loss = function(*args, target, **options)
        return loss, *torch.autograd.grad(loss * scale, args)

    exact = outcome(eager_loss, *(t.double() for t in (x, weight)))
    with launches():
        ours = outcome(fused.linear_cross_entropy, x, weight, chunk_bytes=2048)
    for found, eagers, best in zip(ours, outcome(eager_loss, x, weight), exact, strict=True):
        assert found.dtype == eagers.dtype
        assert (found - best).norm() <= 1.1 * (eagers - best).norm() + 2**-22 * best.norm()


@pytest.mark.parametrize("inputs, weights, classes", [(0.001, 2000, 1), (1, 1, 3000)])
def test_float16_gradients_overflow_no_sooner_than_eagers(inputs, weights, classes):
    x, weight = (rand(*shape).mul(s).half() for shape, s in [((64, 6), inputs), ((11, 6), weights)])
    target, class_weights = targets(64), torch.full((11,), float(classes), device=DEVICE)

    def outcome(function, *args):
        args = [arg.detach().requires_grad_() for arg in args]
        wide = class_weights.to(torch.promote_types(args[0].dtype, torch.float32))
        loss = function(*args, target, weight=wide)
        return loss, *torch.autograd.grad(loss, args)

    with launches():
        found = outcome(fused.linear_cross_entropy, x, weight)
    exact = outcome(eager_loss, x.double(), weight.double())
    assert_as_exact_as(found, outcome(eager_loss, x, weight), exact)


LOSSES = {
    "fused": lambda x, w, target: fused.cross_entropy(x @ w.T, target),
    "linear": fused.linear_cross_entropy,
}


@pytest.mark.parametrize("name", LOSSES)
def test_uint8_targets_are_not_taken_for_the_ignored_index(name):
    target = torch.tensor([156, 3, 199, 156], dtype=torch.uint8, device=DEVICE)
    ours, eager = (
        lambda x, w: LOSSES[name](x, w, target),
        lambda x, w: F.cross_entropy(x @ w.T, target.long()),
    )
    assert_matches_eager(ours, eager, *leaves((4, 6), (200, 6)), **ANY)
    x = rand(4, 200)  # which no kernel takes here
    assert_same(tritonops.fuse(F.cross_entropy)(x, target), F.cross_entropy(x, target.long()))


@pytest.mark.parametrize("width", [768, 20_000])
def test_equal_values_have_no_variance(width):
    x = torch.tensor([[12345.678], [-0.1], [3e15]], device=DEVICE).repeat(1, width)
    with launches(2):
        normalised = fused.layer_norm(x, [width])
        deviation, mean = tritonops.fuse(lambda x: torch.std_mean(x, -1))(x)
    assert not normalised.any() and not deviation.any() and torch.equal(mean, x[:, 0])


@pytest.mark.simulator
def test_peak_memory_is_one_chunk_whatever_the_tokens():
    def peak(tokens):  # in float32, since the CPU's bfloat16 product has a buffer of its own
        x, weight = leaves((tokens, 8), (8192, 8), dtype=torch.float32)
        target = targets(tokens)
        with simulator.dry():
            found = peak_bytes(lambda: fused.linear_cross_entropy(x, weight, target).backward())
        return found - x.nbytes - 2 * weight.nbytes

    assert peak(8192) <= min(0.15 * 8192 * 8192 * 4, 1.01 * peak(2048))


@pytest.mark.simulator
@pytest.mark.parametrize(
    "classes, options", [(50257, {}), (1000, {"softcap": 2.0, "label_smoothing": 0.1})]
)
def test_one_launch_gives_a_chunks_losses_and_overwrites_it_with_its_gradient(classes, options):
    (x, weight), target = leaves((8, 2), (classes, 2), dtype=torch.float32), targets(8)
    target[:3] = torch.tensor([0, classes - 1, -100])
    with simulator.record() as recorded:
        loss = fused.linear_cross_entropy(x, weight, target, **options)
    (launch,) = (launch for launch in recorded if launch.dram_bytes > 4 * classes)
    assert launch.dram_bytes <= 2.02 * 8 * classes * 4 and not launch.resources.get("STACK")
    expected = eager_loss(x, weight, target, **options)
    torch.testing.assert_close(
        *([t, *torch.autograd.grad(t, (x, weight))] for t in (loss, expected))
    )


@pytest.mark.parametrize("rows", [lambda x: x, lambda x: x.flip(0)], ids=["own", "others"])
def test_a_gradient_that_reads_picked_logits_gets_them_before_they_are_overwritten(rows):
    (x, weight), target = leaves((3, 2), (9000, 2)), targets(3, 1, classes=9000)

    def loss(logits, target):
        return (logits * rows(logits).gather(-1, target)).sum(-1).square()

    ours, eager = (
        (lambda x, w: fused.linear_loss(loss, x, w, target)),
        lambda x, w: loss(x @ w.T, target),
    )
    assert_matches_eager(ours, eager, x, weight, **ANY)


@pytest.mark.slow
def test_over_two_billion_logits():
    """Only the last rows count, so that eager can check them. They begin past 2³¹."""
    classes, tokens = 2**17, 2**14 + 8
    (x, weight), target = leaves((tokens, 2), (classes, 2), dtype=bf16), targets(tokens)
    target[:-8] = -100
    logits = (x @ weight.T).detach().requires_grad_()
    with launches():
        losses = fused.cross_entropy(logits, target, reduction="none")
    with launches():
        (grad,) = torch.autograd.grad(losses, logits, torch.ones_like(losses))
    last = logits[-8:].detach().float().requires_grad_()
    expected = F.cross_entropy(last, target[-8:], reduction="none")
    assert_same(losses[-8:], expected.bfloat16(), exact=False)
    assert_same(grad[-8:], torch.autograd.grad(expected.sum(), last)[0].bfloat16(), exact=False)
    assert not losses[:-8].any() and not grad[:-8].any()


def test_logprobs_and_entropy():
    (x, weight, bias), target = leaves((2, 4, 6), (11, 6), (11,)), targets(2, 4)
    bias.data[5], target[target == 5] = -math.inf, 0

    def ours(x, w):
        return fused.linear_logprobs(
            x, w, target, linear_bias=bias.detach(), temperature=0.7, entropy=True, chunk_bytes=352
        )

    def eager(x, w):
        logs = (F.linear(x, w, bias.detach()) / 0.7).log_softmax(-1)
        entropy = -(logs.exp() * logs.clamp_min(-1e4)).sum(-1)
        return logs.gather(-1, target[..., None])[..., 0], entropy

    assert_matches_eager(ours, eager, x, weight, **ANY)


def test_a_users_loss_with_a_teacher_a_learned_temperature_and_a_count():
    (x, weight, teacher, heat), target = leaves((2, 4, 6), (11, 6), (2, 4, 11), ()), targets(2, 4)

    def loss(logits, teacher, target):
        gap = F.kl_div((logits * heat).log_softmax(-1), teacher.softmax(-1), reduction="none")
        return gap.sum(-1), logits.argmax(-1) == target

    with launches():
        found = fused.linear_loss(loss, x, weight, teacher, target, chunk_bytes=352)
    expected, inputs = loss(x @ weight.T, teacher, target), (x, weight, teacher, heat)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(r[0], inputs, x[..., 0]) for r in (found, expected))
    )


X, W, T = rand(4, 6), rand(11, 6), targets(4)
BAD_CALLS = {
    "input and linear_weight": lambda: chunked(X, W.T, T),
    r"target must have shape \[4\]": lambda: chunked(X, W, T[1:]),
    "target must hold class indices": lambda: chunked(X, W, T.float()),
    "linear_weight is torch.float64": lambda: chunked(X, W.double(), T),
    "linear_bias must have": lambda: chunked(X, W, T, linear_bias=X[0]),
    ": weight must have": lambda: chunked(X, W, T, weight=X[0]),
    "reduction": lambda: fused.cross_entropy(X, T, reduction="all"),
    "label_smoothing": lambda: fused.cross_entropy(X, T, label_smoothing=2),
    "temperature": lambda: fused.linear_logprobs(X, W, T, temperature=0),
    "chunk_bytes": lambda: fused.linear_logprobs(X, W, T, chunk_bytes=0),
    "one value a row": lambda: fused.linear_loss(torch.sum, X, W),
    "normalized_shape": lambda: fused.layer_norm(X, [4]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors_name_the_argument(message):
    with launches(0), pytest.raises((RuntimeError, ValueError), match=message):
        BAD_CALLS[message]()


def test_the_switch_takes_softmaxes_and_layer_norm():
    def function(x, w):
        return F.layer_norm(x, [8], w).softmax(-1).log_softmax(0)

    args = leaves((3, 8), (8,))
    expected = torch.autograd.grad(function(*args), args, args[0])
    with tritonops.enabled(include=["softmax", "log_softmax", "layer_norm"]) as report:
        for _ in range(3):
            torch.testing.assert_close(
                torch.autograd.grad(function(*args), args, args[0]), expected
            )
    assert [*report.kernel_calls.values()] == [3] * 6 and not report.fallbacks


def test_a_loss_that_reads_its_logits_through_an_alias():
    def loss(logits):
        return (logits - logits.data.amax(-1, keepdim=True)).exp().sum(-1)

    x, weight = leaves((8, 6), (11, 6))
    with launches():
        found = fused.linear_loss(loss, x, weight, chunk_bytes=352) + fused.softmax(x, -1).sum()
    torch.testing.assert_close(found, loss(x @ weight.T) + 8)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_narrow_weights_gradient_is_made_over_its_own_sum(reduction):
    (x, weight), target = leaves((64, 96), (1001, 96), dtype=bf16), targets(64, classes=1001)

    def outcome(function, *args, **options):
        loss = function(*args, target, reduction=reduction, **options)
        return torch.autograd.grad(loss.sum() * 3, args)

    def ours():
        return outcome(fused.linear_cross_entropy, x, weight, chunk_bytes=16 * 2002)

    with launches():
        found = ours()
    exact = outcome(eager_loss, x.double(), weight.double())
    assert_as_exact_as(found, outcome(eager_loss, x, weight), exact)
    x, weight = leaves((64, 256), (2048, 256), dtype=bf16)  # which are too large to be computed
    with simulator.dry(), Hollow().as_on_a_gpu():
        assert peak_bytes(ours) < 2.3 * weight.nbytes


def add_matmul_when_cuda_raises(error):
    """The sum that it leaves, and the right one."""
    total, a, b = torch.ones(3, 5), torch.randn(3, 4, dtype=bf16), torch.randn(4, 5, dtype=bf16)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch, "addmm", side_effect=error) as addmm,
    ):
        add_matmul(total, a, b, beta=1)
    addmm.assert_called_once()
    return total, 1 + a.float() @ b.float()


@pytest.mark.parametrize(
    "message",
    [
        "gemm input type at::BFloat16 and output type float is only supported for CUDA devices "
        "with compute capability 8.0 or higher",
        "gemm input type at::Half and output type float is not supported with "
        "allowFP16AccumulationCuBLAS",
        "gemm input type at::BFloat16 and output type float is not supported for ROCm",
        "Tunable GEMM is not supported for float output with reduced float input",
        "float output with half input is not enabled for ROCm",
    ],
)
def test_a_refused_wide_matmul_is_done_in_float32(message):
    torch.testing.assert_close(*add_matmul_when_cuda_raises(RuntimeError(message)))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"),
    ],
)
def test_any_other_error_of_a_wide_matmul_propagates(error):
    with pytest.raises(type(error)) as raised:
        add_matmul_when_cuda_raises(error)
    assert raised.value is error


def test_a_loss_may_be_any_callable_and_is_not_kept():
    @dataclasses.dataclass
    class Scaled:
        scale: torch.Tensor

        def __call__(self, logits):
            return logits.logsumexp(-1) * self.scale

    x, weight, loss = rand(4, 8), rand(16, 8), Scaled(rand(1))
    with launches():
        found = fused.linear_loss(loss, x, weight)
    torch.testing.assert_close(found, loss(x @ weight.T))
    scale = weakref.ref(loss.scale)
    del loss
    assert scale() is None
