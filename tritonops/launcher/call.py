"""One call while it is being planned: its checks, and the plan that it builds up."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.compiler import Parameter, Variant
from ..runtime.device import runs_on
from ..runtime.launch import bind
from ..strides import has_self_overlap, is_dense
from .context import has_memory, in_forward_mode, requires_grad
from .formats import FORMATS, Format
from .operands import NUMBER_DTYPES, Number, View, as_number, type_name
from .plan import Hazard, OverlapError, Plan, Values
from .tiling import Grid

CPU = torch.device("cpu")
REFUSED = "arguments that PyTorch refuses"
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Unsupported(Exception):
    """No kernel covers this call. The text is the reason."""


class NeedsDispatcher(Unsupported):
    """A kernel may cover this call, but autograd or autocast must see it first."""


class OffDevice(Unsupported):
    """The tensors are not where Triton's driver launches."""


class NeedsTracing(Unsupported):
    """The tensors are stand-ins, or a tracer must see the call."""


def require(condition: object, reason: str = REFUSED) -> None:
    if not condition:
        raise Unsupported(reason)


class Work(NamedTuple):
    """One launch."""

    kernel: Any
    constants: tuple[Any, ...]
    grid: Grid
    operands: Sequence[tuple[int, Parameter]]  # each one's position among the call's values
    views: Mapping[int, View] = {}  # of the generic kernel's operands that are tensors
    outputs: int = 1
    contracts: bool = True

    @property
    def variant(self) -> Variant:
        geometry = (f"i{self.grid.index_bits}",) * len(self.grid.geometry)
        parameters = tuple(parameter for _, parameter in self.operands)
        options = self.grid.warps, self.contracts
        return Variant(self.kernel, parameters, geometry, self.constants, *options)


