import copy
import itertools
import pickle
import random

import pytest
import torch
import triton
import triton.language as tl

import tritonops
from tests.support import (
    COMPLEX,
    DEVICE,
    DTYPES,
    FLOAT8,
    FLOATS,
    INTEGERS,
    assert_same,
    assert_same_storage,
    compilations,
    launches,
    on_cpu,
    rand,
    random_shape,
    scattered,
    twin_of,
)
from tritonops.compiler.ir.promotion import common_dtype
from tritonops.compiler.ir.tensors import Scalar, View


@tritonops.elementwise
@triton.jit
def axpy(a, x, y):
    return a * x + y


@tritonops.elementwise
def minus(x, y):
    return x - y


@tritonops.elementwise(outputs=2)
def sum_and_difference(x, y):
    return x + y, x - y


@tritonops.elementwise(promotion="bool")
def is_equal(x, y):
    return x == y


@tritonops.elementwise(promotion="int_to_float")
def halve(x):
    return x * 0.5


def check_layouts(seed):
    rng = random.Random(seed)
    shape = random_shape(rng)
    dtypes = rng.choice([[torch.float32] * 2, [torch.bfloat16] * 2, [torch.int8, torch.float64]])
    shapes = [
        [size if rng.random() < 0.8 else 1 for size in shape][rng.choice([0, 0, 0, 1]) :]
        for _ in "xy"
    ]
    x, y = (scattered(rng, sizes, dtype) for sizes, dtype in zip(shapes, dtypes, strict=True))
    expected = on_cpu(x) - on_cpu(y)
    if rng.random() < 0.5:
        with launches(1):
            assert_same(minus(x, y), expected, strides=x.dtype == y.dtype)
    else:
        out = scattered(rng, expected.shape, expected.dtype)
        wanted = twin_of(out).copy_(expected)
        with launches(1):
            assert minus(x, y, out=out) is out
        assert_same_storage(out, wanted)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sweep(every=6)
def test_any_layout(seed):
    check_layouts(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 1000))
def test_any_layout_at_length(seed):
    check_layouts(seed)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 1023, 1024, 1025, 4099])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64])
def test_dense_lengths_stop_at_the_end(dtype, length):
    x, y, out = (rand(length + 32, dtype=dtype)[:length] for _ in range(3))
    wanted = twin_of(out).copy_(x - y)
    with launches(1):
        minus(x, y, out=out)
    assert_same_storage(out, wanted)


@pytest.mark.parametrize("length", [64, 72, 136, 1000, 4104])
def test_column_broadcast_of_any_length(length):
    x, column = rand(3, 5, length, dtype=torch.bfloat16), rand(5, 1, dtype=torch.bfloat16)
    out = rand(3, 5, length + 8, dtype=torch.bfloat16)[..., :length]
    wanted = twin_of(out).copy_(x - column)
    with launches(1):
        minus(x, column, out=out)
    assert_same_storage(out, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8, torch.float64])
@pytest.mark.sweep(every=4)
def test_a_row_broadcast_over_odd_rows(dtype):
    with compilations() as new:
        for rows, length in [(520, 33), (517, 130), (513, 67), (641, 1001)]:
            x, row, around = (
                rand(rows, length, dtype=dtype),
                rand(length, dtype=dtype),
                rand(rows * length + 32, dtype=dtype),
            )
            out = around[16:-16].view_as(x)
            wanted = twin_of(out).copy_(x - row)
            with launches(1):
                minus(x, row, out=out)
            assert_same_storage(out, wanted)
    assert any(variant.code.tiling.rows for variant in new)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8, torch.float64])
@pytest.mark.sweep(every=4)
def test_batches_of_small_permuted_blocks(dtype):
    with compilations() as new:
        for count, *block in [(601, 3, 3), (100, 9, 9), (203, 5, 7), (1033, 2, 3), (300, 3, 2, 5)]:
            x = rand(count, *block, dtype=dtype).permute(0, *range(len(block), 0, -1))
            y, around = rand(*x.shape, dtype=dtype), rand(x.numel() + 32, dtype=dtype)
            out = around[16:-16].view_as(y)
            wanted = twin_of(out).copy_(x - y)
            with launches(1):
                minus(x, y, out=out)
            assert_same_storage(out, wanted)
    assert any(variant.code.tiling.cols.step for variant in new)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
