"""Activation functions."""

import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.language.extra import libdevice

from ..compat.dispatcher import schema_of
from ..compiler.codegen.scalars import divide, larger, like, rounded, smaller
from ..dispatch.aten import Cover, covered
from ..dispatch.override import Bound
from .formula import FIRST, INT_TO_FLOAT
from .publish import op_of, pointwise, with_out


@triton.jit
def gelu_tanh_argument(x):
    return 0.7978845608028654 * (x + 0.044715 * x * x * x)


@pointwise(torch.sigmoid, promotion=INT_TO_FLOAT)
def sigmoid(input):
    return divide(1, 1 + libdevice.exp(-input))


@pointwise(with_out(functional.logsigmoid), aliases=["logsigmoid"])
def log_sigmoid(input):
    return tl.minimum(input, 0) - libdevice.log1p(libdevice.exp(-tl.abs(input)))


@pointwise(functional.silu)
def silu(input):
    return divide(input, 1 + libdevice.exp(-input))


@pointwise(functional.gelu)
def gelu(input, approximate: tl.constexpr = "none"):
    if approximate == "tanh":
        return 0.5 * input * (1 + libdevice.tanh(gelu_tanh_argument(input)))
    else:
        return 0.5 * input * (1 + libdevice.erf(input * 0.7071067811865476))


@pointwise(functional.mish)
def mish(input):
    return input * libdevice.tanh(libdevice.log1p(libdevice.exp(input)))


@pointwise(functional.softplus)
def softplus(input, beta=1.0, threshold=20.0):
    scaled = input * beta
    return tl.where(scaled > threshold, input, divide(libdevice.log1p(libdevice.exp(scaled)), beta))


@pointwise(functional.relu)
def relu(input):
    return larger(input, like(input, 0))


@pointwise(functional.relu6)
def relu6(input):
    return smaller(relu(input), like(input, 6))


@pointwise(functional.leaky_relu)
def leaky_relu(input, negative_slope=0.01):
    return tl.where(input > 0, input, input * negative_slope)


@pointwise(functional.elu)
def elu(input, alpha=1.0, scale=1.0, input_scale=1.0):
    return tl.where(
        input > 0, input * scale, libdevice.expm1(input * input_scale) * (alpha * scale)
    )


@pointwise(functional.celu)
def celu(input, alpha=1.0):
    return elu(input, alpha, 1, divide(1, alpha))


@pointwise(functional.selu)
def selu(input):
    return elu(input, like(input, 1.6732632423543772), like(input, 1.0507009873554805), 1)


@pointwise(functional.threshold, promotion=FIRST, jumps=True)
def threshold(input, threshold, value, DTYPE: tl.constexpr):
    return tl.where(input <= rounded(threshold, DTYPE), value, input)


@pointwise(
    functional.hardtanh,
    accepts=lambda input, min_val=-1.0, max_val=1.0, *_, **__: not min_val > max_val,
)
def hardtanh(input, min_val=-1.0, max_val=1.0):
    return smaller(larger(input, min_val), max_val)


@pointwise(functional.hardsigmoid)
def hardsigmoid(input):
    return divide(relu6(input + 3), 6)


@pointwise(functional.hardswish)
def hardswish(input):
    return divide(input * relu6(input + 3), 6)


@pointwise(functional.hardshrink, jumps=True)
def hardshrink(input, lambd=0.5, DTYPE: tl.constexpr = None):
    return tl.where(tl.abs(input) <= rounded(lambd, DTYPE), 0, input)


@pointwise(functional.softshrink)
def softshrink(input, lambd=0.5, DTYPE: tl.constexpr = None):
    lambd = rounded(lambd, DTYPE)
    return tl.where(tl.abs(input) <= lambd, 0, input - libdevice.copysign(lambd, input))


def _log_sigmoid_forward(overload):
    """What `log_sigmoid` calls. Its second result is for the backward pass, on the CPU only."""
    if schema_of(overload).overload_name:
        return None
    op = op_of(torch.ops.aten.log_sigmoid.default)

    def bind(x):
        return Bound(
            op, (x,), (), lambda y: (y, x.abs().neg().exp() if x.is_cpu else x.new_empty(0))
        )

    return bind


covered["log_sigmoid_forward"] = Cover("log_sigmoid", _log_sigmoid_forward)
