"""Built-in ops whose planner and reference take the values and then the options, one by one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from .. import registry
from ..compat.dispatcher import schema_of
from ..compiler.ir.tensors import TensorSpec
from ..runtime.plan import Values
from .aten import Cover, covered
from .foreach import Foreach
from .gradients import Derivative
from .op import Op
from .override import Bound

# Takes the result's gradient, which values need one, each value's `TensorSpec` and the options.
Adjoint = Callable[..., Values]
Function = TypeVar("Function", bound=Callable[..., Any])


def builtin(function: Function) -> Function:
    """Make a function one of the package's ops."""
    function.__module__ = "tritonops"
    return registry.register(function.__name__, function)


class BuiltinOp(Op):
    """One that PyTorch lacks is linear in its values, and has an `adjoint`."""

    def __init__(
        self,
        name: str,
        planner: Callable[..., Any],
        reference: Callable[..., Any],
        adjoint: Adjoint | None = None,
    ) -> None:
        derivative = _Linear(adjoint) if adjoint else None
        super().__init__(name, planner, lambda values, rest: reference(*values, *rest), derivative)
        self.foreach = Foreach(self)

    if TYPE_CHECKING:

        def __call__(self, values: Values, options: Values = ()) -> Tensor: ...

    def covers(
        self,
        name: str,
        split: Callable[..., tuple[Values, Values]],
        overloads: Sequence[str] = ("default",),
    ) -> None:
        """Stand in for an ATen op. `split` sorts its arguments into values and options."""

        def bind(*args: Any, **kwargs: Any) -> Bound:
            return Bound(self, *split(*args, **kwargs))

        covered[name] = Cover(
            self.name.rstrip("_"),
            lambda own: bind if (schema_of(own).overload_name or "default") in overloads else None,
        )


class _Linear(Derivative):
    """Its derivatives are ops too, so they have their own."""

    saves_inputs = False

    def __init__(self, adjoint: Adjoint) -> None:
        self.adjoint = adjoint

    def backward(self, values: Values, options: Values, grads: Values, wanted: Values) -> Any:
        needs = list(map({*wanted}.__contains__, range(len(values))))
        gradients = self.adjoint(grads[0], needs, values, *options)
        return [gradients[n] if values[n].dtype.is_complex else gradients[n].real for n in wanted]

    def jvp(self, op: Op, values: Values, options: Values, tangents: Values) -> Any:
        given = next(tangent for tangent in tangents if tangent is not None)
        shapes = (value.shape if isinstance(value, TensorSpec) else () for value in values)
        pairs = zip(tangents, shapes, strict=True)
        return op(tuple(given.new_zeros(shape) if t is None else t for t, shape in pairs), options)


def call(function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str]) -> Any:
    """The last values go by keyword."""
    if not keywords:
        return function(*values)
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
