"""The graph of ATen calls, which every way in records and every later step works on.

Its tensors are numbered, and called *operands*. Its scalars are numbered apart. An in-place op
gives a new operand, so each operand has one value. A graph holds no data and no sizes.
"""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from ..compiler.ir.tensors import TensorKind
from ..runtime.disk.cache import digest_of
from ..runtime.plan import Values
from .operation import Operation, tensors_of

Substitute = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class AtenCall:
    operation: Operation
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    scalars: Sequence[int]


_Call = TypeVar("_Call", bound=AtenCall)


class AtenGraph(Generic[_Call]):
    def __init__(self, calls: Iterable[_Call]) -> None:
        self.calls = list(calls)  # each comes after those that make its inputs
        self.producers = {operand: call for call in self.calls for operand in call.results}

    def ancestors(self, operands: Iterable[int], known: Container[int] = ()) -> list[_Call]:
        """The calls that compute these operands from the `known` ones and the graph's inputs."""
        needed = {operand for operand in operands if operand not in known}
        calls = list[_Call]()
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                calls.append(call)
                needed.update(operand for operand in call.inputs if operand not in known)
        return calls[::-1]

    def run(
        self,
        inputs: Mapping[int, Tensor],
        scalars: Mapping[int, float],
        substitutes: Mapping[int, Substitute] = {},
        before_call: Callable[[str], None] = lambda name: None,
    ) -> dict[int, Tensor]:
        """Make the calls through PyTorch, and return every operand.

        An operand with a substitute is passed through that function before any call reads it.
        """
        tensors = dict[int, Tensor]()

        def bind(pairs: Iterable[tuple[int, Tensor]]) -> None:
            for operand, x in pairs:
                tensors[operand] = substitutes[operand](x) if operand in substitutes else x

        bind(inputs.items())
        for call in self.calls:
            before_call(call.operation.name)
            own_tensors = [tensors[operand] for operand in call.inputs]
            returned = call.operation(own_tensors, [scalars[n] for n in call.scalars])
            bind(zip(call.results, tensors_of(returned), strict=True))
        return tensors


@dataclass(frozen=True, eq=False)
class Region:
    """A graph whose calls share kernels, as a function of its *values*.

    Those are its input tensors, which are its first operands, and then the scalars that vary.
    """

    graph: AtenGraph[AtenCall]
    kinds: tuple[TensorKind, ...]  # of the input tensors
    results: tuple[int, ...]
    differentiable: tuple[bool, ...]  # for each result
    literals: tuple[float | None, ...]  # for each scalar, its value if that is compiled in
    is_random: bool = False

    @functools.cached_property
    def value_count(self) -> int:
        return len(self.kinds) + self.literals.count(None)

    @functools.cached_property
    def digest(self) -> str | None:
        """The same for an equal region in any process. None if it cannot be stored."""
        calls = [
            (x.operation.fingerprint, x.inputs, x.results, x.scalars) for x in self.graph.calls
        ]
        return digest_of((calls, self.kinds, self.results, self.differentiable, self.literals))

    @property
    def summary(self) -> str:
        """For a user to recognise it by."""
        calls = (call.operation for call in self.graph.calls)
        return ", ".join(dict.fromkeys(call.name for call in calls if not call.op.is_view))

    def run(
        self,
        values: Values,
        substitutes: Mapping[int, Substitute] = {},
        before_call: Callable[[str], None] = lambda name: None,
    ) -> list[Tensor]:
        """Its results, by PyTorch. `substitutes` is keyed by a result's position."""
        inputs = dict(enumerate(values[: len(self.kinds)]))
        variables = iter(values[len(self.kinds) :])
        scalars = {n: next(variables) if x is None else x for n, x in enumerate(self.literals)}
        by_operand = {self.results[n]: substitute for n, substitute in substitutes.items()}
        tensors = self.graph.run(inputs, scalars, by_operand, before_call)
        return [tensors[operand] for operand in self.results]
