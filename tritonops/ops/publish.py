"""`@pointwise`: from one scalar function to an op's public functions and its ATen overloads."""

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch

from ..compat.dispatcher import OpOverload, OpOverloadPacket, schema_of
from ..compiler.ir.scalar_function import ScalarFunction
from ..dispatch.aten import Cover, covered
from ..dispatch.builtin import builtin, call
from ..dispatch.foreach import Foreach, by_output, members_of
from ..dispatch.outs import copy_out, require_no_gradient
from ..dispatch.override import Binder
from ..runtime.torch_state import overloads_of
from .formula import DEFAULT, Formula, PointwiseOp

Function = Callable[..., Any]

formulas: dict[str, Formula] = {}
foreaches: dict[str, Foreach] = {}
_by_aten_name: dict[str, tuple[Formula, bool]] = {}  # and whether that is its in-place form
_OUT = Parameter("out", Parameter.KEYWORD_ONLY, default=None)


def pointwise(
    reference: Function,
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

    The parameters are the ATen op's, in its order, under the names that `reference` has for them.
    `accepts` sends a public call to `reference` for a reason that no plan can know. An alias that
    starts with an underscore is ATen's alone. `jumps` marks a function that is not continuous.
    """

    def define(python: Function) -> Any:
        function = ScalarFunction(python, results)
        formula = Formula(python.__name__, function, promotion, takes_complex, layout, jumps)
        formulas[formula.name] = formula
        for name in (formula.name, *aliases):
            in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for aten_name in (name, in_place):
                _by_aten_name[f"aten::{aten_name}"] = formula, aten_name == in_place
                covered[aten_name] = Cover(formula.name, binder_of)
            if not name.startswith("_"):
                own_reference = (
                    reference if name == formula.name else getattr(torch, name, reference)
                )
                _publish_forms(name, formula, own_reference, accepts)
        return function.jitted

    return define


def with_out(reference: Function) -> Function:
    """`reference`, given the `out=` that it lacks."""

    def taking_out(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
        result = reference(*args, **kwargs)
        if out is None:
            return result
        require_no_gradient(reference.__name__, (result,), (out,))
        return copy_out(reference.__name__, result, (out,))

    return taking_out


def _aten_signature(formula: Formula) -> Signature:
    """The scalar function's signature, keyword-only where all of ATen's overloads have it so."""
    arguments = [
        a for overload in overloads_of(formula.name) for a in schema_of(overload).arguments
    ]
    by_keyword = {argument.name for argument in arguments if argument.kwarg_only}
    kinds = {False: Parameter.POSITIONAL_OR_KEYWORD, True: Parameter.KEYWORD_ONLY}
    return Signature(
        [
            Parameter(name, kinds[name in by_keyword], default=parameter.default)
            for name, parameter in formula.parameters.items()
        ]
    )


def _publish_forms(
    name: str, formula: Formula, reference: Function, accepts: Function | None
) -> None:
    signature = in_order = _aten_signature(formula)
    if reference.__module__ == "torch.nn.functional" and inspect.isfunction(reference):
        plain = (
            p.replace(annotation=p.empty) for p in inspect.signature(reference).parameters.values()
        )
        signature, reference = Signature(list(plain)), with_out(reference)
    elif isinstance(reference, OpOverloadPacket):
        reference = with_out(reference)
    signature = signature.replace(parameters=[*signature.parameters.values(), _OUT])
    _publish(name, PointwiseOp(formula, reference, signature, False), accepts)
    name += "_"
    if in_place := getattr(torch.Tensor, name, None) or getattr(torch.ops.aten, name, None):
        in_order = Signature(sorted(in_order.parameters.values(), key=_follows_input))
        _publish(name, PointwiseOp(formula, in_place, in_order, True), accepts)


def _follows_input(parameter: Parameter) -> bool:
    """In place, what is written comes first, though `polygamma` has its order before that."""
    return parameter.name != "input"


def _publish(name: str, op: PointwiseOp, accepts: Function | None) -> None:
    lists = foreaches[name] = Foreach(op)

    def public(*args: Any, **kwargs: Any) -> Any:
        if accepts and not accepts(*args, **kwargs):
            return op.function(*args, **kwargs)
        return op((*args, *kwargs.values()), tuple(kwargs)) if kwargs else op(args)

    def foreach(*args: Any, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""
        columns, keywords = (*args, *kwargs.values()), tuple(kwargs)
        members = members_of(name, columns) if accepts else []
        if accepts and not all(call(accepts, member, keywords) for member in members):
            return [call(public, member, keywords) for member in members]
        return by_output(lists(columns, keywords), op.formula.function.results)

    public.__name__ = public.__qualname__ = name
    public.__doc__ = f"As PyTorch's `{name}`, in one launch for any layout."
    public.__signature__ = op.signature  # type: ignore[attr-defined]
    public.foreach = foreach  # type: ignore[attr-defined]
    builtin(public)


def binder_of(overload: OpOverload) -> Binder | None:
    return op.bind if (op := op_of(overload)) else None


@functools.cache
def op_of(overload: OpOverload) -> PointwiseOp | None:
    """Bind an overload's arguments to its formula's parameters: by position, or by keyword."""
    if schema_of(overload).name not in _by_aten_name:
        return None
    formula, in_place = _by_aten_name[schema_of(overload).name]
    own = formula.parameters.values()
    names = (x.name for x in (sorted(own, key=_follows_input) if in_place else own))
    parameters = []
    for argument in schema_of(overload).arguments:
        name = (
            "out" if argument.is_out else argument.name if argument.kwarg_only else next(names, "")
        )
        if name != "out" and name not in formula.parameters:
            return None
        kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else Parameter.empty
        parameters.append(Parameter(name, kind, default=default))
    bound = [parameter.name for parameter in parameters]
    lacks = any(
        p.default is p.empty and name not in bound for name, p in formula.parameters.items()
    )
    if lacks or bound.count("out") > 1:
        return None
    return PointwiseOp(formula, overload, Signature(parameters), in_place)