@pytest.mark.sweep(every=4)
def test_every_permutation(order):
    x = rand(3, 20, 2, 68).permute(order)
    y = rand(*x.shape)
    with launches(1):
        assert_same(minus(y, x), y - x, strides=True)


def test_high_rank():
    x = rand(*[2] * 12)
    with launches(1):
        assert_same(minus(x, x.permute(*reversed(range(12)))), x - x.permute(*reversed(range(12))))


def test_sizes_that_are_no_powers_of_two():
    x, y = rand(3, 7, 11)[:, :6, :9], rand(6, 1)
    with launches(1):
        assert_same(minus(x, y), x - y)


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2)])
def test_empty_tensors_launch_nothing(shape):
    with launches(0):
        assert_same(axpy(2, rand(*shape), rand(1)), rand(*shape))


def test_promotion_agrees_with_torch():
    dtypes = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
    tensors = [torch.empty(shape, dtype=dtype) for dtype in dtypes for shape in [(), (1,)]]
    numbers = {True: torch.bool, 2: torch.int64, 0.5: torch.float64, 1j: torch.complex128}

    def facts(value):
        return View.of(0, value) if isinstance(value, torch.Tensor) else Scalar(0, numbers[value])

    for a, b in itertools.product(tensors, [*tensors, *numbers]):
        assert common_dtype([facts(a), facts(b)], "default") == torch.result_type(a, b), (a, b)


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS])
def test_each_dtype(dtype):
    a, x, y = (rand(300, dtype=dtype) for _ in range(3))
    wide = torch.float64 if dtype.is_floating_point else dtype
    with launches(1):
        result = axpy(a, x, y)
    expected = (a.to(wide) * x.to(wide) + y.to(wide)).to(dtype)
    assert_same(result, expected, exact=not dtype.is_floating_point)


def test_narrow_floats_round_once():
    x, y = (rand(4096, dtype=torch.bfloat16) for _ in "xy")
    with launches(1):
        assert_same(axpy(3, x, y), (3 * x.float() + y.float()).bfloat16())


def test_integers_are_cast_to_the_common_dtype_first():
    counts, zeros = torch.tensor([2049, 70000], device=DEVICE), rand(2, dtype=torch.half).zero_()
    with launches(1):
        assert_same(minus(counts, zeros + 2048), counts.half() - 2048)


def test_python_floats_stay_double():
    x = rand(100, dtype=torch.float64)
    with launches(1):
        assert_same(axpy(1 / 3, x, 0), x * (1 / 3))


def test_subnormals_survive():
    x = torch.tensor([1e-40, -3e-45], device=DEVICE)
    with launches(2):
        assert_same(axpy(2, x, x), x.cpu() * 3)
        assert_same(tritonops.ceil(x), x.cpu().ceil())  # by the math library


def test_promotion_kinds_and_out_dtypes():
    @tritonops.elementwise(outputs=3, out_dtypes=[torch.bool, None, torch.int16])
    def three(x):
        return x, x, 7

    x, tenth = torch.tensor([0.0, 0.5, 256.0], device=DEVICE), rand(3, dtype=torch.half).fill_(0.1)
    with launches(3):
        assert_same(halve(x.long()), x.long() * 0.5)
        assert is_equal(tenth, 0.1).tolist() == [True] * 3
        results = three(x)
    for result, expected in zip(results, [x.bool(), x, torch.full((3,), 7).short()], strict=True):
        assert_same(result, expected)


def test_default_dtype_is_followed():
    x = rand(8, dtype=torch.int32)
    for default in [torch.float32, torch.float64, torch.float32]:
        torch.set_default_dtype(default)
        try:
            with launches(1):
                assert halve(x).dtype == default
        finally:
            torch.set_default_dtype(torch.float32)


