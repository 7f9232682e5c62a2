import itertools
import random

import pytest
import torch
from torch.autograd import forward_ad

import tritonops
from tests.support import (
    COMPLEX,
    DEVICE,
    DTYPES,
    assert_same,
    assert_same_storage,
    launches,
    on_cpu,
    rand,
    random_shape,
    scattered,
    twin_of,
)
from tritonops.ops.diagonal import references

SEEDS = range(160)


def filled(x, values, offset=0):
    result = on_cpu(x).clone()
    result.diagonal(offset, -2, -1).copy_(on_cpu(values))
    return result


def added(x, values, offset=0):
    result = on_cpu(x).clone()
    result.diagonal(offset, -2, -1).add_(on_cpu(values))
    return result


def paddle_fill(x, scale, num_lower, num_upper):
    result, (m, n) = on_cpu(x).clone(), x.shape[-2:]
    for r in range(m):
        start, end = (
            0 if num_lower < 0 else r - num_lower,
            n if num_upper < 0 else r + num_upper + 1,
        )
        if start <= end - 1 < n:
            result[..., r, end - 1] = scale[..., (r * n + end - 1) % m]
    return result


def banded(x, num_lower, num_upper):
    x = on_cpu(x)
    x = x if num_lower < 0 else x.triu(-num_lower)
    return (x if num_upper < 0 else x.tril(num_upper)).contiguous()


def draw(seed):
    """A batch in a dense or an awkward layout, an offset, and values for that diagonal."""
    rng = random.Random(seed)
    shape, dtype = random_shape(rng, 2), rng.choice([torch.float32, torch.int16, torch.complex64])
    x = scattered(rng, shape, dtype) if rng.random() < 0.6 else rand(*shape, dtype=dtype)
    offset = rng.choice([0, 0, 1, -1, rng.randint(-shape[-2], shape[-1])])
    sizes = [size if rng.random() < 0.8 else 1 for size in x.diagonal(offset, -2, -1).shape]
    values = scattered(rng, sizes[rng.choice([0, 0, 1]) :], dtype) if rng.random() < 0.8 else 3
    return rng, x, offset, values


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(every=80)
def test_updates_in_any_layout(seed):
    _, x, offset, values = draw(seed)
    for name, reference in [("diag_fill", filled), ("diag_add", added)]:
        expected = reference(x, values, offset)
        wanted = twin_of(x).copy_(expected)
        with launches(1):
            assert_same(getattr(tritonops, name)(x, values, offset), expected, strides=True)
        with launches(min(x.diagonal(offset, -2, -1).numel(), 1)):
            assert getattr(tritonops, f"{name}_")(x, values, offset) is x
        assert_same_storage(x, wanted)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(every=80)
def test_bands_in_any_layout(seed):
    rng, x, offset, _ = draw(seed)
    counts, name = [rng.choice([-1, 0, 1, 3, 200]) for _ in "lu"], rng.choice(["tril", "triu"])
    expected = getattr(on_cpu(x), name)(offset)
    wanted = twin_of(x).copy_(expected)
    with launches(3):
        assert_same(tritonops.band_part(x, *counts), banded(x, *counts), strides=True)
        assert_same(getattr(tritonops, name)(x, offset), expected, strides=True)
        getattr(tritonops, f"{name}_")(x, offset)
    assert_same_storage(x, wanted)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(every=80)
