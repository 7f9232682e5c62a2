"""What a process waits for at its start: with no cache, with only the C++ module, and with all."""

import os
import subprocess
import sys

import pytest

from tritonops.runtime.native.extension import SOURCES, build_options, is_whole

from .timing import first_call_seconds, seconds_per_call

pytestmark = pytest.mark.benchmark(group="first call")


def test_the_build(benchmark, tmp_path, save):
    library = tmp_path / "tritonops_native.so"
    script = SOURCES.with_name("native") / "build.py"
    command = [sys.executable, "-P", script, SOURCES, library, *build_options()]
    seconds = seconds_per_call(benchmark, lambda: subprocess.run(command, check=True))
    assert is_whole(library)
    save("first call", "building the C++ module", seconds={"cold": seconds})


CALLS = {
    "a fused GELU": ("gelu", "tritonops.fuse"),
    "a GELU under torch.compile": ("gelu", "torch.compile"),
    "a training step of 4 layers": ("step", "fuse_model", "4"),
    "a training step of 32 layers": ("step", "fuse_model", "32"),
    "48 calls of `generate`": ("generate", "fuse_model"),
}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """For each call, the folder that its cold start has filled."""
    return {name: tmp_path_factory.mktemp("cache") for name in CALLS}


@pytest.mark.parametrize("start", ["cold", "restart", "plain"])
@pytest.mark.parametrize(
    "name",
    # Without a GPU torch.compile would build C++, which is other work.
    [pytest.param(x, marks=[pytest.mark.gpu] * ("torch.compile" in x)) for x in CALLS],
)
def test_a_first_call(benchmark, name, start, caches, save):
    kind, way, *others = CALLS[name]
    if start == "plain":
        way = "eager"
    if start == "restart" and not os.listdir(caches[name]):
        pytest.skip("it needs the cold start to have run")
    seconds = first_call_seconds(benchmark, caches[name], kind, way, *others)
    save("first call", name, seconds={start: seconds})
