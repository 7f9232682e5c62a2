"""Triton: its drivers, jitted functions and compiled kernels."""

import ast
import copy
import functools
import inspect
import operator
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import triton
from triton._C import libtriton
from triton.backends.driver import DriverBase
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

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


def compiler_settings() -> tuple[object, ...]:
    """What Triton's own cache key has of its surroundings, but for a slow hash of all its files."""
    variables = sorted(libtriton.get_cache_invalidating_env_vars().items())
    instrumentation = getattr(triton.knobs.compilation, "instrumentation_mode", "")
    build = os.path.getsize(libtriton.__file__)
    return build, variables, triton.knobs.runtime.debug, instrumentation


def bypasses_its_cache() -> bool:
    """Whether Triton has been told to compile each kernel anew, or to take it from elsewhere."""
    return bool(triton.knobs.compilation.always_compile or triton.knobs.compilation.override)


def kernel_in_cache(
    key: str, name: str, types: Sequence[str | tuple[str, ...]]
) -> CompiledKernel | None:
    """By its hash, with no source. A launcher needs only the types of the kernel's arguments."""
    metadata_file = f"{name[:150]}.json"
    files = get_cache_manager(key).get_group(metadata_file) or {}
    if metadata_file not in files:
        return None
    signature = {f"argument{n}": kind for n, kind in enumerate(types)}
    function = SimpleNamespace(arg_names=list(signature), launch_metadata=None)
    source = SimpleNamespace(fn=function, signature=signature, constants={})
    return CompiledKernel(source, files, key)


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
