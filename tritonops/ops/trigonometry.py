"""Circular and hyperbolic functions."""

import torch
import triton.language as tl
from triton.language.extra import libdevice

from ..compiler.codegen.scalars import divide
from .formula import INT_TO_FLOAT
from .publish import pointwise


@pointwise(torch.sin, promotion=INT_TO_FLOAT)
def sin(input):
    return libdevice.sin(input)


@pointwise(torch.cos, promotion=INT_TO_FLOAT)
def cos(input):
    return libdevice.cos(input)


@pointwise(torch.tan, promotion=INT_TO_FLOAT)
def tan(input):
    return libdevice.tan(input)


@pointwise(torch.sinh, promotion=INT_TO_FLOAT)
def sinh(input):
    return libdevice.sinh(input)


@pointwise(torch.cosh, promotion=INT_TO_FLOAT)
def cosh(input):
    return libdevice.cosh(input)


@pointwise(torch.tanh, promotion=INT_TO_FLOAT)
def tanh(input):
    return libdevice.tanh(input)


@pointwise(torch.asin, promotion=INT_TO_FLOAT, aliases=["arcsin"])
def asin(input):
    return libdevice.asin(input)


@pointwise(torch.acos, promotion=INT_TO_FLOAT, aliases=["arccos"])
def acos(input):
    return libdevice.acos(input)


@pointwise(torch.atan, promotion=INT_TO_FLOAT, aliases=["arctan"])
def atan(input):
    return libdevice.atan(input)


@pointwise(torch.asinh, promotion=INT_TO_FLOAT, aliases=["arcsinh"])
def asinh(input):
    return libdevice.asinh(input)


@pointwise(torch.acosh, promotion=INT_TO_FLOAT, aliases=["arccosh"])
def acosh(input):
    return libdevice.acosh(input)


@pointwise(torch.atanh, promotion=INT_TO_FLOAT, aliases=["arctanh"])
def atanh(input):
    return libdevice.atanh(input)


@pointwise(torch.atan2, promotion=INT_TO_FLOAT, aliases=["arctan2"])
def atan2(input, other):
    return libdevice.atan2(input, other)


@pointwise(torch.sinc, promotion=INT_TO_FLOAT)
def sinc(input):
    angle = input * 3.141592653589793
    return tl.where(input == 0, 1, divide(sin(angle), angle))


@pointwise(torch.deg2rad, promotion=INT_TO_FLOAT)
def deg2rad(input):
    return input * 0.017453292519943295


@pointwise(torch.rad2deg, promotion=INT_TO_FLOAT)
def rad2deg(input):
    return input * 57.29577951308232