def test_reads_in_any_layout(seed):
    rng, x, offset, _ = draw(seed)
    dims = rng.sample(range(x.ndim), 2)
    diagonal = x.diagonal(offset, *dims)
    src = scattered(rng, diagonal.shape, x.dtype)
    with launches(bool(x.diagonal(offset, -2, -1).numel()) + bool(diagonal.numel())):
        assert_same(
            tritonops.batch_diag(x, offset), x.diagonal(offset, -2, -1).contiguous(), strides=True
        )
        assert_same(tritonops.diagonal_copy(x, offset, *dims), diagonal.contiguous(), strides=True)
    with launches(2 + bool(src.diag_embed(offset).numel())):
        assert_same(tritonops.trace(x), on_cpu(x).diagonal(0, -2, -1).sum(-1), exact=False)
        scattered_in = tritonops.diagonal_scatter(x, src, offset, *dims)
        embedded = tritonops.diag_embed(src, offset, *dims)
    assert_same(scattered_in, x.diagonal_scatter(src, offset, *dims), strides=True)
    assert_same(embedded, src.diag_embed(offset, *dims), strides=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(every=80)
def test_paddle_band_in_any_layout(seed):
    rng, x, _, _ = draw(seed)
    scale = scattered(rng, rng.choice([x.shape[:-1], x.shape[-2:-1]]), x.dtype)
    counts = rng.choice([-1, 0, 2]), rng.choice([-1, 0, 0, 1, 5])
    with launches(1):
        result = tritonops.diag_fill_band(x, scale, *counts)
    assert_same(result, paddle_fill(x, scale, *counts), strides=True)


@pytest.mark.parametrize("m, n", list(itertools.product([1, 2, 3, 4, 5, 9], repeat=2)))
@pytest.mark.sweep(every=25)
def test_vectors_that_span_rows_and_matrices(m, n):
    x, scale = rand(7, m, n, dtype=torch.bfloat16), rand(7, m, dtype=torch.bfloat16)
    for offset in range(-m, n + 1):
        values = rand(*x.diagonal(offset, -2, -1).shape, dtype=x.dtype)
        with launches(3):
            assert_same(tritonops.diag_fill(x, values, offset), filled(x, values, offset))
            assert_same(tritonops.triu(x, offset), x.triu(offset))
            assert_same(tritonops.tril_(x.clone(), offset), x.tril(offset))
    for counts in itertools.product([-1, 0, 1], [-1, 0, 2]):
        expected = paddle_fill(x, scale, *counts)
        with launches(1):
            assert_same(tritonops.diag_fill_band(x, scale, *counts), expected)
        assert_same(references.diag_fill_band(x, scale, *counts), expected, strides=True)
        assert_same(references.band_part(x, *counts), banded(x, *counts))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sweep(every=10)
def test_each_dtype(dtype):
    x, values = rand(2, 6, 16, dtype=dtype), rand(2, 6, dtype=dtype)
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype
    expected_sum = added(x.to(wide), values.to(wide)).to(dtype)
    with launches(7):
        assert_same(tritonops.diag_fill(x, values), filled(x, values))
        assert_same(tritonops.diag_add(x, values), expected_sum)
        assert_same(tritonops.diag_add_(x.clone(), values), expected_sum)
        assert_same(tritonops.batch_diag(x), x.diagonal(0, -2, -1))
        assert_same(tritonops.triu(x), x.to(wide).triu().to(dtype))
        assert_same(tritonops.eye(6, 16, dtype=dtype, device=DEVICE), torch.eye(6, 16).to(dtype))
        total = tritonops.trace(x)
    assert_same(total, x.to(wide).diagonal(0, -2, -1).sum(-1).to(total.dtype), exact=False)
    assert_same(references.diag_fill(x, values, 0), filled(x, values))
    assert_same(references.diag_add(x, values, 0), expected_sum)


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.sweep(every=2)
def test_real_values_and_conjugate_views(dtype):
    x, values = rand(3, 5, 5, dtype=dtype).mH, rand(3, 5, dtype=dtype).conj()
    plain = x.resolve_conj()
    with launches(7):
        assert_same(tritonops.diag_fill(x, values.imag), filled(plain, values.imag.resolve_neg()))
        assert_same(tritonops.diag_add(x, 1 + 2j), added(plain, 1 + 2j))
        assert_same(tritonops.batch_diag(x), plain.diagonal(0, -2, -1))
        assert_same(tritonops.tril(x), plain.tril())
        assert_same(tritonops.trace(x), plain.diagonal(0, -2, -1).sum(-1), exact=False)
        assert_same(tritonops.diag_embed(values), values.diag_embed())
        assert_same(tritonops.diag_fill_(x, values), filled(plain, values.resolve_conj()))


@pytest.mark.parametrize("offset", [-2, 1])
def test_a_diagonal_off_the_main_one(offset):
    x = rand(2, 5, 7)
    with launches(1):
        assert_same(tritonops.batch_diag(x, offset), x.diagonal(offset, -2, -1))


def test_a_fill_casts_values_to_the_matrix():
    counts, x = rand(4, 4, dtype=torch.int32), rand(4, 4, dtype=torch.float64)
    with launches(3):
        assert tritonops.diag_fill(counts, 2.7).diagonal().tolist() == [2] * 4
        assert_same(tritonops.diag_fill(x, 1 / 3), filled(x, torch.tensor(1 / 3, dtype=x.dtype)))
        assert_same(tritonops.diag_fill(x, torch.tensor(5)), filled(x, 5))  # a CPU scalar


# A matrix's dtype, and its values: a number, or a tensor's dtype and shape.
SUMS = {
    "a fraction to integers": (torch.int32, 0.5),
    "a count to bools": (torch.bool, 2),
    "a bool to bools": (torch.bool, True),
    "a complex number to floats": (torch.float32, 1 + 2j),
    "a number that wraps": (torch.int8, 300),
    "floats to integers": (torch.int64, (torch.float16, (4,))),
    "a 0-dim float to integers": (torch.int16, (torch.float64, ())),
    "a 0-dim float to narrower floats": (torch.float32, (torch.float64, ())),
    "wider floats": (torch.float32, (torch.float64, (2, 4))),
    "signed to unsigned": (torch.uint8, (torch.int8, (4,))),
    "complex to floats": (torch.float64, (torch.complex64, (4,))),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_promote_as_add_does(name):
    dtype, values = SUMS[name]
    x = rand(2, 5, 4, dtype=dtype).mT
    if isinstance(values, tuple):
        values = rand(*values[1], dtype=values[0])
    promoted = torch.result_type(x, values)
    expected = added(x.to(promoted), values, 1)
    with launches(1):
        assert_same(tritonops.diag_add(x, values, 1), expected, strides=True)
    assert_same(references.diag_add(x, values, 1), expected, strides=True)
    assert_same(tritonops.diag_add(x, 0.5, 9), x.to(torch.result_type(x, 0.5)))  # no such diagonal

    ours, defined = x.clone(), x.clone()
    if torch.can_cast(promoted, dtype):
        with launches(1):
            assert_same(tritonops.diag_add_(ours, values, 1), added(x, values, 1))
        assert_same(references.diag_add_(defined, values, 1), added(x, values, 1))
        return
    for add_, matrix in [(tritonops.diag_add_, ours), (references.diag_add_, defined)]:
        with pytest.raises(RuntimeError, match="can't be cast"):
            add_(matrix, values, 1)
        assert_same(matrix, x)


def test_one_matrix_takes_each_kind_of_number_in_turn():
    x = rand(3, 3, dtype=torch.bool)
    for number in [True, 1, 1.0, 1 + 0j] * 3:  # equal, so a cache could confuse them
        with launches():
            assert tritonops.diag_add(x, number).dtype == torch.result_type(x, number)


@pytest.mark.parametrize("add", [tritonops.diag_add, references.diag_add])
def test_float8_ranks_between_integers_and_other_floats(add):
    small, wide = rand(4, 4, dtype=torch.float8_e5m2), rand(4, 4)
    counts = rand(4, 4, dtype=torch.int8).sign()
    pairs = [(small, wide, wide.dtype), (wide, small, wide.dtype), (counts, small, small.dtype)]
    for x, other, dtype in pairs:
        assert_same(add(x, other[0], 0), added(x.float(), other[0].float()).to(dtype))
    assert_same(add(small, 0.5, 0), added(small.float(), 0.5).to(small.dtype))
    for add_ in (tritonops.diag_add_, references.diag_add_):
        with pytest.raises(RuntimeError, match="can't be cast"):
            add_(counts, small[0], 0)


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.int32, torch.float32),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
        (torch.float32, torch.complex64),
    ],
)
def test_derivatives_of_a_promoted_sum(dtypes):
    def derivatives(add, n):
        def with_input(input):
            return add(*args[:n], input, *args[n + 1 :])

        leaf = args[n].clone().requires_grad_()
        result = with_input(leaf)
        with forward_ad.dual_level():
            dual = with_input(forward_ad.make_dual(args[n], 2 * args[n]))
            tangent = forward_ad.unpack_dual(dual).tangent
        return *torch.autograd.grad(result, leaf, result), tangent.to(result.dtype), tangent.dtype

    args = [rand(3, 3, dtype=dtypes[0]), rand(3, dtype=dtypes[1])]
    for n in range(not args[0].is_floating_point(), 2):
        with launches():
            *found, dtype = derivatives(tritonops.diag_add, n)
        *expected, _ = derivatives(lambda x, values: x + values.diag_embed(), n)
        torch.testing.assert_close(found, expected)
        assert dtype == torch.result_type(*args)


