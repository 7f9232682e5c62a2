"""A lazy result has eager's strides, even in a dimension of size 1, whatever was called before."""

import pytest
import torch
from torch.nn import functional as F

import tritonops
from tests.support import DEVICE, assert_same, is_lazy, launches, rand

# Shapes and strides. Those of one shape are easy to confuse: they differ only in gaps, or in the
# stride of a dimension of size 1.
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
    "operands in reverse": lambda x: torch.rsub(x, x.contiguous()),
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
def test_strides_match_eagers_after_similar_layouts(name):
    function = FUNCTIONS[name]
    found = {}

    @tritonops.fuse
    def note_strides(x, layout):
        result = function(x)
        assert is_lazy(result)
        found[layout] = result.stride()

    for layout in IMAGES:
        note_strides(image(layout), layout)
    assert found == {layout: function(image(layout)).stride() for layout in IMAGES}


@pytest.mark.parametrize(
    "layout, prepare",
    [("grey", torch.relu), ("one image, permuted from rows of pixels", lambda x: x - 1)],
    ids=["grey", "permuted"],
)
def test_a_convolutions_result_can_be_viewed_as_in_eager(layout, prepare):
    x = image(layout)
    weight = torch.ones(4, x.shape[1], 1, 1, device=DEVICE)

    def features(x):
        return F.conv2d(prepare(x * 2), weight)

    expected = features(x)
    with tritonops.fusing():
        # A similar layout comes first, so that an answer that is wrongly reused would show.
        features(x.clone(memory_format=torch.channels_last))
        with launches():
            found = features(x)
    assert found.stride() == expected.stride()
    assert_same(found.view(len(x), -1), expected.view(len(x), -1))
