"""With no GPU, the tests that need one run on the CUDA stand-in."""

import re

import pytest
import torch

from tests.cuda_stand_in.build import environment
from tests.support import ROOT, run_python

pytestmark = [
    pytest.mark.simulator,
    pytest.mark.nvidia,
    pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch"),
]


def test_the_cuda_path():
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/test_cuda.py"]
    summary = run_python(
        *command, TEST_TIMEOUT="240", TRITONOPS_ROUTER="native", **environment()
    ).splitlines()[-1]
    assert re.match(r"\d+ passed, 1 skipped", summary)