def test_bools_invert_and_add_as_in_torch():
    @tritonops.elementwise
    def and_not(x, y):
        return x & ~y

    @tritonops.elementwise
    def both(x, y):
        return x + ~y

    x, y = (rand(64, dtype=torch.bool) for _ in "xy")
    with launches(1):
        assert_same(and_not(x, y), x & ~y)
    with pytest.raises(TypeError, match="both ~ and"):
        both(x, y)


def test_scalars_never_recompile():
    numpy = pytest.importorskip("numpy")
    x, counts = rand(100), rand(100, dtype=torch.int64)
    axpy(2.0, x, x), axpy(2, counts, counts)
    with compilations() as new, launches(15):
        for a in [
            0,
            1,
            16,
            True,
            -0.5,
            2**40,
            1e300,
            numpy.float32(3),
            numpy.int64(1),
            numpy.True_,
        ]:
            assert_same(axpy(a, x, x), x * float(a) + x, exact=False)
        for a in [0, 1, -1, 2**40, True]:
            assert_same(axpy(a, counts, counts), a * counts + counts)
    assert not new


def test_zero_dim_tensors_on_either_device():
    x = rand(50, dtype=torch.float16)
    for scalar in [torch.tensor(2.0, dtype=torch.float64), torch.tensor(2, device=DEVICE)]:
        with launches(2):
            assert_same(minus(x, scalar), x - 2)
            assert_same(minus(x[0], scalar), x[0] - scalar)


def test_several_outputs_in_place():
    x, y = rand(70, 90), rand(90, 70).T
    expected = x + y, x - y
    with launches(1):
        results = sum_and_difference(x, y, out=(y, x))
    assert results[0] is y and results[1] is x
    assert_same(y, expected[0]), assert_same(x, expected[1])


def test_negative_views_are_read_and_written():
    x, out = (
        rand(40, dtype=torch.complex64).conj().imag,
        rand(40, dtype=torch.complex64).conj().imag,
    )
    assert x.is_neg() and out.is_neg()
    with launches(1):
        minus(x, 1, out=out)
    assert_same(out, x - 1)


def test_out_casts_and_resizes_when_empty():
    x = rand(4, 6, dtype=torch.bfloat16).T
    for _ in range(2):
        with launches(1):
            out = minus(x, 0.3, out=torch.empty(0, device=DEVICE))
        assert_same(out, (x.float() - 0.3).bfloat16().float(), strides=True)


def test_keywords_defaults_and_constexprs():
    @tritonops.elementwise
    def shifted(x, by=1.5, SQUARE: tl.constexpr = False):
        return x * x + by if SQUARE else x + by

    x = rand(10, dtype=torch.float64).round()
    with launches(3):
        assert_same(shifted(x), x + 1.5)
        assert_same(shifted(by=2, x=x), x + 2)
        assert_same(shifted(x, SQUARE=True), x * x + 1.5)


def test_closures_from_one_factory_differ():
    def make(factor):
        FACTOR = tl.constexpr(factor)

        @triton.jit
        def helper(x):
            return x * FACTOR

        @tritonops.elementwise
        def scaled(x):
            return helper(x)

        return scaled

    x = rand(10)
    with launches(2):
        assert_same(make(2)(x), 2 * x), assert_same(make(4)(x), 4 * x)


def test_pickle_and_copy():
    assert pickle.loads(pickle.dumps(axpy)) is axpy
    assert copy.deepcopy(axpy) is axpy
    assert pickle.loads(pickle.dumps(tritonops.add)) is tritonops.add
    assert pickle.loads(pickle.dumps(tritonops.diag_fill)) is tritonops.diag_fill


