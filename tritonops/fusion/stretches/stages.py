"""One chunk of a wide stretch, as *stages*: PyTorch's matmuls, and our regions between them.

Operands are numbered as in the region of the whole stretch: its inputs come first.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ...capture.forms import continuing
from ...capture.graph import AtenCall, AtenGraph, Region
from ...compiler.ir.tensors import TensorKind
from ..regions.cache import renumbered
from ..regions.op import RegionOp
from .row_calls import CallRole, MatmulOperands

_COUNT = TensorKind(torch.int64, torch.device("cpu"), is_scalar=True, requires_grad=False)
FIRST_ROW = -1  # as an operand: the number of the chunk's first row, for random ops


class ResultInfo(NamedTuple):
    """What a call of the stretch makes, whatever the chunk."""

    kind: TensorKind
    columns: int


class CallFacts(NamedTuple):
    role: CallRole
    saves: bool  # anything for backward, when PyTorch makes it
    is_random: bool


class MatmulStage(NamedTuple):
    operands: MatmulOperands
    result: int
    is_linear: bool  # its weight has a row for each column of the result

    @property
    def inputs(self) -> list[int]:
        return [x for x in self.operands if x is not None]

    @property
    def results(self) -> list[int]:
        return [self.result]


class RegionStage(NamedTuple):
    op: RegionOp
    inputs: list[int]
    scalars: list[int]  # the positions of those that vary, among the whole region's values
    results: list[int]


Stage = MatmulStage | RegionStage


class Stages(NamedTuple):
    forward: list[Stage]
    # Those whose results backward reads. An MLP's last matmul is not among them.
    recomputed: list[Stage]


def stages_of(whole: Region, facts: Sequence[CallFacts], made: Mapping[int, ResultInfo]) -> Stages:
    """`facts` has an entry for each of the region's calls."""
    calls = _for_a_chunk(whole, facts)
    kinds = dict(enumerate(whole.kinds)) | {x: each.kind for x, each in made.items()}
    kinds[FIRST_ROW] = _COUNT
    stages = list[Stage]()
    for group in _groups(calls):
        first = group[0]
        if calls[first].role is CallRole.MATMUL:
            operands = MatmulOperands.of(first)
            is_linear = first.operation.name == "linear"
            stages.append(MatmulStage(operands, first.results[0], is_linear))
            continue
        read = {x for call in calls if call not in group for x in call.inputs}.union(whole.results)
        results = [x for call in group for x in call.results if x in read]
        is_random = any(calls[call].is_random for call in group)
        stages.append(_region_stage(whole, group, results, kinds, is_random))

    needed = _read_by_backward(calls, kinds)
    recomputed = list[Stage]()
    for stage in reversed(stages):
        if not needed.isdisjoint(stage.results):
            recomputed.insert(0, stage)
            needed.update(stage.inputs)
    return Stages(stages, recomputed)


def _for_a_chunk(whole: Region, facts: Sequence[CallFacts]) -> dict[AtenCall, CallFacts]:
    """All of a chunk's tensors have one shape of rows, so a reshape has nothing to do."""
    calls, sources = dict[AtenCall, CallFacts](), dict[int, int]()
    for call, fact in zip(whole.graph.calls, facts, strict=True):
        inputs = tuple(sources.get(x, x) for x in call.inputs)
        operation = call.operation.with_constant("dim", -1)
        if fact.role is CallRole.RESHAPE:
            sources[call.results[0]] = inputs[0]
            continue
        if fact.is_random:
            operation = continuing(operation, len(inputs))
            inputs = *inputs, FIRST_ROW
        calls[replace(call, operation=operation, inputs=inputs)] = fact
    return calls


def _groups(calls: Mapping[AtenCall, CallFacts]) -> list[list[AtenCall]]:
    """Each matmul alone, and together all other calls that come after equally many matmuls."""
    depths, places = dict[int, int](), dict[AtenCall, tuple[int, int]]()
    for number, (call, facts) in enumerate(calls.items(), 1):
        depth = max(depths.get(x, 0) for x in call.inputs)
        is_matmul = facts.role is CallRole.MATMUL
        places[call] = depth, number if is_matmul else 0
        depths |= dict.fromkeys(call.results, depth + is_matmul)
    ordered = sorted(calls, key=places.__getitem__)
    return [list(group) for _, group in itertools.groupby(ordered, places.__getitem__)]


def _region_stage(
    whole: Region,
    calls: Sequence[AtenCall],
    results: list[int],
    kinds: Mapping[int, TensorKind],
    is_random: bool,
) -> RegionStage:
    made = [x for call in calls for x in call.results]
    inputs = list(dict.fromkeys(x for call in calls for x in call.inputs if x not in made))
    scalars = [n for call in calls for n in call.scalars]
    numbers = {x: n for n, x in enumerate(inputs + made)}
    region = Region(
        graph=AtenGraph(renumbered(call, numbers, scalars) for call in calls),
        kinds=tuple(kinds[x] for x in inputs),
        results=tuple(numbers[x] for x in results),
        differentiable=tuple(kinds[x].requires_grad for x in results),
        literals=tuple(whole.literals[n] for n in scalars),
        is_random=is_random,
    )
    variables = [n for n, literal in enumerate(whole.literals) if literal is None]
    positions = [len(whole.kinds) + variables.index(n) for n in scalars if n in variables]
    return RegionStage(RegionOp(region, "chunk"), inputs, positions, results)


def _read_by_backward(
    calls: Mapping[AtenCall, CallFacts], kinds: Mapping[int, TensorKind]
) -> set[int]:
    """The operands whose values some gradient depends on. A dropout's depends on its key alone."""
    needed = set[int]()
    for call, facts in reversed(list(calls.items())):
        if not needed.isdisjoint(call.results):
            needed.update(call.inputs)
        elif facts.role is CallRole.MATMUL:
            x, weight, _ = MatmulOperands.of(call)
            needed.update([x] if kinds[weight].requires_grad else [])
        elif facts.saves and not facts.is_random:
            needed.update(call.inputs)
    return needed
