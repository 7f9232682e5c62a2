"""Plan calls of a user's scalar function, and of its backward."""

import ast
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import triton

from ...compat.jit import INTERPRETED, mark_as_version, source_of
from ...compiler.ir.formats import FORMATS
from ...compiler.ir.operations import Arithmetic
from ...compiler.ir.promotion import PROMOTIONS, common_dtype, is_narrow
from ...compiler.ir.scalar_function import ScalarFunction, is_jitted
from ...compiler.ir.tensors import Constant, Input, Scalar, View
from ...compiler.schedule.builder import PlanBuilder
from ...compiler.schedule.pointwise import Output, pointwise_calls, result_layout
from ...dispatch.gradient_rule import GradientRule
from ...dispatch.op import Op
from ...runtime.plan import Plan, Values
from ...runtime.torch_state import requires_grad
from .translation import Translation

OutDtypes = torch.dtype | Sequence[torch.dtype | None] | None
Wanted = tuple[int, ...]  # which results to keep, or () for all


class UserFunction:
    """`reference(user, values, options)` takes the calls that no plan does."""

    def __init__(
        self,
        source: triton.JITFunction,
        results: int,
        promotion: str,
        out_dtypes: Sequence[torch.dtype | None],
        reference: Callable[..., Any],
    ) -> None:
        self.source = source  # as it was written, to be translated again if what it reads changes
        keeps_integers = promotion in ("default", "none")
        checked_results = [
            n for n, dtype in enumerate(out_dtypes) if keeps_integers and dtype is None
        ]
        self.translation = Translation(source, checked_results)
        function = ScalarFunction(self.translation.jitted, results)
        self.function, self.promotion, self.out_dtypes = function, promotion, out_dtypes
        self.reads = list(self.translation.reads)  # and those of its backward
        self.name: str = function.python.__name__
        self.labels = list(function.signature.parameters)
        self.constants = [n for n, is_constant in enumerate(function.compiled_in) if is_constant]
        own, inputs = functools.partial(reference, self), len(self.labels)
        self.op = Op(self.name, self._plan, own, _UserGradient(self), inputs)
        self.op.has_general_plans = True
        self.op.has_definition = False
        self.backward: Backward | None = None
        self.key = ""  # by which traced graphs name it

    @classmethod
    def of(
        cls,
        function: Any,
        outputs: int,
        promotion: str,
        out_dtypes: OutDtypes,
        backward: Any,
        reference: Callable[..., Any],
    ) -> Self:
        name = _checked("the function", function).__name__
        if type(outputs) is not int or outputs < 1:
            raise ValueError(f"{name}: outputs must be a positive integer, got {outputs!r}")
        if promotion not in PROMOTIONS:
            raise ValueError(f"{name}: promotion must be one of {PROMOTIONS}, got {promotion!r}")
        dtypes: Any = out_dtypes if isinstance(out_dtypes, list | tuple) else [out_dtypes] * outputs
        if len(dtypes) != outputs or any(d is not None and d not in FORMATS for d in dtypes):
            raise ValueError(
                f"{name}: out_dtypes must be a supported dtype, or {outputs} of them, "
                f"got {out_dtypes!r}"
            )
        user = cls(_jitted(function), outputs, promotion, tuple(dtypes), reference)
        if backward is not None:
            _checked("backward", backward)
            user.backward = Backward(user, _jitted(backward), reference)
            user.reads += user.backward.reads
        return user

    def bind(self, args: Values, kwargs: dict[str, Any]) -> Values:
        try:
            bound = self.function.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def options(self, values: Values, wanted: Wanted = ()) -> tuple[Wanted, str]:
        return wanted, repr([values[n] for n in self.constants]) if self.constants else ""

    def common_dtype(self, inputs: Sequence[Input]) -> torch.dtype:
        if not any(isinstance(operand, View) for operand in inputs):
            raise TypeError(f"{self.name}: at least one argument must be a tensor")
        common = common_dtype(_operands(inputs), self.promotion)
        if common.is_complex:
            raise TypeError(f"{self.name}: Triton has no complex type: pass .real and .imag")
        return common

    def arithmetic(self, inputs: Sequence[Input]) -> Arithmetic:
        common = self.common_dtype(inputs)
        return Arithmetic.of(common, self.promotion, self._counts_bools(common))

    def results(self, inputs: Sequence[Input], wanted: Wanted) -> list[Output]:
        """What the outputs will be, as views of nothing yet."""
        common = self.common_dtype(inputs)
        shape, strides = result_layout(self.name, _operands(inputs))
        kept = wanted or range(self.function.results)
        dtypes = {n: self._result_dtype(n, inputs, common, shape) for n in kept}
        return [Output(View(-1, dtype, shape, strides), dtype, n) for n, dtype in dtypes.items()]

    def _result_dtype(
        self, n: int, inputs: Sequence[Input], common: torch.dtype, shape: tuple[int, ...]
    ) -> torch.dtype:
        return self.out_dtypes[n] or (torch.bool if self.promotion == "bool" else common)

    def _plan(self, builder: PlanBuilder, wanted: Wanted, constants: str) -> Plan:
        inputs: list[Input] = [
            Constant(builder.values[n]) if n in self.constants else builder.operand(n, label)
            for n, label in enumerate(self.labels)
        ]
        arithmetic, results = self.arithmetic(inputs), self.results(inputs, wanted)
        views = builder.results(len(inputs), [result.view for result in results])
        outputs = [result._replace(view=view) for result, view in zip(results, views, strict=True)]
        return builder.plan(
            pointwise_calls(builder, self.function, inputs, outputs, arithmetic), *views
        )

    def require_backward(self) -> "Backward":
        if self.backward is None:
            raise RuntimeError(
                f"{self.name}: an input requires grad, but the op has no derivative. "
                "Give it one with elementwise(backward=...), or use torch.no_grad()"
            )
        return self.backward

    def _counts_bools(self, common: torch.dtype) -> bool:
        if common != torch.bool or not {ast.Add, ast.Sub} & self.function.operators:
            return False
        if ast.Invert in self.function.operators:
            raise TypeError(
                f"{self.name}: a function of bools cannot use both ~ and + or -. "
                "Write `x == 0` for `~x`, or `|` for `+`"
            )
        return True


