"""Triangles to and from packed vectors."""

import itertools
import random

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import tritonops
from tests.support import (
    DEVICE,
    DTYPES,
    Calls,
    assert_same,
    launches,
    rand,
    random_shape,
    scattered,
)
from tritonops import registry, simulator
from tritonops.ops.diagonal import references
from tritonops.ops.diagonal.triangle_layout import Triangle

SIDES = ["tril", "triu"]


def ops_of(side):
    return registry.get(f"{side}_embed"), registry.get(f"{side}_pack")


def packed_by_torch(side, x, offset=0):
    rows, cols = getattr(torch, f"{side}_indices")(*x.shape[-2:], offset, device=x.device)
    return x[..., rows, cols].contiguous()


def check_both_ways(side, x, offset, rng=None):
    embed, pack = ops_of(side)
    expected = packed_by_torch(side, x, offset)
    with launches(min(expected.numel(), 1)):
        assert_same(pack(x, offset), expected, strides=True)
    if x.shape[-1] == x.shape[-2] and expected.shape[-1]:
        packed = scattered(rng, expected.shape, x.dtype).copy_(expected) if rng else expected
        with launches(1):
            found = embed(packed, offset)
        assert_same(found, getattr(x, side)(offset).contiguous(), strides=True)


@pytest.mark.parametrize("side", SIDES)
def test_each_offset_of_small_matrices(side):
    for shape in [(3, 5, 5), (1, 1), (2, 3, 6), (2, 6, 3)]:
        for offset in range(-7, 8):
            check_both_ways(side, rand(*shape), offset)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sweep(every=20)
def test_any_layout(seed):
    rng = random.Random(seed)
    shape = random_shape(rng, 2)
    if rng.random() < 0.7:
        shape[-2:] = [min(shape[-2:])] * 2
    x = scattered(rng, shape, rng.choice([torch.float32, torch.int16, torch.complex64]))
    check_both_ways(rng.choice(SIDES), x, rng.choice([0, 0, 1, -1, 3]), rng)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sweep(every=8)
def test_each_dtype(dtype):
    x = rand(2, 7, 7, dtype=dtype)
    wide = x.float() if dtype.is_floating_point and dtype.itemsize == 1 else x
    packed, matrix = packed_by_torch("triu", wide).to(dtype), wide.triu().to(dtype)
    with launches(2):
        assert_same(tritonops.triu_pack(x), packed)
        assert_same(tritonops.triu_embed(packed), matrix)
    assert_same(references.pack_triangle(x, 0, True), packed)
    assert_same(references.embed_triangle(packed, 7, 7, 0, True), matrix)


def test_conjugate_and_expanded_views():
    x = rand(2, 40, 40, dtype=torch.complex64)
    with launches(4):
        assert_same(tritonops.tril_pack(x.mH), packed_by_torch("tril", x.mH.resolve_conj()))
        found = tritonops.tril_embed(packed_by_torch("tril", x).conj())
        ones = tritonops.triu_embed(torch.ones((), device=DEVICE).expand(2, 6), 1)
        assert tritonops.triu_pack(ones[0, 0, 1].expand(3, 3)).tolist() == [1] * 6
    assert_same(found, x.conj().resolve_conj().tril())
    assert_same(ones, torch.ones(2, 4, 4).triu(1))


@pytest.mark.parametrize("side", SIDES)
def test_the_definitions_in_pytorch(side):
    for m, n, offset in itertools.product(range(6), range(6), range(-7, 8)):
        x = rand(2, m, n)
        expected = getattr(x, side)(offset)
        packed = x[:, getattr(torch, side)(torch.ones(m, n, dtype=torch.bool), offset)]
        assert_same(references.pack_triangle(x, offset, side == "triu"), packed)
        assert_same(references.embed_triangle(packed, m, n, offset, side == "triu"), expected)
    embed, pack = ops_of(side)
    with launches(0):
        assert pack(embed(torch.empty(3, 10, device="meta"))).shape == (3, 10)


def test_empty_triangles_and_huge_offsets():
    with launches(0):
        assert tritonops.tril_embed(rand(0, 6)).shape == (0, 3, 3)
        assert tritonops.tril_embed(rand(2, 0)).shape == (2, 0, 0)
        assert tritonops.triu_pack(rand(3, 3), 2**63 - 1).shape == (0,)
    x = rand(3, 3)
    with launches(3):
        assert tritonops.tril_embed(rand(0), -1).tolist() == [[0]]
        assert_same(tritonops.triu_embed(tritonops.tril_pack(x, 2**63 - 1), -(2**63)), x)


