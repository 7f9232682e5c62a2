"""Triton: its drivers, jitted functions and compiled kernels."""

import ast
import copy
import functools
import inspect
import operator
import sys
import textwrap
from collections.abc import Callable

import triton
from triton.backends.driver import DriverBase
from triton.compiler import CompiledKernel

INTERPRETED: bool = triton.knobs.runtime.interpret
_drivers = triton.runtime.driver

# The active driver, or None. Unlike `active`, this starts no GPU runtime.
chosen_driver: Callable[[], DriverBase | None] = functools.partial(getattr, _drivers, "_active")


def is_default_driver() -> bool:
    return chosen_driver() is _drivers._default


def hip_library(driver: DriverBase) -> str:
    return str(sys.modules[type(driver).__module__]._get_path_to_hip_runtime_dylib())


def load_on_device(kernel: CompiledKernel) -> None:
    kernel._init_handles()


def source_of(jitted: triton.JITFunction) -> str:
    """As it was when it was defined, since its file may have changed since."""
    lines = inspect.getsourcelines(jitted.fn)[0] if INTERPRETED else jitted.raw_src
    return textwrap.dedent("".join(lines))


def replace_source(jitted: triton.JITFunction, source: str) -> None:
    """The interpreter runs the function itself, and is left with that."""
    if not INTERPRETED:
        jitted._unsafe_update_src(source)


def with_tree_edited(
    jitted: triton.JITFunction, edit: Callable[[ast.Module, int], ast.Module]
) -> triton.JITFunction:
    """A copy whose syntax tree is edited when it is compiled. `edit` is told the `def`'s line."""
    if INTERPRETED:
        return jitted
    starts = (line.lstrip().startswith("def ") for line in jitted.raw_src)
    first_line = jitted.starting_line_number + operator.indexOf(starts, True)
    edited = copy.copy(jitted)
    edited.parse = lambda: edit(jitted.parse(), first_line)
    return edited
