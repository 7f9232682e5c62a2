"""What a user's function reads from outside itself: `SCALE`, `config.eps` or `SHIFTS[0]`."""

import enum
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from ...compiler.ir.scalar_function import is_jitted
from ...runtime.scalars import as_scalar


class Missing:
    """Stands for a name that cannot be read. It may yet be defined before the op is called."""

    def __init__(self, error: Exception) -> None:
        self.reason = str(error)

    def __repr__(self) -> str:
        return self.reason


class Reading:
    """An expression, and the value that it had when the function was translated."""

    def __init__(self, python: types.FunctionType, expression: str) -> None:
        self.expression = expression
        self._evaluate = _evaluator(python, expression)
        self.value = self._now()
        self.description = _described(self.value)
        self.is_constant = is_constant(unwrapped(self.value))

    def has_changed(self) -> bool:
        value = self._now()
        if value is self.value:
            return False
        return is_jitted(value) or _described(value) != self.description

    def guard(self) -> None:
        """The comparison is all that matters: Dynamo guards on the value when it traces this."""
        if self.is_constant and unwrapped(self._evaluate()) == unwrapped(self.value):
            return

    def _now(self) -> Any:
        try:
            return self._evaluate()
        except (NameError, AttributeError, LookupError, TypeError) as error:
            return Missing(error)


def unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def is_constant(value: object) -> bool:
    """Whether it can be compiled in: nothing can change it, short of assigning its name again."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    if value is None or isinstance(value, str | enum.Enum | torch.dtype | tl.dtype):
        return True
    return isinstance(as_scalar(value), int | float)


def _described(value: object) -> str:
    """Text that is the same in another process, and so has no address."""
    if inspect.isfunction(value) or inspect.isbuiltin(value) or is_jitted(value):
        return f"{value.__module__}.{value.__name__}"  # type: ignore[attr-defined]
    return str(getattr(value, "cache_key", None) or repr(value))


def _evaluator(python: types.FunctionType, expression: str) -> Callable[[], Any]:
    """A function with the globals and the closure of `python`. Dynamo can follow it."""
    cells = dict(zip(python.__code__.co_freevars, python.__closure__ or (), strict=True))
    make = eval(f"lambda {', '.join(cells)}: lambda: {expression}", {})
    code = make(*cells).__code__
    closure = tuple(cells[name] for name in code.co_freevars)
    return types.FunctionType(code, python.__globals__, closure=closure)
