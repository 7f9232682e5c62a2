"""Which of ATen's CUDA kernels csrc/aten.cpp replaces, and those that the CPU has no twin of."""

import ctypes
import os
import warnings

import torch

aten = torch.ops.aten
# These launch nothing.
KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"}
KEPT |= {"_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"}
_library = torch.library.Library("aten", "IMPL")


def _widening_addmm(total, a, b, out_dtype, *, out, **factors):
    """It refuses what ATen's CUDA kernel refuses."""
    if a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise RuntimeError("gemm input type at::Half and output type float is not supported")
    assert a.dtype == b.dtype and out.dtype == out_dtype and total.dtype in (a.dtype, out_dtype)
    return torch.addmm(*(x.to(out_dtype) for x in (total, a, b)), out=out, **factors)


def _dropout(x, p, train):
    """The CPU's kernel takes no generator, and would draw from the host's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return aten.native_dropout_backward(x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


def _widening_softmax(out_overload):
    """Only CUDA's kernels take float16 and give float32, as autocast asks them to."""

    def kernel(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return out_overload(x, dim, False, out=x.new_empty(x.shape))

    return kernel


def _narrowing_softmax_backward(out_overload):
    def kernel(grad, result, dim, input_dtype):
        (name,) = (argument.name for argument in out_overload._schema.arguments if argument.is_out)
        out = {name: grad.new_empty(grad.shape)}
        return out_overload(grad, result, dim, grad.dtype, **out).to(input_dtype)

    return kernel


# Each is made of other calls on the device.
COMPOSITES = {
    "addmm.dtype_out": _widening_addmm,
    "native_dropout": _dropout,
    "_softmax": _widening_softmax(aten._softmax.out),
    "_log_softmax": _widening_softmax(aten._log_softmax.out),
    "_softmax_backward_data": _narrowing_softmax_backward(aten._softmax_backward_data.out),
    "_log_softmax_backward_data": _narrowing_softmax_backward(aten._log_softmax_backward_data.out),
}


def _launching_ops():
    yield "copy_"  # which has one kernel for all backends
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and packet not in KEPT:
            op = getattr(getattr(aten, packet), overload or "default")
            if not op.is_view:
                yield name


def install():
    kernels = ctypes.CDLL(os.environ["CUDA_STAND_IN_ATEN"])
    for name in sorted({*_launching_ops()} - COMPOSITES.keys()):
        kernels.replace_cuda_kernel(name.encode())
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in COMPOSITES.items():
            _library.impl(name, kernel, "CUDA", allow_override=True)
    torch.cuda._sleep = lambda cycles: None  # every stream lags already
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
