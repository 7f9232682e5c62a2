"""Processes, threads, devices and streams."""

import linecache
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import tritonops
from tests.support import ROOT, assert_same, launches, rand, run_python
from tritonops.compiler.codegen.variant import Variant
from tritonops.runtime.loading import fit_to_grid

USER_OP = """
import torch, tritonops

@tritonops.elementwise
def axpy(a, x, y):
    return a * x + y

x = torch.arange(3003.0).view(3, 1001)
"""


def script(tmp_path, body):
    (tmp_path / "script.py").write_text(USER_OP + body)
    return tmp_path / "script.py"


def test_without_a_driver_builtins_use_torch_and_nothing_is_compiled(tmp_path):
    body = """
assert torch.equal(tritonops.diag_add(x, 2), x + 2 * torch.eye(3, 1001))
assert torch.equal(tritonops.mul(x, x), x * x)
try:
    axpy(2, x, x)
except RuntimeError as error:
    print(error)
assert not torch.cuda.is_initialized()
"""
    cache = tmp_path / "cache"
    assert "simulator.install()" in run_python(script(tmp_path, body), TRITON_CACHE_DIR=str(cache))
    assert not cache.exists()


def test_the_interpreter_runs_a_float32_function(tmp_path):
    body = "print(axpy(2.0, x, x[0]).equal(2 * x + x[0]), tritonops.add(x, 1).equal(x + 1))"
    assert run_python(script(tmp_path, body), TRITON_INTERPRET="1").split() == ["True", "True"]


def test_the_report_names_versions_and_ops():
    report = run_python("-m", "tritonops")
    assert all(
        text in report for text in [torch.__version__, triton.__version__, "diag_fill", "fast path"]
    )


@pytest.mark.simulator
def test_processes_share_a_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    path = script(tmp_path, "assert torch.equal(axpy(2, x, x), 3 * x)")
    command = [sys.executable, "-m", "tritonops.simulator", path]
    processes = [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]


def test_threads_share_a_cold_op_and_each_launches_once():
    @tritonops.elementwise
    def doubled(x):
        return x * 2

    start, tensors = threading.Barrier(8), [rand(100 + n // 2) for n in range(8)]
    expected = [2 * x for x in tensors]
    with launches(8), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda x: (start.wait(), doubled(x, out=x)), tensors))
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


@pytest.mark.simulator
def test_a_fork_after_use_can_compile_and_trace(tmp_path):
    body = """
import multiprocessing
from tritonops import simulator

def work(n):
    fused = tritonops.fuse(lambda x: x * n + 1)
    assert axpy(2, x[:n], x[0]).equal(2 * x[:n] + x[0]) and fused(x).equal(x * n + 1)
    return simulator.launch_count()

simulator.install()
torch.set_num_threads(1)
print(work(1), multiprocessing.get_context("fork").Pool(1).apply_async(work, [2]).get(100))
"""
    assert run_python(script(tmp_path, body)).split() == ["2", "4"]


def test_ops_defined_in_notebook_cells(monkeypatch):
    """As IPython runs a cell: from source that only `linecache` holds."""
    scope, x = {"tritonops": tritonops, "__name__": "__main__"}, rand(8)
    for factor in (2, 3):
        name, cell = (
            f"<cell {factor}>",
            f"@tritonops.elementwise\ndef op(x):\n    return {factor} * x\n",
        )
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
        exec(compile(cell, name, "exec"), scope)
        with launches(1):
            assert_same(scope["op"](x), factor * x)


def test_a_huge_grid_takes_fewer_warps_under_hip():
    variant, hip = Variant(None, (), (), warps=8), GPUTarget("hip", "gfx942", 64)
    assert fit_to_grid(variant, 2**23 - 1, hip) == variant
    assert fit_to_grid(variant, 2**23, hip).warps == 4
    assert fit_to_grid(variant, 2**26 - 1, hip).warps == 1
    assert fit_to_grid(variant, 2**26, GPUTarget("cuda", 90, 32)) == variant
    with pytest.raises(RuntimeError, match="over the GPU's limit"):
        fit_to_grid(variant, 2**26, hip)


def test_importing_needs_no_fork():
    script = "import os, torch, triton, concurrent.futures.thread, filelock\n"
    script += "del os.register_at_fork\nimport tritonops\nprint(tritonops.__version__)"
    assert run_python("-c", script).strip() == tritonops.__version__
