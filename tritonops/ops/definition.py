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
from ..launcher.foreach import Foreach, by_output, member_of
from ..launcher.function import ScalarFunction
from ..launcher.plan import Values
from ..launcher.pointwise import require_castable
from ..launcher.routes import builtin
from .form import DEFAULT, Definition, Form

Function = Callable[..., Any]

definitions: dict[str, Definition] = {}
conditions: dict[Function, Callable[..., bool]] = {}  # each twin's `accepts`
foreaches: dict[str, Foreach] = {}
_by_aten_name: dict[str, tuple[Definition, bool]] = {}  # and whether that is its in-place form
_OUT = Parameter("out", Parameter.KEYWORD_ONLY, default=None)


def pointwise(
    twin: Function,
    *,
    promotion: str | Callable[..., str] = DEFAULT,
    takes_complex: bool = False,
    layout: Sequence[str] | None = None,
    results: int = 1,
    aliases: Sequence[str] = (),
    accepts: Callable[..., bool] | None = None,
    jumps: bool = False,
) -> Callable[[Function], Any]:
    """Define the op that has the function's name. Gives the jitted function, for others to call.

    The parameters are the ATen op's, in its order, under the names that `twin` has for them.
    `accepts` sends a public call to `twin` for a reason that no plan can know. An alias that starts
    with an underscore is ATen's alone. `jumps` marks a function that is not continuous.
    """

    def define(python: Function) -> Any:
        function = ScalarFunction(python, results)
        definition = Definition(python.__name__, function, promotion, takes_complex, layout, jumps)
        if accepts:
            conditions[twin] = accepts
        definitions[definition.name] = definition
        for name in (definition.name, *aliases):
            in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for aten_name in (name, in_place):
                _by_aten_name[f"aten::{aten_name}"] = definition, aten_name == in_place
                twins.cover(aten_name, definition.name, finder)
            if not name.startswith("_"):
                own_twin = twin if name == definition.name else getattr(torch, name, twin)
                _publish_forms(name, definition, own_twin, accepts)
        return function.jitted

    return define


def with_out(twin: Function) -> Function:
    """`twin`, given the `out=` that it lacks."""

    def call(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
        result = twin(*args, **kwargs)
        if out is None:
            return result
        if result.requires_grad:
            raise RuntimeError("out= does not support automatic differentiation")
        require_castable("out=", result.dtype, out.dtype)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return call


def _aten_signature(definition: Definition) -> Signature:
    """The scalar function's signature, keyword-only where all of ATen's overloads have it so."""
    arguments = [
        a for overload in overloads_of(definition.name) for a in overload._schema.arguments
    ]
    by_keyword = {argument.name for argument in arguments if argument.kwarg_only}
    kinds = {False: Parameter.POSITIONAL_OR_KEYWORD, True: Parameter.KEYWORD_ONLY}
    return Signature(
        [
            Parameter(name, kinds[name in by_keyword], default=parameter.default)
            for name, parameter in definition.parameters.items()
        ]
    )


def _publish_forms(
    name: str, definition: Definition, twin: Function, accepts: Function | None
) -> None:
    signature = in_order = _aten_signature(definition)
    if twin.__module__ == "torch.nn.functional" and inspect.isfunction(twin):
        plain = (p.replace(annotation=p.empty) for p in inspect.signature(twin).parameters.values())
        signature, twin = Signature(list(plain)), with_out(twin)
    elif isinstance(twin, OpOverloadPacket):
        twin = with_out(twin)
    signature = signature.replace(parameters=[*signature.parameters.values(), _OUT])
    _publish(name, Form(definition, twin, signature, False), accepts)
    name += "_"
    if in_place := getattr(torch.Tensor, name, None) or getattr(torch.ops.aten, name, None):
        _publish(name, Form(definition, in_place, in_order, True), accepts)


def _publish(name: str, form: Form, accepts: Function | None) -> None:
    find, original, results = form.plans.find, form.original, form.definition.function.results

    def op(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (accepts and not accepts(*args, **kwargs)):
            return original(*args, **kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        plan = find(values, (*kwargs,))
        if isinstance(plan, Refusal):
            return twins.run_definition(plan, original, *args, **kwargs)
        return plan(values)

    def foreach(*args: Any, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""

        def single(values: Values, function: Function = op) -> Any:
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return function(*values[: len(args)], **keywords)

        columns = (*args, *kwargs.values())
        members = [member_of(columns, n) for n in range(lists.length(columns))] if accepts else []
        if accepts and not all(single(values, accepts) for values in members):
            return [single(values) for values in members]
        written = args[:1] if form.in_place or kwargs.get("inplace") else (kwargs.get("out"),)
        return by_output(lists(columns, (*kwargs,), single, written), results)

    lists = foreaches[name] = Foreach(form.plans)
    op.__name__ = op.__qualname__ = name
    op.__doc__ = f"As PyTorch's `{name}`, in one launch for any layout."
    op.__signature__ = form.signature  # type: ignore[attr-defined]
    op.foreach = foreach  # type: ignore[attr-defined]
    builtin(op)


def finder(overload: OpOverload) -> twins.Finder | None:
    form = form_of(overload)
    return form.find if form else None


@functools.cache
def form_of(overload: OpOverload) -> Form | None:
    """Bind an overload's arguments to its definition's parameters: by position, or by keyword."""
    if overload._schema.name not in _by_aten_name:
        return None
    definition, in_place = _by_aten_name[overload._schema.name]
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
    bound = [parameter.name for parameter in parameters]
    lacks = any(
        p.default is p.empty and name not in bound for name, p in definition.parameters.items()
    )
    if lacks or bound.count("out") > 1:
        return None
    return Form(definition, overload, Signature(parameters), in_place)
