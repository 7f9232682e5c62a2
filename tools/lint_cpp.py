"""usage: python -m tools.lint_cpp [--fix]

Checks the C++ module in three ways: clang-format, clang-tidy, and the compiler on each unit alone,
with warnings as errors. `--fix` only formats it.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tritonops.runtime.native import build
from tritonops.runtime.native.extension import SOURCES, compiler_name

ROOT = Path(__file__).parents[1]
TOOLS = Path(sysconfig.get_path("scripts"))  # where their wheels put clang-format and clang-tidy
FILES = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp"))
WARNINGS = ["-Wall", "-Wextra", "-Wold-style-cast", "-Werror"]
FLAGS = ["-std=c++20", "-fvisibility=hidden", "-DNDEBUG", *WARNINGS, *build.header_flags()]


def passes(command: Sequence[object]) -> bool:
    """A command's output is printed in one piece, and only if it fails."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != 0:
        print(done.stdout, flush=True)
    return done.returncode == 0


def is_formatted() -> bool:
    return passes([TOOLS / "clang-format", "--dry-run", "-Werror", *FILES])


def is_tidy(folder: Path) -> bool:
    """It reads all units as one, which also shows that no two of their private names clash."""
    unity = build.write_unity_source(build.units_in(SOURCES), folder / "unity.cpp")
    options = "--quiet", "--experimental-custom-checks", f"--config-file={ROOT / '.clang-tidy'}"
    return passes([TOOLS / "clang-tidy", *options, unity, "--", *FLAGS, "-Wcomma"])


def compiles_alone(unit: Path, prelude: Path) -> bool:
    return passes([compiler_name(), *FLAGS, "-include", prelude, "-fsyntax-only", unit])


def main(*arguments: str) -> bool:
    if arguments == ("--fix",):
        return passes([TOOLS / "clang-format", "-i", *FILES])
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(os.cpu_count()) as pool:
        checks = [pool.submit(is_formatted), pool.submit(is_tidy, Path(name))]
        prelude = build.precompile_prelude(SOURCES, Path(name), FLAGS)
        checks += [pool.submit(compiles_alone, unit, prelude) for unit in build.units_in(SOURCES)]
        return all(check.result() for check in checks)


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
