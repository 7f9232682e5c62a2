"""Scalar helpers that step around Triton's traps. A complex number is a (real, imaginary) pair."""

import triton
import triton.language as tl


@triton.jit
def plus(a, b):
    return (a[0] + b[0], a[1] + b[1]) if isinstance(a, tl.tuple) else a + b


@triton.jit
def minus(a, b):
    return (a[0] - b[0], a[1] - b[1]) if isinstance(a, tl.tuple) else a - b


@triton.jit
def times(a, b):
    if isinstance(a, tl.tuple):
        return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
    else:
        return a * b


@triton.jit
def identity(x):
    return x
