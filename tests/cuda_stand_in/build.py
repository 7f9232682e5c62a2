"""Build the stand-in's library against the CUDA headers that torch's and Triton's wheels bring."""

import hashlib
import os
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from triton.backends.nvidia import driver as nvidia
from triton.runtime.cache import get_cache_manager

HERE = Path(__file__).parent
NAME = "libcuda.so.1"


def runtime_header():
    """That of the runtime which torch is linked to, or None with a CPU or ROCm build of it."""
    for package in metadata.distributions():
        if package.name.startswith("nvidia-cuda-runtime"):
            return next(f.locate() for f in package.files if f.name == "cuda_runtime_api.h")


def library():
    headers = [runtime_header(), Path(nvidia.dirname, "include/cuda.h")]
    source, declared = (HERE / "cuda.cpp").read_text(), "".join(h.read_text() for h in headers)
    cache = get_cache_manager(hashlib.sha256((source + declared).encode()).hexdigest())
    if built := cache.get_file(NAME):
        return built
    # Whatever cuda.cpp does not define must fail by name, and not reach the real runtime.
    names = re.findall(r"(?:CUDARTAPI|CUDAAPI) (\w+)\(|#define cu\w+ +(?:\w+\()?(cu\w+)", declared)
    rest = "int unsupported(const char *);\n" + "".join(
        f'__attribute__((weak)) int {name}() {{ return unsupported("{name}"); }}\n'
        for name in sorted({a or b for a, b in names})
    )
    with tempfile.NamedTemporaryFile() as built:
        flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{NAME}", "-Wl,-Bsymbolic"]
        flags += [f"-I{header.parent}" for header in headers]
        command = ["g++", "-std=c++17", *flags, HERE / "cuda.cpp", "-xc", "-", "-o", built.name]
        subprocess.run(command, input=rest, text=True, check=True)
        return cache.put(Path(built.name).read_bytes(), NAME)


def environment():
    built = library()
    paths = [str(HERE / "site"), str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")]
    return {
        "CUDA_STAND_IN": built,
        "LD_PRELOAD": built,
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # which loads kernels behind Triton's back
        "TRITON_LIBCUDA_PATH": os.path.dirname(built),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
