"""ATen's `_foreach_*` ops that optimisers and gradient clipping call, for the drop-in switch."""

import functools
from typing import Any

from torch._ops import OpOverload

from ..launcher import twins
from ..launcher.cache import Refusal
from .definition import definitions, foreaches

_SAME = [
    "add",
    "addcdiv",
    "addcmul",
    "div",
    "lerp",
    "mul",
    "neg",
    "pow",
    "reciprocal",
    "sqrt",
    "sub",
]
OPS = {name: name for name in _SAME} | {"maximum": "clamp_min"}  # which has an in-place form


def _finder(name: str, in_place: bool, overload: OpOverload) -> twins.Finder | None:
    schema = overload._schema.arguments
    if any(argument.is_out for argument in schema):
        return None
    names, foreach = list(definitions[name].parameters), foreaches[name + "_" * in_place]

    def find(*args: Any, **kwargs: Any) -> Any:
        # By keyword, since `value` is positional here and keyword-only in the op itself.
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        columns = (*named.values(),)
        if not foreach.length(columns):
            raise ValueError("PyTorch refuses empty lists")
        found = foreach.find(columns, (*named,)[min(len(args), 2) :])
        if isinstance(found, Refusal):
            return found, ()
        plan, values, left = found
        if left:
            return next(iter(left.values())), ()
        return (lambda values: plan(values) and None) if in_place else plan, values

    return find


for _name, _op in OPS.items():
    twins.cover(f"_foreach_{_name}", "foreach", functools.partial(_finder, _op, False))
    twins.cover(f"_foreach_{_name}_", "foreach", functools.partial(_finder, _op, True))
