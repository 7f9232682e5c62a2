"""Carry a plan out, from Python. csrc/ does so for the calls that need no close look."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..compiler.ir.kernel import Matmul
from ..compiler.ir.tensors import TensorSpec, View
from .overlap import need_turns, overlap_error, share_memory
from .plan import Extra, Fixed, Launch, ListLaunch, Plan, Result, Values
from .scalars import as_scalar
from .tables import TableLauncher


class Replay:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.has_run = plan, False
        self.may_be_native = True  # until the fast path is found unable to replay it
        self.tables = [TableLauncher(each) for each in plan.launches if type(each) is ListLaunch]
        self.tabled = {index for table in self.tables for index in table.indices}
        self.checked: tuple[list[int], bool] = [], False  # the last addresses; if they need turns

    def __call__(self, values: Values) -> Any:
        plan, made = self.plan, list(values)
        if plan.written or plan.hazards:
            self._check_writes(values)
        for extra in plan.extras:
            if type(extra) is TensorSpec:
                dtype, device, shape, strides, _ = extra
                made.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            else:
                made.append(_scalar(extra, made))
        if self.tables:
            self._launch_lists(made)
        for launch in plan.launches:
            if type(launch) is Launch:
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

    def _launch_lists(self, made: Sequence[Any]) -> None:
        cells = list(made)
        for n in self.tabled:  # the members that are left to PyTorch may have no address
            cells[n] = made[n].data_ptr() if isinstance(made[n], torch.Tensor) else made[n]
        addresses, (known, needs_turns) = [cells[a.value] for a in self.plan.accesses], self.checked
        if addresses != known:
            self.checked = addresses, (needs_turns := need_turns(self.plan, addresses))
        for launch in self._in_turn if needs_turns else self.tables:
            launch(cells)

    @functools.cached_property
    def _in_turn(self) -> list[TableLauncher]:
        lists = (launch for launch in self.plan.launches if isinstance(launch, ListLaunch))
        alone = [
            launch._replace(members=(member,)) for launch in lists for member in launch.members
        ]
        return list(map(TableLauncher, sorted(alone, key=lambda launch: launch.members[0].turn)))


def _scalar(extra: Extra, values: Sequence[object]) -> object:
    assert not isinstance(extra, TensorSpec)
    if isinstance(extra, Fixed):
        return extra.number
    value = values[extra.value]
    number = value.item() if isinstance(value, torch.Tensor) else as_scalar(value)
    return (number.real, number.imag) if extra.as_parts else number


@torch.no_grad()
def _multiply(matmul: Matmul, values: Values | list[object]) -> None:
    def tensor(view: View) -> torch.Tensor:
        base = values[view.value_index]
        assert isinstance(base, torch.Tensor)
        return base.as_strided(view.shape, view.strides, base.storage_offset() + view.start)

    operands, out = [*map(tensor, matmul.operands)], tensor(matmul.out)
    if not matmul.window:
        getattr(torch, matmul.op)(*operands, out=out)
        return
    if matmul.op == "convolution":
        x, weight, *bias = operands
        made = torch.convolution(x, weight, bias[0] if bias else None, *matmul.window)
    else:
        (grad, other), is_input = operands, matmul.op == "convolution_input"
        pair, needs = (out, other) if is_input else (other, out), (is_input, not is_input, False)
        made = torch.ops.aten.convolution_backward(grad, *pair, None, *matmul.window, needs)
        made = made[not is_input]
    # As on the fast path, the plan's tensor takes the new memory if it can.
    base, storage = values[matmul.out.value_index], made.untyped_storage()
    assert isinstance(base, torch.Tensor)
    is_whole = storage.nbytes() == base.untyped_storage().nbytes() == out.nbytes
    pairs = zip(out.shape, out.stride(), made.stride(), strict=True)
    if is_whole and all(size == 1 or a == b for size, a, b in pairs):
        base.set_(storage, 0, base.shape, base.stride())
    else:
        out.copy_(made)


def _arranged(result: Result, values: Sequence[Any]) -> Any:
    if isinstance(result, int):
        return values[result]
    return None if result is None else type(result)([_arranged(n, values) for n in result])
