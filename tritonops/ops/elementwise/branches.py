"""A plain error where a user's function branches on its elements, for Triton's dump of its IR."""

import ast
import functools

import triton.language as tl

from ...runtime.compiler import SourceError


def checked_condition(place: str, condition: ast.expr) -> ast.expr:
    """The condition, which is shown to `_require_scalar` while it is being compiled."""
    check = ast.Constant(functools.partial(_require_scalar, place))  # type: ignore[arg-type]
    return ast.copy_location(ast.Call(check, [condition], []), condition)


def _require_scalar(message: str, condition: object) -> object:
    if isinstance(condition, tl.tensor) and condition.numel > 1:
        raise SourceError(
            f"{message} has a value for each element, so it cannot choose a branch: "
            "use tl.where(condition, a, b)"
        )
    return condition
