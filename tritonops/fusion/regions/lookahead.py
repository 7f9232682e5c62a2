"""Starts to compile a new region's kernels, forward and backward, before its tensors exist.

It guesses that they will be aligned, and that each gradient will be laid out like its result. A
wrong guess only wastes a compilation on another core.
"""

import contextlib
from collections.abc import Container, Sequence

from ...compiler.ir.tensors import Scalar, TensorSpec, View
from ...compiler.schedule.builder import PlanBuilder
from ...compiler.schedule.planner import arguments_of
from ...refusals import Unsupported
from ...runtime.plan import ScalarOf, Values
from .planning import RegionPlanner


class _SpecBuilder(PlanBuilder):
    """Plans from `TensorSpec`s in place of real tensors."""

    def operand(self, index: int, label: str) -> View | Scalar:
        value = self.values[index]
        if isinstance(value, TensorSpec) and value.device != self.device:
            return Scalar(self.add(ScalarOf(index)), value.dtype, True)
        return super().operand(index, label)

    def tensor(self, index: int, label: str) -> View:
        spec = self.values[index]
        return View(index, spec.dtype, spec.shape, spec.strides)


def compile_ahead(
    planner: RegionPlanner,
    values: Values,
    results: Sequence[TensorSpec],
    targets: Sequence[int],
    saved: Container[int] | None,
) -> None:
    """`targets` is as in `ProgramStep`.

    `saved` has the positions that backward reads. It is None if no backward pass will run.
    """
    # The plan that counts is made later, and will raise or refuse as it should.
    with contextlib.suppress(Unsupported, RuntimeError):
        builder = _SpecBuilder(planner.name, (*values, *results[: len(targets)]), is_direct=False)
        forward = planner.schedule_forward(builder, targets)
        builder.compile_ahead(forward.calls)
        if saved is None:
            return
        region = planner.region
        grads = [x if has else None for x, has in zip(results, region.differentiable, strict=True)]
        saved_results = [
            x if n in saved else None for n, x in enumerate(results, len(region.kinds))
        ]
        kept = [
            None if x is None else TensorSpec(x.dtype, builder.device, x.shape, x.strides)
            for x in forward.planner.kept
        ]
        builder = _SpecBuilder(
            planner.name, (*values, *grads, *saved_results, *kept), is_direct=False
        )
        wanted = [n for n, kind in enumerate(region.kinds) if kind.requires_grad]
        given = arguments_of(builder, len(builder.values))
        backward = planner.schedule_backward(builder, given, wanted)
        builder.compile_ahead(backward.calls)
