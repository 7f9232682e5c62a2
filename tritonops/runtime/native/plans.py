"""A *native plan*: a plan as plain numbers and addresses, which C++ can replay.

C++ reads each field by name, into a struct of the same name. The enums' values must agree too.
As in a `Plan`, a field called `value` is an index among the call's values.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from triton.backends.driver import DriverBase
from triton.compiler import CompiledKernel

from ...compat.jit import INTERPRETED, hip_library
from ...compiler.ir.graph import Window
from ...compiler.ir.kernel import Matmul
from ...compiler.ir.tensors import TensorSpec, View
from ...sizes import Size
from ..device import drivers
from ..loading import KernelName, load_by_name
from ..overlap import walk_of
from ..plan import Extra, Fixed, Hazard, Lifetime, ListLaunch, Member, Plan, Result, SingleLaunch
from ..tables import fixed_part

# Gives what a native plan holds in place of a size: the size itself or, in a plan for many sizes,
# its index among the outputs of the size program.
EncodeSize = Callable[[int], int]


class DriverFunctions(NamedTuple):
    """The addresses of a driver's C functions."""

    launch_kernel: int
    is_capturing: int = 0  # 0 if there is no need to ask whether a stream is being captured
    shows_memory: bool = False  # a simulator is also handed the storages, to check each access


class ExtraKind(IntEnum):
    TENSOR = 0
    SIZE = 1
    CONSTANT = 2
    SCALAR_OF = 3


class NativeExtra(NamedTuple):
    """A value that each replay appends to the call's own. Its kind says which fields count."""

    kind: ExtraKind
    dtype: torch.dtype | None = None  # TENSOR
    shape: Sequence[int] = ()  # TENSOR
    strides: Sequence[int] = ()  # TENSOR
    size: int = 0  # SIZE
    number: complex = 0  # CONSTANT
    value: int = 0  # SCALAR_OF


class NativeHazard(NamedTuple):
    """Two values overlap if `other` lies between `nearest` and `farthest` bytes after `written`."""

    written: int
    other: int
    nearest: int
    farthest: int
    may_coincide: bool


class NativeAccess(NamedTuple):
    """The bytes of a value that one member of a list touches."""

    value: int
    begin: int
    end: int
    is_written: bool
    member: int
    walk: int  # equal for accesses that step through their elements alike


class ParameterKind(IntEnum):
    POINTER = 0
    INT64 = 1
    FLOAT32 = 2
    FLOAT64 = 3


class KernelParameter(NamedTuple):
    """A kernel's argument, or a cell of a list's table, which is taken from a value."""

    kind: ParameterKind
    value: int
    shift: int = 0  # bytes to add to a pointer
    is_imaginary: bool = False  # which part of a complex number a float is


class KernelLaunch(NamedTuple):
    function: int  # the driver's handle
    programs: int
    threads: int
    shared_bytes: int
    parameters: Sequence[KernelParameter]
    constants: Sequence[int]  # the arguments that follow the parameters
    table_cells: Sequence[KernelParameter]  # of a list. See `tables`
    table_tail: bytes  # the rest of that table, which is the same in every call
    kernel: KernelName  # for Python alone


class MatmulKind(IntEnum):
    MM = 0
    BMM = 1
    ADDMM = 2
    CONVOLUTION = 3
    CONVOLUTION_INPUT = 4
    CONVOLUTION_WEIGHT = 5


class StridedView(NamedTuple):
    value: int
    start: int
    shape: Sequence[int]
    strides: Sequence[int]


class MatmulLaunch(NamedTuple):
    """A step between kernels that PyTorch runs."""

    kind: MatmulKind
    operands: Sequence[StridedView]
    out: StridedView
    window: Window | None  # if it is a convolution


