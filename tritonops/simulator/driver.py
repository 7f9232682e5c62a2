"""A Triton driver that compiles for sm_90 and launches on the simulator, over CPU tensors."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.runtime.cache import get_cache_manager

from .arguments import check_grid, encode, flatten
from .figures import Launch
from .machine import Program, extents, freeze_heap, map_live_tensors, require_compilers

DEVICE = -1  # what Tensor.get_device() gives for a CPU tensor
PROPERTIES = {
    "max_shared_mem": 232448,
    "max_num_regs": 65536,
    "multiprocessor_count": 132,
    "warpSize": 32,
}

recorders: dict[int, list[Launch]] = {}
state = SimpleNamespace(dry=False, launches=0)


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.types, self.metadata = tuple(source.signature.values()), metadata

    def file(self, suffix: str) -> Path:
        files = get_cache_manager(self.metadata.hash).get_group(f"{self.metadata.name[:150]}.json")
        return Path(next(path for path in files.values() if path.endswith(suffix)))

    @functools.cached_property
    def program(self) -> Program:
        meta = self.metadata
        if meta.num_ctas != 1 or meta.global_scratch_size or meta.profile_scratch_size:
            raise NotImplementedError(
                "the simulator has no clusters of blocks and no scratch memory"
            )
        return Program(meta.name, self.file(".ptx").read_text(), 32 * meta.num_warps, meta.shared)

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        state.launches += 1
        if not state.dry:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self.launch((x, y, z), *rest)

    def launch(
        self, grid: tuple[int, int, int], stream: int, function: int, packed: Any,
        description: Any, on_enter: Any, on_exit: Any, *values: Any,
    ) -> None:  # fmt: skip
        meta, listening = self.metadata, list(recorders.values())
        if not isinstance(stream, int) or not isinstance(function, int):
            raise TypeError(f"{meta.name}: the stream and the function must be integer handles")
        if tuple(packed) != (meta.num_warps, meta.num_ctas, meta.shared):
            raise TypeError(f"{meta.name}: launched without its own packed_metadata")
        check_grid(meta.name, grid)
        pairs = list(flatten(self.types, values))
        tensors = [getattr(value, "base", value) for _, value in pairs]  # see triton.reinterpret
        arguments = b"".join(encode(*pair) for pair in pairs) + bytes(16)  # two scratch pointers
        if on_enter is not None:
            on_enter(description)
        done = self.program.run(
            grid, arguments, extents(tensors), map_live_tensors, bool(listening)
        )
        if on_exit is not None:
            on_exit(description)
        for recorder in listening:
            figures = (done.loads, done.stores, done.instructions, done.divisions)
            recorder.append(Launch(meta.name, grid, done.threads, *figures, self.file(".cubin")))


class SimulatorDriver(DriverBase):  # type: ignore[misc]
    launcher_cls = Launcher
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: PROPERTIES,
    )

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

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

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError

    def get_benchmarker(self) -> Any:
        """Autotuning sees every configuration as equally fast, and so takes the first."""
        return lambda call, quantiles, **_: (call(), [1.0] * len(quantiles))[1]


def install() -> None:
    """Make the simulator Triton's active driver."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("the simulator runs compiled kernels: unset TRITON_INTERPRET")
    require_compilers()
    if not isinstance(getattr(triton.runtime.driver, "_active", None), SimulatorDriver):
        triton.runtime.driver.set_active(SimulatorDriver())
        freeze_heap()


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
    before, state.dry = state.dry, True
    try:
        yield
    finally:
        state.dry = before


def launch_count() -> int:
    """How many kernels this process has launched on the simulator, dry ones included."""
    return int(state.launches)
