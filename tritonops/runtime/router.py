"""The native router, as Python sees it: building it, loading it, and plans in its terms.

It is built once, in the background, while the Python path serves. `TRITONOPS_ROUTER=python` leaves
it out, and `TRITONOPS_ROUTER=native` waits for it.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
import triton
from triton.backends.driver import DriverBase

from ..compat.jit import INTERPRETED, hip_library
from ..ir.tensors import TensorSpec
from .device import drivers
from .loading import LoadedKernel, launch_hooks
from .native.extensions import Extension
from .overlap import walk_of
from .plan import Draw, Extra, Fixed, Launch, ListLaunch, Member, Plan
from .scalars import SCALAR_CLASSES
from .tables import fixed_part

Route = dict[str, Any]  # see `route_from` in router.cpp
_KINDS = {"fp32": "f", "fp64": "d", "i64": "q"}


def _prepare(module: ModuleType) -> None:
    module.set_number_classes(SCALAR_CLASSES)
    module.set_hooks(launch_hooks())
    # ATen's calls arrive without the GIL, so C++ cannot look these up for itself.
    _on_assignment(triton.knobs.runtime, lambda: module.set_hooks(launch_hooks()))
    _on_assignment(drivers, module.forget)


def _on_assignment(owner: object, notify: Callable[[], None]) -> None:
    def notifying(change: Callable[..., None]) -> Callable[..., None]:
        def change_and_notify(*args: object) -> None:
            change(*args)
            notify()

        return change_and_notify

    for name in ("__setattr__", "__delattr__"):
        setattr(type(owner), name, notifying(getattr(type(owner), name)))


_extension = Extension("router", _prepare)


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
    is_required = _choice() == "native"
    module = _extension.get(waits or is_required)
    if is_required and module is None:
        raise RuntimeError(f"TRITONOPS_ROUTER=native, but {_extension.failure}")
    return module


def launch_count() -> int:
    return int(_extension.module.launch_count()) if _extension.module else 0


def description() -> str:
    if native(waits=True):
        return f"native, {_extension.library}"
    return f"Python ({_extension.failure or 'TRITONOPS_ROUTER=python'})"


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


def route_of(plan: Plan) -> Route | None:
    """None for a plan that only Python can replay."""
    launches = [launch for launch in plan.launches if isinstance(launch, Launch | ListLaunch)]
    if len(launches) < len(plan.launches):  # PyTorch runs a matmul
        return None
    devices = {launch.kernel.device for launch in launches}
    devices |= {extra.device for extra in plan.extras if isinstance(extra, TensorSpec)}
    if INTERPRETED or len(devices) != 1 or (entries := _entries(drivers.active)) is None:
        return None
    if any(launch.kernel.compiled.metadata.profile_scratch_size for launch in launches):
        return None
    if any(isinstance(extra, Draw) for extra in plan.extras):
        return None
    walks: dict[object, int] = {}
    has_table = any(isinstance(launch, ListLaunch) for launch in plan.launches)
    return entries | {
        "is_capturing": entries.get("is_capturing", 0) if has_table else 0,
        "device": devices.pop(),
        "extras": list(map(_extra, plan.extras)),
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
        "launches": list(map(_launch, launches)),
        "result": plan.result,
        "kept": [-1 if n is None else n for n in plan.kept],
    }


def _extra(extra: Extra) -> tuple[object, ...]:
    if isinstance(extra, TensorSpec):
        return "a", extra.dtype, extra.shape, extra.strides
    return "f" if isinstance(extra, Fixed) else "n", *extra


def _launch(launch: Launch | ListLaunch) -> tuple[object, ...]:
    if isinstance(launch, Launch):
        types = [operand.type for operand in launch.kernel.variant.operands]
        operands, cells, fixed = list(_parameters(launch.member, types)), [], b""
        _, programs, geometry, *_ = launch.member
    else:
        wide = ["fp64" if type_ == "fp32" else type_ for type_ in launch.types]
        cells = [cell for member in launch.members for cell in _parameters(member, wide)]
        (fixed, programs), operands, geometry = fixed_part(launch), [], (len(launch.members),)
    constants = *geometry, 0, 0  # Triton adds two pointers to scratch memory
    function, threads, shared = _handle(launch.kernel)
    return function, programs, threads, shared, operands, cells, constants, fixed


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
