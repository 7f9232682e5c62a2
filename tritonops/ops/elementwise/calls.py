"""Calls such as `torch.exp(x)` in a user's function, made with the built-in ops' formulas."""

import builtins
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from ... import registry
from ...compat.jit import CallJitted
from ...compiler.ir.formats import FORMATS, SCALAR_DTYPES
from ...compiler.ir.operations import Arithmetic
from ...compiler.ir.tensors import Constant, Input, Scalar, View
from ...runtime.compiler import SourceError
from ...runtime.scalars import as_scalar
from ...runtime.torch_state import unobserved
from ..formula import PointwiseOp
from ..publish import foreaches
from .truncation import TruncationCheck, is_float

TRITON_DTYPES = {
    dtype: tl.int1 if dtype == torch.bool else format.storage
    for dtype, format in FORMATS.items()
    if format.parts == 1 and not format.float8
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in TRITON_DTYPES.items()}

# Functions of `math` and NumPy that mean what PyTorch's of the same name do. Some do not, such as
# `math.remainder`, `np.sign` of NaN and `np.reciprocal` of integers, so a name alone is no proof.
_SAME_NAMES = """exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh asin acos atan
atan2 asinh acosh atanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh erf erfc lgamma floor
ceil trunc hypot copysign fmod isnan isinf isfinite abs square maximum minimum fmax
fmin where clip logaddexp add subtract multiply divide negative deg2rad rad2deg"""
_OTHER_NAMES = {"fabs": "abs", "power": "pow", "radians": "deg2rad", "degrees": "rad2deg"}

NOT_POINTWISE = (
    "is no pointwise op that tritonops has. Write it with those, such as torch.where and "
    "torch.exp, or compute it outside and pass the result as an argument, or use tritonops.fuse"
)


class CallSite(NamedTuple):
    """A call in a user's function."""

    place: str  # its file, line and text, for errors
    truncation: TruncationCheck


def op_named(name: str) -> PointwiseOp | None:
    """The built-in pointwise op, unless it writes in place."""
    op = foreaches[name].op if name in foreaches else None
    return op if isinstance(op, PointwiseOp) and not op.in_place else None


def op_for(function: object) -> PointwiseOp | None:
    """The op that computes a function of PyTorch, `math`, NumPy or Python."""
    name = _names_by_id("numpy" in sys.modules).get(id(function))
    return op_named(name) if name else None


@functools.cache
def _names_by_id(has_numpy: bool) -> dict[int, str]:
    names = {
        id(builtins.abs): "abs",
        id(builtins.pow): "pow",
        id(builtins.round): "round",
        id(math.pow): "float_power",
        id(torch.special.expit): "sigmoid",
    }
    for module in [math, sys.modules["numpy"]] if has_numpy else [math]:
        for theirs, ours in ({x: x for x in _SAME_NAMES.split()} | _OTHER_NAMES).items():
            if hasattr(module, theirs):
                names[id(getattr(module, theirs))] = ours
    for name in filter(op_named, foreaches):
        names[id(registry.get(name))] = name
        places = [(torch, name), (functional, name), (torch.special, name.removeprefix("special_"))]
        for module, attribute in places:
            if attribute in vars(module):
                names[id(vars(module)[attribute])] = name
    return names


def takes_numbers(function: object) -> bool:
    """Whether Python itself may compute it, when all its arguments are constants."""
    is_pythons = any(function is x for x in (abs, pow, round, operator.pow))
    is_numpys = type(function).__name__ == "ufunc"
    return is_pythons or is_numpys or getattr(function, "__module__", None) == "math"


