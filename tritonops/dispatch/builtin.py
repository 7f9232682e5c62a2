"""Built-in ops whose planner and reference take the values and then the options, one by one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from .. import registry
from ..compat.dispatcher import OpOverload, schema_of
from ..compiler.ir.tensors import TensorSpec
from ..runtime.plan import Plan, Values
from .aten import Cover, covered
from .foreach import Foreach
from .gradient_rule import GradientRule
from .op import Op
from .override import Binder, Bound

# Takes the result's gradient, which values need one, each value's `TensorSpec` and the options.
Adjoint = Callable[..., Values]
Function = TypeVar("Function", bound=Callable[..., Any])


def builtin(function: Function) -> Function:
    """Make a function one of the package's ops."""
    function.__module__ = "tritonops"
    return registry.register(function.__name__, function)


class BuiltinOp(Op):
    """An op with no ATen counterpart must be linear in its values, and have an `adjoint`."""

    __call__: Callable[..., Tensor]

    def __init__(
        self,
        name: str,
        planner: Callable[..., Plan],
        reference: Callable[..., Any],
        adjoint: Adjoint | None = None,
        inputs: int | None = None,
    ) -> None:
        super().__init__(name, planner, lambda values, options: reference(*values, *options))
        self.inputs = inputs
        self.derivative = _LinearGradient(self, adjoint) if adjoint else None
        self.foreach = Foreach(self)

    def covers(
        self,
        name: str,
        split: Callable[..., tuple[Values, Values]],
        overloads: Sequence[str] = ("default",),
    ) -> None:
        """Stand in for an ATen op. `split` sorts its arguments into values and options."""

        def bind(*args: object, **kwargs: object) -> Bound:
            return Bound(self, *split(*args, **kwargs))

        def binder_of(overload: OpOverload) -> Binder | None:
            overload_name = schema_of(overload).overload_name or "default"
            return bind if overload_name in overloads else None

        covered[name] = Cover(self.name.rstrip("_"), binder_of)


class _LinearGradient(GradientRule):
    """Of a linear op. Its gradient and its tangent are ops too, and so are differentiable."""

    saves_inputs = False

    def __init__(self, op: BuiltinOp, adjoint: Adjoint) -> None:
        self.op = op
        self.adjoint = adjoint

    def backward(
        self, values: Values, options: Values, grads: Values, wanted: tuple[int, ...]
    ) -> list[Tensor]:
        needs = [False] * len(values)
        for n in wanted:
            needs[n] = True
        gradients = self.adjoint(grads[0], needs, values, *options)
        return [gradients[n] if values[n].dtype.is_complex else gradients[n].real for n in wanted]

    def jvp(self, values: Values, options: Values, tangents: Values) -> Tensor:
        """The op itself on the tangents, with zeros for those that are missing."""
        given = next(tangent for tangent in tangents if tangent is not None)
        shapes = (value.shape if isinstance(value, TensorSpec) else () for value in values)
        filled = tuple(
            given.new_zeros(shape) if tangent is None else tangent
            for tangent, shape in zip(tangents, shapes, strict=True)
        )
        return self.op(filled, options)


def call(function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str]) -> Any:
    """Call a function with these values, of which the last are passed by these keywords."""
    if not keywords:
        return function(*values)
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
