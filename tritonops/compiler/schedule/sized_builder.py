"""Plan a call on `Size`s, so that the plan holds for all sizes that pass its program's guards."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from ...runtime.plan import Plan, Values
from ...sizes import Size, SizeProgram, pinned
from ...sizes.program import bits_of
from ..ir.kernel import Matmul
from ..ir.tensors import TensorSpec, View
from .builder import KernelCall, PlanBuilder

_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


class Traced:
    """Values whose numbers are the inputs of a new size program, `sizes`.

    In `values`, each spec's sizes and strides and each integer are `Size`s. A float stays a float,
    though its bits are an input, so that `pin` can guard it.
    """

    def __init__(self, values: Values) -> None:
        self.sizes = SizeProgram()
        self._floats: dict[int, Size] = {}
        self.values: Values = tuple(self._traced(n, value) for n, value in enumerate(values))

    @staticmethod
    def inputs_for(values: Values) -> list[int]:
        """What to give the program for another call, which may have tensors in place of specs."""
        inputs: list[int] = []
        for value in values:
            if isinstance(value, Tensor):
                inputs += value.shape + value.stride()
            elif isinstance(value, TensorSpec):
                inputs += value.shape + value.strides
            elif type(value) in (int, float):
                inputs.append(bits_of(value))
        return inputs

    def pin(self, n: int) -> None:
        """Make the program hold only for the present value of the scalar `values[n]`."""
        pinned(self._floats.get(n, self.values[n]))

    def _traced(self, n: int, value: object) -> object:
        if isinstance(value, TensorSpec):
            shape, strides = self._layout(value)
            return value._replace(shape=shape, strides=strides)
        if type(value) is float:
            self._floats[n] = self.sizes.take(value)
        return self.sizes.size(value) if type(value) is int else value

    def _layout(self, spec: TensorSpec) -> _Layout:
        return tuple(map(self.sizes.size, spec.shape)), tuple(map(self.sizes.size, spec.strides))


class TracedLayouts(Traced):
    """Only sizes and strides are inputs, and tensors with equal layouts share theirs.

    That makes the program of a dense elementwise op short enough to run in Python. It must be
    used only for calls in which the same tensors have equal layouts.
    """

    def __init__(self, values: Values) -> None:
        self._layouts: dict[_Layout, _Layout] = {}
        super().__init__(values)

    def _traced(self, n: int, value: object) -> object:
        return super()._traced(n, value) if isinstance(value, TensorSpec) else value

    def _layout(self, spec: TensorSpec) -> _Layout:
        layout = spec.shape, spec.strides
        if layout not in self._layouts:
            self._layouts[layout] = super()._layout(spec)
        return self._layouts[layout]


class SizedBuilder(PlanBuilder):
    """Its views have `Size`s, and so do the allocations and launches of its plan."""

    def __init__(
        self, name: str, values: Values, is_direct: bool, trace: Callable[[Values], Traced]
    ) -> None:
        super().__init__(name, values, is_direct)
        self.traced = trace(self.specs)
        self.guarded_specs = self.traced.values

    def tensor(self, index: int, label: str) -> View:
        view = super().tensor(index, label)
        spec = self.guarded_specs[index]
        return replace(view, shape=spec.shape, strides=spec.strides)

    def pin(self, index: int) -> None:
        self.traced.pin(index)

    def plan(self, calls: Sequence[KernelCall | Matmul], *results: View) -> Plan:
        return super().plan([_with_code_pinned(call) for call in calls], *results)


def _with_code_pinned(call: KernelCall | Matmul) -> KernelCall | Matmul:
    """A size that is compiled into a kernel cannot change."""
    if isinstance(call, Matmul):
        return call
    return call._replace(code=pinned(call.code), operands=pinned(tuple(call.operands)))