@pytest.mark.parametrize("side", SIDES)
def test_indices_are_exact_in_long_rows(side):
    """Two rows of a triangle that has 5e9 elements before them, as the last of a large one do."""
    n = 100_003
    x = rand(2, n, dtype=torch.int8)
    offset = n - 5 if side == "tril" else 3
    expected = packed_by_torch(side, x, offset)
    with launches(1):
        assert_same(ops_of(side)[1](x, offset), expected)
    assert_same(references.pack_triangle(x, offset, side == "triu"), expected)


def test_cells_are_exact_where_a_float_root_is_not():
    n = 2**26 + 5
    triangle = Triangle(2, n, n - 3, False)
    triangle.skipped += n - 4  # look only at the end of the first row, and the start of the next
    triangle.length = 4
    assert triangle.matrix_indices(torch.device("cpu")).tolist() == [n - 4, n - 3, n, n + 1]


@pytest.mark.parametrize("side", SIDES)
def test_each_is_the_gradient_of_the_other(side):
    embed, pack = ops_of(side)
    packed, grad = rand(2, 10, requires_grad=True), rand(2, 4, 4, requires_grad=True)
    with launches(3):
        (first,) = torch.autograd.grad(embed(packed), packed, grad, create_graph=True)
        (second,) = torch.autograd.grad(first, grad, first)
    assert_same(first, packed_by_torch(side, grad))
    assert_same(second, getattr(grad, side)())
    for op, shape in [(lambda v: embed(v, -1), (2, 8 if side == "triu" else 3)), (pack, (2, 3))]:
        x = rand(*shape, dtype=torch.float64, requires_grad=True)
        assert gradcheck(op, x, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
        assert gradgradcheck(op, x, fast_mode=True)


@pytest.mark.simulator
@pytest.mark.parametrize("side", SIDES)
def test_traffic_is_about_the_least(side):
    embed, pack = ops_of(side)
    x = rand(2, 256, 256)
    with simulator.record() as recorded:
        packed = pack(x)
        pack(x.mT)
        embed(packed)
    least = [2 * packed.nbytes, 2 * packed.nbytes, packed.nbytes + x.nbytes]
    for launch, needed in zip(recorded, least, strict=True):
        assert launch.dram_bytes <= 1.03 * needed
        assert launch.coalescing >= 0.75


def covariances(packed):
    factor = tritonops.tril_embed(packed.tanh())
    return tritonops.triu_pack(factor @ factor.mT, 1)


def test_under_tracers():
    torch.compiler.reset()
    compiled = torch.compile(covariances, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in [(10, "default"), (21, "fail_on_recompile")]:
        packed = rand(3, length, requires_grad=True)
        with launches(2):
            expected = covariances(packed)
        with torch.compiler.set_stance(stance):
            found = compiled(packed)
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(result.sum(), packed) for result in (found, expected)]
        torch.testing.assert_close(*grads)
    torch.testing.assert_close(torch.vmap(covariances)(packed), expected)
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Calls(covariances), (rand(5, 21),), dynamic_shapes=[(batch,)])
    torch.testing.assert_close(program.module()(packed), expected)


@pytest.mark.parametrize("side", SIDES)
def test_fused_with_their_neighbours(side):
    embed, pack = ops_of(side)
    cases = [(lambda v: embed(v.exp()) * 2, (3, 45)), (lambda x: pack(x.exp(), 1) * 2, (3, 9, 9))]
    for function, shape in cases:
        x = rand(*shape, requires_grad=True)
        expected = function(x)
        with launches(1):
            found = tritonops.fuse(function)(x)
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(result, x, expected) for result in (found, expected)]
        torch.testing.assert_close(*grads)
        model = Calls(function)
        tritonops.fuse_model(model)
        with launches():
            torch.testing.assert_close(model(x), expected)


BAD_CALLS = {
    "length 7, .* 3 x 3 matrix takes 6, and a 4 x 4 one takes 10": (rand(2, 7), 0),
    "length 6, .* offset 1: a 2 x 2 matrix takes 4, and a 3 x 3 one takes 8": (rand(6), 1),
    "at least 1 dimension": (rand(), 0),
    "packed must be a tensor": ([1.0], 0),
    "offset must be an integer": (rand(3), 0.5),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls(message):
    with launches(0), pytest.raises((RuntimeError, TypeError), match=f"tril_embed: .*{message}"):
        tritonops.tril_embed(*BAD_CALLS[message])
