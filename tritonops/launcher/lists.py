"""The generic kernel over many tensors: one launch for all members that share a variant.

Its int64 table holds each member's operands, then each member's first program, tile count and
geometry, and last, as int32, each program's member. Only the operands change between calls.
"""

import functools
import itertools
import math
import operator
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.autograd.graph import increment_version

from ..runtime.compiler import Parameter, Variant
from ..runtime.launch import bind
from ..runtime.tables import TableCache
from . import tiling
from .aliasing import Access, Accesses
from .call import Call, Work, pick
from .context import unobserved
from .kernel import pointwise_list
from .operands import View
from .plan import Values, require_writable
from .pointwise import copy_work

_data_ptr = torch.Tensor.data_ptr


class Member(NamedTuple):
    work: Work  # of the generic kernel
    device: torch.device
    positions: Sequence[int]  # of its operands among the call's values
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


class Group:
    """One launch."""

    def __init__(self, members: Sequence[Member]) -> None:
        work, device = members[0].work, members[0].device
        cells = tuple(Cell.of(parameter) for _, parameter in work.operands)
        tiles = triton.cdiv(tiling.RULES.list_accesses, len(work.views))
        index = tl.int64 if work.grid.index_bits == 64 else tl.int32
        rows = Rows(cells, len(work.grid.geometry), index, tiles)
        facts, owners = array("q"), array("i")
        for n, member in enumerate(members):
            grid = member.work.grid
            facts.extend((len(owners), grid.programs, *grid.geometry))
            owners.extend(array("i", [n]) * triton.cdiv(grid.programs, tiles))
        constants, table = (*work.constants, rows), Parameter("*i64", 8)
        options = work.grid.warps, work.contracts
        variant = Variant(pointwise_list, (table,), ("i32",), constants, *options)
        self.launch = bind(variant, device, len(owners), (len(members),))
        padding = bytes(len(owners) % 2 * 4)
        self.tables = TableCache(device, facts.tobytes() + owners.tobytes() + padding)
        codes = "".join("d" if c.dtype.is_floating() and not c.alignment else "q" for c in cells)
        self.pack = struct.Struct(codes * len(members)).pack
        self.pick = pick([position for member in members for position in member.positions])
        self.shifts = [
            (n * len(cells) + operand, shift)
            for n, member in enumerate(members)
            for operand, shift in enumerate(member.shifts)
            if shift
        ]

    def __call__(self, cells: Sequence[Any]) -> None:
        """`cells` are the call's values, with addresses in place of tensors."""
        operands = list(self.pick(cells))  # type: ignore[arg-type]
        for place, shift in self.shifts:
            operands[place] += shift
        with unobserved():
            table = self.tables.get(self.pack(*operands))
        self.launch((table,))


def _groups(members: Sequence[Member]) -> list[Group]:
    variants: dict[int, int] = {}  # members share works, and hashing a variant is slow
    numbers: dict[tuple[Variant, torch.device], int] = {}
    groups: dict[int, list[Member]] = {}
    for member in members:
        if id(member.work) not in variants:
            key = member.work.variant, member.device
            variants[id(member.work)] = numbers.setdefault(key, len(numbers))
        groups.setdefault(variants[id(member.work)], []).append(member)
    return [Group(group) for group in groups.values()]


@dataclass
class ListPlan:
    """Like `Plan`. Members that write the same memory run in turn, as a loop would run them.

    So do members that read what another writes if `is_loop`. If not, they are refused.
    """

    name: str
    count: int  # of the call's own values
    members: Sequence[Member]
    makers: Sequence[Callable[[Values], Sequence[Any]]]  # each appends some values
    written: Sequence[int]
    result: Callable[[Sequence[Any]], Any]
    is_loop: bool

    def __post_init__(self) -> None:
        self.groups = _groups(self.members)
        self.pointers = sorted({m.positions[n] for m in self.members for n in m.work.views})
        self.accesses = Accesses(self.name, [*self._accesses()], self.is_loop)

    def _accesses(self) -> Iterator[Access]:
        for n, (work, _, positions, shifts) in enumerate(self.members):
            for operand, view in work.views.items():
                if positions[operand] < self.count:
                    shift = shifts[operand] if shifts else 0
                    yield Access(n, positions[operand], shift, operand < work.outputs, view)

    @functools.cached_property
    def one_by_one(self) -> list[Group]:
        return [Group([member]) for member in self.members]

    def __call__(self, values: Values) -> Any:
        written = [values[position] for position in self.written]
        require_writable(self.name, written)
        made = [*values, *itertools.chain.from_iterable(make(values) for make in self.makers)]
        cells = made.copy()
        for position in self.pointers:
            cells[position] = _data_ptr(made[position])
        for group in self.one_by_one if self.accesses.need_turns(cells) else self.groups:
            group(cells)
        increment_version(written)
        return self.result(made)


def plan_copies(call: Call, pairs: Sequence[tuple[View, View]], result: View) -> ListPlan:
    """Copy each (target, source)."""
    works: dict[tuple[View, View], list[Work]] = {}
    members = []
    for target, source in pairs:
        shifts = [view.start * view.dtype.itemsize for view in (target, source)]
        key = _rebased(target, 0, shifts[0]), _rebased(source, 1, shifts[1])
        if key not in works:
            works[key] = copy_work(call, *key)
        positions = target.position, source.position
        members += [Member(work, call.device, positions, shifts) for work in works[key]]
    makers = [lambda values, make=make: [make(values)] for make in call.makers]
    pick_result = operator.itemgetter(result.position)
    return ListPlan(call.name, len(call.values), members, makers, call.written, pick_result, False)


def _rebased(view: View, position: int, shift: int) -> View:
    """The same elements from a shifted pointer, so that equal members share a work."""
    alignment = math.gcd(view.alignment, shift)
    return replace(view, position=position, start=0, alignment=alignment).coarse()