@pytest.mark.parametrize("offset", [2**63 - 1, -(2**63), 2**31, -(2**32)])
def test_huge_offsets(offset):
    x = rand(5, 5)
    zeros = torch.zeros_like(x)
    with launches(4):
        assert_same(tritonops.triu(x, offset), zeros if offset > 0 else x)
        assert_same(tritonops.tril(x, offset), x if offset > 0 else zeros)
        assert_same(tritonops.diag_fill(x, 1, offset), x)
        assert_same(tritonops.band_part(x, offset, offset), x)
    assert tritonops.batch_diag(x, offset).shape == (0,)
    assert_same(references.diag_fill(x, 1, offset), x)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_matrices(shape):
    x = rand(*shape)
    with launches(0):
        assert tritonops.diag_fill(x, 1).shape == tritonops.triu_(x).shape == shape
        assert tritonops.diag_fill_band(x, rand(shape[1]), -1, -1).shape == shape
        assert tritonops.batch_diag(x).shape == x.diagonal(0, -2, -1).shape
    assert_same(tritonops.trace(x), torch.zeros(shape[0]))


def test_inputs_that_broke_other_libraries():
    many, ones = rand(65536 + 3, 2, 2), torch.ones(3, 4, 4, device=DEVICE)
    with launches(4):
        assert_same(tritonops.triu(many), many.triu())
        assert tritonops.triu(ones[1]).sum() == 10
        assert tritonops.triu(-torch.inf * ones[0, :2, :2], 1).tolist() == [[0, -torch.inf], [0, 0]]
        assert_same(tritonops.trace((200 * ones[0, :2, :2]).byte()), torch.tensor(400))


