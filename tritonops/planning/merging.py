"""A few works of one scalar function as one launch, with no table to upload."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..kernels.pointwise import pointwise_parts
from ..layout.tiling import Grid, Tiling
from .builder import Work
from .pointwise import Job

FEW = 4  # in one kernel, whose code has a copy for each


@dataclass(frozen=True)
class Part:
    job: Job
    tiling: Tiling
    first_operand: int  # its range of the kernel's operands, and then of its geometry
    end_operand: int
    first_slot: int
    end_slot: int


@dataclass(frozen=True)
class Parts:
    each: tuple[Part, ...]


def merged(works: Sequence[Work]) -> list[Work]:
    """They must not depend on one another."""
    found = []
    for bits in (32, 64):
        alike = [work for work in works if work.grid.index_bits == bits]
        found += [_merged(alike[first : first + FEW]) for first in range(0, len(alike), FEW)]
    return found


def _merged(works: Sequence[Work]) -> Work:
    if len(works) == 1:
        return works[0]
    # The geometry begins with each part's first program, and then their total.
    geometry = [*itertools.accumulate((work.grid.programs for work in works), initial=0)]
    programs, parts = geometry[-1], []
    operands = [operand for work in works for operand in work.operands]
    firsts = itertools.accumulate((len(work.operands) for work in works), initial=0)
    for work, own in zip(works, itertools.pairwise(firsts), strict=True):
        slots = len(geometry), len(geometry) + len(work.grid.geometry)
        parts.append(Part(work.constants[1], work.constants[2], *own, *slots))
        geometry += work.grid.geometry
    grid = Grid((*geometry,), works[0].grid.index_bits, programs, max(w.grid.warps for w in works))
    return Work(pointwise_parts, (works[0].constants[0], Parts((*parts,))), grid, operands)
