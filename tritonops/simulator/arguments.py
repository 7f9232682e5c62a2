"""Encode a launch's arguments, accepting and refusing what Triton's CUDA launcher does."""

import ctypes
import math
import operator
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from triton.backends.nvidia import driver as nvidia

from .machine import DeviceFault

GRID_LIMITS = (2**31 - 1, 65535, 65535)


def flatten(types: Iterable[Any], values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for type_, value in zip(types, values, strict=True):
        if isinstance(type_, tuple):
            yield from flatten(type_, value)
        elif type_ != "constexpr":
            yield type_, value


def encode(type_: str, value: Any) -> bytes:
    if type_[0] == "*":
        address = 0 if value is None else value if isinstance(value, int) else value.data_ptr()
        return struct.pack("Q", address)
    if type_ == "fp64":
        return struct.pack("d", value)
    if type_ == "fp16":
        return struct.pack("e6x", value)
    if type_ in ("fp32", "bf16"):  # Triton's launcher truncates a bf16 scalar
        single = bytes(ctypes.c_float(value))
        return single[2 if type_ == "bf16" else 0 :].ljust(8, b"\0")
    value, width = operator.index(value), int(type_[1:])
    if type_ == "i8" and value < 0 and hasattr(nvidia, "make_launcher"):
        raise OverflowError("this Triton's launcher parses an i8 argument as an unsigned byte")
    low = -(1 << width - 1) if type_[0] == "i" and width > 1 else 0
    if not low <= value < low + (1 << width):
        raise DeviceFault(f"the argument {value} does not fit the kernel's {type_} parameter")
    return struct.pack("Q", value % 2**64)


def check_grid(name: str, grid: tuple[int, int, int], backend: str, threads: int) -> None:
    blocks = math.prod(map(operator.index, grid))
    if min(grid) < 0 or (blocks and any(map(operator.gt, grid, GRID_LIMITS))):
        raise DeviceFault(f"{name}: the grid {grid} is over CUDA's {GRID_LIMITS}")
    if blocks >= 2**31:  # it multiplies them as C ints, and may then launch nothing, silently
        raise DeviceFault(f"{name}: the grid {grid} has too many blocks for Triton's launcher")
    if backend == "hip" and blocks and grid[0] * threads >= 2**32:
        raise DeviceFault(f"{name}: {grid[0]} blocks of {threads} threads are over HIP's 2**32")
