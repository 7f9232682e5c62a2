"""A scalar function, and what the launcher needs to know of it."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

from ..runtime.device import INTERPRETED


def is_jitted(value: object) -> bool:
    return isinstance(value, KernelInterface)


def source_of(jitted: Any) -> str:
    return textwrap.dedent(inspect.getsource(jitted.fn))


class ScalarFunction:
    """A Triton function from one element of each input to `results` values."""

    def __init__(self, function: Callable[..., Any] | Any, results: int = 1) -> None:
        self.jitted: Any = function if is_jitted(function) else triton.jit(function)
        self.python = self.jitted.fn
        self.callee = self.python if INTERPRETED else self.jitted  # so that pdb stops in it
        self.results = results
        self.signature = inspect.signature(self.python)
        self.compiled_in = [
            "constexpr" in str(parameter.annotation)
            for parameter in self.signature.parameters.values()
        ]

    def _with_callees(self) -> Iterator[Any]:
        pending, seen = [self.jitted], set()
        while pending:
            jitted = pending.pop()
            if id(jitted) not in seen and not jitted.fn.__module__.startswith("triton."):
                seen.add(id(jitted))
                found = inspect.getclosurevars(jitted.fn)
                names = {**found.globals, **found.nonlocals}
                pending += filter(is_jitted, names.values())
                yield jitted

    @functools.cached_property
    def fingerprint(self) -> str:
        """What Triton's cache key may miss: two closures from one factory have the same source."""
        return repr(
            [
                (name, value.cache_key if is_jitted(value) else repr(value))
                for jitted in self._with_callees()
                for name, value in inspect.getclosurevars(jitted.fn).nonlocals.items()
                if hasattr(value, "cache_key") or isinstance(value, tl.constexpr | tl.dtype)
            ]
        )

    @functools.cached_property
    def operators(self) -> set[type]:
        """The kinds of syntax node, such as `ast.Add`, in this function and those it calls."""
        trees = (ast.parse(source_of(jitted)) for jitted in self._with_callees())
        return {type(node) for tree in trees for node in ast.walk(tree)}
