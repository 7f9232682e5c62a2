"""Each family of kernels once, for this GPU or target. `test_amd.py` runs it for AMD's."""

import pytest
import torch
from torch.nn import functional as F

import tritonops
from tests.kinds import KINDS, assert_agrees_with_cpu
from tests.support import DEVICE, assert_same, launches, rand


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_op(kind):
    assert_agrees_with_cpu(kind, DEVICE)


def far(x):
    """A view whose offsets need 64 bits, and so no buffer instructions. Its storage stays idle."""
    return torch.empty_strided((2, 64), (2**29, 1), device=x.device).copy_(x[:2, :64])


def looked_up(x):
    return x.triu().gather(0, (x > 0).long())


CALLS = {
    "transposing": (lambda x: tritonops.contiguous(x.T), lambda x: x.T),
    "narrow, with a tail": (lambda x: tritonops.neg(x[0].bfloat16()), lambda x: -x[0].bfloat16()),
    "math library": (tritonops.gelu, F.gelu),
    "bands": (tritonops.tril, torch.tril),
    "sums across lanes": (tritonops.trace, torch.trace),
    "a long, unaligned row": (
        lambda x: tritonops.fuse(torch.logsumexp)(x.flatten()[1:], 0),
        lambda x: x.flatten()[1:].logsumexp(0),
    ),
    "positions and a gather": (tritonops.fuse(looked_up), looked_up),
    "past 2 GiB": (lambda x: tritonops.neg(far(x)), lambda x: -x[:2, :64]),
    "AMD's float8": (
        lambda x: tritonops.to(x, torch.float8_e4m3fnuz),
        lambda x: x.to(torch.float8_e4m3fnuz),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_family(name):
    (ours, theirs), x = CALLS[name], rand(70, 67)
    with launches(1):
        assert_same(ours(x), theirs(x), exact=False)
