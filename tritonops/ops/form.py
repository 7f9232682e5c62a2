"""Plan calls of a built-in op.

Whether PyTorch takes a call is asked of PyTorch, once for each plan, on tensors of one element.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch
import triton.language as tl

from ..launcher.cache import Plans, Refusal
from ..launcher.call import REFUSED, Call, NeedsDispatcher, Unsupported
from ..launcher.context import may_autocast, unobserved
from ..launcher.formats import FORMATS
from ..launcher.function import ScalarFunction
from ..launcher.operands import Constant, Number, View
from ..launcher.plan import Plan, Values
from ..launcher.pointwise import Arithmetic, Input, Output, pointwise_work, result_layout
from ..launcher.promotion import common_dtype, promote_pair
from ..strides import contiguous_strides

DEFAULT, INT_TO_FLOAT, BOOL = "default", "int_to_float", "bool"
TENSORS = "tensors"  # numbers have no say
FIRST = "first"  # the first argument's dtype
WITH_INTEGER = "with an integer"  # as if the op also took a Python int
DOUBLE = "double"

CONTIGUOUS = "contiguous"
OUT_KEYWORDS = ("out", "grad_input")
# Parameters of these names are given Triton dtypes: the common one, and the first and second
# arguments' own, which are None for numbers. One that starts with an underscore is ignored.
INJECTED = ("DTYPE", "INPUT", "SECOND")


@dataclass(frozen=True)
class Definition:
    name: str
    function: ScalarFunction
    promotion: str | Callable[..., str]  # or a function of the constexpr arguments
    takes_complex: bool
    layout: Sequence[str] | None  # CONTIGUOUS, or the arguments whose strides the result follows
    jumps: bool  # so that in fused code its operands must be rounded as PyTorch's are

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return {n: p for n, p in self.function.signature.parameters.items() if n not in INJECTED}

    def constant(self, name: str, value: object) -> Constant | None:
        """An argument as it is compiled in, unless it is an operand."""
        if value is None or name.startswith("_"):
            return Constant(None)
        return Constant(value) if "constexpr" in str(self.parameters[name].annotation) else None

    def common_dtype(self, named: Mapping[str, Input]) -> tuple[torch.dtype, str]:
        promotion = self.promotion
        if callable(promotion):
            promotion = promotion(*(x.value for x in named.values() if isinstance(x, Constant)))
        voters = [
            x
            for name, x in named.items()
            if isinstance(x, View)
            or (isinstance(x, Number) and x.is_tensor)
            # A factor such as `alpha`, known by its default, never promotes.
            or (
                isinstance(x, Number)
                and promotion != TENSORS
                and self.parameters[name].default in (Parameter.empty, None)
            )
        ]
        if not any(isinstance(x, View) for x in voters):
            raise Unsupported("no tensor")
        if promotion == WITH_INTEGER:
            voters.append(Number(-1, torch.int64))
        common = voters[0].dtype if promotion == FIRST else common_dtype(voters, promotion)
        return promote_pair(common, torch.float64) if promotion == DOUBLE else common, promotion

    def result_layout(self, named: Mapping[str, Input]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        names = named if self.layout in (None, CONTIGUOUS) else self.layout or ()
        # PyTorch wraps a number for `other` in a tensor, which has a say in the result's strides.
        operands: Any = [
            named[n] for n in names if isinstance(named[n], View) or n in ("input", "other")
        ]
        shape, strides = result_layout(self.name, operands)
        return shape, contiguous_strides(shape) if self.layout == CONTIGUOUS else strides

    def inputs(self, named: Mapping[str, Input], common: torch.dtype) -> list[Input]:
        """All the scalar function's arguments."""
        operands = [x for x in named.values() if not isinstance(x, Constant)]
        if not self.takes_complex and any(x.dtype.is_complex for x in operands):
            raise Unsupported("complex operand")

        def injected(name: str) -> Constant:
            operand = None if name == "DTYPE" else operands[0 if name == "INPUT" else 1]
            if isinstance(operand, Number) and not operand.is_tensor:
                return Constant(None)
            dtype = common if operand is None else operand.dtype
            if dtype not in FORMATS or FORMATS[dtype].float8:
                raise Unsupported(f"{dtype} tensor")
            return Constant(tl.int1 if dtype == torch.bool else FORMATS[dtype].storage)

        return [named.get(name) or injected(name) for name in self.function.signature.parameters]


