"""Every op that has a twin, on PyTorch's own sample, reference and error inputs."""

import functools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritonops
from tests.support import DEVICE, assert_same, launches
from tritonops.launcher.formats import FORMATS
from tritonops.ops.definition import definitions

pytest.importorskip("expecttest", reason="PyTorch's OpInfo database needs it")
from torch.testing._internal.common_methods_invocations import op_db

RENAMED = {"logsigmoid": "log_sigmoid"}
VARIANTS_OF_OTHER_OPS = ("reduction_no_dim", "reduction_with_dim")

# (op, dtype or None for all) → why PyTorch's result is no reference there. The only exemptions.
DIFFERENCES = {}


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


def cases():
    for n, info in enumerate(INFOS):
        dtypes = [dtype for dtype in FORMATS if dtype in info.supported_dtypes(DEVICE)]
        real = [dtype for dtype in dtypes if not dtype.is_complex]
        quick = {torch.float32 if torch.float32 in dtypes else torch.int32, real[n % len(real)]}
        for dtype in dtypes:
            label = f"{info.full_name}-{str(dtype).removeprefix('torch.')}"
            if dtype in quick:
                yield pytest.param(info, dtype, True, id=f"{label}-quick")
            yield pytest.param(info, dtype, False, id=label, marks=pytest.mark.slow)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_quick(sample, dtype):
    """Small dense operands of one shape, which all share a compiled kernel or two."""
    first, *others = tensors = tensors_in(sample.input, sample.args, sample.kwargs) or [torch.empty(0)]
    is_dense = all(t.is_contiguous() and t.dtype in (dtype, torch.bool) and not t.storage_offset() for t in tensors)
    return is_dense and first.numel() < 3000 and all(t.shape == first.shape for t in others)


def inputs_of(info, dtype, quick):
    for sample in info.reference_inputs(DEVICE, dtype):
        if not quick or is_quick(sample, dtype):
            yield sample
    if not quick:
        for sample in info.sample_inputs(DEVICE, dtype):
            yield sample.noncontiguous()


def is_left_to_torch(name, sample, results):
    """Calls that the docs say have no kernel, or that need none."""
    tensors = tensors_in(sample.input, sample.args, sample.kwargs)
    values = tree_leaves((sample.input, sample.args, sample.kwargs))
    is_complex = any(t.is_complex() for t in tensors) or any(isinstance(v, complex) for v in values)
    definition = definitions.get({"max": "maximum", "min": "minimum", "true_divide": "div"}.get(name, name))
    return (
        (is_complex and definition is not None and not definition.takes_complex)
        or any(t.dtype not in FORMATS for t in tensors + results)
        or not results[0].numel()
        or any(results[0] is t for t in tensors)
        or (name != "eye" and all(t.device.type != DEVICE for t in tensors))
    )


@pytest.mark.parametrize("info, dtype, quick", list(cases()))
def test_results(info, dtype, quick):
    name, checked = name_of(info), 0
    if reason := DIFFERENCES.get((name, dtype)) or DIFFERENCES.get((name, None)):
        pytest.skip(reason)
    warnings.simplefilter("ignore")
    for sample in inputs_of(info, dtype, quick):
        call = functools.partial(lambda op, s: op(s.input, *s.args, **s.kwargs), s=sample)
        if sample.kwargs.get("inplace"):
            call = lambda op, s=sample: op(s.input.clone(), *s.args, **s.kwargs)  # noqa: E731
        try:
            expected = tensors_in(call(info.op))
        except Exception as error:
            with pytest.raises(type(error)):
                call(getattr(tritonops, name))
            continue
        with launches(any_number=True) as seen:
            results = tensors_in(call(getattr(tritonops, name)))
        assert seen or is_left_to_torch(name, sample, expected), sample
        is_uniform = len({t.dtype for t in tensors_in(sample.input, sample.args, expected[0])} - {torch.bool}) <= 1
        for result, reference in zip(results, expected, strict=True):
            assert_same(result, reference, exact=False, strides=is_uniform)
        checked += 1
    assert checked


@pytest.mark.parametrize("info", [i for i in INFOS if i.error_inputs_func], ids=lambda i: i.full_name)
def test_errors(info):
    for error in info.error_inputs(DEVICE):
        sample = error.sample_input
        with launches(0), pytest.raises(error.error_type):
            getattr(tritonops, name_of(info))(sample.input, *sample.args, **sample.kwargs)