def test_trace_of_a_long_diagonal_is_deterministic():
    x = rand(3001).as_strided((1500, 1500), (1, 1))
    with launches(2):
        assert_same(tritonops.trace(x), tritonops.trace(x))
    assert_same(tritonops.trace(x), x.double().trace().float(), exact=False)


@pytest.mark.parametrize("shape", [(10, 3), (8, 3), (4, 3), (3, 5), (7, 1), (3, 3, 3)])
@pytest.mark.parametrize("wrap", [False, True])
def test_fill_diagonal_on_a_view_is_numpys(shape, wrap):
    numpy = pytest.importorskip("numpy")
    base = rand(*shape[:-1], shape[-1] + 2)
    expected, by_torch = base.cpu().numpy().copy(), base.clone()
    numpy.fill_diagonal(expected[..., :-2], 7, wrap)
    with launches(1):
        tritonops.fill_diagonal_(base[..., :-2], 7, wrap)
    references.fill_diagonal_(by_torch[..., :-2], 7, wrap)
    assert_same(base, torch.from_numpy(expected)), assert_same(by_torch, base)


def test_out_arguments():
    x, out = rand(5, 7), rand(7, 9).T[:5]
    with launches(5):
        assert_same(tritonops.tril(x, out=out), x.tril())
        assert_same(tritonops.diag(x, 1, out=out[:, 0]), x.diag(1))
        assert_same(tritonops.eye(5, 7, out=out), torch.eye(5, 7))
        assert_same(tritonops.diag(x[0], out=rand(0)), x[0].diag())
        assert_same(tritonops.triu(y := x.clone(), out=y), x.triu())


