"""What C++ remembers of an ATen call: whether to defer it, and its results' layouts at any size."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compiler.ir.tensors import TensorSpec
from ..compiler.passes.fakes import faking
from ..compiler.schedule.sized_builder import Traced
from ..dispatch.cache import Bounded
from ..runtime.plan import Values
from ..sizes import SizeProgram
from ..sizes.symbols import Sizes, Symbols, expression_of
from .call import ConcreteCall
from .metadata import OutputMetadata, aliasing_of, layouts_of
from .operation import ConstantArgument, TensorArgument

_first_sizes: Bounded[Values] = Bounded(16_384)
_formulas: Bounded[list[Sizes]] = Bounded(16_384)


class Action(enum.IntEnum):
    NEVER = 0  # in a model, PyTorch makes every call of this op
    RUN = 1  # PyTorch makes this call
    QUERY = 2  # the same, and the call reads no tensor's memory
    RETURN_INPUT = 3
    DECOMPOSE = 4  # the calls that it makes are recorded in its place
    DEFER = 5


class Needs(enum.IntEnum):
    """What a call must read to be worth deferring."""

    ANYTHING = 0
    LAZY_INPUT = 1
    LAZY_LOGITS = 2  # a lazy tensor whose graph has a head
    LAZY_WIDE = 3  # a lazy tensor whose graph has a matmul that `widens`


class CallInfo(NamedTuple):
    """It holds for each call that passes the guards of `sizes`, whose outputs are the layouts."""

    action: Action
    sizes: SizeProgram
    label: int = 0  # the report's row that counts it, if PyTorch makes it. See `report.label_of`
    metadata: OutputMetadata | None = None
    needs: Needs = Needs.ANYTHING
    # Every call of this op is deferred only if its first argument is lazy, so C++ need not ask.
    always_needs_lazy_input: bool = False
    is_autocast: bool = False  # autocast narrows all its inputs, which C++ may do beforehand
    label_if_state_changed: int = 0  # if the thread's state is no longer its scope's
    label_if_recomputed: int = 0  # if it is left to PyTorch for a checkpoint's sake


def at_any_size(action: Action, label: int = 0) -> CallInfo:
    return CallInfo(action, SizeProgram(), label)


class TracedCall:
    """A call whose sizes are a size program's inputs, so that each comparison becomes a guard."""

    def __init__(self, call: ConcreteCall, vocabularies: Sequence[int]) -> None:
        self.call, values = call, call.specs + call.scalars
        order = [  # in which C++ gives them
            leaf.index if isinstance(leaf, TensorArgument) else len(call.specs) + leaf.index
            for _, leaf in call.operation.leaves()
            if not isinstance(leaf, ConstantArgument)
        ]
        self._traced = Traced((*(values[n] for n in order), *vocabularies))
        self.values = tuple(self._traced.values[order.index(n)] for n in range(len(values)))
        self.specs: Sequence[TensorSpec] = self.values[: len(call.specs)]
        self.vocabularies = self._traced.values[len(order) :]

    def guarded(self, action: Action, label: int = 0) -> CallInfo:
        """For all sizes at which the comparisons so far come out the same."""
        return CallInfo(action, self._traced.sizes, label)

    def exactly(self, action: Action) -> CallInfo:
        """For these sizes and scalars only."""
        self._traced.sizes.pin_inputs()
        return self.guarded(action)

    def deferred(
        self, metadata: OutputMetadata, layouts: list[int], needs: Needs = Needs.ANYTHING
    ) -> CallInfo:
        # Symbolic shapes are slow, so they wait until the call has been seen at a second size.
        integers = self.call.specs, [x for x in self.call.scalars if type(x) is int]
        first = _first_sizes.get(metadata) or _first_sizes.keep(metadata, integers)
        general = self._general_layouts(metadata, layouts) if integers != first else None
        sizes = self._traced.sizes
        if general is None:
            self._traced.pin_integers()
        if "range" in self.call.name or "upsample" in self.call.name:  # a float gives their size
            sizes.pin_inputs()
        for number in layouts if general is None else general:
            sizes.give(number)
        action = Action.DEFER if metadata.returned_input is None else Action.RETURN_INPUT
        return CallInfo(action, sizes, metadata=metadata.interned(), needs=needs)

    def _general_layouts(self, metadata: OutputMetadata, layouts: list[int]) -> Values | None:
        """In terms of the traced sizes, or None if no formula gives these layouts."""
        values, known = self.call.specs + self.call.scalars, _formulas.get(metadata, [])
        formula = next((each for each in known if each(values) is not None), None)
        if formula is None:
            formula = self._formula(metadata)
            if formula is None:
                return None
            _formulas.keep(metadata, [*known, formula])
        found = formula(values)
        is_right = found is not None and _agree(metadata, found, layouts)
        return formula(self.values) if is_right else None

    def _formula(self, metadata: OutputMetadata) -> Sizes | None:
        """None if the op takes no symbolic sizes, or behaves otherwise with them."""
        symbols, count = Symbols(self.call.specs + self.call.scalars), len(self.call.specs)
        with contextlib.suppress(Exception), faking(symbols.environment):
            fakes = [spec.empty() for spec in symbols.values[:count]]
            returned, results = self.call.on_fakes(fakes, symbols.values[count:])
            found = *aliasing_of(fakes, returned, results), len(results)
            if found == (metadata.returned_input, metadata.is_view, len(metadata.results)):
                layouts = layouts_of(results, metadata.is_view)
                return symbols.sizes(list(map(expression_of, layouts)))
        return None


def size_positions(metadata: OutputMetadata) -> Iterator[tuple[int, int]]:
    """For each dimension of each result, where `layouts_of` puts its size and its stride."""
    first = 0
    for result in metadata.results:
        yield from ((n, n + result.rank) for n in range(first, first + result.rank))
        first += 2 * result.rank + 1


def _agree(metadata: OutputMetadata, found: Sequence[int], expected: Sequence[int]) -> bool:
    """The stride of a dimension of size 1 means nothing."""
    ignored = {stride for size, stride in size_positions(metadata) if expected[size] == 1}
    pairs = enumerate(zip(found, expected, strict=True))
    return all(type(a) is int and (a == b or n in ignored) for n, (a, b) in pairs)
