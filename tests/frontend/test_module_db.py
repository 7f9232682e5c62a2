"""Each of PyTorch's modules on its own sample inputs, between fused calls, under `fuse_model`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import tritonops
from tests.support import DEVICE, launches


def on_floats(function, tree):
    return tree_map_only(torch.Tensor, lambda x: function(x) if x.is_floating_point() else x, tree)


class Between(nn.Module):
    """Its module gets lazy inputs, and its results are read by calls that fuse."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, args, kwargs):
        args = [on_floats(lambda x: x * 2 * 0.5, x) if torch.is_tensor(x) else x for x in args]
        results = [x for x in tree_leaves(self.module(*args, **kwargs)) if torch.is_tensor(x)]
        return on_floats(lambda x: x * 3 + 1, results)


def without_dropout(module):
    """Our masks are not ATen's."""
    for each in module.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0.0
        if isinstance(each, nn.MultiheadAttention):
            each.dropout = 0.0
    return module


def outcome(model, inputs, is_training):
    """Results and buffers, and in training the gradients."""
    inputs = copy.deepcopy(on_floats(lambda x: x.detach().requires_grad_(x.requires_grad), inputs))
    torch.manual_seed(0)
    with torch.set_grad_enabled(is_training):
        results = model(*inputs)
    leaves = [*tree_leaves(inputs), *model.parameters()]
    leaves = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    tracked = [x for x in results if x.requires_grad]
    grads = [torch.rand_like(x.detach().contiguous()) for x in tracked]
    found = torch.autograd.grad(tracked, leaves, grads, allow_unused=True) if tracked else ()
    return results, list(model.buffers()), found


@pytest.mark.parametrize("is_training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.sweep(every=75)
def test_module(info, is_training):
    samples = info.module_inputs_func(info, DEVICE, torch.float64, True, is_training)
    with launches():
        for sample in samples:
            built, given = sample.constructor_input, sample.forward_input
            inputs = list(given.args), given.kwargs
            module = info.module_cls(*built.args, **built.kwargs).to(DEVICE, torch.float64)
            plain = Between(without_dropout(module)).train(is_training)
            tritonops.fuse_model(model := copy.deepcopy(plain))
            torch.testing.assert_close(
                outcome(model, inputs, is_training),
                outcome(plain, inputs, is_training),
                equal_nan=True,
                msg=lambda text, sample=sample: f"{sample.desc}: {text}",
            )
