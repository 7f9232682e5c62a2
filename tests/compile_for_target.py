"""usage: compile_for_target.py BACKEND ARCH WARP_SIZE [DTYPE]

Compiles the kinds of kernel there are for one target, or with DTYPE every op. A process each, since
on Triton 3.6 one target's lowering leaks into the next.
"""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import tritonops
from perf.cases import CASES
from tools.samples import sample
from tritonops import simulator
from tritonops.ops.publish import formulas
from tritonops.runtime.loading import loaded
from tritonops.simulator.driver import SimulatorDriver

backend, arch, warp_size = sys.argv[1:4]
TARGET = GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp_size))
WIDE = {
    "cuda": [
        r"ld\.global[.\w:]*\.v(4\.[bf]32|2\.[bf]64)",
        r"st\.global[.\w:]*\.v(4\.[bf]32|2\.[bf]64)",
    ],
    "hip": [r"(buffer|global)_load_(dwordx4|b128)", r"(buffer|global)_store_(dwordx4|b128)"],
}


class Driver(SimulatorDriver):
    def get_current_target(self):
        return TARGET


def assembly(compiled):
    return compiled.asm["ptx" if backend == "cuda" else "amdgcn"]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def every_kind():
    for case in CASES:
        before = len(loaded)
        case.calling(case.ours)(*case.make(case.small))
        if case.kind == "dense" and len(loaded) > before:
            code = assembly(list(loaded.values())[-1].compiled)
            assert all(re.search(pattern, code) for pattern in WIDE[backend]), case.name
    for dtype in [torch.bool, torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.complex128]:
        x = empty(5, 33, 33, dtype=dtype)
        tritonops.copy_(x, empty(33)), tritonops.diag_add(x, x[0, 0]), tritonops.trace(x)
        tritonops.triu_embed(tritonops.tril_pack(x))
    tritonops.diag_fill_band(empty(8, 5), empty(8), 1, -1)
    tritonops.fill_diagonal_(empty(9, 2), 1, True)
    far = torch.empty_strided((2, 64), (2**31, 1), dtype=torch.int8)  # never touched
    tritonops.add(far, far), tritonops.triu(far), tritonops.diag_fill(far, 1), tritonops.trace(far)


def every_op(dtype):
    for name in formulas:
        before = simulator.launch_count()
        getattr(tritonops, name)(*sample(name, dtype))
        assert simulator.launch_count() == before + 1, name


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    with simulator.dry():
        every_op(getattr(torch, sys.argv[4])) if sys.argv[4:] else every_kind()
    for kernel in loaded.values():
        spills = re.search(r"\.vgpr_spill_count: *[1-9]\d*", assembly(kernel.compiled))
        assert not spills, (kernel.variant.code.name, spills[0])
    print(len(loaded))
