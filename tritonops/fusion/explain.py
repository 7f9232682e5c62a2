"""What a fused call would launch, worked out without compiling or running anything."""

from typing import Any, NamedTuple

from torch import Tensor

from ..planning.builder import PlanBuilder
from ..planning.refusals import Unsupported
from .backward import planned
from .finder import TapeCall
from .schedule.planner import Summary


class Explanation(NamedTuple):
    """Each pass is its launches, or the reason why PyTorch runs it."""

    name: str
    forward: list[Summary] | str
    backward: list[Summary] | str

    def __str__(self) -> str:
        lines = [self.name]
        for title, found in (("forward", self.forward), ("backward", self.backward)):
            if isinstance(found, str):
                lines.append(f"  {title}: left to PyTorch: {found}")
            else:
                lines += [f"  {title} {n}: {launch}" for n, launch in enumerate(found, 1)]
        return "\n".join(lines)


def explain(name: str, call: TapeCall | None) -> Explanation:
    if call is None:
        reason = "see 'What does not fuse' in docs/fusion.md"
        return Explanation(name, reason, reason)
    op, values = call.op, call.values
    try:
        planner, views, key = op.planned(builder := PlanBuilder(name, values, False))
        results: Any = planner.program.results
        planner.schedule(results, views, op.is_differentiable)
    except Unsupported as refusal:
        return Explanation(name, str(refusal), str(refusal))
    if not op.is_differentiable:
        return Explanation(name, planner.summaries(), [])
    grads: Any = [x if has else None for x, has in zip(views, op.tape.differentiable, strict=True)]
    wanted = (*[n for n, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad],)
    kept = [x and builder.allocate(x.dtype, x.shape, x.strides) for x in planner.kept_buffers()]
    try:
        found, sizes = op.trace(values, grads, wanted)
        given = [*planner.sized.arguments[: op.count], *grads, *key, *kept]
        backward, made, _ = planned(
            builder, found.program, given, op.count + len(grads), wanted, sizes
        )
        backward.schedule([*made], [*made.values()], False)
    except Unsupported as refusal:
        return Explanation(name, planner.summaries(), str(refusal))
    return Explanation(name, planner.summaries(), backward.summaries())
