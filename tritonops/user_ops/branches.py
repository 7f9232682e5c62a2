"""A plain error where a user's function branches on its elements, for Triton's dump of its IR."""

import ast
import copy
import functools
import operator
from typing import Any

import triton.language as tl

from ..runtime.compiler import SourceError


def with_branches_checked(jitted: Any) -> Any:
    """A copy that shows each condition to `_require_scalar` while it is being compiled."""
    if not hasattr(jitted, "parse"):  # under the interpreter
        return jitted
    checked = copy.copy(jitted)

    def parse() -> ast.Module:
        tree: ast.Module = jitted.parse()
        for node in [*ast.walk(tree)]:
            if isinstance(node, ast.If | ast.IfExp | ast.While):
                first = _line_of_def(jitted)
                place = f"{jitted.fn.__code__.co_filename}, line {first + node.test.lineno - 1}"
                message = f"{jitted.fn.__name__}: {place}: `{ast.unparse(node.test)}`"
                check: Any = functools.partial(_require_scalar, message)
                node.test = ast.copy_location(
                    ast.Call(ast.Constant(check), [node.test], []), node.test
                )
        return ast.fix_missing_locations(tree)

    checked.parse = parse
    return checked


def _line_of_def(jitted: Any) -> int:
    starts = (line.lstrip().startswith("def ") for line in jitted.raw_src)
    return int(jitted.starting_line_number + operator.indexOf(starts, True))


def _require_scalar(message: str, condition: Any) -> Any:
    if isinstance(condition, tl.tensor) and condition.numel > 1:
        raise SourceError(
            f"{message} has a value for each element, so it cannot choose a branch: "
            "use tl.where(condition, a, b)"
        )
    return condition