class Backward(UserFunction):
    """`backward(*grad_outputs, *inputs)`, whose n-th result is the gradient of the n-th input."""

    def __init__(
        self, forward: UserFunction, source: triton.JITFunction, reference: Callable[..., Any]
    ) -> None:
        python = source.fn
        self.grad_count, input_count = forward.function.results, len(forward.labels)
        if len(inspect.signature(python).parameters) != self.grad_count + input_count:
            raise TypeError(
                f"{forward.name}: backward must take {self.grad_count} gradient(s) "
                f"and then the {input_count} input(s), got {inspect.signature(python)}"
            )
        promotion = "none" if forward.promotion == "none" else "int_to_float"
        super().__init__(source, input_count, promotion, (), reference)
        # The interpreter runs the function itself, and takes None as it is.
        tree = ast.parse(source_of(source)) if INTERPRETED else self.function.jitted.parse()
        self.differentiable = _replace_nones(tree, input_count)
        if not INTERPRETED:  # or Triton's cache would take it for the same function used forward
            mark_as_version(self.function.jitted, "backward")
        self.constants = sorted(
            {*self.constants, *(self.grad_count + n for n in forward.constants)}
        )

    def _result_dtype(
        self, n: int, inputs: Sequence[Input], common: torch.dtype, shape: tuple[int, ...]
    ) -> torch.dtype:
        operand = inputs[self.grad_count + n]
        if isinstance(operand, View) and operand.shape == shape:
            return operand.dtype
        return torch.float32 if is_narrow(common) else common  # it is yet to be summed


class _UserGradient(GradientRule):
    def __init__(self, user: UserFunction) -> None:
        self.user = user

    def require(self, values: Values) -> None:
        if not isinstance(self.user, Backward) and requires_grad(values):
            self.user.require_backward()

    def backward(self, values: Values, options: Values, grads: Values, wanted: Wanted) -> Any:
        if isinstance(self.user, Backward):
            raise RuntimeError(
                f"{self.user.name}: backward= is first-order, so double backward is not possible"
            )
        backward, given = self.user.require_backward(), (*grads, *values)
        kept = tuple(n for n in wanted if n in backward.differentiable)
        results = backward.op(given, backward.options(given, kept)) if kept else ()
        gradients: Any = dict(zip(kept, [results] if len(kept) == 1 else results, strict=True))
        return [
            gradients[n].sum_to_size(values[n].shape).to(values[n]) if n in gradients else None
            for n in wanted
        ]


def _operands(inputs: Sequence[Input]) -> list[View | Scalar]:
    return [operand for operand in inputs if not isinstance(operand, Constant)]


def _jitted(function: Any) -> triton.JITFunction:
    return function if is_jitted(function) else triton.jit(function)


def _checked(label: str, function: Any) -> Any:
    python = function.fn if is_jitted(function) else function
    if not inspect.isfunction(python) or python.__name__ == "<lambda>":
        raise TypeError(f"elementwise: {label} must be written with `def`, got {function!r}")
    parameters = inspect.signature(python).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if kinds != {inspect.Parameter.POSITIONAL_OR_KEYWORD} or "out" in parameters:
        raise TypeError(
            f"{python.__name__}: {label} needs plain parameters, none of them named `out`, "
            f"got {inspect.signature(python)}"
        )
    return python


def _replace_nones(tree: ast.Module, results: int) -> set[int]:
    """Triton cannot return None, so return 0 there. Gives the results that are not None."""
    real = set[int]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Return):
            if not isinstance(node.value, ast.Tuple):
                real.update(range(results))
                continue
            for n, result in enumerate(node.value.elts):
                if isinstance(result, ast.Constant) and result.value is None:
                    result.value = 0
                else:
                    real.add(n)
    return real
