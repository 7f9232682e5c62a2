"""Forms of `exp` and the activations for results that are rounded to 16 bits.

Each is within about 1e-5 of the true value, by the hardware's own approximations, and takes half
the instructions. Fused kernels use them where `schedule.rewrites.quick_math` finds that safe.
"""

import triton
import triton.language as tl

from ..compiler.codegen.scalars import LOG2_E, flushed_exp2, flushed_reciprocal
from ..compiler.ir.scalar_function import QUICK, ScalarFunction
from . import activations, backward, powers  # noqa: F401 - for `formulas`
from .publish import formulas


def _stands_in(function):
    quick = ScalarFunction(function)
    QUICK[formulas[function.__name__].function] = quick
    return quick.jitted


@_stands_in
def exp(input):
    root = flushed_exp2(input * (0.5 * LOG2_E))  # whose square may be subnormal
    return root * root


@_stands_in
def sigmoid(input):
    return 0.25 * flushed_reciprocal(0.25 + flushed_exp2(tl.fma(input, -LOG2_E, -2.0)))


@_stands_in
def silu(input):
    return input * sigmoid(input)


@_stands_in
def silu_backward(grad_output, input):
    gate = sigmoid(input)
    return grad_output * tl.fma(input * gate, 1 - gate, gate)


@triton.jit
def _normal_below(x):
    """The tail is exp of a minimax polynomial, within 4e-6 of itself as far as 6."""
    a = tl.abs(x)
    power = tl.fma(a, -1.24333951e-06 * LOG2_E, 4.20919222e-05 * LOG2_E)
    power = tl.fma(power, a, -0.000639902026 * LOG2_E)
    power = tl.fma(power, a, 0.00587569816 * LOG2_E)
    power = tl.fma(power, a, -0.0373543455 * LOG2_E)
    power = tl.fma(power, a, -0.31783681 * LOG2_E)
    power = tl.fma(power, a, -0.797960994 * LOG2_E)
    tail = flushed_exp2(tl.fma(power, a, -1.0))
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _tanh_gate(x):
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`."""
    return sigmoid(x * tl.fma(x * x, 0.07135481627260025, 1.5957691216057308))


@_stands_in
def gelu(input, approximate: tl.constexpr = "none"):
    return input * (_tanh_gate(input) if approximate == "tanh" else _normal_below(input))


@_stands_in
def gelu_backward(grad_output, input, approximate: tl.constexpr = "none"):
    if approximate == "tanh":
        gate = _tanh_gate(input)
        slope = tl.fma(input * input, 3 * 0.07135481627260025, 1.5957691216057308)
        return grad_output * tl.fma(input * gate * (1 - gate), slope, gate)
    else:
        density = flushed_exp2(tl.fma(input * input, -0.5 * LOG2_E, -1.3257480647361594))
        return grad_output * tl.fma(input, density, _normal_below(input))
