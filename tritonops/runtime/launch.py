"""Launch a compiled kernel with as little host work as Triton allows."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton

from .compiler import Variant, compile_variant
from .device import INTERPRETED, drivers, index_of, selected

Launch = Callable[[tuple[Any, ...]], None]

# Never evicted: Triton unloads a kernel that it drops, and a CUDA graph may still launch it.
loaded: dict[tuple[Variant, object, int], Any] = {}
_loading = threading.Lock()
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def load(variant: Variant, index: int) -> Any:
    key = (variant, drivers.active, index)
    with _loading:
        if (compiled := loaded.get(key)) is None:
            with selected(index):
                compiled = compile_variant(variant, drivers.active.get_current_target())
                compiled._init_handles()
            loaded[key] = compiled
    return compiled


def bind(
    variant: Variant, device: torch.device, programs: int, geometry: tuple[int, ...]
) -> Launch:
    """A function of the operands that launches on `device`, in its current stream."""
    if INTERPRETED:
        interpret = variant.kernel[(programs,)]
        return lambda operands: interpret(operands, geometry, *variant.constants)

    index, knobs = index_of(device), triton.knobs.runtime
    compiled = load(variant, index)
    current_device = drivers.active.get_current_device
    current_stream = drivers.active.get_current_stream
    run = functools.partial(compiled.run, programs, 1, 1)
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    rest = (geometry, *[None] * len(variant.constants))

    def launch(operands: tuple[Any, ...]) -> None:
        if current_device() != index:
            with selected(index):
                launch(operands)
        elif any(getattr(h, "calls", h) for h in (knobs.launch_enter_hook, knobs.launch_exit_hook)):
            compiled[programs, 1, 1](operands, *rest)  # a profiler is listening
        else:
            run(current_stream(index), *handles, operands, *rest)

    return launch
