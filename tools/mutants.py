"""usage: python -m tools.mutants [PATTERN]

Puts each fault of tests/mutants/ into a copy of the package, and runs the tests that should
catch it. Only tests that every `make test` runs count, so none that a sweep draws.

A mutant replaces the text `old` of a `file` with `new`. Its `tests` are a file under tests/, and
then a selection for pytest's `-k`. One in C++ takes the incremental build, so that only its own
unit is compiled again.
"""

import contextlib
import io
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import tomllib
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

ROOT = Path(__file__).parents[1]
MUTANTS = {
    name: mutant
    for path in sorted((ROOT / "tests/mutants").glob("*.toml"))
    for name, mutant in tomllib.loads(path.read_text()).items()
}
TESTS_FAILED = 1  # pytest's status. Any other failure, such as of an import, catches nothing


def build_failure():
    """Without the C++ module most tests would fail, which would prove nothing."""
    os.environ["TRITONOPS_BUILD"] = "incremental"
    from tritonops.runtime.native.module import extension

    return None if extension.get(waits=True) else extension.failure


def run_tests(name):
    """Runs in a process of its own, which has not imported the package."""
    import pytest

    mutant = MUTANTS[name]
    with tempfile.TemporaryDirectory() as copy:
        for part in ("tritonops", "tests", "tools", "perf", "examples"):
            shutil.copytree(ROOT / part, Path(copy, part))
        shutil.copy(ROOT / "pyproject.toml", copy)
        path = Path(copy, "tritonops", mutant["file"])
        path.write_text(path.read_text().replace(mutant["old"], mutant["new"]))
        os.chdir(copy)
        sys.path.insert(0, copy)
        for module in [module for module in sys.modules if module.startswith("tools")]:
            del sys.modules[module]
        if path.suffix in (".cpp", ".h") and (failure := build_failure()):
            return False, failure
        file, _, selection = mutant["tests"].partition(": ")
        options = ["-x", "-q", "-m", "not slow and not drawn", "-k", selection]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = pytest.main([*options, f"tests/{file}"])
    return status == TESTS_FAILED, printed.getvalue()


def report(name, sender):
    sender.send(run_tests(name))


def run_in_own_process(context, name):
    """A process that dies has proved nothing, since the crash may have another cause."""
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=report, args=(name, sender))).start()
    sender.close()
    try:
        return name, *receiver.recv()
    except EOFError:
        return name, False, "its process crashed or hung"
    finally:
        process.join()


def main(pattern=""):
    names, survivors = [name for name in MUTANTS if re.search(pattern, name)], 0
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "triton", "hypothesis"])
    with ThreadPool() as pool:
        for name, is_caught, printed in pool.imap_unordered(
            partial(run_in_own_process, context), names
        ):
            print(f"{'caught' if is_caught else 'SURVIVED'}: {name}", flush=True)
            if not is_caught:
                survivors += 1
                print(printed[-500:])
    print(f"{len(names) - survivors} of {len(names)} mutants caught")
    return survivors > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
