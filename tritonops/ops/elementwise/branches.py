"""A plain error where a user's function branches on its elements, for Triton's dump of its IR."""

import ast
import functools

import triton
import triton.language as tl

from ...compat.jit import with_tree_edited
from ...runtime.compiler import SourceError


def with_branches_checked(jitted: triton.JITFunction) -> triton.JITFunction:
    """A copy that shows each condition to `_require_scalar` while it is being compiled."""

    def edit(tree: ast.Module, first_line: int) -> ast.Module:
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.If | ast.IfExp | ast.While):
                place = (
                    f"{jitted.fn.__code__.co_filename}, line {first_line + node.test.lineno - 1}"
                )
                message = f"{jitted.fn.__name__}: {place}: `{ast.unparse(node.test)}`"
                check = ast.Constant(functools.partial(_require_scalar, message))  # type: ignore[arg-type]
                node.test = ast.copy_location(ast.Call(check, [node.test], []), node.test)
        return ast.fix_missing_locations(tree)

    return with_tree_edited(jitted, edit)


def _require_scalar(message: str, condition: object) -> object:
    if isinstance(condition, tl.tensor) and condition.numel > 1:
        raise SourceError(
            f"{message} has a value for each element, so it cannot choose a branch: "
            "use tl.where(condition, a, b)"
        )
    return condition