class NativePlan(NamedTuple):
    driver: DriverFunctions
    device: torch.device
    extras: Sequence[NativeExtra]
    written: Sequence[int]
    hazards: Sequence[NativeHazard]
    accesses: Sequence[NativeAccess]
    launches: Sequence[KernelLaunch | MatmulLaunch]
    result: Result
    # It writes only what it allocates, so Python may start again if a later launch fails.
    is_repeatable: bool = False
    # If there are any, each tensor is allocated for its first launch, and freed after its last.
    lifetimes: Sequence[Lifetime] = ()
    # For a direct call of an op: whether its results get an autograd node, and whether that node
    # is given zeros in place of missing gradients.
    has_gradient: bool = False
    fills_grads: bool = False
    # For an ATen call: the address of its count or 0, and which of its arguments are the plan's
    # values, unless all are.
    counter: int = 0
    sources: Sequence[int] = ()


class NativeRefusal(NamedTuple):
    """In place of a native plan: such a call goes straight to PyTorch's op."""

    substitutes: bool = False  # with our kernels substituted below autograd
    counter: int = 0  # as in `NativePlan`


_NUMBER_KINDS = {
    "i64": ParameterKind.INT64,
    "fp32": ParameterKind.FLOAT32,
    "fp64": ParameterKind.FLOAT64,
}


@functools.cache
def driver_functions(driver: DriverBase) -> DriverFunctions | None:
    """None for a driver whose C functions we do not know."""
    if hasattr(driver, "native_launch"):  # a simulator's
        return DriverFunctions(driver.native_launch(), shows_memory=True)
    if not type(driver).__module__.startswith("triton.backends."):
        return None
    if torch.version.hip:
        library = ctypes.CDLL(hip_library(driver))
        launch, is_capturing = library["hipModuleLaunchKernel"], library["hipStreamIsCapturing"]
    else:
        library = ctypes.CDLL("libcuda.so.1")
        launch, is_capturing = library["cuLaunchKernel"], library["cuStreamIsCapturing"]
    return DriverFunctions(_address_of(launch), _address_of(is_capturing))


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def native_plan_of(plan: Plan, encode: EncodeSize = int) -> NativePlan | None:
    """None for a plan that only Python can replay."""
    kernels = [launch.kernel for launch in plan.launches if not isinstance(launch, Matmul)]
    devices = {kernel.device for kernel in kernels}
    devices |= {extra.device for extra in plan.extras if isinstance(extra, TensorSpec)}
    if INTERPRETED or len(devices) > 1 or (driver := driver_functions(drivers.active)) is None:
        return None
    if any(kernel.compiled.metadata.profile_scratch_size for kernel in kernels):
        return None
    has_table = any(isinstance(launch, ListLaunch) for launch in plan.launches)
    return NativePlan(
        driver=driver if has_table else driver._replace(is_capturing=0),
        device=devices.pop() if devices else torch.device("cpu"),
        extras=[_extra(extra, encode) for extra in plan.extras],
        written=plan.written,
        hazards=[_hazard(hazard) for hazard in plan.hazards],
        accesses=list(_accesses(plan)),
        launches=[_launch(launch, encode) for launch in plan.launches],
        result=plan.result,
    )


def without_addresses(plan: NativePlan) -> NativePlan:
    """For another process, in which they would mean nothing. It must have no list's table."""
    launches = [x._replace(function=0) if type(x) is KernelLaunch else x for x in plan.launches]
    return plan._replace(driver=DriverFunctions(0), launches=launches)


def with_addresses(plan: NativePlan) -> NativePlan | None:
    """This process's, for which it loads the kernels. None if one of those cannot be found."""
    launches = list(plan.launches)
    for n, launch in enumerate(launches):
        if isinstance(launch, KernelLaunch):
            if (compiled := load_by_name(launch.kernel)) is None:
                return None
            launches[n] = launch._replace(function=_handle_of(compiled))
    driver = driver_functions(drivers.active)
    return driver and plan._replace(driver=driver._replace(is_capturing=0), launches=launches)


