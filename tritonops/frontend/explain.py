"""What a fused call would launch, worked out without compiling or running anything."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..ir.kernel import Kernel, Matmul, Read, Store
from ..ir.printer import graph_text, kernel_text
from ..ir.tensors import View
from ..refusals import Unsupported
from ..report import Report, Tally
from ..schedule.builder import KernelCall, PlanBuilder
from ..schedule.planner import Planner
from ..schedule.sizing import GraphArgument
from .backward import scheduled_backward
from .capture.finder import TapeCall


def explain(name: str, call: TapeCall | None) -> Report:
    tally, report = Tally(), Report(lambda: tally)
    if call is None:
        tally.left["forward", name, "see 'What does not fuse' in docs/fusion.md"] = 1
        return report
    op, values, direction = call.op, call.values, "forward"
    try:
        forward = op.scheduled(builder := PlanBuilder(name, values, is_direct=False))
        _describe(tally, direction, forward.planner, forward.calls)
        if op.is_differentiable:
            direction, pairs = "backward", zip(forward.results, op.tape.differentiable, strict=True)
            grads = tuple(view if has_gradient else None for view, has_gradient in pairs)
            wanted = tuple(
                n for n, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad
            )
            trace, sizes = op.trace(values, grads, wanted)
            given: list[GraphArgument] = [*forward.planner.sized.arguments[: op.count], *grads]
            count, kept = len(given), [*forward.key, *forward.planner.kept]
            backward = scheduled_backward(builder, trace.graph, given + kept, count, wanted, sizes)
            _describe(tally, direction, backward.planner, backward.calls)
    except Unsupported as refusal:
        tally.left[direction, name, str(refusal)] = 1
    return report


def _describe(
    tally: Tally, direction: str, planner: Planner, calls: Sequence[KernelCall | Matmul]
) -> None:
    tally.notes += ["", f"# The {direction} graph", graph_text(planner.graph)]
    for n, (step, call) in enumerate(zip(planner.steps, calls, strict=True), 1):
        if isinstance(step, Matmul) or isinstance(call, Matmul):
            tally.left[f"{direction} {n}", "matmul", "it runs between the kernels"] = 1
            tally.notes += ["", f"# {direction} {n}", kernel_text(step)]
            continue
        read, written = (_bytes(step, x, planner.memories) for x in (step.reads, step.stores))
        place = f"{direction} {n}, which reads {read:,} and writes {written:,} bytes"
        tally.fused.update((place, op) for op in call.code.ops or ["copy"])
        tally.notes += [
            "",
            f"# {direction} {n}",
            kernel_text(step),
            "",
            call.variant.function().text,
        ]


def _bytes(kernel: Kernel, accesses: Sequence[Read | Store], memories: Mapping[int, View]) -> int:
    """An element counts once, however often it is touched."""
    counts = dict.fromkeys((access.memory for access in accesses), 0)
    for access in accesses:
        steps = zip(kernel.sizes, access.offset.strides, strict=True)
        counts[access.memory] += math.prod(n for n, step in steps if step or not access.is_linear)
    views = ((memories[memory], count) for memory, count in counts.items())
    return sum(min(count, math.prod(view.shape)) * view.dtype.itemsize for view, count in views)
