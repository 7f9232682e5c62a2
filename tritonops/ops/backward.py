"""The ops that autograd calls for activations' gradients."""

import torch
import triton.language as tl
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import divide, rounded
from .activations import gelu_tanh_argument, sigmoid
from .formula import TENSORS
from .publish import pointwise

aten = torch.ops.aten


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad_output, output):
    return grad_output * (1 - output) * output


@pointwise(aten.tanh_backward)
def tanh_backward(grad_output, output):
    return grad_output * (1 - output * output)


@pointwise(aten.logit_backward, promotion=TENSORS)
def logit_backward(grad_output, input, eps=None):
    slope = divide(grad_output, input * (1 - input))
    unclamped = tl.where((input < 0) | (input > 1), float("nan"), slope)
    if eps is None:
        return unclamped
    else:
        return tl.where(eps < 0, unclamped, tl.where((input < eps) | (input > 1 - eps), 0, slope))


@pointwise(aten.log_sigmoid_backward, layout=["input", "grad_output"])
def log_sigmoid_backward(grad_output, input, _buffer):
    small = libdevice.exp(-tl.abs(input))
    return grad_output * divide(tl.where(input < 0, 1, small), 1 + small)


@pointwise(aten.silu_backward)
def silu_backward(grad_output, input):
    gate = sigmoid(input)
    return grad_output * gate * (1 + input * (1 - gate))


@pointwise(aten.gelu_backward)
def gelu_backward(grad_output, input, approximate: tl.constexpr = "none"):
    if approximate == "tanh":
        tanh = libdevice.tanh(gelu_tanh_argument(input))
        inner = 0.7978845608028654 * (1 + 3 * 0.044715 * input * input)
        return grad_output * 0.5 * (1 + tanh + input * (1 - tanh * tanh) * inner)
    else:
        density = libdevice.exp(-0.5 * input * input) * 0.3989422804014327
        return grad_output * (
            0.5 * (1 + libdevice.erf(input * 0.7071067811865476)) + input * density
        )


@pointwise(aten.mish_backward)
def mish_backward(grad_output, input):
    tanh = libdevice.tanh(libdevice.log1p(libdevice.exp(input)))
    return grad_output * (tanh + input * sigmoid(input) * (1 - tanh * tanh))


@pointwise(aten.softplus_backward, promotion=TENSORS)
def softplus_backward(grad_output, input, beta, threshold):
    grown = libdevice.exp(input * beta)
    return tl.where(input * beta > threshold, grad_output, divide(grad_output * grown, grown + 1))


@pointwise(aten.threshold_backward, promotion=TENSORS, layout=["input", "grad_output"], jumps=True)
def threshold_backward(grad_output, input, threshold, DTYPE: tl.constexpr):
    return tl.where(input <= rounded(threshold, DTYPE), 0, grad_output)


@pointwise(aten.leaky_relu_backward, promotion=TENSORS, layout=["input", "grad_output"])
def leaky_relu_backward(grad_output, input, negative_slope, _self_is_result):
    return tl.where(input > 0, grad_output, grad_output * negative_slope)


@pointwise(aten.elu_backward, promotion=TENSORS)
def elu_backward(grad_output, alpha, scale, input_scale, is_result: tl.constexpr, self_or_result):
    x, depth = self_or_result, alpha * scale
    below = x + depth if is_result else depth * libdevice.exp(x * input_scale)
    return tl.where(x <= 0, grad_output * input_scale * below, grad_output * scale)


@pointwise(aten.hardtanh_backward, promotion=TENSORS, jumps=True)
def hardtanh_backward(grad_output, input, min_val, max_val):
    return tl.where((input <= min_val) | (input >= max_val), 0, grad_output)


@pointwise(aten.hardsigmoid_backward, jumps=True)
def hardsigmoid_backward(grad_output, input):
    return tl.where(tl.abs(input) < 3, divide(grad_output, 6), 0)


@pointwise(aten.hardswish_backward, jumps=True)
def hardswish_backward(grad_output, input):
    inside = grad_output * (divide(input, 3) + 0.5)
    return tl.where(input <= -3, 0, tl.where(input < 3, inside, grad_output))


@pointwise(aten.hardshrink_backward, promotion=TENSORS, jumps=True)
def hardshrink_backward(grad_out, input, lambd, DTYPE: tl.constexpr):
    return tl.where(tl.abs(input) <= rounded(lambd, DTYPE), 0, grad_out)


@pointwise(aten.softshrink_backward, promotion=TENSORS, jumps=True)
def softshrink_backward(grad_output, input, lambd, DTYPE: tl.constexpr):
    return hardshrink_backward(grad_output, input, lambd, DTYPE)


@pointwise(aten.native_dropout_backward, promotion=TENSORS)
def native_dropout_backward(grad_output, mask, scale):
    return grad_output * mask * scale
