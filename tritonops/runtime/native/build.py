"""usage: python -P build.py SOURCES LIBRARY {unity,incremental} FLAG ...

Builds the C++ module, unless another process has built it or failed to. It runs as a process of its
own, and so imports nothing of ours. Nor does it import PyTorch, of which it needs only the folder.

PyTorch's headers take a third of the time. The *unity* build, which users get, reads them only
twice: it compiles the units as two halves, side by side. The *incremental* build is for those who
edit the C++. It precompiles the headers, and keeps an object for each unit.
"""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

# After these, the next process does try again.
TRANSIENT_CAUSES = "Killed", "ended with -9", "No space left"
PRELUDE = "base/prelude.h"  # which includes all the headers that are not ours


def units_in(sources: Path) -> list[Path]:
    return sorted(sources.rglob("*.cpp"))


def write_unity_source(units: Sequence[Path], unity: Path) -> Path:
    unity.write_text("".join(f'#include "{unit}"\n' for unit in units))
    return unity


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).parent


def header_flags() -> list[str]:
    """PyTorch's and Python's headers are system headers, in which compilers raise no warnings."""
    headers = torch_folder() / "include"
    folders = headers, headers / "torch/csrc/api/include", sysconfig.get_path("include")
    return [f"-isystem{folder}" for folder in folders]


def run_compiler(*arguments: object) -> bytes:
    command = [os.environ.get("CXX", "c++"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True)
    if done.returncode != 0:
        errors = done.stderr.decode(errors="replace")
        raise RuntimeError(f"{shlex.join(command)} ended with {done.returncode}:\n{errors}")
    return done.stdout


def link(inputs: Sequence[Path], built: Path, flags: Sequence[str]) -> None:
    libraries = f"-L{torch_folder() / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"
    run_compiler(*flags, "-shared", *inputs, *libraries, "-o", built)


def build_in_halves(sources: Path, built: Path, flags: Sequence[str]) -> None:
    """They take about as long as each other, and recording a call stays within the first."""
    units = units_in(sources)
    first = [x for x in units if x.parent.name in ("recorder", "safety") or "internals" in x.name]
    halves = {"first": first, "second": [x for x in units if x not in first]}

    def object_of(name: str) -> Path:
        unity = write_unity_source(halves[name], built.with_name(f"{name}.cpp"))
        run_compiler(*flags, "-c", unity, "-o", unity.with_suffix(".o"))
        return unity.with_suffix(".o")

    with ThreadPoolExecutor(len(halves)) as pool:
        link(list(pool.map(object_of, halves)), built, flags)


def compile_once(source: Path, output: Path, flags: Sequence[object]) -> None:
    with filelock.FileLock(f"{output}.lock"):
        if not output.exists():
            unfinished = output.with_suffix(".unfinished")
            run_compiler(*flags, "-c", source, "-o", unfinished)
            unfinished.rename(output)


def contents_digest(source: Path) -> str:
    """Of a file, and of all our headers that it includes. It is the same in a copy of the tree."""
    files = [source]
    for file in files:  # which grows meanwhile
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            if (header := (file.parent / name).resolve()) not in files:
                files.append(header)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def precompile_prelude(sources: Path, cache: Path, flags: Sequence[str]) -> Path:
    """Gives the header to `-include`, in a folder that only equal builds share."""
    versions = run_compiler("--version"), (torch_folder() / "version.py").read_text()
    key = repr((versions, flags, contents_digest(sources / PRELUDE)))
    folder = cache / f"tritonops-objects-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    prelude = folder / "prelude.h"
    with filelock.FileLock(f"{prelude}.lock"):
        if not prelude.exists():
            shutil.copy(sources / PRELUDE, prelude)
    compile_once(prelude, folder / "prelude.h.gch", [*flags, "-x", "c++-header"])
    return prelude


def build_incrementally(sources: Path, built: Path, flags: Sequence[str], cache: Path) -> None:
    prelude = precompile_prelude(sources, cache, flags)

    def object_of(unit: Path) -> Path:
        output = prelude.with_name(f"{unit.stem}-{contents_digest(unit)}.o")
        compile_once(unit, output, [*flags, "-include", prelude])
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(object_of, units_in(sources)))
    link(objects, built, flags)


def build(sources: Path, library: Path, kind: str, flags: Sequence[str]) -> None:
    flags = [*flags, "-fPIC", *header_flags()]
    with tempfile.TemporaryDirectory(dir=library.parent) as work:
        built = Path(work, library.name)
        if kind == "incremental":
            build_incrementally(sources, built, flags, cache=library.parents[1])
        else:
            build_in_halves(sources, built, flags)
        code = built.read_bytes()
        built.write_bytes(code + hashlib.sha256(code).digest())
        built.rename(library)


if __name__ == "__main__":
    sources, library = map(Path, sys.argv[1:3])
    failure = library.with_suffix(".failed")
    with filelock.FileLock(f"{library}.lock"):
        try:
            if not library.exists() and not failure.exists():
                build(sources, library, sys.argv[3], sys.argv[4:])
        except Exception as error:
            is_transient = isinstance(error, OSError) or any(
                x in str(error) for x in TRANSIENT_CAUSES
            )
            if not is_transient:
                failure.touch()
            raise
