"""A few pointwise kernels as one launch, with no table to upload."""

import itertools
from collections.abc import Sequence

from ..codegen.pointwise import Part, Pointwise, PointwiseParts
from ..ir.tensors import Parameter
from ..ir.tiles import Grid
from .builder import KernelCall

FEW = 4  # in one kernel, whose code has a copy for each


def merged(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """They must not depend on one another."""
    fewer = []
    for bits in (32, 64):
        alike = [call for call in calls if call.grid.index_bits == bits]
        fewer += [_merged(alike[first : first + FEW]) for first in range(0, len(alike), FEW)]
    return fewer


def _merged(calls: Sequence[KernelCall]) -> KernelCall:
    if len(calls) == 1:
        return calls[0]
    geometry = list(itertools.accumulate((call.grid.programs for call in calls), initial=0))
    programs, parts, operands = geometry[-1], [], list[tuple[int, Parameter]]()
    for call in calls:
        assert isinstance(call.code, Pointwise)
        parts.append(Part(call.code, len(operands), len(geometry)))
        operands += call.operands
        geometry += call.grid.geometry
    warps = max(call.grid.warps for call in calls)
    grid = Grid(tuple(geometry), calls[0].grid.index_bits, programs, warps)
    return KernelCall(PointwiseParts(tuple(parts)), grid, operands)
