"""The native router, as Python sees it: plans in its terms.

Built-in ops launch from Python until it is built. `TRITONOPS_ROUTER=python` has every launch go
that way, and `TRITONOPS_ROUTER=native` waits for the build.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from triton.backends.driver import DriverBase

from ..compat.jit import INTERPRETED, hip_library
from ..compiler.ir.kernel import Matmul
from ..compiler.ir.tensors import TensorSpec
from ..sizes import Size
from .device import drivers
from .loading import LoadedKernel
from .native.module import extension
from .overlap import walk_of
from .plan import Extra, Fixed, Launch, ListLaunch, Member, Plan
from .tables import fixed_part
from .torch_state import IS_DISABLED, is_paused

Route = dict[str, Any]  # see `route_from` in csrc/route.h
Slot = Callable[[int], int]  # what a route holds for a size
_KINDS = {"fp32": "f", "fp64": "d", "i64": "q"}


@functools.cache
def _choice() -> str:
    choice = os.environ.get("TRITONOPS_ROUTER", "")
    if choice not in ("", "python", "native"):
        raise ValueError(f"TRITONOPS_ROUTER must be 'python' or 'native', got {choice!r}")
    return choice


def native(waits: bool = False) -> Any:
    """The router's module, or None. The first call starts its build."""
    if _choice() == "python":
        return None
    if is_paused():
        return extension.module
    is_required = _choice() == "native"
    module = extension.get(waits or is_required)
    if is_required and module is None:
        raise RuntimeError(f"TRITONOPS_ROUTER=native, but {extension.failure}")
    return module


def launch_count() -> int:
    return int(extension.module.launch_count()) if extension.module else 0


def description() -> str:
    if IS_DISABLED:
        return "none (TRITONOPS_DISABLE=1)"
    if native(waits=True):
        return f"native, {extension.library}"
    return f"Python ({extension.failure or 'TRITONOPS_ROUTER=python'})"


@functools.cache
def _entries(driver: DriverBase) -> Route | None:
    """The C functions of a driver, or None if we know of none."""
    if hasattr(driver, "native_launch"):  # a simulator's
        return {"launch_kernel": driver.native_launch(), "shows_memory": True}
    if not type(driver).__module__.startswith("triton.backends."):
        return None
    if torch.version.hip:
        path = hip_library(driver)
        names = "hipModuleLaunchKernel", "hipStreamIsCapturing"
    else:
        path, names = "libcuda.so.1", ("cuLaunchKernel", "cuStreamIsCapturing")
    addresses = (ctypes.cast(ctypes.CDLL(path)[name], ctypes.c_void_p).value for name in names)
    return dict(zip(["launch_kernel", "is_capturing"], addresses, strict=True))


def has_native_launch() -> bool:
    return _choice() != "python" and _entries(drivers.active) is not None


def capture_test() -> int:
    """The address of the driver's `StreamIsCapturing`, or 0."""
    return int((_entries(drivers.active) or {}).get("is_capturing", 0))


def sized_route_of(plan: Plan, slot: Slot) -> Route | None:
    return route_of(plan, slot) if has_native_launch() else None


def route_of(plan: Plan, slot: Slot = int) -> Route | None:
    """None for a plan that only Python can replay."""
    kernels = [launch.kernel for launch in plan.launches if not isinstance(launch, Matmul)]
    devices = {kernel.device for kernel in kernels}
    devices |= {extra.device for extra in plan.extras if isinstance(extra, TensorSpec)}
    if INTERPRETED or len(devices) > 1 or (entries := _entries(drivers.active)) is None:
        return None
    if any(kernel.compiled.metadata.profile_scratch_size for kernel in kernels):
        return None
    walks: dict[object, int] = {}
    has_table = any(isinstance(launch, ListLaunch) for launch in plan.launches)
    return entries | {
        "is_capturing": entries.get("is_capturing", 0) if has_table else 0,
        "device": devices.pop() if devices else torch.device("cpu"),
        "extras": [_extra(extra, slot) for extra in plan.extras],
        "written": plan.written,
        "hazards": [(a.value, b.value, -b.end, a.end, may) for a, b, may in plan.hazards],
        "accesses": [
            (
                a.value,
                a.begin,
                a.end,
                a.is_written,
                a.member,
                walks.setdefault(walk_of(a), len(walks)),
            )
            for a in plan.accesses
        ],
        "launches": [_launch(launch, slot) for launch in plan.launches],
        "result": plan.result,
    }


def _extra(extra: Extra, slot: Slot) -> tuple[object, ...]:
    if isinstance(extra, TensorSpec):
        return "a", extra.dtype, [*map(slot, extra.shape)], [*map(slot, extra.strides)]
    if isinstance(extra, Fixed) and isinstance(extra.number, Size):
        return "i", slot(extra.number)
    return "f" if isinstance(extra, Fixed) else "n", *extra


def _launch(launch: Launch | ListLaunch | Matmul, slot: Slot) -> tuple[object, ...]:
    if isinstance(launch, Matmul):
        views = [
            (x.value_index, slot(x.start), [*map(slot, x.shape)], [*map(slot, x.strides)])
            for x in (*launch.operands, launch.out)
        ]
        window = [x if isinstance(x, tuple) else [int(x)] for x in launch.window or ()]
        return launch.op, views, window
    if isinstance(launch, Launch):
        types = [operand.type for operand in launch.kernel.variant.operands]
        operands, cells, fixed = list(_parameters(launch.member, types)), [], b""
        _, programs, geometry, *_ = launch.member
    else:
        wide = ["fp64" if type_ == "fp32" else type_ for type_ in launch.types]
        cells = [cell for member in launch.members for cell in _parameters(member, wide)]
        (fixed, programs), operands, geometry = fixed_part(launch), [], (len(launch.members),)
    constants = [*map(slot, (*geometry, 0, 0))]  # Triton adds two pointers to scratch memory
    function, threads, shared = _handle(launch.kernel)
    return function, slot(programs), threads, shared, operands, cells, constants, fixed


def _handle(kernel: LoadedKernel) -> tuple[int, int, int]:
    compiled, metadata = kernel.compiled, kernel.compiled.metadata
    function = getattr(compiled.run, "native_handle", compiled.function)
    return function, metadata.num_warps * metadata.target.warp_size, metadata.shared


def _parameters(
    member: Member, types: Sequence[str | tuple[str, ...]]
) -> Iterator[tuple[str, int, int]]:
    for n, (value, type_) in enumerate(zip(member.operands, types, strict=True)):
        if isinstance(type_, tuple):
            yield from ((_KINDS[part], value, is_imag) for is_imag, part in enumerate(type_))
        elif type_[0] == "*":
            yield "p", value, member.shifts[n] if n < len(member.shifts) else 0
        else:
            yield _KINDS[type_], value, 0
