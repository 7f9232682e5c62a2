"""Each of a GPU's limits: how it is counted, that our kernels keep within it, and the tuner."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import tritonops
from perf import row_cases
from perf.limits import limits
from tests.support import DEVICE, assert_same, compilations, launches, rand
from tritonops import fuse
from tritonops.compiler.ir.tiles import GpuSizes
from tritonops.compiler.schedule.tiles.rows import share_of
from tritonops.frontend.tune import tune
from tritonops.runtime import loading, winners
from tritonops.runtime.device import drivers

bf16 = torch.bfloat16


def both_ways(function, *shapes):
    """The limits of its largest launch each way. Only a sample of their programs runs."""
    args = [torch.zeros(shape, dtype=bf16, requires_grad=True) for shape in shapes]
    with limits() as forward:
        result = fuse(function)(*args)
    with limits() as backward:
        torch.autograd.grad(result, args, torch.zeros_like(result))
    return [max(found, key=lambda x: x.bytes) for found in (forward, backward)]


def swiglu(gate, up):
    return F.silu(gate) * up


ROWS = 8192
CASES = {  # with the most instructions a byte
    "RMSNorm": (row_cases.rms_norm, [(ROWS, 2048), (2048,)], 4.5),
    "LayerNorm": (row_cases.layer_norm, [(ROWS, 1024), (1024,), (1024,)], 6),
    "LayerNorm of 768": (row_cases.layer_norm, [(2 * ROWS, 768), (768,), (768,)], 5.6),
    "SwiGLU": (swiglu, [(ROWS, 1024)] * 2, 2.5),
    "GELU": (lambda x: F.gelu(x), [(ROWS, 1024)], 5),
    "softmax": (row_cases.softmax, [(ROWS, 2048)], 4),
    "dropout": (lambda x: F.dropout(x.softmax(-1), 0.1), [(ROWS, 2048)], 6.4),
    "softmax of 49": (row_cases.softmax, [(8 * ROWS, 49)], 14),
    "a user's own": (row_cases.gated_norm, [(ROWS, 1536), (1536,)], 12),
}


@pytest.mark.simulator
@pytest.mark.nvidia
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(every=3, always=["RMSNorm", "LayerNorm of 768", "dropout", "softmax of 49"])
def test_row_kernels_keep_within_the_limits(name):
    function, shapes, most = CASES[name]
    for kernel in both_ways(function, *shapes):
        assert kernel.issued.instructions <= most * kernel.bytes, kernel
        assert kernel.resident >= 2 and not kernel.spills and kernel.busy >= 0.9, kernel


@pytest.mark.simulator
@pytest.mark.nvidia
@pytest.mark.parametrize("width", [768, 2048, 8192])
@pytest.mark.parametrize("rows", [1024, 4096, 32768])
@pytest.mark.sweep(every=6, always=[1024])
def test_a_norms_backward_loads_while_it_reduces(rows, width):
    _, backward = both_ways(row_cases.rms_norm, (rows, width), (width,))
    assert backward.prefetches and not backward.spills, backward


@pytest.mark.simulator
@pytest.mark.nvidia
def test_a_sample_is_like_the_whole_launch_and_not_like_its_first_programs():
    x = torch.zeros(4096, 4096)
    with limits() as found:
        tritonops.triu_(x)
    assert 0.8 < found[0].bytes / (x.nbytes / 2) < 1.25


@pytest.mark.simulator
@pytest.mark.nvidia
def test_a_sample_has_both_the_wide_and_the_narrow_part_of_a_row():
    x = torch.zeros(ROWS, 2304, dtype=bf16)
    with limits() as found:
        fuse(lambda x: x.sum(0))(x)
    assert 1 < found[0].bytes / x.nbytes < 1.15


@pytest.mark.simulator
@pytest.mark.nvidia
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_scaled_cast_to_float8_converts_once_and_in_hardware(dtype):
    def cast(x):
        return (x.float() * (448 / x.abs().max().double()).float()).to(dtype)

    with limits() as found:
        fuse(cast)(torch.zeros(ROWS, 512, dtype=bf16))
    assert found[-1].issued.instructions < 4.5 * found[-1].bytes, found[-1]


@pytest.mark.simulator
@pytest.mark.nvidia
def test_a_masked_softmax_with_dropout_takes_quick_exponentials():
    kernels = both_ways(row_cases.attention_weights, (16, 512, 512))
    assert sum(x.issued.instructions for x in kernels) <= 8 * sum(x.bytes for x in kernels)


@pytest.mark.simulator
@pytest.mark.nvidia
def test_a_batch_norm_of_small_images_has_vectors():
    def norm(x):
        return F.batch_norm(x, None, None, training=True)

    for kernel in both_ways(norm, (32, 256, 14, 14)):
        assert kernel.issued.instructions < 8 * kernel.bytes and not kernel.spills, kernel


@pytest.mark.simulator
@pytest.mark.nvidia
def test_rows_of_the_largest_vocabularies_are_few_enough_for_the_cache():
    with limits() as found:
        fuse(lambda x: x.copy_(x.softmax(-1)))(torch.zeros(528, 256000, dtype=bf16))
    assert found[0].loads["memory"] < 1.2 and not found[0].spills, found[0]


@pytest.mark.simulator
@pytest.mark.nvidia
@pytest.mark.parametrize("width", [32000, 49152])
def test_the_cache_keeps_rows_of_a_common_vocabulary_for_their_second_pass(width):
    for kernel in both_ways(row_cases.softmax, (1024, width)):
        assert kernel.loads["memory"] < 1.02 and not kernel.spills, kernel


@pytest.mark.simulator
@pytest.mark.nvidia
def test_the_cache_forgets_what_too_many_rows_in_flight_would_need():
    few, many = (both_ways(row_cases.softmax, (rows, 98304))[0] for rows in (128, 1024))
    assert few.loads["memory"] == 1 and 1.1 < many.loads["memory"] < 1.4  # and 1.5 if forwards
    assert many.tightest == "memory" and few.busy == 128 / 132


@pytest.mark.simulator
@pytest.mark.nvidia
def test_machine_instructions_are_counted_where_they_run():
    x = torch.zeros(ROWS, 256)
    with limits() as found:
        tritonops.exp(x), tritonops.tan(x), tritonops.exp(x[:1])
    exp, tan, tiny = found
    assert (
        1 <= exp.issued.special / x.numel() < 1.02 and 8 < exp.issued.instructions / x.numel() < 14
    )
    assert tan.issued.instructions < 40 * x.numel()  # whose long way round is never taken
    assert tiny.tightest == "idle multiprocessors"


@pytest.mark.simulator
def test_a_losses_gradient_is_one_pass():
    x, target = rand(4, 20000, requires_grad=True), torch.tensor([5, -100, 19999, 0], device=DEVICE)
    loss = fuse(row_cases.cross_entropy)(x, target)
    with compilations() as new:
        (grad,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(grad, torch.autograd.grad(F.cross_entropy(x, target), x)[0])
    assert new and not any("sum_acc" in variant.function().text for variant in new)


@pytest.mark.parametrize("multiprocessors", [58, 108, 132, 148, 304])  # L4 to MI300X
def test_long_sums_fill_whole_waves(multiprocessors):
    for rows in (8192, 12608, 50000, 802816):
        for width in (768, 4096):
            share = share_of(width, rows, True, False, GpuSizes(32, multiprocessors))
            programs = -(-rows // share)
            assert programs / (-(-programs // multiprocessors) * multiprocessors) >= 0.9


def test_explain_names_the_tightest_limit():
    x = torch.empty(ROWS, 512, device=DEVICE, requires_grad=True)
    with launches(0):
        text = str(fuse(lambda x: x * 2).explain(x))
    assert re.findall(r"tightest limit: (\w+)\. Loads: memory 1\.00", text) == ["memory"] * 2


QUICK = {
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
}
EXACT = QUICK | {  # in float64, PyTorch's own lose the far left tail
    "gelu": lambda x: x * torch.special.erfc(-x * 0.5**0.5) / 2,
    "gelu by tanh": lambda x: x * (2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).sigmoid(),
}


@pytest.mark.parametrize("dtype", [bf16, torch.float16])
@pytest.mark.parametrize("name", QUICK)
@pytest.mark.sweep(every=3)
def test_a_quick_form_rounds_as_the_exact_one_for_every_input(name, dtype):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype)
    x = x[x.abs() < 1e9].requires_grad_()
    wide = x.detach().double().requires_grad_()
    with launches(2):
        found = fuse(QUICK[name])(x)
        found = found, *torch.autograd.grad(found, x, torch.ones_like(x))
    exact = EXACT[name](wide)
    for ours, best in zip(found, (exact, *torch.autograd.grad(exact.sum(), wide)), strict=True):
        ours, best = ours.detach(), best.detach().to(dtype)
        limits = torch.finfo(dtype)
        # Below -88, PyTorch's own sigmoid is 0 too.
        least = max(limits.smallest_normal * limits.eps, {"s": 1e-36, "g": 3e-6}.get(name[0], 0))
        # PyTorch's derivative of it takes `1 - y`, which float32 has only to its last place.
        is_coarse = (x > 8) & (name == "sigmoid")
        for part, atol in ((~is_coarse, least), (is_coarse, 2**-23)):
            torch.testing.assert_close(ours[part], best[part], rtol=limits.eps, atol=atol)
        assert (ours != best)[x.abs() < 6].double().mean() < 0.005


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.float().exp(),
        lambda x: (x.float().exp() > 2).to(bf16),
        lambda x: x.float().exp().sum(),
    ],
)
def test_what_is_stored_wide_or_compared_keeps_its_accuracy(function):
    op, x = fuse(function), rand(64, dtype=bf16)
    assert "libdevice.exp" in str(op.explain(x))
    with launches():
        assert_same(op(x), function(x), exact=False)


def test_a_maximum_is_one_of_the_elements_that_another_kernel_stores():
    def function(x):
        y = (x.float().exp() * x.float().sum(1, keepdim=True)).bfloat16()
        return y, y.amax(0)

    with compilations() as new, launches(2):
        y, peaks = fuse(function)(rand(32, 2048, dtype=bf16))
    assert_same(peaks, y.amax(0))
    assert len(new) == 2
    assert all("libdevice.exp" in variant.function().text for variant in new)  # so on a GPU too


def test_an_element_is_divided_by_its_row_with_no_division_of_its_own():
    def function(x):
        return x / x.abs().amax(-1, keepdim=True)

    scales = [0, 1e-40, 1e-38, 1e-20, 1, 1e20, 5e37, torch.inf, torch.nan]
    x = (rand(len(scales), 4096) * torch.tensor(scales, device=DEVICE)[:, None]).bfloat16()
    x[4, 0] = torch.inf
    with launches(1):
        assert_same(fuse(function)(x), function(x))
    assert "tl.div_rn(tl.full((), 1" in str(fuse(function).explain(x))


def test_equal_products_still_cancel():
    def function(x, y):
        x, y = x.float(), y.float()
        scale = x.sum(-1, keepdim=True) / 3
        return (x * scale + y * -scale).bfloat16(), (x - y * scale).bfloat16()

    x = rand(8, 256, dtype=bf16)
    with launches(1):
        zeros, rest = fuse(function)(x, x.clone())
    assert not zeros.any() and str(fuse(function).explain(x, x.clone())).count("tl.fma") == 1
    assert_same(rest, function(x, x)[1], exact=False)


def test_a_long_row_of_bfloat16_is_read_exactly():
    def function(x):
        return x.float() - x.float().amax(-1, keepdim=True)

    x = rand(2, 100_000, dtype=bf16)
    with launches(1):
        assert_same(fuse(function)(x), function(x))


SCRIPT = """
import sys, torch, tritonops
x = torch.full((3, 4096), float(sys.argv[1]), device=sys.argv[2])
tritonops.fuse(lambda x: x * 2)(x, out=x)
assert x.unique().tolist() == [6]
"""


@pytest.fixture
def tuned(tmp_path, monkeypatch, capsys):
    """The file of a run in which each candidate was faster than the one before."""
    monkeypatch.setattr(winners, "FILE", f"{tmp_path.name}.json")
    monkeypatch.setattr(loading, "loaded", {})
    (script := tmp_path / "script.py").write_text(SCRIPT)
    times = iter(range(9, 0, -1))

    def timer(call, quantiles):
        call()
        return [next(times)] * 3

    with mock.patch.object(drivers.active, "get_benchmarker", lambda: timer):
        assert tune([str(script), "3", DEVICE]) is None
    printed = capsys.readouterr()
    assert "1 of 1 kernels gain" in printed.out and "[" + 30 * "#" + "]" in printed.err
    assert not any(loading.launch_hooks())
    yield (path := Path(printed.out.split("Kept in ")[1].strip()))
    path.unlink(), winners.winners_on.cache_clear()


@pytest.mark.parametrize("damage", [None, "{", "[1]", "another"])
def test_the_tuners_winners_are_used_and_change_no_result(tuned, damage):
    ((key, name),) = json.loads(tuned.read_text()).items()
    if damage:
        tuned.write_text(json.dumps({key: [32]}) if damage == "another" else damage)
    (kernel,) = loading.loaded.values()
    loading.loaded.clear(), winners.winners_on.cache_clear()
    again = loading.load(kernel.variant, kernel.device, 1)
    assert (name, again.variant.warps) == ("8 warps", 4 if damage else 8)
    x = rand(3, 4096)
    expected = x * 2
    with compilations() as new:
        assert_same(fuse(lambda x: x * 2)(x, out=x), expected)
    assert not new


def test_the_tuner_names_a_missing_script():
    assert tune(["missing.py"]) == "tritonops tune: missing.py is not a file"
