"""`python -m tritonops compare`: starts each run of a script, and prints the comparison."""

import argparse
import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .child import RECORD_FILE, REQUEST_FILE, ScriptRequest
from .comparison import check_options, compare_runs
from .judgement import NOT_COMPARED
from .record import RunRecord, RunRequest

CHILD_COMMAND = "compare-child"
INTERRUPTED = 128 + signal.SIGINT
DESCRIPTION = (
    "Run the first steps of a script, plain and fused, and compare their results and costs. "
    "The exit status is 0 if they agree, 1 if they differ, and 2 if they could not be compared."
)
_SIDE_EFFECTS = "The script's side effects, such as the files that it writes, happen twice"
_STDERR = 2  # the script's output goes there, so that the comparison has stdout to itself


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, default=3, help="steps whose values are compared (default: 3)")
    add("--tolerance", type=float, help="the relative difference to allow (default: by dtype)")
    add("--seed", type=int, default=0, help="for a script that sets none (default: 0)")
    add("--training", action="store_true", help="wait for an optimiser, however late it is made")
    add(
        "--no-reruns", action="store_true", help="run the script twice only, even if results differ"
    )
    add("--simulator", action="store_true", help="run the kernels on the CPU, with no GPU")
    add("script", nargs=argparse.REMAINDER, help="a Python file, and its arguments")


def compare_script(options: argparse.Namespace) -> int:
    """Gives the exit status."""
    try:
        _check(options)
    except ValueError as error:
        print(f"tritonops {error}", file=sys.stderr)
        return NOT_COMPARED
    again = "" if options.no_reruns else ", and up to four more times if the results differ"
    _say(f"{_SIDE_EFFECTS}{again}.")
    # A run is in a session of its own, so it would outlive this process.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        run = functools.partial(_run, options)
        comparison = compare_runs(run, options.steps, options.tolerance, not options.no_reruns)
    except KeyboardInterrupt:
        _say("interrupted")
        return INTERRUPTED
    print(comparison)
    return comparison.status


def _check(options: argparse.Namespace) -> None:
    check_options(options.steps, options.tolerance)
    if not 0 <= options.seed < 2**32:
        raise ValueError(f"compare: seed must be from 0 to 2**32 - 1, got {options.seed}")
    if not options.script:
        raise ValueError("compare: needs a script, as in `python -m tritonops compare train.py`")
    if not Path(options.script[0]).is_file():
        raise ValueError(f"compare: {options.script[0]} is not a file")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("compare: runs one process, so start it without torchrun")


def _say(message: str) -> None:
    print(f"tritonops compare: {message}", file=sys.stderr, flush=True)


def _run(options: argparse.Namespace, request: RunRequest) -> RunRecord:
    watched = f", watching step {request.watched_step}'s modules" if request.watched_step else ""
    control = ", with other rounding" if request.is_control else ""
    _say(f"the {'fused' if request.is_fused else 'plain'} run{watched}{control}")
    environment = {"PYTHONHASHSEED": str(options.seed), **os.environ}
    environment["TRITONOPS_DISABLE"] = "0" if request.is_fused else "1"
    with tempfile.TemporaryDirectory() as folder:
        asked = ScriptRequest(request, options.script, options.seed, options.training)
        Path(folder, REQUEST_FILE).write_bytes(pickle.dumps(asked))
        command = [sys.executable, "-m", "tritonops", CHILD_COMMAND, folder]
        status = _wait_for(command + ["--simulator"] * options.simulator, environment)
        if status == 0 and (path := Path(folder, RECORD_FILE)).exists():
            record: RunRecord = pickle.loads(path.read_bytes())
            return record
    if status < 0:
        return RunRecord(error=f"its process was killed: {signal.strsignal(-status)}")
    return RunRecord(error=f"its process exited with status {status}")


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Ctrl-C does not reach the script, whose own handler might save a checkpoint."""
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=_STDERR, start_new_session=True
    ) as process:
        try:
            return process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its data loader's workers