def _extra(extra: Extra, encode: EncodeSize) -> NativeExtra:
    if isinstance(extra, TensorSpec):
        shape, strides = list(map(encode, extra.shape)), list(map(encode, extra.strides))
        return NativeExtra(ExtraKind.TENSOR, extra.dtype, shape, strides)
    if not isinstance(extra, Fixed):
        return NativeExtra(ExtraKind.SCALAR_OF, value=extra.value)
    if isinstance(extra.number, Size):
        return NativeExtra(ExtraKind.SIZE, size=encode(extra.number))
    return NativeExtra(ExtraKind.CONSTANT, number=extra.number)


def _hazard(hazard: Hazard) -> NativeHazard:
    written, other, may_coincide = hazard
    return NativeHazard(written.value, other.value, -other.end, written.end, may_coincide)


def _accesses(plan: Plan) -> Iterator[NativeAccess]:
    walks: dict[object, int] = {}
    for x in plan.accesses:
        walk = walks.setdefault(walk_of(x), len(walks))
        yield NativeAccess(x.value, x.begin, x.end, x.is_written, x.member, walk)


def _launch(
    launch: SingleLaunch | ListLaunch | Matmul, encode: EncodeSize
) -> KernelLaunch | MatmulLaunch:
    if isinstance(launch, Matmul):
        return _matmul_launch(launch, encode)
    parameters: list[KernelParameter] = []
    cells: list[KernelParameter] = []
    if isinstance(launch, SingleLaunch):
        types = [operand.type for operand in launch.kernel.variant.operands]
        parameters.extend(_parameters(launch.member, types))
        tail, programs, geometry = b"", launch.member.programs, launch.member.geometry
    else:
        cell_types = ["fp64" if type_ == "fp32" else type_ for type_ in launch.types]
        for member in launch.members:
            cells.extend(_parameters(member, cell_types))
        tail, programs = fixed_part(launch)
        geometry = (len(launch.members),)
    compiled = launch.kernel.compiled
    scratch_pointers = 0, 0  # Triton adds these to every kernel
    return KernelLaunch(
        function=_handle_of(compiled),
        programs=encode(programs),
        threads=compiled.metadata.num_warps * compiled.metadata.target.warp_size,
        shared_bytes=compiled.metadata.shared,
        parameters=parameters,
        constants=[encode(constant) for constant in (*geometry, *scratch_pointers)],
        table_cells=cells,
        table_tail=tail,
        kernel=launch.kernel.name,
    )


def _handle_of(compiled: CompiledKernel) -> int:
    return int(getattr(compiled.run, "native_handle", compiled.function))


def _matmul_launch(matmul: Matmul, encode: EncodeSize) -> MatmulLaunch:
    def strided(view: View) -> StridedView:
        shape, strides = list(map(encode, view.shape)), list(map(encode, view.strides))
        return StridedView(view.value_index, encode(view.start), shape, strides)

    window = matmul.window
    if window is not None:  # `int` ties a plan for many sizes to this number of groups
        window = window._replace(groups=int(window.groups))
    return MatmulLaunch(
        kind=MatmulKind[matmul.op.upper()],
        operands=[strided(operand) for operand in matmul.operands],
        out=strided(matmul.out),
        window=window,
    )


def _parameters(
    member: Member, types: Sequence[str | tuple[str, ...]]
) -> Iterator[KernelParameter]:
    for n, (value, type_) in enumerate(zip(member.operands, types, strict=True)):
        if isinstance(type_, tuple):  # a complex number, as its two parts
            for position, part in enumerate(type_):
                yield KernelParameter(_NUMBER_KINDS[part], value, is_imaginary=position > 0)
        elif type_.startswith("*"):
            shift = member.shifts[n] if n < len(member.shifts) else 0
            yield KernelParameter(ParameterKind.POINTER, value, shift)
        else:
            yield KernelParameter(_NUMBER_KINDS[type_], value)