BAD_CALLS = {
    "at least 2 dimensions": (RuntimeError, lambda x: tritonops.diag_fill_(x[0], 1)),
    "x needs at least 2": (RuntimeError, lambda x: tritonops.batch_diag(x[0])),
    r"does not broadcast to \(3,\)": (RuntimeError, lambda x: tritonops.diag_fill_(x, rand(4), 1)),
    "does not broadcast": (RuntimeError, lambda x: tritonops.diag_add(x.view(4, 2, 2), x[:3, :2])),
    "scale needs shape": (RuntimeError, lambda x: tritonops.diag_fill_band(x, rand(1), 0, 0)),
    "same device": (RuntimeError, lambda x: tritonops.diag_fill_(x, x[0].to("meta"))),
    "sparse": (RuntimeError, lambda x: tritonops.diag_fill(x.to_sparse(), 1)),
    "values must be a strided": (RuntimeError, lambda x: tritonops.diag_add_(x, x[0].to_sparse())),
    "more than one element": (RuntimeError, lambda x: tritonops.triu_(x[0, 0].expand(3, 3), 1)),
    "single memory location": (RuntimeError, lambda x: tritonops.diag_fill_(x[0].expand(4, 4), 1)),
    "partly overlaps": (RuntimeError, lambda x: tritonops.diag_fill_(x, x[1])),
    "overflow": (RuntimeError, lambda x: tritonops.diag_fill_(x.view(torch.int8), 300)),
    "offset must be an integer": (TypeError, lambda x: tritonops.diag_fill_(x, 1, 0.5)),
    "tensor or a number": (TypeError, lambda x: tritonops.diag_fill_(x, [1, 2, 3, 4])),
    "x must be a tensor": (TypeError, lambda x: tritonops.band_part(x.tolist(), 0, 0)),
    "leaf Variable": (RuntimeError, lambda x: tritonops.diag_add_(x.requires_grad_(), 1)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_write_nothing(message):
    (error, call), x = BAD_CALLS[message], rand(4, 4)
    before = x.clone()
    with launches(0), pytest.raises(error, match=message):
        call(x)
    assert_same(x, before)


@pytest.mark.parametrize("shape", [(1, 34), (34, 1), (1, 1, 32), (3, 1, 32), (3, 32, 1)])
@pytest.mark.parametrize("offset", [0, 5, -6])
def test_single_rows_and_columns(shape, offset):
    x = rand(*shape)
    with launches():
        for name in ("tril", "triu"):
            expected = getattr(torch, name)(x, offset)
            assert_same(getattr(tritonops, name)(x, offset), expected)
            assert_same(getattr(tritonops, f"{name}_")(x.clone(), offset), expected)
        filled = x.clone()
        filled.diagonal(offset, -2, -1).fill_(7)
        assert_same(tritonops.diag_fill(x, 7, offset), filled)


UPDATES = {"diag_fill": filled, "diag_add": added}
# The shapes of the matrices, of the values and of the result.
BROADCASTS = [
    ((5, 5), (3, 5), (3, 5, 5)),
    ((8, 8), (3, 1), (3, 8, 8)),
    ((2, 1, 4, 6), (3, 4), (2, 3, 4, 6)),
    ((3, 4, 4), (2, 1, 1), (2, 3, 4, 4)),
    ((4, 4), (1, 4), (1, 4, 4)),
    ((4, 4), (0, 4), (0, 4, 4)),
]


@pytest.mark.parametrize("name", UPDATES)
def test_matrices_broadcast_against_values(name):
    for matrices, diagonals, shape in BROADCASTS:
        for x in (rand(*matrices), rand(*matrices).mT):
            values = rand(*diagonals)
            expected = UPDATES[name](x.expand(*shape[:-2], -1, -1), values)
            with launches(min(expected.numel(), 1)):
                assert_same(getattr(tritonops, name)(x, values), expected, strides=True)
            assert_same(getattr(references, name)(x, values, 0), expected, strides=True)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sweep(every=30)
def test_broadcast_sums_in_any_layout(seed):
    rng, x, offset, _ = draw(seed)
    dtype = rng.choice([x.dtype, torch.float64])
    values = scattered(rng, [2, *x.diagonal(offset, -2, -1).shape], dtype)
    promoted = x.to(torch.result_type(x, values))
    expected = added(promoted.expand(2, *x.shape), values, offset)
    out = scattered(rng, expected.shape, expected.dtype)
    wanted = twin_of(out).copy_(expected)
    with launches(2):
        assert_same(tritonops.diag_add(x, values, offset), expected)
        tritonops.diag_add(x, values, offset, out=out)
    assert_same_storage(out, wanted)


@pytest.mark.simulator
def test_a_broadcast_matrix_is_read_once():
    x, noises = rand(64, 64), rand(16, 64)
    with tritonops.simulator.record() as recorded:
        result = tritonops.diag_add(x, noises)
    assert [launch.dram_bytes for launch in recorded] == [x.nbytes + noises.nbytes + result.nbytes]


@pytest.mark.parametrize("name", UPDATES)
def test_broadcast_gradients_and_tracers(name):
    def eager(x, values):
        kept = x if name == "diag_add" else x * (1 - torch.eye(4, device=DEVICE))
        return kept + values.expand(3, 4).diag_embed()

    class Model(torch.nn.Module):
        def forward(self, x, values):
            return op(x, values)

    op, grad = getattr(tritonops, name), rand(2, 3, 4, 4)
    args = rand(2, 1, 4, 4, requires_grad=True), rand(3, 1, requires_grad=True)
    expected = eager(*args)
    wanted = torch.autograd.grad(expected, args, grad)
    with launches(1):
        results = [op(*args)]
    with launches(1):
        results.append(tritonops.fuse(Model().forward)(*args))
    torch.compiler.reset()
    results.append(torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")(*args))
    results.append(torch.export.export(Model(), args).module()(*args))
    results.append(torch.vmap(op, (0, None))(*args))
    for result in results:
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(torch.autograd.grad(result, args, grad), wanted)
    doubles = [x.detach().double().requires_grad_() for x in args]
    assert torch.autograd.gradcheck(op, doubles, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("name", UPDATES)
def test_updates_take_out(name):
    op, x, values = getattr(tritonops, name), rand(4, 4), rand(3, 4)
    expected = UPDATES[name](x.expand(3, 4, 4), values)
    out, same = rand(4, 4, 3).permute(2, 0, 1), x.clone()
    with launches(3):
        assert op(x, values, out=out) is out
        assert_same(op(x, values, out=rand(0)), expected)
        assert_same(op(same, values[0], out=same), expected[0])
    assert_same(out, expected)
    assert_same(op(x, values, out=out.double()), expected.double())
    torch.compile(lambda: op(x, values, out=out.zero_()), fullgraph=True, backend="aot_eager")()
    assert_same(out, expected)
    for message, call in {
        "out has shape": lambda: op(x, values, out=same),
        "overlaps": lambda: op(out[0], values, out=out),
        "can't be cast": lambda: op(x, values, out=out.int()),
        "automatic differentiation": lambda: op(x, values.requires_grad_(), out=out),
    }.items():
        with launches(0), pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("name", UPDATES)
def test_a_matrix_cannot_grow_in_place(name):
    x = rand(4, 4)
    before = x.clone()
    for op in (getattr(tritonops, f"{name}_"), getattr(references, f"{name}_")):
        for batch in (1, 3):
            message = rf"broadcast shape \({batch}, 4, 4\).* Use {name},"
            with launches(0), pytest.raises(RuntimeError, match=message):
                op(x, rand(batch, 4), 0)
    assert_same(x, before)
