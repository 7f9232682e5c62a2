"""A scalar function, and what the launcher needs to know of it."""

import ast
import functools
import hashlib
import inspect
import linecache
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

from ..runtime.device import INTERPRETED

# Each use inlines hundreds of instructions, for arguments that are rarely seen.
_LONG = {"sin", "cos", "tan", "lgamma", "j0", "j1", "y0", "y1"}


def is_jitted(value: object) -> bool:
    return isinstance(value, KernelInterface)


def source_of(jitted: Any) -> str:
    """As it was when it was defined, since its file may have changed since."""
    lines = inspect.getsourcelines(jitted.fn)[0] if INTERPRETED else jitted.raw_src
    return textwrap.dedent("".join(lines))


def jit_source(source: str, scope: dict[str, Any]) -> Any:
    """Jit the one function that `source` defines. Triton reads source through `linecache`."""
    file = f"<tritonops {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), {"__name__": __name__, "tl": tl, **scope}, defined)
    return triton.jit(*defined.values())


class ScalarFunction:
    """A Triton function from one element of each input to `results` values."""

    def __init__(self, function: Any, results: int = 1) -> None:
        self.jitted: Any = function if is_jitted(function) else triton.jit(function)
        self.python = self.jitted.fn
        self._given: dict[str, Any] = {}
        self.results = results
        self.contracts = True
        self.signature = inspect.signature(self.python)
        self.compiled_in = [
            "constexpr" in str(parameter.annotation)
            for parameter in self.signature.parameters.values()
        ]

    def given(self, constants: Mapping[int, object]) -> Any:
        """The function of its other arguments. Triton's tuples cannot carry None or a string."""
        callee = self.python if INTERPRETED else self.jitted  # so that pdb stops in the source
        if not constants:
            return callee
        if (key := repr(constants)) not in self._given:
            names = [f"C{n}" if n in constants else f"x{n}" for n in range(len(self.compiled_in))]
            free = ", ".join(name for name in names if name.startswith("x"))
            scope = {f"C{n}": tl.constexpr(value) for n, value in constants.items()}
            source = f"def given({free}):\n    return FN({', '.join(names)})\n"
            self._given.setdefault(key, jit_source(source, {"FN": callee, **scope}))
        return self._given[key]

    def with_callees(self) -> Iterator[Any]:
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
                for jitted in self.with_callees()
                for name, value in inspect.getclosurevars(jitted.fn).nonlocals.items()
                if hasattr(value, "cache_key") or isinstance(value, tl.constexpr | tl.dtype)
            ]
        )

    @functools.cached_property
    def weight(self) -> int:
        """Roughly how much code it compiles to, in additions."""
        calls = re.findall(r"libdevice\.(\w+)", "".join(map(source_of, self.with_callees())))
        return 1 + min(3, len(calls)) + 10 * len(_LONG.intersection(calls))

    @functools.cached_property
    def operators(self) -> set[type]:
        """The kinds of syntax node, such as `ast.Add`, in this function and those it calls."""
        trees = (ast.parse(source_of(jitted)) for jitted in self.with_callees())
        return {type(node) for tree in trees for node in ast.walk(tree)}
