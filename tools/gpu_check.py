"""usage: python3 -m tools.gpu_check [FOLDER [MINUTES]]

Makes the most of a short time on a GPU, 9 minutes unless told: a smoke test, the kernels' timings,
training steps, host time, and then the suite. Each writes to the folder, by default $OUT or build,
as it goes, and is stopped when its share of the time is up. It installs nothing.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import torch

from perf import report
from tritonops.runtime import router

from .journal import Journal

SMOKE = "tests/test_cuda.py"
WORKERS = ["-n", str(min(os.cpu_count(), 14)), "--dist", "worksteal", "--max-worker-restart=99"]
WORKERS *= find_spec("xdist") is not None
TRAINING = ["plain", "fused", "liger", "inductor", "switch", "backend"]  # see perf/test_training.py


def run(command, log, deadline):
    """Its exit status, or None if time ran out."""
    environment = {"PYTHONUNBUFFERED": "1", "TEST_TIMEOUT": "60", **os.environ}
    with log.open("a") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # and with it, workers and compilers
        process.wait()


def run_tests(folder, name, deadline, *arguments):
    """Prints what became of them, and tells whether none failed.

    After a test that hangs, or with `-x` one that fails, the rest go on in a new process.
    """
    folder.mkdir(exist_ok=True)
    if time.monotonic() >= deadline:
        print(f"{name}: not reached")
        return True
    journal, log = Journal(folder / f"{name}.journal"), folder / f"{name}.txt"
    journal.path.unlink(missing_ok=True), log.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
    command += ["-p", "tools.journal", f"--journal={journal.path}", "--once", *arguments]
    while (status := run(command, log, deadline)) is not None:
        states = {test: state for test, (state, _) in journal.read().items()}
        hung = [test for test, state in states.items() if state == "started"]
        journal.add("hung", *hung)
        is_cut_short = "-x" in arguments and status == 1 and "waiting" in states.values()
        if not hung and not is_cut_short:
            break
    results = journal.read()
    print(f"{name}: {journal.total()}" + ". Time ran out" * (status is None))
    failed = [
        f"{state}: {test} {note}".strip()
        for test, (state, note) in results.items()
        if state in ("failed", "hung")
    ]
    left = Counter(
        f"skipped, {note.removeprefix('Skipped: ')}" if note else f"not run, {test.split('::')[0]}"
        for test, (state, note) in results.items()
        if state in ("skipped", "waiting", "started")
    )
    for line in [*failed[:20], *(f"{count} {what}" for what, count in left.items())]:
        print(f"  {line}", flush=True)
    return not failed and status in (0, None)


def main(folder=None, minutes=9):
    start, folder = time.monotonic(), Path(folder or os.environ.get("OUT", "build"))
    folder.mkdir(parents=True, exist_ok=True)
    results = folder / "perf.json"
    results.unlink(missing_ok=True)

    def until(ninths):
        return start + float(minutes) * 60 * ninths / 9

    def timed(name, deadline, *tests):
        """In a process of its own, which a failure ends: a failed capture spoils all later ones."""
        options = ["-x", f"--results={results}", "-m", "not simulator"]
        return run_tests(folder / "logs", name, deadline, *options, *tests)

    print(f"router: {router.description()}", flush=True)  # which waits a minute for its build
    verdicts = [run_tests(folder / "logs", "smoke", until(2), *WORKERS, SMOKE)]
    run([sys.executable, "-m", "perf.peers"], folder / "logs/compiling.txt", until(3))
    verdicts.append(timed("kernels", until(4.5), "perf/test_kernels.py"))
    for way in TRAINING:
        verdicts.append(timed(f"training-{way}", until(7), "perf/test_training.py", "-k", way))
    verdicts.append(timed("host", until(7.5), "perf/test_host.py"))
    if results.exists():
        tables = report.text(json.loads(results.read_text()))
        (folder / "tables.txt").write_text(tables)
        print(tables, flush=True)
    quick = ["-m", "not slow and not offline and not simulator"]
    verdicts.append(run_tests(folder / "logs", "suite", until(8.9), *WORKERS, *quick))
    # Few files may come back from a borrowed machine.
    logs = sorted((folder / "logs").iterdir())
    (folder / "logs.txt").write_text("".join(f"== {x.name}\n{x.read_text()}\n" for x in logs))
    shutil.rmtree(folder / "logs")
    return not all(verdicts)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU")
    sys.exit(main(*sys.argv[1:]))
