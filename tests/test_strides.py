import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tritonops import strides
from tritonops.strides import TensorMeta

shapes = st.lists(st.integers(0, 4), max_size=5).map(tuple)


@st.composite
def layouts(draw, shapes=shapes):
    """Any strides at all, or a permuted and sliced dense layout."""
    shape = draw(shapes)
    if draw(st.booleans()):
        return shape, tuple(draw(st.integers(0, 12)) for _ in shape)
    padded = [max(size, 1) + draw(st.sampled_from([0, 0, 0, 1])) for size in shape]
    return shape, strides.dense_strides(padded, draw(st.permutations(range(len(shape)))))


@st.composite
def broadcastable(draw):
    full = draw(shapes)
    one = st.tuples(*(st.sampled_from([size, size, size, 1]) for size in full))
    trimmed = st.builds(lambda shape, cut: shape[cut:], one, st.sampled_from([0, 0, 0, 1, 9]))
    return draw(layouts(trimmed)), draw(layouts(trimmed))


def addresses(shape, steps, offset=0):
    indices = itertools.product(*map(range, shape))
    return [offset + sum(i * s for i, s in zip(index, steps, strict=True)) for index in indices]


@given(shapes)
def test_contiguous_strides(shape):
    assert strides.contiguous_strides(shape) == torch.empty(shape).stride()


@given(st.lists(st.integers(0, 4), min_size=4, max_size=5))
def test_channels_last_strides(shape):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    assert strides.channels_last_strides(shape) == torch.empty(shape, memory_format=layout).stride()


@given(layouts())
def test_predicates_and_span(layout):
    tensor, reached = torch.empty_strided(*layout), addresses(*layout)
    assert strides.is_contiguous(*layout) == tensor.is_contiguous()
    assert strides.is_dense(*layout) == (sorted(reached) == list(range(len(reached))))
    assert strides.span(*layout) == tensor.untyped_storage().nbytes() // 4
    assert strides.has_self_overlap(*layout) == (len(set(reached)) < len(reached))


@given(layouts(), layouts(), st.integers(0, 30), st.sampled_from([torch.int8, torch.int32]))
def test_overlaps(a, b, offset, dtype):
    def bytes_of(meta):
        starts = addresses(meta.shape, meta.strides, meta.offset)
        return {at * meta.dtype.itemsize + n for at in starts for n in range(meta.dtype.itemsize)}

    a, b = TensorMeta(torch.int32, *a, 5), TensorMeta(dtype, *b, offset)
    assert strides.overlaps(a, b) == strides.overlaps(b, a) == bool(bytes_of(a) & bytes_of(b))


def test_overlaps_is_exact_for_large_interleaved_views():
    x = torch.empty(64, 10**5, 10**5, device="meta")
    apart = [
        (x[..., :500], x[..., 500:]),
        (x[..., ::2], x[..., 1::2]),
        (x[:, ::2], x[:, 1::2].mT),
        (x.diagonal(0, 1, 2), x.diagonal(1, 1, 2)),
        (x.diagonal(0, 1, 2), x[:, 0, 1:]),
    ]
    assert not any(strides.overlaps(*map(TensorMeta.of, pair)) for pair in apart)
    assert strides.overlaps(TensorMeta.of(x[..., 1:]), TensorMeta.of(x[..., :-1]))


def test_a_hopeless_overlap_search_ends_with_true():
    steps = [10**12 + 3**n for n in range(24)]
    assert strides.has_self_overlap([2] * 24, steps)


@given(shapes, shapes)
def test_broadcast_shapes(a, b):
    try:
        expected = torch.broadcast_shapes(a, b)
    except RuntimeError:
        with pytest.raises(ValueError, match="do not broadcast"):
            strides.broadcast_shapes(a, b)
    else:
        assert strides.broadcast_shapes(a, b) == expected


@given(broadcastable())
def test_broadcast_and_result_strides(pair):
    a, b = (torch.empty_strided(*layout) for layout in pair)
    result = a + b
    assert strides.result_strides(*pair) == result.stride()
    assert strides.result_strides(pair[0]) == a.neg().stride()
    stretched = strides.broadcast_strides(*pair[0], result.shape)
    expanded = a.expand(result.shape).stride()
    assert addresses(result.shape, stretched) == addresses(result.shape, expanded)


@given(broadcastable())
def test_reordering_and_coalescing_keep_the_walk(pair):
    shape = strides.broadcast_shapes(*(sizes for sizes, _ in pair))
    operands = [strides.broadcast_strides(*layout, shape) for layout in pair]
    order = strides.dimension_order(shape, *operands)[::-1]
    assert sorted(order) == list(range(len(shape)))
    shape, *operands = ([values[dim] for dim in order] for values in (shape, *operands))
    merged_shape, merged = strides.coalesce(shape, *operands)
    assert math.prod(merged_shape) == math.prod(shape)
    for before, after in zip(operands, merged, strict=True):
        assert addresses(merged_shape, after) == addresses(shape, before)


def test_coalesce_merges_all_that_it_can():
    assert strides.coalesce((2, 1, 3, 4), (12, 7, 4, 1)) == ((24,), ((1,),))
    assert strides.coalesce((2, 3, 4), (12, 4, 1), (0, 0, 1)) == ((6, 4), ((4, 1), (0, 1)))


def test_tensor_meta():
    meta = TensorMeta.of(torch.empty(4, 6)[1:, ::2])
    assert meta == TensorMeta(torch.float32, [3, 3], [6, 2], 6)
    assert TensorMeta(torch.int8, torch.Size([2, 3])).strides == (3, 1)
    assert len({meta, dataclasses.replace(meta)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        meta.offset = 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((torch.int8, (2, -1)), "shape must not be negative"),
        ((torch.int8, (2.0,)), "shape must hold integers"),
        ((torch.int8, 2), "shape must hold integers"),
        ((torch.int8, (2,), (-1,)), "strides must not be negative"),
        ((torch.int8, (2, 3), (1,)), "needs 2 strides"),
        ((torch.int8, (2,), None, -1), "offset must not be negative"),
        (("int8", (2,)), "dtype must be"),
    ],
)
def test_tensor_meta_refuses(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        TensorMeta(*arguments)


def test_bad_layouts_are_refused():
    with pytest.raises(ValueError, match="sparse"):
        TensorMeta.of(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="does not broadcast"):
        strides.broadcast_strides((3,), (1,), (4,))
    with pytest.raises(ValueError, match="3 or more"):
        strides.channels_last_strides((2, 2))
    for function in (strides.is_contiguous, strides.is_dense, strides.span):
        with pytest.raises(ValueError):
            function((2, 3), (1,))
