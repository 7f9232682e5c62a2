"""Pointwise kernels over many tensors: one launch for all members that share a variant."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton

from ...refusals import require
from ...runtime.device import sizes_of
from ...runtime.loading import load
from ...runtime.plan import Extra, ListLaunch, Member, Plan, Result
from ..codegen.lists import PointwiseList, SummedList
from ..codegen.pointwise import Pointwise
from ..codegen.variant import Variant
from ..ir.body import Body, Fetch
from ..ir.kernel import Compute
from ..ir.operations import Cast, operation
from ..ir.scalar_function import ScalarFunction
from ..ir.tensors import Access, Argument, ByteLayout, Parameter, View
from .builder import KernelCall, PlanBuilder
from .pointwise import copy_calls
from .tiles import tiling


class ListMember(NamedTuple):
    call: KernelCall  # of a pointwise kernel
    device: torch.device
    operands: Sequence[int]  # among the call's values
    shifts: Sequence[int] = ()  # bytes to add to the addresses of its first operands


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
    shared: dict[int, int] = {}  # members share calls, and hashing a variant is slow
    groups: dict[int, list[int]] = {}
    for n, (call, device, *_) in enumerate(members):
        if id(call) not in shared:
            shared[id(call)] = numbers.setdefault((call.variant, device), len(numbers))
        groups.setdefault(shared[id(call)], []).append(n)
    launches = tuple(_launch(members, group) for group in groups.values())
    accesses = _accesses(members, count) if _writes(members, count) else ()
    return Plan(name, count, extras, written, launches, result, (), accesses, is_loop)


def _launch(members: Sequence[ListMember], turns: Sequence[int]) -> ListLaunch:
    first, device, *_ = members[turns[0]]
    assert isinstance(first.code, Pointwise)
    parameters, tiles = first.variant.operands, _tiles(first)
    kind = PointwiseList if first.code.body.puts else SummedList
    code = kind(first.code, parameters, len(first.grid.geometry), first.grid.index_bits, tiles)
    variant = Variant(code, (Parameter("*i64", 8),), ("i32",), first.grid.warps)
    own = []
    for turn in turns:
        call, _, operands, shifts = members[turn]
        own.append(
            Member(tuple(operands), call.grid.programs, call.grid.geometry, tuple(shifts), turn)
        )
    kernel = load(variant, device, sum(triton.cdiv(member.programs, tiles) for member in own))
    return ListLaunch(kernel, tuple(own), tuple(str(x.type) for x in parameters), tiles)


def _tiles(call: KernelCall) -> int:
    moving = sum(any(view.strides) for view in call.views.values())
    least = max(tiling.RULES.list_accesses, len(call.operands))  # each is a cell to read
    return int(triton.cdiv(least, max(moving, 1)))


def _writes(members: Sequence[ListMember], count: int) -> bool:
    return any(member.operands[0] < count for member in members)


def _accesses(members: Sequence[ListMember], count: int) -> tuple[Access, ...]:
    return tuple(
        Access(
            operands[place], *_extent(view, shifts[place] if shifts else 0), place < call.outputs, n
        )
        for n, (call, _, operands, shifts) in enumerate(members)
        for place, view in call.views.items()
        if operands[place] < count
    )


@functools.lru_cache(maxsize=4096)
def _extent(view: View, shift: int) -> tuple[ByteLayout, int, int]:
    """Lists that differ in a few members share most of these."""
    return view.access(-1, False, shift)[1:4]


def plan_copies(builder: PlanBuilder, pairs: Sequence[tuple[View, View]], result: View) -> Plan:
    """Copy each (target, source)."""
    builder.is_list = True
    calls: dict[tuple[View, View], list[KernelCall]] = {}
    members = []
    for target, source in pairs:
        shifts = [view.start * view.dtype.itemsize for view in (target, source)]
        key = _rebased(target, 0, shifts[0]), _rebased(source, 1, shifts[1])
        if key not in calls:
            calls[key] = copy_calls(builder, *key)
        operands = target.value_index, source.value_index
        members += [ListMember(call, builder.device, operands, shifts) for call in calls[key]]
    parts = len(builder.values), tuple(builder.extras), builder.written, members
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

    @functools.cache  # layers are alike
    def call_for(view: View) -> KernelCall:
        space = tiling.arrange(view.shape, [view.stream()])
        tiles, grid = tiling.lay_out(space, sizes_of(builder.device).warp)
        term = Compute(operation(function, [Cast.to(wide)], wide), (0,))
        code = Pointwise(Body((Fetch(Argument.of(view, 1, 0)), term), ()), tiles, is_one_op=True)
        return KernelCall(code, grid, (pointer, view.operand(tiles.walks[0])), {1: view})

    for view in views:
        call, shifts = call_for(replace(view, value_index=0)), (count * wide.itemsize,)
        members.append(ListMember(call, builder.device, (sums, view.value_index), shifts))
        count += triton.cdiv(call.grid.programs, _tiles(call))
    builder.allocate(wide, (count,), (1,))
    return list_plan(builder.name, sums, tuple(builder.extras), (), members, sums, is_loop=False)


def _rebased(view: View, value_index: int, shift: int) -> View:
    """The same elements from a shifted pointer, so that equal members share a call."""
    alignment = math.gcd(view.alignment, shift)
    return replace(view, value_index=value_index, start=0, alignment=alignment).coarse()
