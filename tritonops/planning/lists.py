"""The generic kernel over many tensors: one launch for all members that share a variant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..kernels.pointwise import pointwise, pointwise_list, summed_list
from ..layout import tiling
from ..runtime.compiler import Parameter, Variant
from ..runtime.device import warp_size
from ..runtime.loading import load
from ..runtime.plan import Access, Extra, ListLaunch, Member, Plan, Result
from .builder import PlanBuilder, Work
from .formats import format_of
from .operands import Spec, View
from .pointwise import copy_work
from .refusals import require
from .scalar_function import ScalarFunction


class ListMember(NamedTuple):
    work: Work  # of the generic kernel
    device: torch.device
    operands: Sequence[int]  # among the call's values
    shifts: Sequence[int] = ()  # bytes to add to the addresses of its first operands


@dataclass(frozen=True)
class Cell:
    """An operand in the table."""

    dtype: tl.dtype  # of a number, or of what a pointer points to
    alignment: int  # of a pointer, and 0 for a number

    @classmethod
    def of(cls, parameter: Parameter) -> "Cell":
        return cls(tl.str_to_ty(str(parameter.type).lstrip("*"), None), parameter.alignment)


@dataclass(frozen=True)
class Rows:
    operands: tuple[Cell, ...]
    geometry: int
    index: tl.dtype
    tiles: int  # for each program


def list_plan(
    name: str,
    count: int,
    extras: tuple[Extra, ...],
    written: tuple[int, ...],
    members: Sequence[ListMember],
    result: Result,
    is_loop: bool,
) -> Plan:
    """Members that write the same memory run in turn, as a loop would run them.

    So do members that read what another writes if `is_loop`. If not, they are refused.
    """
    numbers: dict[tuple[Variant, torch.device], int] = {}
    shared: dict[int, int] = {}  # members share works, and hashing a variant is slow
    groups: dict[int, list[int]] = {}
    for n, (work, device, *_) in enumerate(members):
        if id(work) not in shared:
            shared[id(work)] = numbers.setdefault((work.variant, device), len(numbers))
        groups.setdefault(shared[id(work)], []).append(n)
    launches = tuple(_launch(members, group) for group in groups.values())
    accesses = _accesses(members, count) if _writes(members, count) else ()
    return Plan(name, count, extras, written, launches, result, (), accesses, is_loop)


def _launch(members: Sequence[ListMember], turns: Sequence[int]) -> ListLaunch:
    work, device, *_ = members[turns[0]]
    parameters = [parameter for _, parameter in work.operands]
    tiles = _tiles(work)
    index = tl.int64 if work.grid.index_bits == 64 else tl.int32
    rows = Rows((*map(Cell.of, parameters),), len(work.grid.geometry), index, tiles)
    variant = replace(
        work.variant,
        kernel=pointwise_list if work.kernel is pointwise else work.kernel,
        operands=(Parameter("*i64", 8),),
        geometry=("i32",),
        constants=(*work.constants, rows),
    )
    own = [
        Member((*operands,), work.grid.programs, work.grid.geometry, (*shifts,), turn)
        for turn in turns
        for work, _, operands, shifts in [members[turn]]
    ]
    kernel = load(variant, device, sum(triton.cdiv(member.programs, tiles) for member in own))
    return ListLaunch(kernel, tuple(own), tuple(str(p.type) for p in parameters), tiles)


def _tiles(work: Work) -> int:
    moving = sum(any(view.strides) for view in work.views.values())
    least = max(tiling.RULES.list_accesses, len(work.operands))  # each is a cell to read
    return int(triton.cdiv(least, max(moving, 1)))


def _writes(members: Sequence[ListMember], count: int) -> bool:
    return any(member.operands[0] < count for member in members)


def _accesses(members: Sequence[ListMember], count: int) -> tuple[Access, ...]:
    return tuple(
        view.access(operands[place], place < work.outputs, shifts[place] if shifts else 0, n)
        for n, (work, _, operands, shifts) in enumerate(members)
        for place, view in work.views.items()
        if operands[place] < count
    )


def plan_copies(builder: PlanBuilder, pairs: Sequence[tuple[View, View]], result: View) -> Plan:
    """Copy each (target, source)."""
    builder.is_list = True
    works: dict[tuple[View, View], list[Work]] = {}
    members = []
    for target, source in pairs:
        shifts = [view.start * view.dtype.itemsize for view in (target, source)]
        key = _rebased(target, 0, shifts[0]), _rebased(source, 1, shifts[1])
        if key not in works:
            works[key] = copy_work(builder, *key)
        operands = target.value_index, source.value_index
        members += [ListMember(work, builder.device, operands, shifts) for work in works[key]]
    parts = len(builder.values), (*builder.extras,), builder.written, members
    return list_plan(builder.name, *parts, result.value_index, is_loop=False)


def plan_partial_sums(
    builder: PlanBuilder, function: ScalarFunction, views: Sequence[View]
) -> Plan:
    """A vector whose sum is that of the function over all the views' elements."""
    require(all(view.dtype.is_floating_point for view in views), "a tensor that is not of floats")
    views = [view.coarse() for view in views if math.prod(view.shape)]
    wide = torch.float64 if any(x.dtype == torch.float64 for x in views) else torch.float32
    members, count, sums = [], 0, len(builder.values)
    pointer = View(sums, wide, (), (), alignment=wide.itemsize).pointer(1)
    for view in views:
        space = tiling.arrange(view.shape, [view.stream()])
        tiles, grid = tiling.lay_out(space, warp_size(builder.device))
        spec = replace(Spec.of(view, 1, 0), arrives_as=format_of(wide))
        operands = pointer, view.operand(tiles.walks[0])
        work = Work(summed_list, (function.jitted, spec, tiles), grid, operands, {1: view})
        shifts = (count * wide.itemsize,)
        members.append(ListMember(work, builder.device, (sums, view.value_index), shifts))
        count += triton.cdiv(grid.programs, _tiles(work))
    builder.allocate(wide, (count,), (1,))
    return list_plan(builder.name, sums, (*builder.extras,), (), members, sums, is_loop=False)


def _rebased(view: View, value_index: int, shift: int) -> View:
    """The same elements from a shifted pointer, so that equal members share a work."""
    alignment = math.gcd(view.alignment, shift)
    return replace(view, value_index=value_index, start=0, alignment=alignment).coarse()
