"""A Triton driver that compiles for a GPU and launches on the simulator, over CPU tensors."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.runtime.cache import get_cache_manager

from . import amd, translate
from .arguments import check_grid, encode, flatten
from .figures import Launch
from .gpus import GPUS
from .machine import (
    HostCode,
    HostProgram,
    extents,
    freeze_heap,
    machine,
    map_live_tensors,
    map_nothing,
    require_compilers,
)

DEVICE = -1  # what Tensor.get_device() gives for a CPU tensor
SCRATCH = ("global", "profile")
recorders: dict[int, list[Launch]] = {}
state = SimpleNamespace(
    dry=False, launches=0, is_dry=ctypes.c_int(), dry_launches=ctypes.c_uint64()
)


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.types, self.metadata = tuple(source.signature.values()), metadata
        # Now, since Inductor moves Triton's cache when it first compiles.
        self._cache = get_cache_manager(metadata.hash)

    def file(self, suffix: str) -> Path:
        files = self._cache.get_group(f"{self.metadata.name[:150]}.json")
        return Path(next(path for path in files.values() if path.endswith(suffix)))

    @property
    def binary(self) -> Path:
        return self.file(".hsaco" if self.metadata.target.backend == "hip" else ".cubin")

    @functools.cached_property
    def program(self) -> HostProgram:
        meta = self.metadata
        if meta.num_ctas != 1 or any(getattr(meta, f"{k}_scratch_size", 0) for k in SCRATCH):
            raise NotImplementedError(
                "the simulator has no clusters of blocks and no scratch memory"
            )
        if meta.target.backend == "hip":
            code = amd.code_of(self.file(".llir").read_text(), meta.enable_fp_fusion)
        else:
            code = translate.code_of(self.file(".ptx").read_text())
        return self.program_of(code)

    def program_of(self, code: HostCode) -> HostProgram:
        meta, warp = self.metadata, self.metadata.target.warp_size
        return HostProgram(meta.name, code, warp * meta.num_warps, meta.shared, warp)

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        if interrupt := vars(state).pop("interrupt", None):
            raise interrupt
        state.launches += 1
        if not state.dry:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self.launch((x, y, z), *rest)

    def launch(
        self, grid: tuple[int, int, int], stream: int, function: int, packed: Any,
        description: Any, on_enter: Any, on_exit: Any, *values: Any,
    ) -> None:  # fmt: skip
        meta = self.metadata
        if not isinstance(stream, int) or not isinstance(function, int):
            raise TypeError(f"{meta.name}: the stream and the function must be integer handles")
        if tuple(packed) != (meta.num_warps, meta.num_ctas, meta.shared):
            raise TypeError(f"{meta.name}: launched without its own packed_metadata")
        check_grid(meta.name, grid, meta.target.backend, meta.num_warps * meta.target.warp_size)
        pairs = list(flatten(self.types, values))
        tensors = [getattr(value, "base", value) for _, value in pairs]  # see triton.reinterpret
        arguments = b"".join(encode(*pair) for pair in pairs) + bytes(16)  # two scratch pointers
        if on_enter is not None:
            on_enter(description)
        self.run(grid, arguments, extents(tensors), map_live_tensors)
        if on_exit is not None:
            on_exit(description)

    def run(
        self, grid: tuple[int, int, int], arguments: bytes, memory: Any, find_more: Any
    ) -> None:
        listening = list(recorders.values())
        done = self.program.run(grid, arguments, memory, find_more, bool(listening))
        for recorder in listening:
            figures = (done.loads, done.stores, done.instructions, done.divisions)
            recorder.append(Launch(self.metadata.name, grid, done.threads, *figures, self.binary))

    @property
    def native_handle(self) -> int:
        _by_handle[id(self)] = self
        return id(self)


_by_handle: dict[int, Launcher] = {}
_Words = ctypes.POINTER(ctypes.c_uint64)


@ctypes.CFUNCTYPE(
    None, ctypes.c_uint64, ctypes.c_uint32, _Words, _Words, ctypes.POINTER(ctypes.c_int)
)
def _launch_from_fast_path(
    handle: int, blocks: int, parameters: Any, memory: Any, error: Any
) -> None:
    """On a fault the fast path lets Triton's launcher take the call, which raises it."""
    try:
        launcher = _by_handle[handle]
        count = sum(1 for _ in flatten(launcher.types, launcher.types)) + 2
        arguments = b"".join(ctypes.string_at(parameters[n], 8) for n in range(count))
        words = itertools.takewhile(bool, map(memory.__getitem__, itertools.count()))
        launcher.run((blocks, 1, 1), arguments, list(zip(words, words, strict=True)), map_nothing)
        state.launches += 1
        error[0] = 0
    except KeyboardInterrupt as interrupt:  # which ctypes would print and drop
        state.interrupt = interrupt
    except Exception:
        pass


