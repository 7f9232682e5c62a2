"""Views, positions and random ops in `fuse`."""

import math

import pytest
import torch
from torch.autograd import gradgradcheck
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import (
    DEVICE,
    Calls,
    assert_as_exact_as,
    assert_same,
    check,
    launches,
    leaves,
    rand,
    widened,
)
from tritonops import fuse, fuse_model, simulator

bf16 = torch.bfloat16


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def interleaved(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


@pytest.mark.simulator
@pytest.mark.parametrize("rotate", [rotate_half, interleaved])
def test_rotary_embeddings_move_each_byte_once_and_widely(rotate):
    x, cos, sin = rand(8, 16, 8, 64, dtype=bf16).transpose(1, 2), *rand(2, 16, 64, dtype=bf16)
    with simulator.record() as recorded:
        found = fuse(rotate)(x.requires_grad_(), cos, sin)
        (grad,) = torch.autograd.grad(found, x, x.detach())
    assert [launch.dram_bytes for launch in recorded] == [2 * x.nbytes + 2 * cos.nbytes] * 2
    assert min(launch.bytes_per_request for launch in recorded) >= 500
    expected = rotate(x.float(), cos, sin)
    assert_same(found, expected.bfloat16(), exact=False, strides=True)
    assert_same(grad, *torch.autograd.grad(expected, x, x.detach().float()), exact=False)


@pytest.mark.simulator
@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
def test_a_norm_and_then_rotary_embedding_are_one_wide_pass_in_a_model(norm):
    def queries(x, weight, cos, sin):
        return rotate_half(norm(x, [64], weight).transpose(1, 2), cos, sin)

    args = *leaves((4, 32, 8, 64), (64,), dtype=bf16), *rand(2, 32, 64, dtype=bf16)
    fuse_model(model := Calls(queries))
    grad = rand(4, 32, 8, 64, dtype=bf16).transpose(1, 2)

    def outcome(function, *args):
        return (y := function(*args)), *torch.autograd.grad(y, args[:2], grad.to(y.dtype))

    with simulator.record() as recorded:
        found = outcome(model, *args)
    forward, backward, _ = recorded
    assert [round(x.dram_bytes / args[0].nbytes) for x in (forward, backward)] == [2, 3]
    assert min(forward.bytes_per_request, backward.bytes_per_request) >= 400
    assert_as_exact_as(found, outcome(queries, *args), outcome(queries, *map(widened, args)))


def swapped(x):
    first, second = x.chunk(2, -1)
    return torch.cat([second, first], -1)


IN_HALVES = {
    "a sum of a join": (lambda x: (swapped(x) * x).sum(-1), torch.float64),
    "over a dimension of one too": (lambda x: swapped(x[:1]).amax((0, 1)), torch.float64),
    "a product": (lambda x: swapped(x / x.prod(-1, keepdim=True)), torch.float64),
    "softmax": (lambda x: swapped(x).softmax(-1), torch.float64),
    "one half of a softmax": (lambda x: x.softmax(-1)[:, 4:] * 2, torch.float64),
    "moments": (lambda x: torch.var_mean(swapped(x), -1), torch.float64),
    "the first of ties": (lambda x: swapped(x // 64).argmax(-1), torch.int32),
    "the least and its place": (lambda x: tuple(swapped(x // 64).min(-1)), torch.int8),
    "all": (lambda x: swapped(x).all(-1) | ~swapped(x).any(-1), torch.bool),
    "a count": (lambda x: swapped(x).sum(-1), torch.bool),
}


@pytest.mark.parametrize("name", IN_HALVES)
@pytest.mark.sweep(every=3)
def test_a_row_that_is_cut_in_halves_is_reduced_in_one_kernel(name):
    function, dtype = IN_HALVES[name]
    x = rand(300, 8, dtype=dtype, requires_grad=dtype.is_floating_point)
    check(function, x, backward=2 if name in ("over a dimension of one too", "a product") else 1)


def test_a_row_of_two_is_not_halved():
    check(lambda x: (swapped(x) * x).sum(-1), *leaves((300, 2)))


def written_after_a_view(x):
    y = x * 2
    view = y.T
    y.add_(1)
    return view * 3


VIEWS = {
    "rotary tables": (rotate_half, [(2, 3, 4, 8), (4, 8), (4, 8)], 1, None),
    "a written base": (written_after_a_view, [(3, 4)], 2, None),  # PyTorch makes the write
    "uneven pieces": (lambda x: torch.cat([x[:, :2].sin(), x[:, 2:]], 1), [(3, 8)], 2, 2),
    "factors that do not nest": (
        lambda x: x.T.reshape(4, 6).T + x.view(6, 4),
        [(4, 6)],
        None,
        None,
    ),
    "a step of three": (lambda x: x[1::3].exp(), [(9,)], 1, None),
    "a reduction of a join": (
        lambda x, y: torch.cat([x, y], 1).softmax(1),
        [(3, 2), (3, 5)],
        None,
        None,
    ),
    "eye": (lambda k, s: k + s * torch.eye(len(k), device=DEVICE), [(5, 5), ()], 1, None),
    "diagonals": (lambda x: torch.diag_embed(x.diagonal(1), -1) + x.tril(), [(4, 4)], 1, None),
    "arange": (lambda x: x * torch.arange(0.5, 3, 0.5, device=DEVICE).flip(0), [(2, 5)], 1, 1),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.sweep(every=4)
def test_views_and_positions(name):
    function, shapes, forward, backward = VIEWS[name]
    check(function, *leaves(*shapes), forward=forward, backward=backward)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.int64, bf16], ids=str)
@pytest.mark.sweep(every=4)
def test_bits_viewed_as_another_dtype(dtype):
    x, function = rand(3, 8).bfloat16().float(), lambda x: (x * 2).view(dtype) * 1
    with launches(1):
        assert_same(fuse(function)(x), function(x))


BY_SIZE = {
    "split": lambda x: sum(piece.sum() for piece in x.split(4)) * 2,
    "chunk": lambda x: x.chunk(3)[-1] * 2,
    "rows": lambda x: torch.stack([row * 2 for row in x + 1]),
    "unused pieces": lambda x: x.chunk(2)[0].sum() + 1,
    "a dtype": lambda x: x.to((x[1:].sum(1).squeeze() * x.half().sum(1)[1:]).dtype) * 2,
}


@pytest.mark.parametrize("name", BY_SIZE)
@pytest.mark.sweep(every=2)
def test_pieces_and_dtypes_follow_each_calls_sizes(name):
    op = fuse(BY_SIZE[name])
    for rows in (5, 2, 9, 1, 4, 5, 2):
        x = rand(rows, 4).round()
        for _ in range(3):  # by then, without running the function
            with launches():
                assert_same(op(x), BY_SIZE[name](x))


def test_the_length_of_a_range_follows_its_step():
    def function(x, step):
        return x * len(torch.arange(0, 1, step, device=DEVICE))

    op, x = fuse(function), rand(4)
    for step in (0.5, 0.25, 0.125):
        with launches():
            assert_same(op(x, step), function(x, step))


def test_a_lookup_in_a_table():
    table, ids = rand(10, 16), torch.tensor([[3, 0], [9, 3]], device=DEVICE)
    check(lambda table, ids: F.layer_norm(table[ids - 10], (16,)), table, ids)


def attention_weights(x, p):
    is_future = torch.ones(x.shape[-2:], dtype=torch.bool, device=DEVICE).triu(1)
    return F.dropout((x * 0.125).masked_fill(is_future, -math.inf).softmax(-1), p)


@pytest.mark.simulator
def test_a_causal_softmax_with_dropout_stores_no_mask():
    (x,), grad = leaves((2, 64, 64), dtype=bf16), rand(2, 64, 64, dtype=bf16)
    with simulator.record() as recorded:
        (found := fuse(attention_weights)(x, 0.25)).backward(grad)
    key = 2 * 32  # a sector for each of its terms
    assert [launch.dram_bytes - key for launch in recorded] == [2 * x.nbytes, 3 * x.nbytes]
    expected = attention_weights(x.float(), 0.0) * (found != 0) / 0.75
    torch.testing.assert_close(found.float(), expected, rtol=0.02, atol=0)
    torch.testing.assert_close(
        x.grad, *torch.autograd.grad(expected, x, grad.float()), rtol=0.02, atol=0.002
    )


dropout = fuse(lambda x, p=0.25: F.dropout(x, p))


def test_native_dropout_rescales_what_its_mask_keeps():
    x = rand(64, 64)
    with launches(1):
        found, mask = fuse(lambda x: torch.native_dropout(x, 0.25, True))(x)
    torch.testing.assert_close(found, x * mask / 0.75)
    assert 0.7 < mask.float().mean() < 0.8


@pytest.mark.parametrize("dtype", [torch.float32, bf16], ids=str)
def test_draws_follow_the_seed_and_not_the_layout(dtype):
    x = torch.ones(200, 200, dtype=dtype, device=DEVICE)
    with launches(4):
        torch.manual_seed(1)
        first, second = dropout(x), dropout(x)
        torch.manual_seed(1)
        assert_same(dropout(x.T), first), assert_same(dropout(x), second)
    a, b = (first == 0).float(), (second == 0).float()
    for mask, share in [
        (a, 0.25),
        (a * b, 1 / 16),
        *((a[:, gap:] * a[:, :-gap], 1 / 16) for gap in (1, 2, 4, 8)),
        (a * a.T, 1 / 16),
    ]:
        assert abs(mask.mean() - share) < 0.01
    assert {*first.unique().tolist()} == {0, torch.tensor(1 / 0.75, dtype=dtype).item()}
    assert not dropout(x, 1.0).any() and dropout(x, 0.0).all()


@pytest.mark.parametrize(
    "width, words",
    [  # Random123's known answers for Philox4x32, with 10 rounds and with 7
        (32, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (16, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
    ],
)
def test_random_bits_are_those_of_philox(width, words):
    key = torch.zeros((), dtype=torch.int64, device=DEVICE)
    with launches(1):
        bits = torch.ops.tritonops.random_bits(key, 0, [128 // width], width, None)
    expected = [(word >> shift) % 2**width for word in words for shift in range(0, 32, width)]
    assert [x % 2**width for x in bits.tolist()] == expected


@pytest.mark.parametrize("diagonal", [-40, -2, 0, 3, 2**31 - 5, -(2**40)])
@pytest.mark.sweep(every=3, always=[2**31 - 5])
def test_triangles_at_any_diagonal(diagonal):
    check(lambda x: (x.mT.tril(diagonal) * 2, x.triu(diagonal) + 1), *leaves((2, 9, 9)))


@pytest.mark.parametrize("dtype", [bf16, torch.float32, torch.float64], ids=str)
@pytest.mark.sweep(every=3)
def test_rand_like_is_uniform_and_each_call_its_own(dtype):
    with launches(1):
        a, b = fuse(lambda x: (torch.rand_like(x), torch.rand_like(x)))(rand(40000, dtype=dtype))
    assert a.dtype == dtype and 0 <= a.min() < 0.001 and 0.99 < a.max() < 1
    assert abs(a.double().mean() - 0.5) < 0.007 and abs((a * b).double().mean() - 0.25) < 0.007


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_mask(reentrant):
    op = fuse(lambda x: F.dropout(x, 0.5).abs() * 2)
    x = torch.ones(300, device=DEVICE, requires_grad=True)
    with launches():
        (y := checkpoint(op, x, use_reentrant=reentrant)).sum().backward()
    assert_same(x.grad, y)
    assert 100 < y.count_nonzero() < 200


def test_a_second_derivative_sees_the_same_mask():
    op = fuse(lambda x: F.dropout(x.sin(), 0.5))

    def seeded(x):
        torch.manual_seed(3)
        return op(x)

    (x,) = leaves((8,))
    (grad,) = torch.autograd.grad((y := seeded(x)).sum(), x, create_graph=True)
    assert_same(grad, (y != 0) * 2 * x.cos(), exact=False)
    assert gradgradcheck(seeded, [x])
