"""Carry a plan out, from Python. router.cpp does the same for the calls that need no close look."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .draws import draw
from .numbers import as_number
from .overlap import need_turns, overlap_error, share_memory
from .plan import Allocation, Draw, Extra, Fixed, Keeping, Launch, ListLaunch, Plan, Result, Values
from .tables import TableLauncher


class Replay:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.has_run = plan, False
        self.tables = [TableLauncher(each) for each in plan.launches if type(each) is ListLaunch]
        self.tabled = {index for table in self.tables for index in table.indices}
        self.checked: tuple[Any, bool] = None, False  # the last addresses, and if they need turns

    def __call__(self, values: Values) -> Any:
        plan = self.plan
        written = [values[n] for n in plan.written]
        if any(map(torch.Tensor.is_inference, written)) and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"{plan.name}: an inference tensor cannot be updated in place outside inference "
                "mode: clone it first"
            )
        for a, b, may_coincide in plan.hazards:
            distance = values[b.value].data_ptr() - values[a.value].data_ptr()
            is_near = -b.end < distance < a.end and (distance or not may_coincide)
            if is_near and share_memory(a.elements, b.elements, distance):
                raise overlap_error(plan.name)
        made = [*values]
        for extra in plan.extras:
            made.append(_make(extra, made))
        if self.tables:
            self._launch_lists(made)
        for launch in plan.launches:
            if type(launch) is Launch:
                operands, programs, geometry, _, _ = launch.member
                launch.kernel.launch(programs, (*map(made.__getitem__, operands),), geometry)
        if written:
            increment_version(written)
        self.has_run = True
        result = _arranged(plan.result, made)
        return Keeping(result, _arranged(plan.kept, made)) if plan.kept else result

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
        return [*map(TableLauncher, sorted(alone, key=lambda launch: launch.members[0].turn))]


def _make(extra: Extra, values: Sequence[Any]) -> Any:
    if isinstance(extra, Allocation):
        dtype, shape, strides, device = extra
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if isinstance(extra, Fixed):
        return extra.number
    if isinstance(extra, Draw):
        return draw(*extra)
    value = values[extra.value]
    number = value.item() if isinstance(value, torch.Tensor) else as_number(value)
    return (number.real, number.imag) if extra.as_parts else number


def _arranged(result: Result, values: Sequence[Any]) -> Any:
    if isinstance(result, int):
        return values[result]
    return None if result is None else type(result)([_arranged(n, values) for n in result])
