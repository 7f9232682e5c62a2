import pytest
import torch
from torch.nn import functional as F

import tritonops
from perf.row_cases import rms_norm
from tests.compiler.test_limits import both_ways
from tests.support import (
    ROOT,
    assert_as_exact_as,
    assert_matches_eager,
    launches,
    leaves,
    run_python,
)

TARGETS = ["hip gfx942 64", "hip gfx90a 64", "cuda 80 32", "cuda 90 32", "cuda 100 32"]


@pytest.mark.slow
@pytest.mark.offline
@pytest.mark.parametrize("target", TARGETS)
def test_every_kind_of_kernel_compiles(target):
    script = ROOT / "tests/compile_for_target.py"
    assert int(run_python(script, *target.split(), CUDA_VISIBLE_DEVICES="")) >= 50


@pytest.mark.slow
@pytest.mark.offline
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_op_compiles_for_amd(dtype):
    script = ROOT / "tests/compile_for_target.py"
    assert int(run_python(script, "hip", "gfx942", 64, dtype, CUDA_VISIBLE_DEVICES="")) >= 140


@pytest.mark.simulator
@pytest.mark.parametrize("target", ["sm_100", "sm_80", "sm_89"])
@pytest.mark.sweep(every=1000, always=["sm_100"])
def test_other_nvidia_targets_run_and_keep_within_the_limits(target):
    run_python(
        "-c", "from tests.compiler.test_targets import *; rows()", TRITONOPS_SIMULATOR_TARGET=target
    )


def rows():
    def function(x, weight):
        return F.softmax(F.silu(x) * weight * x.square().mean(-1, True).rsqrt() + x, -1)

    torch.manual_seed(0)
    op, args = tritonops.fuse(function), leaves((4, 512), (512,), dtype=torch.float32)
    assert_matches_eager(op, function, *args, backward=None)
    with launches(1):
        found = op(*(narrow := [x.detach().bfloat16() for x in args]))
    assert_as_exact_as([found], [function(*narrow)], [function(*(x.double() for x in narrow))])
    assert "tightest limit" in str(op.explain(*narrow))
    for kernel in both_ways(rms_norm, (8192, 2048), (2048,)):
        assert kernel.resident >= 2 and not kernel.spills and kernel.busy >= 0.9, kernel
