"""usage: python -P build.py SOURCE LIBRARY

Builds a library with PyTorch's extension loader, unless another process has. It runs apart from the
program that wants it, and so imports nothing of ours.
"""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import filelock
import ninja
from torch.utils import cpp_extension

if __name__ == "__main__":
    source, library = map(Path, sys.argv[1:])
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # in case the environment is not activated
    # The loader's own lock outlives a process that is killed, so it gets a folder to itself.
    with (
        filelock.FileLock(f"{library}.lock"),
        tempfile.TemporaryDirectory(dir=library.parent) as work,
    ):
        if not library.exists():
            flags = ["-std=c++20", "-O2", "-g0", "-w", "-DNDEBUG"]
            cpp_extension.load(library.stem, [str(source)], flags, build_directory=work)
            built = Path(work, library.name)
            code = built.read_bytes()
            stamped = built.with_suffix(".stamped")  # a new file, since the built one is mapped
            stamped.write_bytes(code + hashlib.sha256(code).digest())
            stamped.rename(library)
