"""Deferred calls that feed one another, and are made together."""

import contextlib
from typing import Any

from torch import Tensor

from ..compat.dispatcher import no_torch_function
from ..dispatch.cache import Bounded
from ..report import Tally
from .deferred import Call
from .making.pieces import Node, Value
from .making.regions import Region, regions_of
from .surroundings import Surroundings, present_state

_regions: Bounded[list[Region]] = Bounded(4096)


class Group:
    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.surroundings: Surroundings = batch.surroundings
        self.calls: list[Call] = []
        self.size = 0  # the most elements in any of its tensors
        self.outlives_batch = False

    def absorb(self, other: "Group") -> None:
        for call in other.calls:
            for reference in call.results:
                if (result := reference()) is not None:
                    result.group = self
        self.calls += other.calls
        self.size = max(self.size, other.size)
        self.outlives_batch |= other.outlives_batch
        self.batch.groups.pop(other, None)

    def run(self, may_turn: bool = True) -> None:
        tensors: dict[int, tuple[int, Tensor]] = {}
        nodes, alive, results = [], [], []
        for place, call in enumerate(self.calls):
            call.place = place
            inputs = [
                (x[0].place, x[1])
                if type(x) is tuple
                else tensors.setdefault(id(x), (len(tensors), x))[0]  # type: ignore[arg-type]
                for x in call.inputs
            ]
            nodes.append((call.outcome, tuple(inputs)))
            for n, reference in enumerate(call.results):
                if (result := reference()) is not None:
                    alive.append((place, n))
                    results.append(result)
        self.batch.groups.pop(self, None)
        if not alive:
            return
        is_at_home = may_turn and present_state() == self.surroundings.state
        with (
            no_torch_function(),
            contextlib.nullcontext() if is_at_home else self.surroundings.restored(),
        ):
            for call in self.calls if self.outlives_batch else ():
                call.require_unchanged()
            if (regions := _regions.get(key := (*nodes, *alive))) is None:
                regions = _regions.keep(key, regions_of([Node(*node) for node in nodes], alive))
            known: dict[Value, Tensor] = dict(tensors.values())
            for region in regions:
                region.run(known, self.surroundings.hooks)
                self._record(region, self.batch.tally)
            for result, value in zip(results, map(known.__getitem__, alive), strict=True):
                result.become(value, may_turn and id(value) not in tensors)

    def _record(self, region: Region, tally: Tally) -> None:
        for n, name in zip(region.computed, region.names, strict=True):
            if region.reason:
                tally.left[self.calls[n].module, name, region.reason] += 1
            else:
                tally.fused[self.calls[n].module, name] += 1
        tally.bytes_saved += 0 if region.reason else region.bytes_saved
