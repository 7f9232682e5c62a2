"""AMD's code on the simulator. A process has one target, so these start others."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support import ROOT, TARGET, run_python
from tritonops import simulator
from tritonops.simulator import divergence

pytestmark = pytest.mark.simulator
on_amd = pytest.mark.skipif(TARGET.backend != "hip", reason="holds for AMD's code only")
SIMULATORS_OWN = "too_far or offset_view or traffic_figures or buffers or unknown_intrinsic"
SIMULATORS_OWN += " or stops_the_kernel and gather or branch_apart"


@pytest.mark.nvidia  # so that they do not start themselves
@pytest.mark.parametrize(
    "target", ["gfx942", *(pytest.param(t, marks=pytest.mark.slow) for t in ("gfx90a", "gfx1100"))]
)
def test_every_family_runs(target):
    files = [
        ROOT / "tests/simulator/test_simulator.py",
        *(
            ROOT / f"tests/compiler/test_{name}.py"
            for name in ("kernel_families", "amd", "assertions")
        ),
    ]
    options = ["-p", "tritonops.simulator.plugin", f"--simulator-target={target}", "-q"]
    printed = run_python("-m", "pytest", *options, *files, "-k", f"families or {SIMULATORS_OWN}")
    assert printed.splitlines()[-1].startswith("27 passed")


@triton.jit
def masked_copy(x, out, count):
    lanes = tl.arange(0, 256)
    tl.store(out + lanes, tl.load(x + lanes, lanes < count))


@on_amd
def test_buffers_give_zeros_out_of_range():
    x, out = torch.ones(5), torch.ones(256)
    with simulator.record() as recorded:
        compiled = masked_copy[(1,)](x, out, 5)
    assert "raw.ptr.buffer.load" in compiled.asm["llir"]
    assert out.tolist() == [1] * 5 + [0] * 251 and recorded[0].loads.bytes == 20


@triton.jit
def masked_scatter_add(out, places, values, turns):
    for turn in range(turns):
        lanes = turn * 256 + tl.arange(0, 256)
        place = tl.load(places + lanes)
        # This scope rules out buffer instructions, as a tensor of over 2 GB would.
        tl.atomic_add(out + place, tl.load(values + lanes), place >= 0, sem="relaxed", scope="sys")


@on_amd
@pytest.mark.parametrize("distinct", [1, 5, 300])
def test_lanes_that_branch_apart_meet_again(distinct):
    """On gfx942 the lanes that are not masked sort and sum their values, in a loop of their own."""
    torch.manual_seed(distinct)
    places, values = torch.randint(-1, distinct, (3 * 256,)), torch.randint(99, (3 * 256,)).float()
    out, kept = torch.zeros(distinct), places >= 0
    expected = out.index_add(0, places[kept], values[kept])
    compiled = masked_scatter_add[(1,)](out, places, values, 3)
    assert ("ds.permute" in compiled.asm["llir"]) == (TARGET.arch == "gfx942")
    assert torch.equal(out, expected)


@pytest.mark.parametrize("label", ["", "inlined.exit:\n"])
def test_the_entry_block_is_numbered_once_with_or_without_a_label(label):
    kernel = f"define void @kernel() {{\n{label}  ret void\n}}"
    numbered = kernel.replace("  ret", "call void @note_position(i32 0)\n  ret")
    assert divergence.with_positions(kernel).startswith(numbered)


@on_amd
def test_an_unknown_intrinsic_raises_by_name():
    @triton.jit
    def product(x):
        places = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(places, tl.dot(tl.load(places), tl.load(places)).to(tl.float16))

    with pytest.raises(NotImplementedError, match=r"llvm\.amdgcn\.(mfma|wmma)"):
        product[(1,)](torch.ones(32, 32).half())


@on_amd
def test_grids_and_buffers_are_limited_as_by_hip():
    with pytest.raises(simulator.DeviceFault, match="HIP"):
        masked_copy[(2**32 // (4 * TARGET.warp_size),)](torch.ones(5), torch.ones(256), 5)


def test_a_process_has_one_target():
    with pytest.raises(ValueError, match="one of"):
        simulator.install(target="sm_1")
    with pytest.raises(RuntimeError, match="this process simulates"):
        simulator.install(target="sm_90" if TARGET.backend == "hip" else "gfx942")
