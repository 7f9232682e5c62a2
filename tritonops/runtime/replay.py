"""Carry out a plan from Python. The fast path in C++ does the same for most warm calls."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..compiler.ir.graph import Window
from ..compiler.ir.kernel import Matmul
from ..compiler.ir.tensors import TensorSpec, View
from .overlap import need_turns, overlap_error, share_memory
from .plan import Extra, Fixed, ListLaunch, Plan, Result, SingleLaunch, Values
from .scalars import as_scalar
from .tables import TableLauncher


class Replay:
    """A plan as a function of a call's values."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.has_run = False
        self.may_be_native = True  # until the fast path is found unable to replay it
        self._lists = _ListLaunches(plan) if ListLaunch in map(type, plan.launches) else None

    def __call__(self, values: Values) -> Any:
        plan = self.plan
        made = list(values)  # and then the extras
        if plan.written or plan.hazards:
            self._check_writes(values)
        for extra in plan.extras:
            if type(extra) is TensorSpec:
                dtype, device, shape, strides, _ = extra
                made.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            else:
                made.append(_scalar(extra, made))
        if self._lists:
            self._lists.launch(made)
        for launch in plan.launches:
            if type(launch) is SingleLaunch:
                kernel, (operands, programs, geometry, _, _) = launch
                kernel.launch(programs, (*map(made.__getitem__, operands), *geometry))
            elif type(launch) is Matmul:
                _multiply(launch, made)
        if plan.written:
            increment_version([values[n] for n in plan.written])
        self.has_run = True
        return made[plan.result] if type(plan.result) is int else _arranged(plan.result, made)

    def _check_writes(self, values: Values) -> None:
        plan = self.plan
        for n in plan.written:
            if values[n].is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError(
                    f"{plan.name}: an inference tensor cannot be updated in place outside "
                    "inference mode: clone it first"
                )
        for a, b, may_coincide in plan.hazards:
            distance = values[b.value].data_ptr() - values[a.value].data_ptr()
            is_near = -b.end < distance < a.end and (distance or not may_coincide)
            if is_near and share_memory(a.elements, b.elements, distance):
                raise overlap_error(plan.name)


class _ListLaunches:
    """A plan's launches over lists. Members that share memory are launched one after another."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._launches = [launch for launch in plan.launches if isinstance(launch, ListLaunch)]
        self._together = [TableLauncher(launch) for launch in self._launches]
        self._operands = {index for launcher in self._together for index in launcher.indices}
        # The last call's addresses, and whether its members had to take turns. Threads share this.
        self._last_check: tuple[list[int], bool] = [], False

    def launch(self, values: Sequence[Any]) -> None:
        cells = list(values)
        for n in self._operands:  # the members that are left to PyTorch may have no address
            if isinstance(values[n], torch.Tensor):
                cells[n] = values[n].data_ptr()
        addresses = [cells[access.value] for access in self._plan.accesses]
        last_addresses, needs_turns = self._last_check
        if addresses != last_addresses:
            needs_turns = need_turns(self._plan, addresses)
            self._last_check = addresses, needs_turns
        for launcher in self._in_turn if needs_turns else self._together:
            launcher(cells)

    @functools.cached_property
    def _in_turn(self) -> list[TableLauncher]:
        alone = [
            launch._replace(members=(member,))
            for launch in self._launches
            for member in launch.members
        ]
        alone.sort(key=lambda launch: launch.members[0].turn)
        return [TableLauncher(launch) for launch in alone]


def _scalar(extra: Extra, values: Sequence[object]) -> object:
    assert not isinstance(extra, TensorSpec)
    if isinstance(extra, Fixed):
        return extra.number
    value = values[extra.value]
    number = value.item() if isinstance(value, torch.Tensor) else as_scalar(value)
    return (number.real, number.imag) if extra.as_parts else number


@torch.no_grad()
def _multiply(matmul: Matmul, values: Sequence[torch.Tensor]) -> None:
    def tensor(view: View) -> torch.Tensor:
        base = values[view.value_index]
        return base.as_strided(view.shape, view.strides, base.storage_offset() + view.start)

    operands = [tensor(view) for view in matmul.operands]
    out = tensor(matmul.out)
    if matmul.window:
        result = _convolve(matmul.op, operands, out, matmul.window)
        _store(result, out, base=values[matmul.out.value_index])
    else:
        getattr(torch, matmul.op)(*operands, out=out)


def _convolve(
    op: str, operands: Sequence[torch.Tensor], out: torch.Tensor, window: Window
) -> torch.Tensor:
    """A convolution or one of its gradients, in new memory: PyTorch takes no `out=` for these."""
    if op == "convolution":
        x, weight, *bias = operands
        return torch.convolution(x, weight, bias[0] if bias else None, *window)
    grad, other = operands
    is_input = op == "convolution_input"
    x, weight = (out, other) if is_input else (other, out)  # only the layout of `out` is read
    needs = is_input, not is_input, False
    gradients: Sequence[torch.Tensor] = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *window, needs
    )
    return gradients[0 if is_input else 1]


def _store(result: torch.Tensor, out: torch.Tensor, base: torch.Tensor) -> None:
    """`out` is a view of the plan's tensor `base`, which takes over the memory if it can."""
    storage = result.untyped_storage()
    is_whole = storage.nbytes() == base.untyped_storage().nbytes() == out.nbytes
    dims = zip(out.shape, out.stride(), result.stride(), strict=True)
    if is_whole and all(size == 1 or a == b for size, a, b in dims):
        base.set_(storage, 0, base.shape, base.stride())
    else:
        out.copy_(result)


def _arranged(result: Result, values: Sequence[object]) -> object:
    """The values that a plan returns, in its tuples and lists."""
    if result is None:
        return None
    if isinstance(result, int):
        return values[result]
    return type(result)([_arranged(item, values) for item in result])  # type: ignore[misc]