def call_function(
    site: CallSite,
    function: Any,
    op: PointwiseOp | None,
    call: CallJitted,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs while Triton compiles the call. An argument is a Triton tensor or a constant."""
    has_tensor = any(isinstance(x, tl.tensor) for x in (*args, *kwargs.values()))
    if not has_tensor and takes_numbers(function):
        return tl.constexpr(as_scalar(function(*args, **kwargs)))
    if op is None:
        raise SourceError(f"{site.place} {NOT_POINTWISE}")
    if not has_tensor:
        raise SourceError(f"{site.place} is given only constants: use the `math` module for those")
    return _call_op(site, op, call, args, kwargs)


def call_method(
    site: CallSite, op: PointwiseOp, call: CallJitted, x: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`x.op(*args)`. A few ops, such as `where`, do not take their input first."""
    position = list(op.signature.parameters).index("input")
    return call_function(site, None, op, call, *args[:position], x, *args[position:], **kwargs)


def widened(site: CallSite, call: CallJitted, x: Any) -> Any:
    """Integers and narrow floats as float32, and all else as it is. Notes a call on integers."""
    if not isinstance(x, tl.tensor) or x.dtype == tl.float64:
        return x
    if not is_float(x):
        site.truncation.note_float_call(site.place)
    return call(_cast, x, tl.float32)


def _call_op(
    site: CallSite, op: PointwiseOp, call: CallJitted, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    place = site.place
    try:
        given = op.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise SourceError(f"{place}: {error}. Call it as {op.name}{op.signature}") from None
    if given.get("inplace") or given.get("out") is not None:
        raise SourceError(f"{place} cannot write in place: assign its result, as in `x = f(x)`")
    is_bool = _result_dtype(place, op, args, kwargs) == torch.bool
    formula = op.formula
    values = {
        name: given[name] if name in given else op.default(name) for name in formula.parameters
    }
    named = {
        name: formula.constant(name, value) or _operand(place, value)
        for name, value in values.items()
    }
    common, promotion = formula.common_dtype(named)
    has_floats = any(isinstance(x, View) and x.dtype.is_floating_point for x in named.values())
    if common.is_floating_point and not is_bool:
        site.truncation.note_float_call(place)
    if common.is_floating_point and not has_floats and formula.name != "float_power":
        common = torch.float32  # a compiled kernel could not follow PyTorch's default dtype
    compute = Arithmetic.of(common, promotion, counts_bools=True).format.compute
    inputs = zip(formula.function.signature.parameters, formula.inputs(named, common), strict=True)
    operands = [
        x.value if isinstance(x, Constant) else call(_cast, values[name], compute)
        for name, x in inputs
    ]
    result = call(formula.function.jitted, *operands)
    if formula.function.results > 1:
        return result
    return call(_cast, result, tl.int1 if is_bool else TRITON_DTYPES[common])


def _operand(place: str, value: Any) -> Input:
    if not isinstance(value, tl.tensor):
        return Scalar(-1, SCALAR_DTYPES[type(value)])
    if value.dtype not in _TORCH_DTYPES:
        raise SourceError(f"{place} takes no {value.dtype}: cast it first, as in `x.to(tl.int64)`")
    return View(-1, _TORCH_DTYPES[value.dtype], (1,), (1,))


def _result_dtype(
    place: str, op: PointwiseOp, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.dtype:
    """Ask PyTorch, so that what it refuses, such as `F.gelu` of integers, is refused here."""

    def stand_in(value: Any, wraps_numbers: bool) -> Any:
        if isinstance(value, tl.tensor):
            return torch.ones((), dtype=_operand(place, value).dtype, device="cpu")  # type: ignore[union-attr]
        is_wrapped = wraps_numbers and isinstance(value, int | float)
        return torch.tensor(value, device="cpu") if is_wrapped else value

    def result_of(function: Callable[..., Any], wraps_numbers: bool) -> Any:
        keywords = {name: stand_in(value, wraps_numbers) for name, value in kwargs.items()}
        return function(*(stand_in(value, wraps_numbers) for value in args), **keywords)

    with unobserved():
        try:
            try:
                result = result_of(op.function, False)
            except TypeError:  # as for `maximum(x, 0)`, which NumPy takes
                result = result_of(op.function, True)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            if isinstance(error, SourceError):
                raise
            raise SourceError(f"{place}: PyTorch refuses this call: {error}") from None
    if isinstance(result, tuple) and op.formula.function.results == 1:  # `torch.max(x, 0)`
        raise SourceError(f"{place} is a reduction. To compare, use torch.maximum or torch.minimum")
    return (result[0] if isinstance(result, tuple) else result).dtype  # type: ignore[no-any-return]


@triton.jit
def _cast(x, DTYPE: tl.constexpr):
    if isinstance(x, tl.tensor):
        return x.to(DTYPE)
    else:
        return tl.full((), x, DTYPE)  # a bare literal would pass through float32
