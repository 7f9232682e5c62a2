"""ATen's `_foreach_*` ops that optimisers and gradient clipping call, for the drop-in switch."""

import functools
from typing import Any

from ..compat.dispatcher import OpOverload, schema_of
from ..dispatch.aten import Cover, covered
from ..dispatch.override import Binder, Bound
from ..refusals import require
from .publish import foreaches, formulas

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


def _binder(name: str, in_place: bool, overload: OpOverload) -> Binder | None:
    if any(argument.is_out for argument in schema_of(overload).arguments):
        return None
    names, foreach = list(formulas[name].parameters), foreaches[name + "_" * in_place]

    def bind(*args: Any, **kwargs: Any) -> Bound:
        # By keyword, since `value` is positional here and keyword-only in the op itself.
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        require(all(column != [] for column in args if isinstance(column, list)), "empty list")
        return Bound(foreach, tuple(named.values()), tuple(named)[min(len(args), 2) :])

    return bind


for _name, _op in OPS.items():
    covered[f"_foreach_{_name}"] = Cover("foreach", functools.partial(_binder, _op, False))
    covered[f"_foreach_{_name}_"] = Cover("foreach", functools.partial(_binder, _op, True))
