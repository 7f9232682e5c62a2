"""Every op that has a twin, on PyTorch's own sample, reference and error inputs."""

import warnings
import zlib

import pytest
import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import tritonops
from tests.support import COMPLEX, DEVICE, FLOATS, TARGET, assert_same, have_same_strides, launches
from tools.sweeps import SWEEP_SEED
from tritonops.compiler.ir.formats import FORMATS
from tritonops.ops.publish import formulas

RENAMED = {"logsigmoid": "log_sigmoid"}
VARIANTS_OF_OTHER_OPS = ("reduction_no_dim", "reduction_with_dim")
MOST_ELEMENTS = 2**15  # of a sample as a vector. Only random ones have more


def name_of(info):
    name = info.name.removeprefix("nn.functional.").replace("special.", "special_")
    return RENAMED.get(name, name)


INFOS = [
    info
    for info in op_db
    if name_of(info) in tritonops.__all__
    and info.variant_test_name not in VARIANTS_OF_OTHER_OPS
    and info.name not in ("to", "positive")  # to takes only a dtype; positive has no kernel
]


def dtypes_of(info):
    """What only a GPU takes is left to PyTorch, since a planner asks the CPU."""
    supported = info.supported_dtypes(DEVICE) & info.supported_dtypes("cpu")
    return [dtype for dtype in FORMATS if dtype in supported]


def cases():
    for n, info in enumerate(INFOS):
        dtypes = dtypes_of(info)
        turn, place = divmod(n + SWEEP_SEED, 5)  # test_library has every op
        quick = [dtypes[turn % len(dtypes)]] if dtypes and not place else []
        for dtype in dtypes:
            label = f"{info.full_name}-{str(dtype).removeprefix('torch.')}"
            if dtype in quick:
                yield pytest.param(info, dtype, True, id=f"{label}-quick")
            if TARGET.backend == "cuda" or dtype in (torch.float32, torch.bfloat16):
                yield pytest.param(info, dtype, False, id=label, marks=pytest.mark.slow)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_quick(sample, dtype):
    """Small dense operands of one shape, which all share a compiled kernel or two."""
    first, *others = tensors = tensors_in(sample.input, sample.args, sample.kwargs) or [
        torch.empty(0)
    ]
    is_dense = all(
        t.is_contiguous() and t.dtype in (dtype, torch.bool) and not t.storage_offset()
        for t in tensors
    )
    return is_dense and first.numel() < 3000 and all(t.shape == first.shape for t in others)


def within_limits(info, sample):
    """A loop runs as long as a degree, or zeta's argument: too long for the simulator."""
    if "polynomial" in info.name or "zeta" in info.name:
        for x in tensors_in(sample.args, sample.input if "zeta" in info.name else ()):
            if (is_beyond := ~(x.double().abs() <= 2**9)).any():
                x.masked_fill_(is_beyond, 3)
    if info.name == "polygamma" and (x := sample.input).dtype != torch.bool:
        x.masked_fill_(
            ~x.isfinite() | ((x < 0) & (x == x.double().floor())) | (x.double().abs() > 2**20), 3
        )
    return sample


def as_vectors(sample):
    """The same pairs of values in one dense layout. A 0-dim tensor stays, as it promotes less."""
    shapes = [t.shape for t in tensors_in(sample.input, sample.args, sample.kwargs) if t.ndim]
    try:
        shape = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        return sample

    def vector(x):
        is_spread = isinstance(x, torch.Tensor) and x.ndim
        return x.expand(shape).flatten()[:MOST_ELEMENTS].clone() if is_spread else x

    return sample.transform(vector)


def inputs_of(info, dtype, quick):
    """Each layout is a kernel, and no formula sees it. So an op has its layouts in one dtype."""
    dtypes = [each for each in dtypes_of(info) if not each.is_complex]  # which may have no kernel
    turn = zlib.crc32(info.full_name.encode())
    has_layouts = name_of(info) not in formulas or not dtypes or dtype == dtypes[turn % len(dtypes)]
    for n, sample in enumerate(info.reference_inputs(DEVICE, dtype)):
        if not quick or n == 0 or is_quick(sample, dtype):
            yield within_limits(info, sample if quick or has_layouts else as_vectors(sample))
    if has_layouts and not quick:
        for sample in info.sample_inputs(DEVICE, dtype):
            yield within_limits(info, sample).noncontiguous()


