"""One call while it is being planned: its checks, and the plan that it builds up."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ...refusals import NeedsDispatcher, NeedsTracing, OffDevice, Unsupported
from ...runtime.device import runs_on
from ...runtime.loading import compile_ahead, load
from ...runtime.overlap import OverlapError
from ...runtime.plan import Extra, Fixed, Hazard, Member, Plan, ScalarOf, SingleLaunch, Values
from ...runtime.scalars import as_scalar
from ...runtime.torch_state import has_memory, in_forward_mode, requires_grad
from ...sizes import Size
from ...strides import has_self_overlap
from ..codegen.variant import Code, Variant
from ..ir.formats import FORMATS, SCALAR_DTYPES, Format
from ..ir.kernel import Matmul
from ..ir.promotion import require_castable
from ..ir.tensors import Parameter, Scalar, TensorSpec, View, type_name
from ..ir.tiles import Grid

CPU = torch.device("cpu")
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class KernelCall(NamedTuple):
    """One launch."""

    code: Code
    grid: Grid
    operands: Sequence[tuple[int, Parameter]]  # each one's index among the call's values
    views: Mapping[int, View] = {}  # of a pointwise kernel's operands that are tensors
    outputs: int = 1

    @property
    def variant(self) -> Variant:
        geometry = (f"i{self.grid.index_bits}",) * len(self.grid.geometry)
        parameters = tuple(parameter for _, parameter in self.operands)
        return Variant(self.code, parameters, geometry, self.grid.warps)


def _devices(values: Iterable[object]) -> list[torch.device]:
    """As in PyTorch, 0-dim CPU tensors go with any device."""
    tensors = [value for value in values if isinstance(value, torch.Tensor | TensorSpec)]
    used = [tensor.device for tensor in tensors if tensor.shape or tensor.device.type != "cpu"]
    devices = used[:1] or [CPU]
    for device in used:
        if device not in devices:
            devices.append(device)
    return devices


def common_device(name: str, values: Iterable[object]) -> torch.device:
    devices = _devices(values)
    if len(devices) > 1:
        listed = " and ".join(map(str, devices))
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, got {listed}")
    return devices[0]


def _require_memory(tensor: torch.Tensor) -> None:
    if type(tensor) not in PLAIN_TENSORS:
        raise NeedsTracing(f"tensor subclass {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported(f"{'nested' if tensor.is_nested else tensor.layout} tensor")
    if not tensor.is_meta and not has_memory(tensor):
        raise NeedsTracing("tensor without memory")
    if tensor.dtype not in FORMATS:
        raise Unsupported(f"{tensor.dtype} tensor")


class PlanBuilder:
    """`is_direct` is false below PyTorch's dispatcher, which has seen to gradients and versions."""

    is_list = False  # its kernel calls become members of a list

    def __init__(self, name: str, values: Values, is_direct: bool) -> None:
        self.name, self.values, self.is_direct = name, values, is_direct
        self.is_repeatable = True
        self.extras: list[Extra] = []
        self._written: dict[int, None] = {}
        self._hazards: list[Hazard] = []
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        for tensor in tensors:
            _require_memory(tensor)
        self.device, *others = _devices(values)
        if others:
            raise Unsupported("tensors on several devices")
        if tensors and not runs_on(self.device):
            raise OffDevice(f"{self.device.type} tensor")
        if is_direct and (requires_grad(tensors) or in_forward_mode()):
            raise NeedsDispatcher("gradient")

    @functools.cached_property
    def specs(self) -> Values:
        """Its values, with a spec for each tensor."""
        return tuple(TensorSpec.of(x) if isinstance(x, torch.Tensor) else x for x in self.values)

    @functools.cached_property
    def guarded_specs(self) -> Values:
        """The same, to ask questions of. A plan for many sizes takes each answer as a guard."""
        return self.specs

    def pin(self, index: int) -> None:
        """The plan holds only for this scalar's present value."""

    def operand(self, index: int, label: str) -> View | Scalar:
        value = self.values[index]
        if isinstance(value, TensorSpec):  # which gives a layout, and is not read
            spec = self.guarded_specs[index]
            return View(index, spec.dtype, spec.shape, spec.strides)
        if not isinstance(value, torch.Tensor):
            return self._number(index, value, label)
        if value.device != self.device:
            return Scalar(self.add(ScalarOf(index)), value.dtype, True)
        return self.tensor(index, label)

    def tensor(self, index: int, label: str) -> View:
        value = self.values[index]
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{self.name}: {label} must be a tensor, got {type(value).__name__}")
        if value.device != self.device:
            raise Unsupported("tensors on several devices")
        return View.of(index, value)

    def _number(self, index: int, value: object, label: str) -> Scalar:
        if (number := as_scalar(value)) is None:
            got = type(value).__name__
            raise TypeError(f"{self.name}: {label} must be a tensor or a number, got {got}")
        if isinstance(number, int) and not -(2**63) <= number < 2**63:
            raise Unsupported("integer beyond int64")
        if number is not value:
            return Scalar(self.add(ScalarOf(index)), SCALAR_DTYPES[type(number)])
        return Scalar(index, SCALAR_DTYPES[type(number)])

    def constant(self, number: complex) -> Scalar:
        """A number that is the same in every call of this plan."""
        kind = int if isinstance(number, Size) else type(number)
        return Scalar(self.add(Fixed(number)), SCALAR_DTYPES[kind])

    def add(self, extra: Extra) -> int:
        """Have each call make one more value, and give its index."""
        self.extras.append(extra)
        return len(self.values) + len(self.extras) - 1

    def scalar(self, number: Scalar, format: Format) -> tuple[int, Parameter]:
        """A number as a kernel operand. Its type depends on `format`, so 1 and 0.5 share code."""
        index = number.value_index
        is_float = number.dtype.is_floating_point or number.dtype.is_complex
        wide = "fp64" if is_float else "i64"
        type_ = type_name(format.compute) if format.compute.is_floating() else wide
        if format.parts == 1 and not number.dtype.is_complex:
            return index, Parameter(type_)
        parts = self.add(ScalarOf(index, as_parts=True))
        return parts, Parameter((type_, type_))

    def allocate(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> View:
        if dtype not in FORMATS:
            raise Unsupported(f"{dtype} result")
        shape, strides = tuple(shape), tuple(strides)
        return View(self.add(TensorSpec(dtype, self.device, shape, strides)), dtype, shape, strides)

    def results(self, inputs: int, layouts: Sequence[View]) -> list[View]:
        """New tensors like these views, or the `out=` tensors that follow the call's `inputs`."""
        if len(self.values) == inputs:
            return [self.allocate(view.dtype, view.shape, view.strides) for view in layouts]
        for n, view in enumerate(layouts, inputs):
            require_castable(self.name, view.dtype, self.tensor(n, "out").dtype)
        return [self.out(n, view.shape, view.strides) for n, view in enumerate(layouts, inputs)]

    def destination(self, index: int, label: str) -> View:
        """One of the caller's tensors, to be written."""
        view = self.tensor(index, label)
        if has_self_overlap(view.shape, view.strides):
            raise OverlapError(
                f"{self.name}: unsupported operation: more than one element of {label} (shape "
                f"{view.shape}, strides {view.strides}) refers to a single memory location. "
                "Clone it first"
            )
        self._written[index] = None
        return view

    def out(self, index: int, shape: tuple[int, ...], strides: Sequence[int]) -> View:
        """An `out=` tensor of the result's shape. An empty one is resized, as in PyTorch."""
        own = self.tensor(index, "out").shape
        if own != shape:
            tensor = self.values[index]
            if tensor.numel() or sum(value is tensor for value in self.values) > 1:
                raise RuntimeError(f"{self.name}: out has shape {own}, but needs {shape}")
            tensor.resize_(shape).as_strided_(shape, strides)
            self.is_repeatable = False
        return self.destination(index, "out")

    def keep_apart(self, written: View, other: View, may_coincide: bool = False) -> None:
        """Refuse calls in which the two overlap. Given `may_coincide`, they may be the same."""
        if max(written.value_index, other.value_index) >= len(self.values):
            return
        may_coincide = may_coincide and written.walks_like(other)
        if written.value_index != other.value_index or not may_coincide:
            accesses = (
                written.access(written.value_index, True),
                other.access(other.value_index, False),
            )
            self._hazards.append(Hazard(*accesses, may_coincide))

    @property
    def written(self) -> tuple[int, ...]:
        """The caller's tensors whose versions we have to advance."""
        return tuple(self._written) if self.is_direct else ()

    @property
    def overwrites(self) -> bool:
        return bool(self._written)

    def plan(self, calls: Sequence[KernelCall | Matmul], *results: View) -> Plan:
        """It returns a lone result as it is, and several as a tuple."""
        self.compile_ahead(calls[1:])  # while this thread compiles the first
        launches = [call if isinstance(call, Matmul) else self._launch(call) for call in calls]
        indices = tuple(view.value_index for view in results)
        result = indices[0] if len(indices) == 1 else indices
        parts = tuple(self.extras), self.written, tuple(launches), result, tuple(self._hazards)
        return Plan(self.name, len(self.values), *parts)

    def compile_ahead(self, calls: Sequence[KernelCall | Matmul]) -> None:
        for call in calls:
            if isinstance(call, KernelCall):
                compile_ahead(call.variant, self.device, call.grid.programs)

    def _launch(self, call: KernelCall) -> SingleLaunch:
        operands = tuple(index for index, _ in call.operands)
        member = Member(operands, call.grid.programs, call.grid.geometry)
        return SingleLaunch(load(call.variant, self.device, member.programs), member)


class MemberBuilder(PlanBuilder):
    """A call for one member of a list, which is planned but launched with the others."""

    is_list = True

    def tensor(self, index: int, label: str) -> View:
        return super().tensor(index, label).coarse()

    def plan(self, calls: Sequence[KernelCall | Matmul], *results: View) -> Plan:
        self.calls = [
            call for call in calls if isinstance(call, KernelCall)
        ]  # a list has no matmul
        return super().plan([], *results)