BAD_CALLS = {
    "do not broadcast": (RuntimeError, lambda x: minus(x, rand(5), out=x)),
    "out has shape": (RuntimeError, lambda x: minus(x[0], 1, out=x)),
    "can't be cast": (RuntimeError, lambda x: minus(x, 1, out=x.view(torch.int32))),
    "more than one element": (RuntimeError, lambda x: minus(x, 1, out=x[0].expand(4, 4))),
    "single memory location": (
        RuntimeError,
        lambda x: minus(x, 1, out=x.as_strided((4, 4), (1, 1))),
    ),
    "partly overlaps": (RuntimeError, lambda x: minus(x.T, 1, out=x)),
    "overlaps another": (RuntimeError, lambda x: minus(x[:, 1:], 1, out=x[:, :3])),
    "another operand": (RuntimeError, lambda x: sum_and_difference(rand(4, 4), 1, out=(x, x))),
    "sparse": (RuntimeError, lambda x: minus(x.to_sparse(), 1, out=x)),
    "same device": (RuntimeError, lambda x: minus(x, x.to("meta"), out=x)),
    "y must be a tensor or a number": (TypeError, lambda x: minus(x, "1", out=x)),
    "missing a required": (TypeError, lambda x: minus(x, out=x)),
    "must be a tensor$": (TypeError, lambda x: minus(1, 2)),
    "tuple of 2 tensors": (TypeError, lambda x: sum_and_difference(x, 1, out=x)),
    "no complex type": (TypeError, lambda x: minus(x, 1j)),
    "uint16": (RuntimeError, lambda x: minus(x.view(torch.uint16), 1)),
    "beyond int64": (RuntimeError, lambda x: minus(x, 2**70, out=x)),
    "no derivative": (RuntimeError, lambda x: minus(x, rand(4, requires_grad=True))),
    "automatic differentiation": (RuntimeError, lambda x: minus(x, 1, out=x.requires_grad_())),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_write_nothing(message):
    (error, call), x = BAD_CALLS[message], rand(4, 4)
    before = x.clone()
    with launches(0), pytest.raises(error, match=message):
        call(x)
    assert_same(x, before)


def test_overlap_is_checked_on_every_call():
    x = rand(64)
    with launches(3):
        minus(x[:16], 1, out=x[16:32]), minus(x[:16], 1, out=x[:16]), minus(x[::2], 1, out=x[1::2])
    with pytest.raises(RuntimeError, match="overlaps"):
        minus(x[:16], 1, out=x[8:24])


def test_writes_bump_the_version():
    x = rand(8)
    product = x * rand(8, requires_grad=True)
    minus(x, 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_inference_tensors_are_written_only_in_inference_mode():
    with torch.inference_mode(), launches(1):
        x = rand(8)
        minus(x, 1, out=x)
    with launches(0), pytest.raises(RuntimeError, match="inference"):
        minus(x, 1, out=x)


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": 0},
        {"promotion": "float"},
        {"out_dtypes": [torch.half] * 2},
        {"out_dtypes": "half"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tritonops.elementwise(**options)(minus.__wrapped__)


def test_bad_functions():
    with pytest.raises(TypeError, match="written with `def`"):
        tritonops.elementwise(lambda x: x)
    with pytest.raises(triton.CompilationError) as caught:
        tritonops.elementwise(sum_and_difference.__wrapped__)(rand(2), 1)
    assert "outputs=" in str(caught.value)


SOME_PAIRS = [(d, torch.float32) for d in DTYPES] + [(torch.float32, d) for d in DTYPES]
SOME_PAIRS += [
    (torch.float64, torch.bfloat16),
    (torch.int64, torch.half),
    (torch.complex64, torch.bool),
]
PAIRS = [
    pytest.param(*pair, marks=() if pair in SOME_PAIRS else pytest.mark.slow)
    for pair in itertools.product(DTYPES, DTYPES)
]


@pytest.mark.filterwarnings("ignore:.*imaginary part")
@pytest.mark.parametrize("source, target", PAIRS)
@pytest.mark.sweep(every=3)
def test_copy_casts_like_torch(source, target):
    x = (rand(500, dtype=torch.complex128 if source.is_complex else torch.float64) * 20).cpu()
    x[:3] = torch.tensor([0, -0.0, 0.5])
    x = x.to(source).to(DEVICE) if source != torch.uint8 else rand(500, dtype=source)
    with launches(1):
        assert_same(tritonops.copy_(rand(500, dtype=target), x), x.cpu().to(target))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_is_exact_for_every_code_and_every_half(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    halves = torch.arange(-(2**15), 2**15).short().view(torch.half).float()
    floats = torch.cat([halves, halves * 1.0001, halves * 1e-6, halves * 1e6])
    with launches(2):
        wide = tritonops.copy_(rand(256), codes.to(DEVICE))
        narrow = tritonops.copy_(rand(len(floats), dtype=dtype), floats.to(DEVICE))
    assert_same(wide, codes.float()), assert_same(narrow, floats.to(dtype))
    assert torch.equal(narrow.cpu().view(torch.int8) < 0, floats.to(dtype).view(torch.int8) < 0)


def test_float8_computes_in_float32():
    x = rand(64, dtype=torch.float8_e4m3fn)
    with launches(1):
        assert_same(axpy(0.3, x, 0), (0.3 * x.float()).to(x.dtype))


def test_copy_keeps_bits_and_strided_writes_stay_inside():
    payloads = torch.tensor([0x7FC1, -1, 0x7F81], dtype=torch.int16, device=DEVICE)
    x = rand(4, 128)
    wanted = twin_of(x)
    wanted[:, 64:] = -torch.inf
    with launches(2):
        copied = tritonops.copy_(rand(3, dtype=torch.bfloat16), payloads.view(torch.bfloat16))
        tritonops.copy_(x[:, 64:], -torch.inf)
    assert_same(copied.view(torch.int16), payloads), assert_same(x, wanted)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_arithmetic_honours_conjugates(dtype):
    x, y, out = (
        rand(9, 40, dtype=dtype),
        rand(40, 9, dtype=dtype).mH,
        rand(9, 40, dtype=dtype).conj(),
    )
    with launches(3):
        assert_same(tritonops.add(x, y, alpha=2 - 1j), torch.add(x, y, alpha=2 - 1j), exact=False)
        assert_same(tritonops.mul(x.real, y, out=out), x.real * y, exact=False)
        assert_same(tritonops.copy_(out, x), x)


def test_builtins_raise_torchs_errors():
    counts = rand(3, dtype=torch.int8)
    for kwargs, message in [({"alpha": 0.5}, "floating point"), ({"alpha": 300}, "overflow")]:
        tritonops.add(counts, counts, alpha=2)
        with launches(0), pytest.raises(RuntimeError, match=message):
            tritonops.add(counts, counts, **kwargs)
    with pytest.raises(RuntimeError, match="broadcast"):
        tritonops.copy_(counts, rand(2, 3))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        tritonops.copy_(rand(3, requires_grad=True), counts)


def dequantise_backward(grad, packed, shift, scale):
    return None, None, grad * ((packed >> shift) & 15)


@tritonops.elementwise(promotion="none", backward=dequantise_backward)
def dequantise(packed, shift, scale):
    return ((packed >> shift) & 15) * scale


@pytest.mark.parametrize("op", [dequantise, tritonops.fuse(lambda *args: dequantise(*args))])
def test_without_promotion_integers_keep_their_bits(op):
    packed = torch.tensor([0x7FFFFFF3], dtype=torch.int32, device=DEVICE)
    shifts = torch.tensor([0, 4, 28], dtype=torch.int32, device=DEVICE)
    scale = torch.full((3,), 0.5, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    with launches(3):
        assert_same(op(packed, 0, 0.5), torch.tensor([1.5]))
        found = op(packed, shifts, scale)
        found.sum().backward()
    assert_same(found, torch.tensor([1.5, 7.5, 3.5]).bfloat16())
    assert scale.grad.tolist() == [3, 15, 7]


def test_a_branch_on_elements_is_named_with_its_line(capfd, no_progress_lines):
    def expression(x, y):
        return x if x > 0 else y

    def statement(x, y):
        if x > 0:
            y = x
        return y

    for function in (expression, statement):
        line = function.__code__.co_firstlineno + 1
        with pytest.raises(TypeError, match=rf"line {line}: `x > 0` .* use tl\.where"):
            tritonops.elementwise(function)(rand(4), rand(4))
    assert capfd.readouterr() == ("", "")

    @tritonops.elementwise
    def by_number(x, s):
        return x if s > 0 else -x

    with launches(1):
        assert_same(by_number(x := rand(4), -1.0), -x)
