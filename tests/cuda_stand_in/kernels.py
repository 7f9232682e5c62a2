"""Prepare each kernel that Triton loads, so that csrc/kernels.cpp can run it on the simulator."""

import contextlib
import ctypes
import functools
import json
import os
import re
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import triton

cuda = ctypes.CDLL(os.environ["CUDA_STAND_IN"])
_watchers = []


class Seen(NamedTuple):
    device: int
    stream: int


@ctypes.CFUNCTYPE(None, c_int, c_void_p)
def _on_launch(device, stream):
    for seen in _watchers:
        seen.append(Seen(device, stream or 0))


@contextlib.contextmanager
def watched():
    """Where each of Triton's kernels in a block was launched."""
    callback = c_void_p.in_dll(cuda, "on_launch")
    _watchers.append(seen := [])
    callback.value = _address(_on_launch)
    try:
        yield seen
    finally:
        _watchers.pop()
        if not _watchers:
            callback.value = None


def counter(name):
    """One of csrc/streams.cpp's: `is_busy`, `waiting` or `synchronisations`."""
    return c_int.in_dll(cuda, name)


class Simulated(ctypes.Structure):
    """The same as `Simulated` in csrc/kernels.cpp."""

    _fields_ = (
        ("name", c_char_p),
        ("map_memory", c_void_p),
        ("run_grid", c_void_p),
        ("request", c_char_p),
        ("request_size", c_size_t),
        ("arguments_offset", c_size_t),
        ("grid_offset", c_size_t),
        ("error_offset", c_size_t),
        ("tables", POINTER(c_uint64 * 2)),
        ("table_count", c_size_t),
        ("parameter_sizes", POINTER(c_size_t)),
        ("parameter_count", c_size_t),
        ("threads", c_size_t),
    )


def _address(function):
    return ctypes.cast(function, c_void_p).value


# The list, and not the cache, keeps them alive: two threads may prepare one kernel at once.
_prepared = []


@functools.cache
def _simulated(name, ptx, threads, shared):
    from tritonops.simulator import machine, translate

    code = translate.code_of(ptx)
    request = machine.LaunchRequest(
        kernel=_address(code.library.simulated_kernel),
        threads=threads,
        warp=32,
        shared=shared,
        sites=code.sites,
        synchronizes=code.synchronizes,
        find_more_memory=ctypes.cast(cuda.find_no_more_memory, machine.Callback),
    )
    parameters = re.search(r"\.entry[^(]*\((.*?)\)", ptx, re.DOTALL)[1]
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.\D(\d+)", parameters)]
    simulated = Simulated(
        name=name.encode(),
        map_memory=_address(machine.machine().map_memory),
        run_grid=_address(machine.machine().run_grid),
        request=bytes(request),
        request_size=ctypes.sizeof(request),
        arguments_offset=machine.LaunchRequest.arguments.offset,
        grid_offset=machine.LaunchRequest.grid.offset,
        error_offset=machine.LaunchRequest.error.offset,
        tables=(c_uint64 * 2 * len(code.tables))(*code.tables),
        table_count=len(code.tables),
        parameter_sizes=(c_size_t * len(sizes))(*sizes),
        parameter_count=len(sizes),
        threads=threads,
    )
    _prepared.append((simulated, code))
    return simulated


def _on_load(module, function, name, files, hash):
    paths = {Path(path).suffix: Path(path) for path in files.values()}
    ptx, metadata = paths[".ptx"].read_text(), json.loads(paths[".json"].read_text())
    simulated = _simulated(name, ptx, 32 * metadata["num_warps"], metadata["shared"])
    cuda.set_simulated(c_void_p(function), ctypes.byref(simulated))


def install():
    triton.knobs.runtime.kernel_load_end_hook.add(_on_load)
