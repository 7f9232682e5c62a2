"""usage: python -P build.py SOURCE LIBRARY FLAG ...

Builds a library with PyTorch's extension loader, unless another process has built it or failed to.
It runs apart from the program that wants it, and so imports nothing of ours.
"""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import filelock
import ninja
from torch.utils import cpp_extension

TRANSIENT_CAUSES = "Killed", "No space left"  # after which the next process does try again


def build(source: Path, library: Path, flags: list[str]) -> None:
    # The loader's own lock outlives a process that is killed, so it gets a folder to itself.
    with tempfile.TemporaryDirectory(dir=library.parent) as work:
        cpp_extension.load(library.stem, [str(source)], flags, build_directory=work)
        built = Path(work, library.name)
        code = built.read_bytes()
        stamped = built.with_suffix(".stamped")  # a new file, since the built one is mapped
        stamped.write_bytes(code + hashlib.sha256(code).digest())
        stamped.rename(library)


if __name__ == "__main__":
    source, library = map(Path, sys.argv[1:3])
    failure = library.with_suffix(".failed")
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # in case the environment is not activated
    with filelock.FileLock(f"{library}.lock"):
        try:
            if not library.exists() and not failure.exists():
                build(source, library, sys.argv[3:])
        except Exception as error:
            is_transient = isinstance(error, OSError) or any(
                x in str(error) for x in TRANSIENT_CAUSES
            )
            if not is_transient:
                failure.touch()
            raise
