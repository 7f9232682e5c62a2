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

from ..compiler.ir.formats import FORMATS
from ..compiler.ir.operations import Arithmetic
from ..compiler.ir.promotion import common_dtype, promote_pair
from ..compiler.ir.scalar_function import ScalarFunction
from ..compiler.ir.tensors import Constant, Input, Scalar, View
from ..compiler.schedule.builder import PlanBuilder
from ..compiler.schedule.pointwise import Output, pointwise_calls, result_layout
from ..dispatch.builtin import call
from ..dispatch.cache import Bounded
from ..dispatch.guards import guard_of
from ..dispatch.op import Op
from ..dispatch.override import Bound
from ..refusals import REFUSED, NeedsDispatcher, Unsupported
from ..runtime.plan import Plan, Values
from ..runtime.scalars import as_scalar
from ..runtime.torch_state import may_autocast, unobserved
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
class Formula:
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
        default = self.parameters[name].default
        is_idle_factor = type(default) is int and default == 1 and as_scalar(value) == 1
        if value is None or name.startswith("_") or is_idle_factor:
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
            or (isinstance(x, Scalar) and x.is_tensor)
            # A factor such as `alpha`, known by its default, never promotes.
            or (
                isinstance(x, Scalar)
                and promotion != TENSORS
                and self.parameters[name].default in (Parameter.empty, None)
            )
        ]
        if not any(isinstance(x, View) for x in voters):
            raise Unsupported("no tensor")
        if promotion == WITH_INTEGER:
            voters.append(Scalar(-1, torch.int64))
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
            if isinstance(operand, Scalar) and not operand.is_tensor:
                return Constant(None)
            dtype = common if operand is None else operand.dtype
            if dtype not in FORMATS or FORMATS[dtype].float8:
                raise Unsupported(f"{dtype} tensor")
            return Constant(tl.int1 if dtype == torch.bool else FORMATS[dtype].storage)

        return [named.get(name) or injected(name) for name in self.function.signature.parameters]


class PointwiseOp(Op):
    """One way to call a formula: public or as an ATen overload, to a new tensor or not.

    `signature` binds the arguments of `function`, which is PyTorch's, to the formula's names, `out`
    and `inplace`. A call's options are the keywords of its last values.
    """

    has_general_plans = True

    def __init__(
        self, formula: Formula, function: Callable[..., Any], signature: Signature, in_place: bool
    ) -> None:
        super().__init__(
            formula.name + "_" * in_place, self._plan, functools.partial(call, function)
        )
        self.formula, self.function, self.signature = formula, function, signature
        self.in_place = in_place
        self.probed: Bounded[list[torch.dtype]] = Bounded()

    def bind(self, /, *args: Any, **kwargs: Any) -> Bound:
        return Bound(self, (*args, *kwargs.values()), tuple(kwargs))

    def default(self, name: str) -> Any:
        return (self.signature.parameters.get(name) or self.formula.parameters[name]).default

    def _plan(self, builder: PlanBuilder, *keywords: str) -> Plan:
        formula = self.formula
        if builder.is_direct and may_autocast(self.name):
            raise NeedsDispatcher("autocast")
        positions = self._positions(len(builder.values), keywords)
        kinds = [
            (x.dtype, x.ndim) if isinstance(x, torch.Tensor) else guard_of(x)
            for x in builder.values
        ]
        key = torch.get_default_dtype(), keywords, *kinds
        dtypes = self.probed.get(key) or self.probed.keep(
            key, _probe(self.function, builder.values, keywords)
        )
        if len(dtypes) != formula.function.results:
            raise Unsupported("another signature")
        named = {name: self._input(builder, name, positions) for name in formula.parameters}
        common, promotion = formula.common_dtype(named)
        shape, strides = formula.result_layout(named)
        formula.inputs(named, common)  # refuses before `out` is resized
        if given := self._destination(builder, positions, shape, strides):
            views, dtypes = [given], [torch.bool if promotion == BOOL else common]
        else:
            views = [builder.allocate(dtype, shape, strides) for dtype in dtypes]
            if dtypes[0].is_floating_point and not common.is_complex:
                common = dtypes[0]  # the same, but for quirks that change between releases
        outputs = [Output(view, dtypes[n], n) for n, view in enumerate(views)]
        inputs = formula.inputs(named, common)
        arithmetic = Arithmetic.of(common, promotion, True)
        calls = pointwise_calls(builder, formula.function, inputs, outputs, arithmetic)
        return builder.plan(calls, *views)

    @functools.cache  # noqa: B019 - ops live as long as the process
    def _positions(self, count: int, keywords: Sequence[str]) -> Mapping[str, int]:
        given = count - len(keywords)
        names = ("out" if keyword in OUT_KEYWORDS else keyword for keyword in keywords)
        try:
            named = dict(zip(names, range(given, count), strict=True))
            return self.signature.bind(*range(given), **named).arguments
        except TypeError:
            raise Unsupported("another signature") from None

    def _input(self, builder: PlanBuilder, name: str, positions: Mapping[str, int]) -> Input:
        value = builder.values[positions[name]] if name in positions else self.default(name)
        if constant := self.formula.constant(name, value):
            return constant
        return (
            builder.operand(positions[name], name) if name in positions else builder.constant(value)
        )

    def _destination(
        self,
        builder: PlanBuilder,
        positions: Mapping[str, int],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> View | None:
        """The caller's tensor that takes the result, if any."""
        given = {name: builder.values[position] for name, position in positions.items()}
        out = given.get("out")
        if out is not None and (not isinstance(out, torch.Tensor) or given.get("inplace")):
            raise Unsupported("several outputs")
        if self.in_place or given.get("inplace"):
            name, position = next(iter(positions.items()))
            own = builder.tensor(position, name).shape
            if own != shape:
                raise RuntimeError(
                    f"{builder.name}: {name} has shape {own}, "
                    f"which doesn't match the broadcast shape {shape}"
                )
            return builder.destination(position, name)
        return None if out is None else builder.out(positions["out"], shape, strides)


def _probe(
    reference: Callable[..., Any], values: Values, keywords: Sequence[str]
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
            return reference(*args, **kwargs)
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
