"""A region's traces: for which calls each holds, and when another is needed."""

import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...capture.graph import Region
from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.tracing import Request, Trace, trace
from ...dispatch.cache import Bounded
from ...refusals import Unsupported, require
from ...runtime.disk.cache import load_or_compute
from ...runtime.plan import Values

PATH_LIMIT = 16  # traces that differ only in their guards
TRACE_WARNING = 32


class _Keys(NamedTuple):
    pointwise: Hashable  # such a trace holds wherever the same dimensions broadcast
    guarded: Hashable
    refused: Hashable


class StoredTrace(NamedTuple):
    """A trace or a refusal, with what a call must have in common with its own besides guards."""

    trace: Trace | str  # a string is the reason for a refusal
    conditions: Hashable

    @classmethod
    def of(cls, found: Trace | str, request: Request) -> "StoredTrace":
        if isinstance(found, str):
            return cls(found, tuple(map(repr, request.values)))
        pinned = tuple(repr(request.values[n]) for n in sorted(found.pinned))
        shapes = [spec.shape for spec in request.values[: len(request.region.kinds)]]
        return cls(found, (pinned, None if found.sizes else _broadcasting(shapes)))

    def holds_for(self, request: Request) -> bool:
        if self.conditions != StoredTrace.of(self.trace, request).conditions:
            return False
        return isinstance(self.trace, str) or self.trace.sizes_for(request.values) is not None


class Traces:
    def __init__(self, region: Region, name: str) -> None:
        self.region, self.name, self.count = region, name, 0
        self.made = 0  # those of the `count` that were not on disk
        self.pinned: list[int] = []  # the scalars that have counted by value in any trace
        self.exact: list[int] = []  # those, and the integers that may be sizes
        self._traces: Bounded[list[Trace]] = Bounded()
        self._refusals: Bounded[str] = Bounded()

    def find(self, values: Values, grads: Values, wanted: tuple[int, ...]) -> Trace:
        """Its values have a spec for each tensor."""
        specs = tuple(x.detached() if isinstance(x, TensorSpec) else x for x in values)
        has_grads = tuple(None if grad is None else True for grad in grads)
        request = Request(self.region, specs, has_grads, wanted)
        keys = self._keys(request)
        for known in self._traces.get(keys.pointwise, []) + self._traces.get(keys.guarded, []):
            if known.sizes_for(specs) is not None:
                return known
        if reason := self._refusals.get(keys.refused):
            raise Unsupported(reason)
        new = self._trace(request)
        require(new.sizes_for(specs) is not None, "guards that fail for their own call")
        return new

    def _trace(self, request: Request) -> Trace:
        self.count += 1
        if self.count == TRACE_WARNING and self.pinned:
            self._warn()
        scalars = range(len(self.region.kinds), len(request.values))
        new = load_or_compute(
            lambda: self._key_on_disk(request),
            lambda stored: stored.holds_for(request),
            lambda: StoredTrace.of(self._trace_anew(request), request),
        ).trace
        if isinstance(new, str):
            # It may be the scalars' fault, and others must be tried afresh.
            self.pinned = self.exact = list(scalars)
            self._refusals.keep(self._keys(request).refused, new)
            raise Unsupported(new)
        self.pinned = sorted({*self.pinned, *new.pinned})
        integers = (n for n in scalars if new.sizes and type(request.values[n]) is int)
        self.exact = sorted({*self.exact, *self.pinned, *integers})
        keys = self._keys(request)
        key = keys.guarded if new.sizes else keys.pointwise
        self._traces.keep(key, [new, *self._traces.get(key, ())][:PATH_LIMIT])
        return new

    def _trace_anew(self, request: Request) -> Trace | str:
        self.made += 1
        try:
            return trace(self.name, request, self.pinned)
        except Unsupported as refusal:
            return str(refusal)

    def _key_on_disk(self, request: Request) -> object:
        kinds = [len(x.shape) if isinstance(x, TensorSpec) else type(x) for x in request.values]
        question = self.name, request.grads, request.wanted, kinds, self.pinned
        return self.region.digest and ("trace", self.region.digest, question)

    def _warn(self) -> None:
        calls, literals = self.region.graph.calls, self.region.literals
        takers = [x.operation.name for x in calls for n in x.scalars if literals[n] is None]
        names = dict.fromkeys(takers[n - len(self.region.kinds)] for n in self.pinned)
        warnings.warn(
            f"{self.name} was traced {self.count} times, as a scalar of {' and '.join(names)} "
            "keeps changing: see 'What makes it trace again' in docs/fusion.md",
            stacklevel=1,
        )

    def _keys(self, request: Request) -> _Keys:
        inputs = request.values[: len(self.region.kinds)]
        shared = request.wanted, request.grads, *[repr(request.values[n]) for n in self.pinned]
        shapes = [spec.shape for spec in inputs]
        return _Keys(
            ("pointwise", shared, _broadcasting(shapes)),
            ("guarded", shared, tuple(map(len, shapes))),
            (shared, inputs),
        )


def _broadcasting(shapes: Sequence[tuple[int, ...]]) -> Hashable:
    """Which dimensions of which shapes are broadcast."""
    rank = max(map(len, shapes), default=0)
    from_the_last = [{shape[-n] for shape in shapes if len(shape) >= n} for n in range(1, rank + 1)]
    if any(len(sizes - {1}) > 1 or 0 in sizes for sizes in from_the_last):
        return tuple(shapes)
    return tuple(
        tuple(size < max(sizes) for size, sizes in zip(shape[::-1], from_the_last, strict=False))
        for shape in shapes
    )
