"""usage: python -m tools.gpu_check FOLDER [MINUTES]

Makes the most of a short time on a GPU, 9 minutes unless told: a smoke test, then the timings, then
the suite. Each writes to the folder as it goes, and is stopped when its share of the time is up.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from tritonops.runtime import router

from .journal import Journal

SMOKE = "tests/test_cuda.py"
WORKERS = ["-n", str(min(os.cpu_count(), 14)), "--dist", "worksteal", "--max-worker-restart=99"]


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
    """Prints what became of them, and tells whether none failed."""
    journal, log = Journal(folder / f"{name}.journal"), folder / f"{name}.txt"
    journal.path.unlink(missing_ok=True), log.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
    command += ["-p", "tools.journal", f"--journal={journal.path}", *arguments]
    while (status := run(command, log, deadline)) is not None:
        if not (
            hung := [test for test, (state, _) in journal.read().items() if state == "started"]
        ):
            break
        journal.add("hung", *hung)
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
    return not failed and status in (0, None) and "passed" in (s for s, _ in results.values())


def main(folder, minutes=9):
    start, folder = time.monotonic(), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    results = folder / "perf.json"
    results.unlink(missing_ok=True)

    def until(ninths):
        return start + float(minutes) * 60 * ninths / 9

    router.native()  # its build takes about as long as the smoke test, which does without it
    with mock.patch.dict(os.environ, TRITONOPS_ROUTER="python"):
        verdicts = [run_tests(folder, "smoke", until(1), *WORKERS, SMOKE)]
    run([sys.executable, "-m", "perf.peers"], Path(os.devnull), until(3))
    timings = [f"perf/test_{name}.py" for name in ("training", "kernels", "host")]
    options = ["--benchmark-quiet", f"--results={results}", "-m", "not simulator"]
    verdicts.append(run_tests(folder, "timings", until(6), *options, *timings))
    if results.exists():
        subprocess.run([sys.executable, "-m", "perf.report", results], check=False)
    quick = ["-m", "not slow and not offline and not simulator"]
    verdicts.append(run_tests(folder, "suite", until(8.9), *WORKERS, *quick))
    return not all(verdicts)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU")
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
