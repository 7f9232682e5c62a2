"""A lazy result has eager's strides, even in a dimension of size 1, whatever was called before."""

import pytest
import torch
from torch.nn import functional as F

import tritonops
from tests.support import DEVICE, assert_same, is_lazy, launches, rand

# Those of one shape differ only in strides that address nothing, or else in their gaps.
IMAGES = {
    "grey, channels last": ((2, 1, 4, 6), (24, 1, 6, 1)),
    "grey": ((2, 1, 4, 6), (24, 24, 6, 1)),
    "a channel of a crop": ((2, 1, 4, 6), (144, 48, 6, 1)),
    "a channel, channels last": ((2, 1, 4, 6), (72, 1, 18, 3)),
    "pooled, channels last": ((2, 3, 1, 1), (3, 1, 3, 3)),
    "pooled": ((2, 3, 1, 1), (3, 1, 1, 1)),
    "one image, channels last": ((1, 3, 4, 6), (72, 1, 18, 3)),
    "one image, permuted from rows of pixels": ((1, 3, 4, 6), (3, 1, 18, 3)),
    "channels last": ((2, 3, 4, 6), (72, 1, 18, 3)),
}
FUNCTIONS = {
    "a number as an operand": lambda x: x / 255,
    "a number as a parameter": lambda x: x.clamp(max=1),
    "one operand": torch.relu,
    "two operands": lambda x: x + x,
    "a broadcast operand": lambda x: torch.copysign(x, x.new_ones(x.shape[1], 1, 1)),
    "allocated like its input": F.hardtanh,
    "always contiguous": lambda x: 2**x,
    "a masked fill": lambda x: x.masked_fill(x > 0, 0),
    "a cast": lambda x: x.bfloat16(),
    "a clone": lambda x: x.clone(),
    "a change of format": lambda x: x.clone(memory_format=torch.channels_last),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2),
    "padding": lambda x: F.pad(x, (1, 1, 1, 1)),
    "pooling": lambda x: F.max_pool2d(x, 3, 1, 1),
    "a join": lambda x: torch.cat([x, x], 1),
    "a norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "a softmax": lambda x: x.log_softmax(-1),
    "a triangle": torch.tril,
    "a flip": lambda x: x.flip(3),
    "zeros like it": torch.zeros_like,
    "a view": lambda x: x.clone().flatten(2),
    "a reduction": lambda x: x - x.mean((2, 3), keepdim=True),
}


def image(name):
    return rand(512).as_strided(*IMAGES[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_layout_after_those_that_resemble_it(name):
    function, found = FUNCTIONS[name], {}

    @tritonops.fuse
    def note_strides(x, layout):
        result = function(x)
        assert is_lazy(result)
        found[layout] = result.stride()

    for layout in IMAGES:
        note_strides(image(layout), layout)
    assert found == {layout: function(image(layout)).stride() for layout in IMAGES}


@pytest.mark.parametrize("layout", ["grey", "one image, permuted from rows of pixels"])
def test_a_convolutions_result_can_be_viewed_as_in_eager(layout):
    x = image(layout)
    weight = torch.ones(4, x.shape[1], 1, 1, device=DEVICE)

    def features(x):
        return F.conv2d((x / 255).relu() if len(x) > 1 else x / 255 - 1, weight)

    with tritonops.fusing():
        features(x.clone(memory_format=torch.channels_last))
        with launches():
            found = features(x)
    assert found.stride() == features(x).stride()
    assert_same(found.view(len(x), -1), features(x).view(len(x), -1))
