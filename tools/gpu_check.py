"""Tests and timings on a GPU, in three parts that each run alone in under 9 minutes.

training  training steps beside their peers, the head and its loss, and the row kernels
tests     the tests of CUDA's behaviour, and then the rest of the quick suite
kernels   every other kernel beside its peers, and host time

A part writes PART.log and PART.json as it goes. It passes only if all ran and nothing failed.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from packaging.version import Version

from perf import report
from perf.peers import WORKERS
from tritonops.runtime.native.module import extension

from .journal import Journal

MINUTES = 8.5
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
XDIST = ["-n", str(WORKERS), "--dist", "worksteal", "--max-worker-restart=99"]
PARALLEL = XDIST if find_spec("xdist") else []
QUICK = ["-m", "not slow and not offline and not simulator"]
CUDA_TESTS = ["tests/runtime/test_cuda.py", "tests/capture/test_barriers.py"]
# Built-in ops launch from Python until the C++ module is built.
BUILT_IN_TESTS = [
    f"tests/ops/test_{x}.py" for x in ("diagonal", "library", "elementwise", "packing")
]
COPY_CEILING = "perf/test_kernels.py::test_copy_ceiling"
OLDEST_BENCHMARK = Version("5.2")  # the first whose rounds have a teardown
LOAD_MODULE = """
from tritonops.runtime.native import fast_path
print("fast path:", fast_path.description())
raise SystemExit(fast_path.native_module() is None)
"""


class Step(NamedTuple):
    name: str
    until: float  # the share of the part's time by which it must end
    arguments: Sequence[str]  # pytest's


class Part(NamedTuple):
    warm_up: Sequence[str]  # a command that fills the compilers' caches during the C++ build
    warm_up_until: float  # the share of the time for which it may outlast the build
    steps: Sequence[Step]
    is_timed: bool = True


def training_step(way: str, until: float) -> Step:
    """In a process of its own, since Liger Kernel's patch stays."""
    return Step(f"step, {way}", until, ["perf/test_training.py::test_step", "-k", way])


PARTS = {
    "training": Part(
        [sys.executable, "-m", "perf.peers", "training"],
        0.45,
        [
            training_step("fused", 0.65),
            training_step("plain", 0.7),
            training_step("liger", 0.75),
            training_step("inductor", 0.85),
            Step("head", 0.9, ["perf/test_training.py::test_head"]),
            Step("row kernels", 1, [COPY_CEILING, "perf/test_kernels.py::test_row_kernel"]),
        ],
    ),
    "tests": Part(
        [*PYTEST, *PARALLEL, *QUICK, *BUILT_IN_TESTS],
        0,
        [
            Step("CUDA", 0.6, [*PARALLEL, *CUDA_TESTS]),
            Step("quick suite", 1, [*PARALLEL, *QUICK, *(f"--ignore={x}" for x in CUDA_TESTS)]),
        ],
        is_timed=False,
    ),
    "kernels": Part(
        [sys.executable, "-m", "perf.peers", "kernels"],
        0.4,
        [
            Step("other kernels", 0.87, [COPY_CEILING, "perf/test_kernels.py::test_other_kernel"]),
            Step("host time", 1, ["perf/test_host.py"]),
        ],
    ),
}


class MissingModule(Exception):
    """Without the C++ module, fused code runs as plain PyTorch."""


def say(log: Path, text: str) -> None:
    print(text, flush=True)
    with log.open("a") as file:
        print(text, file=file)


