"""What a fused call would launch. If the call is one region, none of it runs on the device."""

import math
from collections.abc import Mapping, Sequence

from ..compat.jit import INTERPRETED
from ..compiler.ir.kernel import Kernel, Matmul, Read, Store
from ..compiler.ir.printer import graph_text, kernel_text
from ..compiler.ir.tensors import TensorSpec, View
from ..compiler.schedule.builder import KernelCall, PlanBuilder
from ..compiler.schedule.planner import Planner
from ..fusion.function import CapturedCall
from ..fusion.saving import read_by_backward
from ..refusals import Unsupported
from ..report import Report, Tally
from ..runtime.compiler import compile_variant
from ..runtime.device import target_of
from ..runtime.plan import Fixed, ScalarOf
from ..simulator import DeviceFault
from ..simulator.gpus import gpu_of
from ..simulator.limits import Blank, limits_on_blanks
from ..strides import span


def explain_parts(name: str, before: Tally, after: Tally) -> Report:
    """For a call that was run, as it writes or is not one region. The tallies are around it."""
    tally = Tally(after.fused - before.fused, after.left - before.left)
    tally.bytes_left = after.bytes_left - before.bytes_left
    if not tally.left and not tally.fused:
        tally.left["forward", name, "see 'What does not fuse' in docs/fusion.md"] = 1
    return Report(lambda: tally)


def explain(name: str, call: CapturedCall) -> Report:
    tally, report = Tally(), Report(lambda: tally)
    region, plans, direction = call.captured.op.region, call.captured.op.plans, "forward"
    try:
        forward = plans.schedule_forward(builder := PlanBuilder(name, call.values, is_direct=False))
        _describe(tally, direction, forward.planner, forward.calls)
        if any(region.differentiable):
            direction, count = "backward", len(region.kinds)
            inputs = forward.planner.sized.arguments[: region.value_count]
            sizes = (
                math.prod(x.shape) * x.dtype.itemsize
                for x in (*builder.specs[:count], *forward.results)
                if x
            )
            read = read_by_backward(
                plans.trace_backward(builder.specs).graph, count, dict(enumerate(sizes))
            )
            grads = [x if region.differentiable[n] else None for n, x in enumerate(forward.results)]
            saved = [x if n in read else None for n, x in enumerate(forward.results, count)]
            wanted = [n for n, kind in enumerate(region.kinds) if kind.requires_grad]
            given = [*inputs, *grads, *saved, *forward.planner.kept]
            backward = plans.schedule_backward(builder, given, wanted)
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
            _limits(planner.builder, call),
            kernel_text(step),
            "",
            call.variant.function().text,
        ]


def _limits(builder: PlanBuilder, call: KernelCall) -> str:
    """From a sample of its programs, which the simulator runs on memory of their own."""
    if INTERPRETED:
        return "# No limits are known under Triton's interpreter"
    values, target = (*builder.specs, *builder.extras), target_of(builder.device)

    def argument(index: int) -> object:
        match value := values[index]:
            case TensorSpec():  # with room for its alignment
                return Blank((span(value.shape, value.strides) + 16) * value.dtype.itemsize)
            case ScalarOf():
                return 1
        return value.number if isinstance(value, Fixed) else value

    arguments = *(argument(index) for index, _ in call.operands), *call.grid.geometry
    compiled, gpu = compile_variant(call.variant, target), gpu_of(builder.device, target)
    try:
        return f"# {limits_on_blanks(compiled, gpu, call.grid.programs, arguments)}"
    except (NotImplementedError, DeviceFault) as error:
        return f"# No limits are known: {error}"


def _bytes(kernel: Kernel, accesses: Sequence[Read | Store], memories: Mapping[int, View]) -> int:
    """An element counts once, however often it is touched."""
    counts = dict.fromkeys((access.memory for access in accesses), 0)
    for access in accesses:
        steps = zip(kernel.sizes, access.offset.strides, strict=True)
        counts[access.memory] += math.prod(n for n, step in steps if step or not access.is_linear)
    views = ((memories[memory], count) for memory, count in counts.items())
    return sum(min(count, math.prod(view.shape)) * view.dtype.itemsize for view, count in views)
