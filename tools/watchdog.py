"""A pytest plugin: a test that hangs ends its process, with every thread's stack."""

import faulthandler
import os

import pytest

SECONDS = float(os.environ.get("TEST_TIMEOUT", 300))
SLOW_FACTOR = 6
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # the real one, since nothing is being captured now


@pytest.fixture(autouse=True)
def watchdog(request):
    seconds = SECONDS * (SLOW_FACTOR if request.node.get_closest_marker("slow") else 1)
    faulthandler.dump_traceback_later(seconds, exit=True, file=request.config.stash[_STDERR])
    yield
    faulthandler.cancel_dump_traceback_later()
