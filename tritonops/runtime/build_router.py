"""usage: python -P build_router.py SOURCE LIBRARY

Builds the native router with PyTorch's extension loader, unless another process has. It runs apart
from the program that wants it, and so imports nothing of ours.
"""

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
            flags = ["-O2", "-g0", "-w", "-DNDEBUG"]
            cpp_extension.load(library.stem, [str(source)], flags, build_directory=work)
            Path(work, library.name).rename(library)
