"""What Triton's own launcher hands to CUDA runs on the simulator, with that device's memory."""

import contextlib
import ctypes
import functools
import json
import os
import re
import traceback
from ctypes import POINTER, c_int, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

import triton

ILLEGAL_ADDRESS = 700
cuda = ctypes.CDLL(os.environ["CUDA_STAND_IN"])
_loaded, _watchers = {}, []


class Seen(NamedTuple):
    device: int
    stream: int


@contextlib.contextmanager
def watched():
    """Where each kernel of a block ran."""
    _watchers.append(seen := [])
    try:
        yield seen
    finally:
        _watchers.pop()


def counter(name):
    """One of cuda.cpp's: `is_busy`, `waiting` or `synchronisations`."""
    return c_int.in_dll(cuda, name)


def _on_load(module, function, name, files, hash):
    text = {Path(path).suffix: Path(path) for path in files.values()}
    ptx, metadata = text[".ptx"].read_text(), json.loads(text[".json"].read_text())
    parameters = re.search(r"\.entry[^(]*\((.*?)\)", ptx, re.DOTALL)[1]
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.\D(\d+)", parameters)]
    cuda.set_parameters(c_void_p(function), (c_int * len(sizes))(*sizes), len(sizes))
    _loaded[function] = (name, ptx, 32 * metadata["num_warps"], metadata["shared"]), len(sizes)


@functools.cache
def _program(name, ptx, threads, shared):
    from tritonops.simulator import machine, translate

    return machine.Program(name, translate.code_of(ptx), threads, shared)


@ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_uint), c_void_p, c_int, c_void_p)
def _run(function, shape, arguments, device, stream):
    for seen in _watchers:
        seen.append(Seen(device, stream or 0))
    try:
        description, count = _loaded[function]
        program, memory = _program(*description), (ctypes.c_uint64 * 2 * 4096)()
        assert shape[3] == program.threads
        memory = memory[: cuda.list_allocations(device, memory, len(memory))]
        program.run((*shape[:3],), ctypes.string_at(arguments, 8 * count), memory)
    except Exception:
        traceback.print_exc()
        return ILLEGAL_ADDRESS
    return 0


def install():
    c_void_p.in_dll(cuda, "run_kernel").value = ctypes.cast(_run, c_void_p).value
    triton.knobs.runtime.kernel_load_end_hook.add(_on_load)
