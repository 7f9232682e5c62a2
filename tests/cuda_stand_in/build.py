"""Build the stand-in's libraries against the headers that torch's and Triton's wheels bring."""

import hashlib
import os
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import torch
from filelock import FileLock
from triton.backends.nvidia import driver as nvidia
from triton.runtime.cache import get_cache_manager

HERE = Path(__file__).parent
SHARED_HEADER = HERE / "csrc/stand_in.h"
ATEN_SOURCE = HERE / "csrc/aten.cpp"
CUDA_SOURCES = sorted({*HERE.glob("csrc/*.cpp")} - {ATEN_SOURCE})


def runtime_header():
    """That of the runtime which torch is linked to, or None with a CPU or ROCm build of it."""
    for package in metadata.distributions():
        if package.name.startswith("nvidia-cuda-runtime"):
            return next(f.locate() for f in package.files if f.name == "cuda_runtime_api.h")


def cuda_headers():
    return [runtime_header(), Path(nvidia.dirname, "include/cuda.h")]


def build(name, sources, flags, c_source=""):
    """The path of a shared library, kept in Triton's cache."""
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-Wl,-soname,{name}"]
    command += [f"-I{header.parent}" for header in cuda_headers()]
    texts = [path.read_text() for path in (*sources, SHARED_HEADER, *cuda_headers())]
    key = "".join([torch.__version__, *command, *flags, *texts, c_source])
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    # Tests start in several processes at once, and one build is enough.
    with FileLock(Path(cache.cache_dir, "build.lock")), tempfile.NamedTemporaryFile() as output:
        if built := cache.get_file(name):
            return built
        command += [*sources, *flags, "-xc", "-", "-o", output.name]
        subprocess.run(command, input=c_source, text=True, check=True)
        return cache.put(Path(output.name).read_bytes(), name)


def cuda_library():
    # Whatever the sources do not define must fail by name, and not reach the real runtime.
    declared = "".join(header.read_text() for header in cuda_headers())
    names = re.findall(r"(?:CUDARTAPI|CUDAAPI) (\w+)\(|#define cu\w+ +(?:\w+\()?(cu\w+)", declared)
    rest = "int unsupported(const char *);\n" + "".join(
        f'__attribute__((weak)) int {name}() {{ return unsupported("{name}"); }}\n'
        for name in sorted({function or alias for function, alias in names})
    )
    # Its copies of the standard library's templates must not replace PyTorch's own.
    flags = ["-Wl,-Bsymbolic", "-fvisibility-inlines-hidden"]
    return build("libcuda.so.1", CUDA_SOURCES, flags, rest)


def aten_library():
    root = Path(torch.__file__).parent
    flags = ["-DNDEBUG", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    flags += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    return build("libaten_stand_in.so", [ATEN_SOURCE], flags)


def environment():
    cuda = cuda_library()
    paths = [str(HERE / "site"), str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")]
    return {
        "CUDA_STAND_IN": cuda,
        "CUDA_STAND_IN_ATEN": aten_library(),
        "LD_PRELOAD": cuda,
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # which loads kernels behind Triton's back
        "TRITON_LIBCUDA_PATH": os.path.dirname(cuda),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
