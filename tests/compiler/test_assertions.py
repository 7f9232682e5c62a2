"""What PyTorch's kernels assert on the device, ours do. A failure would end a GPU's context."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests.support import DEVICE, assert_same, launches, rand
from tritonops import fuse, fused
from tritonops.frontend.backend import compile_graph
from tritonops.simulator import DeviceFault

pytestmark = pytest.mark.simulator


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 11), nn.Linear(11, 11)

    def forward(self, x, target):
        return F.cross_entropy(self.head(x), target)


def gathered(x, index):
    return x.gather(1, index[:, None]) * 2


tritonops.fuse_model(model := LanguageModel())
rows = torch.arange(5, device=DEVICE)
# Each takes a 5 x 11 matrix and 5 indices, with the name that its message gives.
CALLS = {
    "gather": (fuse(gathered), "gathered: gather"),
    "index": (fuse(lambda x, i: x[:, i] * 2), "index"),
    "two indices": (fuse(lambda x, i: x[rows, i] * 2), "index"),
    "embedding": (fuse(lambda x, i: F.embedding(i, x.T) * 2), "embedding"),
    "scatter": (fuse(lambda x, i: x.scatter(1, i[:, None], 0.0)), "scatter"),
    "index_add": (
        fuse(lambda x, i: x.index_add(1, i.repeat(4), x[:, :10].repeat(1, 2))),
        "index_add",
    ),
    "one_hot": (fuse(lambda x, i: F.one_hot(i, 11) * x), "one_hot"),
    "nll_loss": (fuse(F.nll_loss), "nll_loss"),
    "cross_entropy": (fused.cross_entropy, "cross_entropy"),
    "linear": (lambda x, i: fused.linear_cross_entropy(x, rand(11, 11), i), "linear_cross_entropy"),
    "logprobs": (lambda x, i: fused.linear_logprobs(x, rand(11, 11), i), "linear_logprobs"),
    "a model": (model, "cross_entropy"),
    "the backend": (torch.compile(gathered, backend=compile_graph), "gather"),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_index_out_of_range_stops_the_kernel(name):
    (function, op), x = CALLS[name], rand(5, 11)
    with launches():
        function(x, torch.tensor([0, 10, 3, 3, 7]))
    for wild in (11, -12, 2**40):
        with pytest.raises(DeviceFault, match=f"{op}.*index {wild} is out of range"):
            function(x, torch.tensor([0, 10, 3, wild, 7]))


@pytest.mark.parametrize("count", [1, 20])
def test_an_index_into_a_dimension_of_size_1_is_asserted(count):
    with pytest.raises(DeviceFault, match="index 1 is out of range"):
        fuse(lambda x, i: x.gather(1, i) * 2)(rand(5, 1), torch.ones(5, count).long())


def test_lanes_past_the_end_assert_nothing():
    x, index = rand(5, 11), torch.randint(1, 12, (5, 3))
    with launches(1):
        assert_same(fuse(lambda x, i: x.gather(1, i - 1))(x, index), x.gather(1, index - 1))


@pytest.mark.parametrize("function", [lambda p: F.binary_cross_entropy(p, p), torch.bernoulli])
def test_a_chance_must_be_between_0_and_1(function):
    op, chances = fuse(function), torch.rand(5, 11)
    with launches():
        op(chances)
    with pytest.raises(DeviceFault, match="between 0 and 1"):
        op(chances + 0.5)


def test_a_users_own_assertion_is_not_dropped():
    with pytest.raises(RuntimeError, match="single nonzero value"):
        fuse(lambda x: torch._assert_async(x.sum() > 0) or x * 2)(-rand(4).abs())


def test_a_functions_name_stays_text():
    def function(x, index):
        return gathered(x, index)

    function.__name__ = '");\n$1 %s #'
    with pytest.raises(DeviceFault, match="index 11 is"):
        fuse(function)(rand(5, 11), torch.full((5,), 11))