def is_left_to_torch(name, sample, results):
    """Calls that the docs say have no kernel, or that need none."""
    tensors = tensors_in(sample.input, sample.args, sample.kwargs)
    values = tree_leaves((sample.input, sample.args, sample.kwargs))
    is_complex = any(t.is_complex() for t in tensors) or any(isinstance(v, complex) for v in values)
    definition = formulas.get(
        {"max": "maximum", "min": "minimum", "true_divide": "div"}.get(name, name)
    )
    return (
        (is_complex and definition is not None and not definition.takes_complex)
        or any(t.dtype not in FORMATS for t in tensors + results)
        or not results[0].numel()
        or any(results[0] is t for t in tensors)
        or (name != "eye" and all(t.device.type != DEVICE for t in tensors))
    )


def ours(info):
    op = getattr(tritonops, name_of(info))
    if info.name == "where":  # the database has the condition second
        return lambda x, condition, y, **kwargs: op(condition, x, y, **kwargs)
    if info.name == "polygamma":  # and the order
        return lambda x, n, **kwargs: op(n, x, **kwargs)
    return op


def call(op, sample):
    input = sample.input.clone() if sample.kwargs.get("inplace") else sample.input
    return tensors_in(op(input, *sample.args, **sample.kwargs))


def tolerances(info, dtype):
    """PyTorch's defaults, or what the database allows this op in all its tests."""
    rtol, atol = default_tolerances(dtype)
    for decorator in info.decorators:
        if isinstance(decorator, precisionOverride):
            atol = max(atol, decorator.d.get(dtype, 0))
    return {"rtol": rtol, "atol": atol}


def assert_close(info, sample, result, n, expected):
    """Each element is close to PyTorch's, or to what PyTorch gives in double precision."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), sample
    if result.dtype not in (*FLOATS, *COMPLEX):
        return assert_same(result, expected)
    limits, dtype = tolerances(info, result.dtype), result.dtype
    result, expected = (
        t.to(torch.promote_types(t.dtype, torch.float64)) for t in (result, expected)
    )
    if result.is_complex() and info.name in ("mul", "square"):
        # Where both products overflow, a fused multiply-add gives inf, and two steps give NaN.
        result = result.where(result.isfinite() | expected.isfinite(), expected)
    is_close = torch.isclose(result, expected, equal_nan=True, **limits)
    if not is_close.all():
        widened = sample.transform(lambda t: widen(t) if isinstance(t, torch.Tensor) else t)
        if not any(t.is_floating_point() or t.is_complex() for t in tensors_in(widened.input)):
            widened = sample.transform(lambda t: t.double() if isinstance(t, torch.Tensor) else t)
        exact = call(info.op, widened)[n].to(expected.dtype)
        exact = exact.where(exact.to(dtype).isfinite(), exact.to(dtype))  # which may overflow
        expected = expected.where(is_close, exact)
    torch.testing.assert_close(
        result, expected, equal_nan=True, **limits, msg=lambda m: f"{m}\n{sample}"
    )


def widen(tensor):
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return (
        tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
        if is_inexact
        else tensor
    )


@pytest.mark.parametrize("info, dtype, quick", list(cases()))
def test_results(info, dtype, quick, record_property):
    name, checked = name_of(info), 0
    warnings.simplefilter("ignore")
    for sample in inputs_of(info, dtype, quick):
        if name == "eye":
            sample.kwargs.update(dtype=dtype, device=DEVICE)
        try:
            expected = call(info.op, sample)
        except Exception as error:
            with pytest.raises(type(error)):
                call(ours(info), sample)
            continue
        with launches(any_number=True) as seen:
            results = call(ours(info), sample)
        assert seen or is_left_to_torch(name, sample, expected), sample
        # We give the strides that PyTorch gives on a GPU. On the CPU it casts mixed operands
        # beforehand, and makes log_sigmoid's result contiguous.
        dtypes = {t.dtype for t in tensors_in(sample.input, sample.args, expected[0])}
        is_cpu_layout = DEVICE == "cpu" and (
            len(dtypes - {torch.bool}) > 1 or name == "log_sigmoid"
        )
        for n, (result, reference) in enumerate(zip(results, expected, strict=True)):
            assert_close(info, sample, result, n, reference)
            assert is_cpu_layout or have_same_strides(result, reference), sample
        checked += 1
    record_property("inputs", checked)
    assert checked


@pytest.mark.parametrize(
    "info", [i for i in INFOS if i.error_inputs_func], ids=lambda i: i.full_name
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.sweep(every=4)
def test_errors(info):
    for error in info.error_inputs(DEVICE):
        sample = error.sample_input
        if info.name == "trace" and sample.input.ndim > 2:  # ours takes a batch
            continue
        try:
            call(info.op, sample)  # the database lists some errors that PyTorch does not raise
        except Exception as raised:
            with launches(0), pytest.raises(type(raised)):
                call(ours(info), sample)
