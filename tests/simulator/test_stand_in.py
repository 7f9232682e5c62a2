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
FILES = [
    "runtime/test_cuda.py",
    "simulator/test_stand_in_races.py",
    "capture/test_barriers.py",
    "capture/test_offloading.py",
    "capture/test_unseen_writes.py::test_the_heads_weight_changes_while_logits_are_held",
    "compare/test_scripts.py::test_where_a_step_ends[steps in backward]",
    "compiler/test_windows.py::test_upsampling_keeps_a_few_channels_last",
    "fusion/test_head_waits.py",
    "frontend/test_stacks.py",
    "frontend/test_peak.py",
]


@pytest.mark.parametrize("file", FILES)
def test_on_the_stand_in(file):
    command = ["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", ROOT / "tests" / file]
    output = run_python(*command, TEST_TIMEOUT="240", TRITONOPS_ROUTER="native", **environment())
    summary = output.splitlines()[-1]
    assert re.match(r"\d+ passed(, \d+ warnings?)? in ", summary), output  # and nothing skipped