def _devices(values: Iterable[object]) -> list[torch.device]:
    """As in PyTorch, 0-dim CPU tensors go with any device."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    found = [tensor.device for tensor in tensors if tensor.ndim or tensor.device.type != "cpu"]
    devices = found[:1] or [CPU]
    for device in found:
        if device not in devices:
            devices.append(device)
    return devices


def common_device(name: str, values: Iterable[object]) -> torch.device:
    devices = _devices(values)
    if len(devices) > 1:
        found = " and ".join(map(str, devices))
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, got {found}")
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


class Call:
    """`is_direct` is false below PyTorch's dispatcher, which has seen to gradients and versions."""

    def __init__(self, name: str, values: Values, is_direct: bool) -> None:
        self.name, self.values, self.is_direct = name, values, is_direct
        self.is_repeatable = True
        self.makers: list[Callable[[Values], Any]] = []
        self._written: dict[int, None] = {}
        self._hazards: list[Hazard] = []
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        for tensor in tensors:
            _require_memory(tensor)
        self.device, *others = _devices(tensors)
        if others:
            raise Unsupported("tensors on several devices")
        if tensors and not runs_on(self.device):
            raise OffDevice(f"{self.device.type} tensor")
        if is_direct and (requires_grad(tensors) or in_forward_mode()):
            raise NeedsDispatcher("gradient")

    def operand(self, position: int, label: str) -> View | Number:
        value = self.values[position]
        if not isinstance(value, torch.Tensor):
            return self._number(position, value, label)
        if value.device != self.device:
            return Number(self.make(lambda values: values[position].item()), value.dtype, True)
        return self.tensor(position, label)

    def tensor(self, position: int, label: str) -> View:
        value = self.values[position]
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{self.name}: {label} must be a tensor, got {type(value).__name__}")
        if value.device != self.device:
            raise Unsupported("tensors on several devices")
        return View.of(position, value)

    def _number(self, position: int, value: object, label: str) -> Number:
        if (number := as_number(value)) is None:
            got = type(value).__name__
            raise TypeError(f"{self.name}: {label} must be a tensor or a number, got {got}")
        if isinstance(number, int) and not -(2**63) <= number < 2**63:
            raise Unsupported("integer beyond int64")
        if number is not value:
            return Number(self.make(lambda v: as_number(v[position])), NUMBER_DTYPES[type(number)])
        return Number(position, NUMBER_DTYPES[type(number)])

    def constant(self, number: complex) -> Number:
        """A number that is the same in every call of this plan."""
        return Number(self.make(lambda _: number), NUMBER_DTYPES[type(number)])

    def make(self, maker: Callable[[Values], Any]) -> int:
        """Have each call work out one more value, and give its position."""
        self.makers.append(maker)
        return len(self.values) + len(self.makers) - 1

    def scalar(self, number: Number, format: Format) -> tuple[int, Parameter]:
        """A number as a kernel operand. Its type depends on `format`, so 1 and 0.5 share code."""
        position = number.position
        is_float = number.dtype.is_floating_point or number.dtype.is_complex
        wide = "fp64" if is_float else "i64"
        type_ = type_name(format.compute) if format.compute.is_floating() else wide
        if format.parts == 1 and not number.dtype.is_complex:
            return position, Parameter(type_)
        parts = self.make(lambda values: (values[position].real, values[position].imag))
        return parts, Parameter((type_, type_))

    def allocate(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> View:
        if dtype not in FORMATS:
            raise Unsupported(f"{dtype} result")
        empty, device, shape, strides = torch.empty_strided, self.device, (*shape,), (*strides,)
        position = self.make(lambda _: empty(shape, strides, dtype=dtype, device=device))
        for n, value in enumerate(self.values[:4]):
            facts = isinstance(value, torch.Tensor) and (value.dtype, value.shape, value.stride())
            is_alike = facts == (dtype, shape, strides) and value.device == device
            if is_alike and value.numel() and is_dense(shape, strides):
                self.makers[-1] = _empty_like(n)  # which has less to parse
                break
        return View(position, dtype, shape, strides)

    def destination(self, position: int, label: str) -> View:
        """One of the caller's tensors, to be written."""
        view = self.tensor(position, label)
        if has_self_overlap(view.shape, view.strides):
            raise OverlapError(
                f"{self.name}: unsupported operation: more than one element of {label} (shape "
                f"{view.shape}, strides {view.strides}) refers to a single memory location. "
                "Clone it first"
            )
        self._written[position] = None
        return view

    def out(self, position: int, shape: tuple[int, ...], strides: Sequence[int]) -> View:
        """An `out=` tensor of the result's shape. An empty one is resized, as in PyTorch."""
        found = self.tensor(position, "out").shape
        if found != shape:
            tensor = self.values[position]
            if tensor.numel() or sum(value is tensor for value in self.values) > 1:
                raise RuntimeError(f"{self.name}: out has shape {found}, but needs {shape}")
            tensor.resize_(shape).as_strided_(shape, strides)
            self.is_repeatable = False
        return self.destination(position, "out")

    def keep_apart(self, written: View, other: View, may_coincide: bool = False) -> None:
        """Refuse calls in which the two overlap. Given `may_coincide`, they may be the same."""
        if max(written.position, other.position) >= len(self.values):
            return
        may_coincide = may_coincide and written.walks_like(other)
        if written.position != other.position or not may_coincide:
            bounds = (-other.end, written.end, may_coincide, (written, other))
            self._hazards.append(Hazard(written.position, other.position, *bounds))

    @property
    def written(self) -> list[int]:
        """The caller's tensors whose versions we have to advance."""
        return list(self._written) if self.is_direct else []

    def plan(self, works: Sequence[Work], *results: View) -> Plan:
        launches = []
        for work in works:
            launch = bind(work.variant, self.device, work.grid.programs, work.grid.geometry)
            launches.append((launch, pick([position for position, _ in work.operands])))
        positions = [view.position for view in results]
        result = operator.itemgetter(*positions) if positions else lambda _: None
        return Plan(self.name, self.makers, self.written, self._hazards, launches, result)


class MemberCall(Call):
    """A call for one member of a list, which is planned but launched with the others."""

    def tensor(self, position: int, label: str) -> View:
        return super().tensor(position, label).coarse()

    def plan(self, works: Sequence[Work], *results: View) -> Plan:
        self.works, self.finished = works, super().plan([], *results)
        return self.finished


def _empty_like(position: int) -> Callable[[Values], torch.Tensor]:
    empty_like = torch.empty_like
    return lambda values: empty_like(values[position])


def pick(positions: Sequence[int]) -> Callable[[Values], Values]:
    """Like `itemgetter`, but a single item comes in a tuple too."""
    first = positions[0]
    return operator.itemgetter(*positions if len(positions) > 1 else [slice(first, first + 1)])