class SimulatorDriver(DriverBase):  # type: ignore[misc]
    launcher_cls = Launcher

    def __init__(self, name: str = "sm_90") -> None:
        self.name, self.target, gpu = name, GPUS[name].target, GPUS[name]
        properties = {"max_shared_mem": gpu.shared, "multiprocessor_count": gpu.multiprocessors}
        properties |= {"max_num_regs": gpu.registers, "warpSize": self.target.warp_size}
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: properties,
        )

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return DEVICE

    def set_current_device(self, device: int) -> None:
        pass

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_interface(self) -> SimpleNamespace:
        return SimpleNamespace(
            device=lambda _: contextlib.nullcontext(),
            current_device=self.get_current_device,
            synchronize=lambda *_: None,
        )

    def native_launch(self) -> int | None:
        """The address of a C function like `cuLaunchKernel`."""
        state.is_dry = ctypes.c_int.in_dll(machine(), "is_dry")
        state.dry_launches = ctypes.c_uint64.in_dll(machine(), "dry_launches")
        state.is_dry.value = state.dry
        entry = ctypes.cast(_launch_from_fast_path, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(machine(), "launch_from_python").value = entry
        return ctypes.cast(machine().launch_kernel, ctypes.c_void_p).value

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError

    def get_benchmarker(self) -> Any:
        """Autotuning sees every configuration as equally fast, and so takes the first."""
        return lambda call, quantiles, **_: (call(), [1.0] * len(quantiles))[1]


def install(*, target: str | None = None) -> None:
    """Make the simulator Triton's active driver, unless it is.

    `target` is one of `gpus.GPUS`, such as "gfx942". By default it is that of the environment's
    `TRITONOPS_SIMULATOR_TARGET`, or else "sm_90".
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("the simulator runs compiled kernels: unset TRITON_INTERPRET")
    name = target or os.environ.get("TRITONOPS_SIMULATOR_TARGET") or "sm_90"
    if name not in GPUS:
        raise ValueError(f"the simulator's target must be one of {list(GPUS)}, got {name!r}")
    require_compilers()
    if not isinstance(active := getattr(triton.runtime.driver, "_active", None), SimulatorDriver):
        triton.runtime.driver.set_active(SimulatorDriver(name))
        freeze_heap()
    elif target not in (None, active.name):  # Triton keeps each kernel that it has compiled
        raise RuntimeError(f"this process simulates {active.name}: use another for {target}")


@contextlib.contextmanager
def record() -> Iterator[list[Launch]]:
    """Collect a Launch for each kernel that runs inside the block."""
    launches: list[Launch] = []
    recorders[id(launches)] = launches
    try:
        yield launches
    finally:
        del recorders[id(launches)]


@contextlib.contextmanager
def dry() -> Iterator[None]:
    """Compile and count launches but run none, to time the host side alone."""
    before, state.dry, state.is_dry.value = state.dry, True, True
    try:
        yield
    finally:
        state.dry = state.is_dry.value = before


def launch_count() -> int:
    """How many kernels this process has launched on the simulator, dry ones included."""
    return int(state.launches + state.dry_launches.value)