class Form:
    """One way to call a definition: public or as an ATen overload, to a new tensor or not.

    `signature` binds the arguments of `original` to the definition's names, `out` and `inplace`.
    """

    def __init__(
        self,
        definition: Definition,
        original: Callable[..., Any],
        signature: Signature,
        in_place: bool,
    ) -> None:
        self.definition, self.original, self.signature = definition, original, signature
        self.in_place = in_place
        self.plans = Plans(definition.name + "_" * in_place, self._plan)

    def find(self, /, *args: Any, **kwargs: Any) -> tuple[Plan | Refusal, Values]:
        values = (*args, *kwargs.values()) if kwargs else args
        return self.plans.find(values, (*kwargs,), False), values

    def default(self, name: str) -> Any:
        return (self.signature.parameters.get(name) or self.definition.parameters[name]).default

    def _plan(self, call: Call, *keywords: str) -> Plan:
        definition = self.definition
        if call.is_direct and may_autocast(self.plans.name):
            raise NeedsDispatcher("autocast")
        positions = self._bind(call.values, keywords)
        dtypes = _probe(self.original, call.values, keywords)
        if len(dtypes) != definition.function.results:
            raise Unsupported("another signature")
        named = {name: self._input(call, name, positions) for name in definition.parameters}
        common, promotion = definition.common_dtype(named)
        shape, strides = definition.result_layout(named)
        definition.inputs(named, common)  # refuses before `out` is resized
        if given := self._destination(call, positions, shape, strides):
            views, dtypes = [given], [torch.bool if promotion == BOOL else common]
        else:
            views = [call.allocate(dtype, shape, strides) for dtype in dtypes]
            if dtypes[0].is_floating_point and not common.is_complex:
                common = dtypes[0]  # the same, but for quirks that change between releases
        outputs = [Output(view, dtypes[n], n) for n, view in enumerate(views)]
        inputs = definition.inputs(named, common)
        arithmetic = Arithmetic.of(common, promotion, True)
        work = pointwise_work(call, definition.function, inputs, outputs, arithmetic)
        return call.plan(work, *views)

    def _bind(self, values: Values, keywords: Sequence[str]) -> Mapping[str, int]:
        """The position of each argument that was given, by name."""
        count = len(values) - len(keywords)
        names = ("out" if keyword in OUT_KEYWORDS else keyword for keyword in keywords)
        try:
            named = dict(zip(names, range(count, len(values)), strict=True))
            return self.signature.bind(*range(count), **named).arguments
        except TypeError:
            raise Unsupported("another signature") from None

    def _input(self, call: Call, name: str, positions: Mapping[str, int]) -> Input:
        value = call.values[positions[name]] if name in positions else self.default(name)
        if constant := self.definition.constant(name, value):
            return constant
        return call.operand(positions[name], name) if name in positions else call.constant(value)

    def _destination(
        self,
        call: Call,
        positions: Mapping[str, int],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> View | None:
        """The caller's tensor that takes the result, if any."""
        given = {name: call.values[position] for name, position in positions.items()}
        out = given.get("out")
        if out is not None and (not isinstance(out, torch.Tensor) or given.get("inplace")):
            raise Unsupported("several outputs")
        if self.in_place or given.get("inplace"):
            name, position = next(iter(positions.items()))
            if (found := tuple(given[name].shape)) != shape:
                raise RuntimeError(
                    f"{call.name}: {name} has shape {found}, "
                    f"which doesn't match the broadcast shape {shape}"
                )
            return call.destination(position, name)
        return None if out is None else call.out(positions["out"], shape, strides)


def _probe(
    original: Callable[..., Any], values: Values, keywords: Sequence[str]
) -> list[torch.dtype]:
    """The dtypes of PyTorch's results, or Unsupported if it would raise, or might."""

    def run(scalar_of: Callable[[torch.dtype], complex], reason: str) -> Any:
        def stand_in(value: Any, keyword: str = "") -> Any:
            if isinstance(value, list | tuple):
                raise Unsupported("several outputs")
            if not isinstance(value, torch.Tensor):
                return value
            shape = (0,) if keyword in OUT_KEYWORDS else (1,) * value.ndim
            fill = 1 if shape else scalar_of(value.dtype)
            return torch.full(shape, fill, dtype=value.dtype, device="cpu")

        count = len(values) - len(keywords)
        args = [stand_in(value) for value in values[:count]]
        kwargs = {k: stand_in(value, k) for k, value in zip(keywords, values[count:], strict=True)}
        try:
            return original(*args, **kwargs)
        except Exception:
            raise Unsupported(reason) from None

    with unobserved():
        results = run(lambda _: 1, REFUSED)
        # PyTorch reads some 0-dim tensors as numbers, and checks their range. A plan sees no data.
        if any(isinstance(value, torch.Tensor) and not value.ndim for value in values):
            run(_extreme, "0-dim tensor that may be out of range")
            run(lambda dtype: math.nan if dtype.is_floating_point else 1, "0-dim tensor may be NaN")
    return [result.dtype for result in (results if isinstance(results, tuple) else [results])]


def _extreme(dtype: torch.dtype) -> complex:
    """Not the least integer, which crashes a CPU that divides it by -1."""
    if dtype == torch.bool:
        return True
    largest = (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(
        dtype
    ).max
    return (
        complex(largest, largest) if dtype.is_complex else -largest if dtype.is_signed else largest
    )
