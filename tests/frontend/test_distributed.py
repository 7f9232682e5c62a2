import subprocess
import sys

from tests.support import ROOT


def test_two_processes(tmp_path):
    command = [
        sys.executable,
        "-Xfaulthandler",
        "-m",
        "tests.distributed_worker",
        tmp_path / "store",
    ]
    workers = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
