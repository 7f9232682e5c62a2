"""Plan calls of a built-in op.

Whether PyTorch takes a call is asked of PyTorch, once for each plan, on tensors of one element.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch

from ..launcher.cache import Plans, Refusal
from ..launcher.call import Call, NeedsDispatcher, Unsupported
from ..launcher.context import may_autocast, unobserved
from ..launcher.function import ScalarFunction
from ..launcher.operands import Constant, Number, View
from ..launcher.plan import Plan, Values
from ..launcher.pointwise import Arithmetic, Input, Output, pointwise_work, result_layout
from ..launcher.promotion import common_dtype

DEFAULT, INT_TO_FLOAT, BOOL = "default", "int_to_float", "bool"
TENSORS = "tensors"  # numbers have no say
FIRST = "first"  # the first argument's dtype
RESULT_DTYPE = "DTYPE"  # a parameter of this name is given the common torch dtype


@dataclass(frozen=True)
class Definition:
    name: str
    twin: Callable[..., Any]
    function: ScalarFunction
    promotion: str
    takes_complex: bool

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return {n: p for n, p in self.function.signature.parameters.items() if n != RESULT_DTYPE}


class Form:
    """One way to call a definition: public or as an ATen overload, to a new tensor or not.

    `signature` binds the arguments of `original`, under the definition's names, `out` and `inplace`.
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

    def find(self, *args: Any, **kwargs: Any) -> tuple[Plan | Refusal, Values]:
        values = (*args, *kwargs.values())
        return self.plans.find(values, (*kwargs,), False), values

    def _plan(self, call: Call, *keywords: str) -> Plan:
        definition = self.definition
        if call.is_direct and may_autocast(self.plans.name):
            raise NeedsDispatcher("autocast")
        positions = self._bind(call.values, keywords)
        expected = _probe(self.original, call.values, keywords)
        named = {name: self._input(call, name, positions) for name in definition.parameters}
        operands = {name: x for name, x in named.items() if not isinstance(x, Constant)}
        common = self._common_dtype(operands)
        if not definition.takes_complex and any(x.dtype.is_complex for x in operands.values()):
            raise Unsupported("complex operand")
        # PyTorch wraps a number for `other` in a tensor, which has a say in the result's strides.
        shaping = [
            x for name, x in operands.items() if isinstance(x, View) or name in ("input", "other")
        ]
        shape, strides = result_layout(call.name, shaping)
        views = self._outputs(call, positions, shape, strides)
        dtypes = (
            expected if views is None else [torch.bool if definition.promotion == BOOL else common]
        )
        views = views or [call.allocate(dtype, shape, strides) for dtype in dtypes]
        if len(views) != definition.function.results:
            raise Unsupported("several outputs")
        inputs = [
            named.get(name, Constant(common)) for name in definition.function.signature.parameters
        ]
        outputs = [Output(view, dtypes[n], n) for n, view in enumerate(views)]
        arithmetic = Arithmetic.of(common, definition.promotion, counts_bools=True)
        return call.plan(
            pointwise_work(call, definition.function, inputs, outputs, arithmetic), *views
        )

    def _bind(self, values: Values, keywords: Sequence[str]) -> dict[str, int]:
        """The position of each argument that was given, by name."""
        count = len(values) - len(keywords)
        try:
            names = ("out" if keyword == "grad_input" else keyword for keyword in keywords)
            named = dict(zip(names, range(count, len(values)), strict=True))
            return self.signature.bind(*range(count), **named).arguments
        except TypeError:
            raise Unsupported("another signature") from None

    def _input(self, call: Call, name: str, positions: Mapping[str, int]) -> Input:
        parameter = self.signature.parameters.get(name) or self.definition.parameters[name]
        value = call.values[positions[name]] if name in positions else parameter.default
        if value is None or "constexpr" in str(self.definition.parameters[name].annotation):
            return Constant(value)
        return call.operand(positions[name], name) if name in positions else call.constant(value)

    def _common_dtype(self, operands: Mapping[str, View | Number]) -> torch.dtype:
        promotion, parameters = self.definition.promotion, self.definition.parameters
        if not any(isinstance(operand, View) for operand in operands.values()):
            raise Unsupported("no tensor")
        if promotion == FIRST:
            return next(iter(operands.values())).dtype
        voters = [
            operand
            for name, operand in operands.items()
            if isinstance(operand, View)
            or operand.is_tensor
            # A factor such as `alpha`, known by its default, never promotes.
            or (promotion != TENSORS and parameters[name].default in (Parameter.empty, None))
        ]
        return common_dtype(voters, promotion)

    def _outputs(
        self,
        call: Call,
        positions: Mapping[str, int],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> list[View] | None:
        """The caller's tensors that take the result, if any."""
        given = {name: call.values[position] for name, position in positions.items()}
        if self.in_place or given.get("inplace"):
            name, position = next(iter(positions.items()))
            if given[name].shape != shape:
                found = tuple(given[name].shape)
                raise RuntimeError(
                    f"{call.name}: {name} has shape {found}, which doesn't match the broadcast shape {shape}"
                )
            return [call.destination(position, name)]
        return None if given.get("out") is None else [call.out(positions["out"], shape, strides)]


def _probe(
    original: Callable[..., Any], values: Values, keywords: Sequence[str]
) -> list[torch.dtype]:
    """The dtypes of PyTorch's results, or Unsupported if it would raise."""

    def stand_in(value: Any, keyword: str = "") -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        shape = (0,) if keyword in ("out", "grad_input") else (1,) * value.ndim
        return torch.ones(shape, dtype=value.dtype, device="cpu")

    count = len(values) - len(keywords)
    with unobserved():
        named = {
            key: stand_in(value, key) for key, value in zip(keywords, values[count:], strict=True)
        }
        try:
            results = original(*map(stand_in, values[:count]), **named)
        except Exception:
            raise Unsupported("arguments that PyTorch refuses") from None
    return [result.dtype for result in (results if isinstance(results, tuple) else [results])]
