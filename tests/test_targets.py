import pytest

from tests.support import ROOT, run_python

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
