"""`@pointwise`: from one scalar function to an op's public functions and its ATen overloads."""

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from ..launcher import twins
from ..launcher.cache import Refusal
from ..launcher.context import overloads_of
from ..launcher.function import ScalarFunction
from ..launcher.pointwise import require_castable
from ..launcher.routes import builtin
from .form import DEFAULT, Definition, Form

definitions: dict[str, Definition] = {}
_OUT = Parameter("out", Parameter.KEYWORD_ONLY, default=None)


def pointwise(
    twin: Callable[..., Any],
    *,
    promotion: str = DEFAULT,
    takes_complex: bool = False,
    results: int = 1,
    aliases: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Any]:
    """Define the op that has the function's name. Gives the jitted function, for others to call.

    The parameters are the ATen op's, in its order, under the names that `twin` has for them.
    """

    def define(python: Callable[..., Any]) -> Any:
        function = ScalarFunction(python, results)
        definition = Definition(python.__name__, twin, function, promotion, takes_complex)
        signature = _signature(definition)
        is_python = inspect.isfunction(twin) or isinstance(twin, OpOverloadPacket)
        to_new = with_out(twin) if is_python else twin
        with_out_signature = signature.replace(parameters=[*signature.parameters.values(), _OUT])
        for name in (definition.name, *aliases):
            definitions[name] = definition
            _publish(name, Form(definition, to_new, with_out_signature, in_place=False))
            twins.covered[name] = functools.partial(_finder, definition, False)
            in_place = getattr(torch.Tensor, f"{name}_", None) or getattr(
                torch.ops.aten, f"{name}_", None
            )
            if in_place is not None:
                _publish(
                    f"{name}_", Form(definition, in_place, _aten_order(definition), in_place=True)
                )
                twins.covered[f"{name}_"] = functools.partial(_finder, definition, True)
        return function.jitted

    return define


def with_out(twin: Callable[..., Any]) -> Callable[..., Any]:
    """`twin`, given the `out=` that it lacks."""

    def call(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
        result = twin(*args, **kwargs)
        if out is None:
            return result
        if result.requires_grad:
            raise RuntimeError(f"{twin.__name__}: out= does not support automatic differentiation")
        require_castable(twin.__name__, result.dtype, out.dtype)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return call


def _aten_order(definition: Definition) -> Signature:
    """The scalar function's signature, keyword-only where ATen's is."""
    schemas = (overload._schema for overload in overloads_of(definition.name))
    by_keyword = {arg.name for schema in schemas for arg in schema.arguments if arg.kwarg_only}
    kinds = {False: Parameter.POSITIONAL_OR_KEYWORD, True: Parameter.KEYWORD_ONLY}
    return Signature(
        [
            Parameter(name, kinds[name in by_keyword], default=parameter.default)
            for name, parameter in definition.parameters.items()
        ]
    )


def _signature(definition: Definition) -> Signature:
    twin = definition.twin
    return inspect.signature(twin) if inspect.isfunction(twin) else _aten_order(definition)


def _publish(name: str, form: Form) -> None:
    find, original = form.plans.find, form.original

    def op(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        plan = find(values, (*kwargs,))
        if isinstance(plan, Refusal):
            return twins.run_definition(plan, original, *args, **kwargs)
        return plan(values)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = f"As PyTorch's `{name}`, in one launch for any layout."
    op.__signature__ = form.signature  # type: ignore[attr-defined]
    builtin(op)


def _finder(definition: Definition, in_place: bool, overload: OpOverload) -> twins.Finder | None:
    """Bind an overload's arguments to the definition's parameters: by position, or by keyword."""
    names, parameters = iter(definition.parameters), []
    for argument in overload._schema.arguments:
        name = (
            "out" if argument.is_out else argument.name if argument.kwarg_only else next(names, "")
        )
        if name != "out" and name not in definition.parameters:
            return None
        kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else Parameter.empty
        parameters.append(Parameter(name, kind, default=default))
    if sum(parameter.name == "out" for parameter in parameters) > 1:
        return None
    return Form(definition, overload, Signature(parameters), in_place).find
