"""What C++ remembers of an ATen call: whether to defer it, and its results' layouts at any size."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.ir.tensors import TensorSpec
from ..compiler.schedule.sized_builder import Traced
from ..sizes import SizeProgram
from ..sizes.formula import SizeFormula
from .call import ConcreteCall
from .metadata import OutputMetadata
from .operation import ConstantArgument, TensorArgument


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
        self.call, values = call, call.values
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
        self, metadata: OutputMetadata, layouts: SizeFormula, needs: Needs = Needs.ANYTHING
    ) -> CallInfo:
        sizes, numbers = self._traced.sizes, layouts(self.values)
        assert numbers is not None
        if self.call.has_float_sizes:
            sizes.pin_inputs()
        for number in numbers:
            sizes.give(number)
        action = Action.DEFER if metadata.returned_input is None else Action.RETURN_INPUT
        return CallInfo(action, sizes, metadata=metadata.interned(), needs=needs)
