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
from typing import Any

import triton
import triton.language as tl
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


def with_own_tree(jitted: triton.JITFunction) -> tuple[triton.JITFunction, ast.Module, int]:
    """A copy, the syntax tree that it compiles, for the caller to edit, and its `def`'s line."""
    starts = (line.lstrip().startswith("def ") for line in jitted.raw_src)
    first_line = jitted.starting_line_number + operator.indexOf(starts, True)
    tree = jitted.parse()
    edited = copy.copy(jitted)
    edited.parse = lambda: tree
    return edited, tree, first_line


def mark_as_version(jitted: triton.JITFunction, version: str) -> None:
    """Triton tells functions apart by their text in its cache, and by their names in a kernel."""
    jitted._unsafe_update_src(f"{jitted.src}\n# version {version}\n")
    jitted.__qualname__ += f"_{version}"


CallJitted = Callable[..., Any]  # takes a jitted function and its arguments, and compiles the call


def as_builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    """For jitted code to call. `function` runs as Python, on a `CallJitted` and the arguments."""

    def plain(value: Any) -> Any:
        return value.value if isinstance(value, tl.constexpr) else value

    def builtin(*args: Any, _generator: Any = None, **kwargs: Any) -> Any:
        def call(jitted: triton.JITFunction, *operands: Any) -> Any:
            wrapped = [x if isinstance(x, tl.tensor) else tl.constexpr(x) for x in operands]
            return _generator.call_JitFunction(jitted, wrapped, {})

        return function(call, *map(plain, args), **{k: plain(x) for k, x in kwargs.items()})

    setattr(builtin, tl.core.TRITON_BUILTIN, True)
    return builtin


@tl.core.builtin
def compiled_capability(_semantic: Any = None) -> tl.constexpr:
    """Of the NVIDIA GPU that a kernel is being compiled for, such as 90.

    Triton's `target_info` tells of the thread's current device, which may be of another kind.
    """
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")))