@contextlib.contextmanager
def running(command: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """The process is killed when the block ends, with its workers and compilers."""
    environment = {"PYTHONUNBUFFERED": "1", "TEST_TIMEOUT": "60", **os.environ}
    with log.open("a") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    """Its exit status, or None if time ran out."""
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None


def run(command: Sequence[str], log: Path, deadline: float) -> int | None:
    with running(command, log) as process:
        return wait(process, deadline)


def require_module(log: Path, deadline: float) -> None:
    """Builds the C++ module if it must, and copies the build's log beside `log`."""
    with tempfile.NamedTemporaryFile("r") as output:
        status = run([sys.executable, "-c", LOAD_MODULE], Path(output.name), deadline)
        say(log, output.read().strip())
    build_log = extension.library.with_suffix(".log")
    if build_log.exists():
        shutil.copyfile(build_log, log.with_name("build.log"))
    if status != 0:
        reason = "was not built in time" if status is None else "is missing"
        raise MissingModule(f"the C++ module {reason}, so nothing was tested or timed")


def run_tests(log: Path, name: str, deadline: float, *arguments: str) -> bool:
    """Says what became of them, and whether all ran, some passed and none failed.

    After a test that hangs, or with `-x` one that fails, the rest go on in a new process.
    """
    if time.monotonic() >= deadline:
        say(log, f"{name}: not reached")
        return False
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder, "journal"))
        command = [*PYTEST, "-p", "tools.journal", f"--journal={journal.path}", "--once"]
        while (status := run([*command, *arguments], log, deadline)) is not None:
            states = {test: result.state for test, result in journal.read().items()}
            hung = [test for test, state in states.items() if state == "started"]
            journal.add("hung", *hung)
            is_cut_short = "-x" in arguments and status == 1 and "waiting" in states.values()
            if not hung and not is_cut_short:
                break
        results = journal.read()
        say(log, f"{name}: {journal.total()}" + ". Time ran out" * (status is None))
    failed = [
        f"{state}: {test} {note}".strip()
        for test, (state, note, *_) in results.items()
        if state in ("failed", "hung")
    ]
    left = Counter(
        f"skipped, {note.removeprefix('Skipped: ')}" if note else f"not run, {test.split('::')[0]}"
        for test, (state, note, *_) in results.items()
        if state in ("skipped", "waiting", "started")
    )
    for line in [*failed[:20], *(f"{count} {what}" for what, count in left.items())]:
        say(log, f"  {line}")
    return status == 0 and {x.state for x in results.values()} - {"skipped"} == {"passed"}


def unusable_benchmark() -> str | None:
    """What there is of pytest-benchmark, if it cannot take the timings."""
    try:
        version = metadata.version("pytest-benchmark")
    except metadata.PackageNotFoundError:
        return "none"
    return version if Version(version) < OLDEST_BENCHMARK else None


def run_part(name: str, folder: Path, minutes: float) -> bool:
    start, part = time.monotonic(), PARTS[name]
    log, results = folder / f"{name}.log", folder / f"{name}.json"
    log.unlink(missing_ok=True)
    results.unlink(missing_ok=True)

    def deadline(share: float) -> float:
        return start + share * minutes * 60

    # It ends before the first step begins, so that nothing compiles while another process is timed.
    with running(part.warm_up, log) as warm_up:
        require_module(log, deadline(1))
        wait(warm_up, deadline(part.warm_up_until))
    # A failure ends a timing's process, since a failed capture spoils all later ones.
    options = ["-x", "--benchmark-quiet", f"--results={results}"] if part.is_timed else []
    unfinished = []
    for step in part.steps:
        say(log, f"-- {step.name}, from second {time.monotonic() - start:.0f}")
        if not run_tests(log, step.name, deadline(step.until), *options, *step.arguments):
            unfinished.append(step.name)
    if results.exists():
        say(log, report.text(json.loads(results.read_text())))
    say(log, f"{name}: NOT PASSED: {'; '.join(unfinished)}" if unfinished else f"{name}: passed")
    return not unfinished


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "python3 -m tools.gpu_check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", default=["training"], help="by default, training")
    out = os.environ.get("OUT", "build")
    parser.add_argument("--out", type=Path, default=out, help="by default, $OUT or build")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="for each part")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}: choose among {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    if any(PARTS[name].is_timed for name in options.parts) and (found := unusable_benchmark()):
        parser.error(
            f"timings need pytest-benchmark {OLDEST_BENCHMARK} or later, and this Python has "
            f'{found}. "A short visit to a GPU" in docs/development.md says how to bring its wheel'
        )
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        passed = [run_part(name, options.out, options.minutes) for name in options.parts]
    except MissingModule as error:
        print(f"gpu-check: NOT PASSED: {error}. See the logs in {options.out}")
        return 1
    return int(not all(passed))


if __name__ == "__main__":
    # Inductor would move Triton's cache in some processes, which would then miss the warm-up.
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    sys.exit(main(sys.argv[1:]))
