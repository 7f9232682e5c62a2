"""A scalar function, and what the compiler needs to know of it."""

import ast
import functools
import hashlib
import inspect
import re
import weakref
from collections.abc import Iterable, Iterator

import triton
from triton.runtime.jit import KernelInterface

from ...compat.jit import source_of

# Each use inlines hundreds of instructions, for arguments that are rarely seen.
_LONG = {"sin", "cos", "tan", "lgamma", "j0", "j1", "y0", "y1"}


def is_jitted(value: object) -> bool:
    return isinstance(value, KernelInterface)


class ScalarFunction:
    """A Triton function from one element of each input to `results` values."""

    def __init__(self, function: triton.JITFunction, results: int = 1) -> None:
        self.jitted: triton.JITFunction = function if is_jitted(function) else triton.jit(function)
        self.python = self.jitted.fn
        self.results = results
        self.signature = inspect.signature(self.python)
        self.compiled_in = [
            "constexpr" in str(parameter.annotation)
            for parameter in self.signature.parameters.values()
        ]
        if self.is_ours:  # all of which are made at import, in one order
            self.identity = f"{self.python.__name__} {len(_ours)}"
            _ours[self.identity] = self
        else:
            _of_users.add(self)

    @functools.cached_property
    def identity(self) -> str:
        """The same in another process if, and only if, the function compiles to the same code."""
        text = repr((self.jitted.cache_key, self.results))
        return f"{self.python.__name__} {hashlib.sha256(text.encode()).hexdigest()[:32]}"

    @property
    def is_ours(self) -> bool:
        """Then it is written out in the kernel. A user's is called, so errors name its lines."""
        return bool(self.python.__module__.startswith("tritonops."))

    def with_callees(self) -> Iterator[triton.JITFunction]:
        pending, seen = [self.jitted], set()
        while pending:
            jitted = pending.pop()
            if id(jitted) not in seen and not jitted.fn.__module__.startswith("triton."):
                seen.add(id(jitted))
                scopes = inspect.getclosurevars(jitted.fn)
                names = {**scopes.globals, **scopes.nonlocals}
                pending += filter(is_jitted, names.values())
                yield jitted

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


_ours: dict[str, ScalarFunction] = {}
_of_users = weakref.WeakSet[ScalarFunction]()


def function_with_identity(identity: str) -> ScalarFunction:
    if identity in _ours:
        return _ours[identity]
    name = identity.rpartition(" ")[0]
    for function in list(_of_users):
        if function.python.__name__ == name and function.identity == identity:
            return function
    raise KeyError(identity)


def have_one_name(functions: Iterable[ScalarFunction]) -> bool:
    """Whether any two of users' functions do, or of those that they call."""
    called = {each.fn for x in functions if not x.is_ours for each in x.with_callees()}
    return len({(python.__module__, python.__qualname__) for python in called}) < len(called)


QUICK: dict[ScalarFunction, ScalarFunction] = {}  # what may stand in for each. See ops/quick.py
