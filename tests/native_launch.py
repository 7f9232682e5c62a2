"""Sends our launches through Triton's real CUDA launcher, into a libcuda that only records them.

The simulator has a launcher of its own, so this is what shows that a GPU would get the same bytes.
"""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import tritonops
from tritonops.simulator.arguments import encode, flatten
from tritonops.simulator.driver import SimulatorDriver

LIBCUDA = """
void (*on_launch)(const unsigned *grid_and_block, void **parameters);
int cuLaunchKernelEx(void *config, void *f, void **parameters) {
    on_launch(config, parameters);
    return 0;
}
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuPointerGetAttribute(long *answer, int which, long pointer) { *answer = pointer; return 0; }
"""
Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
expected, agreements = [], []


def load_libcuda(folder):
    names = re.findall(r"\bcu[A-Z]\w+", (Path(nvidia.dirname) / "include/cuda.h").read_text())
    idle = "".join(
        f"int {name}() {{ return 0; }}\n" for name in set(names) if name + "(" not in LIBCUDA
    )
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o"]
    subprocess.run([*command, folder / "libcuda.so.1"], input=LIBCUDA + idle, text=True, check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    library = ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(compare, ctypes.c_void_p).value


@Callback
def compare(config, parameters):
    shape, arguments = expected.pop()
    found = [ctypes.string_at(parameters[n], len(bits)) for n, bits in enumerate(arguments)]
    agreements.append((config[:4], found) == (shape, arguments))


class Launcher(nvidia.CudaLauncher):
    def __init__(self, source, metadata):
        super().__init__(source, metadata)
        self.types, self.threads = tuple(source.signature.values()), 32 * metadata.num_warps

    def __call__(self, *args):
        pairs = flatten(self.types, args[9:])
        arguments = [encode(t, value)[: 4 if t in ("i32", "fp32") else 8] for t, value in pairs]
        expected.append(([*args[:3], self.threads], arguments))
        super().__call__(*args)


def launch_everything():
    x, z = torch.ones(70, 33), torch.ones(5, dtype=torch.complex128)
    far = torch.empty_strided((2, 64), (2**31, 1), dtype=torch.int8)
    for number in (0.1, 3, True, 1e300):
        tritonops.add(x, number), tritonops.add(x.double(), number)
    tritonops.mul(x.long(), -(2**40)), tritonops.add(x.bool(), True), tritonops.mul(z, 1 - 2j)
    tritonops.add(far, 1), tritonops.contiguous(x.half().T), tritonops.add(x, x[:, :1])
    tritonops.diag_fill(x, 2), tritonops.triu_(x), tritonops.trace(x), tritonops.pack([x, x])
    tritonops.mul.foreach([x, x], [0.5, 2]), tritonops.fuse(lambda x, s: x * s + 1)(x, 0.5)


if __name__ == "__main__":
    torch.cuda.is_available()  # before there is a libcuda for it to find
    load_libcuda(Path(sys.argv[1]))
    driver = SimulatorDriver()
    driver.launcher_cls, driver.utils = Launcher, nvidia.CudaUtils()
    vars(driver.utils).update(vars(SimulatorDriver.utils))
    triton.runtime.driver.set_active(driver)
    launch_everything()
    print(sum(agreements), len(agreements))
