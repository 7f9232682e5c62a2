"""Plan a program's launches: tasks for its results, then for the buffers that those read."""

import graphlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...layout.rows import KEPT_LENGTH
from ...planning.builder import PlanBuilder, Work
from ...planning.operands import View
from ...planning.refusals import require
from ...strides import dense_strides
from ..compiler.program import Program, Result
from .evaluation import tasks_for
from .merging import merged
from .sizing import Sized
from .tasks import Call, Fold, Task
from .works import Works


class Summary(NamedTuple):
    """Of one launch."""

    kernel: str
    ops: list[str]
    bytes_read: int
    bytes_written: int

    def __str__(self) -> str:
        moved = f"reads {self.bytes_read:,} and writes {self.bytes_written:,} bytes"
        return f"{self.kernel}, {moved}: {', '.join(self.ops) or 'copy'}"


class Planner:
    """`arguments` are as `Sized` takes them. `kept` has a forward pass's reductions, in order."""

    def __init__(
        self,
        builder: PlanBuilder,
        program: Program,
        arguments: Sequence[Any],
        kept: Sequence[Any] = (),
    ) -> None:
        self.builder, self.program = builder, program
        self.sized = Sized(builder.name, program, arguments)
        for n, view in zip(program.reductions, kept, strict=False):
            if view is not None:
                require(view.shape == self.sized.values[n].shape)
                self.sized.stored[n] = view
        self.memories = {view.value_index: view for view in self.sized.stored.values()}
        self.tasks: list[Task] = []
        self.kept: dict[int, None] = {}

    def layout(self, result: Result) -> View:
        """Of a new tensor for a result."""
        require(result.device == self.builder.device, "a result on another device")
        value = self.sized.values[result.value.value_index]
        strides = value.strides
        if result.order is not None:
            strides = dense_strides([max(size, 1) for size in value.shape], result.order)
        return View(-1, result.value.dtype, value.shape, strides)

    def works(
        self, results: Sequence[Result], views: Sequence[View], keeps: bool = False
    ) -> list[Work]:
        """`keeps` has them store the long rows' reductions too, which `kept_views` then gives."""
        self.schedule(results, views, keeps)
        require(not self.builder.is_list or not self.sized.buffers, "launches that must take turns")
        for index in dict.fromkeys(
            s.memory for task in self.tasks for s in task.stores if s.memory < 0
        ):
            view = self.sized.buffers[index].view
            self.memories[index] = self.builder.allocate(view.dtype, view.shape, view.strides)
        works = Works(self.builder, self.sized, self.memories)
        for n, task in enumerate(self.tasks):
            for store in (s for s in task.stores if 0 <= s.memory < len(self.builder.values)):
                for later in self.tasks[n + 1 :]:
                    for other in (*later.reads, *later.stores):
                        self.builder.keep_apart(works.view(task, store), works.view(later, other))
        return [work for task in self.tasks for work in works.of(task)]

    def kept_buffers(self) -> list[View | None]:
        """For each of the program's reductions, its buffer if a task stores it."""
        filled = {store.memory for task in self.tasks for store in task.stores}
        views = (n in self.kept and self.sized.buffer(n) for n in self.program.reductions)
        return [view if view and view.value_index in filled else None for view in views]

    def kept_views(self) -> list[View | None]:
        return [view and self.memories[view.value_index] for view in self.kept_buffers()]

    def schedule(self, results: Sequence[Result], views: Sequence[View], keeps: bool) -> None:
        sized = self.sized
        sized.cut_into_runs([result.value.value_index for result in results])
        self.memories |= {view.value_index: view for view in views}
        self.kept = dict.fromkeys(filter(self._is_long, self.program.reductions) if keeps else ())
        makers = {
            view.value_index: [
                *tasks_for(sized, value.value_index, view, value.dtype, None, self.kept)
            ]
            for (value, *_), view in zip(results, views, strict=True)
        }
        needs: dict[int, set[int]] = {}
        while waiting := [memory for memory in makers if memory not in needs]:
            for memory in waiting:
                reads = [r.memory for task in makers[memory] for r in task.reads if r.memory < 0]
                needs[memory] = {*reads}
                for index in (index for index in reads if index not in makers):
                    n, view, share = sized.buffers[index]
                    makers[index] = [*tasks_for(sized, n, view, view.dtype, share, self.kept)]
        filled = {*makers}
        for task in itertools.chain(*makers.values()):
            spare = {s.memory: s for s in task.stores[1:] if s.memory not in filled}
            task.stores[1:] = spare.values()
            filled.update(spare)
        self._order(makers, needs)

    def _order(self, makers: Mapping[int, list[Task]], needs: Mapping[int, set[int]]) -> None:
        """In the fewest turns. Each task goes as early as it can."""
        turns: dict[int, int] = {}
        for memory in graphlib.TopologicalSorter(needs).static_order():
            turns[memory] = max((turns[other] + 1 for other in needs[memory]), default=0)
        for turn in sorted({*turns.values()}):
            self.tasks += merged(
                [t for memory, own in makers.items() if turns[memory] == turn for t in own]
            )

    def _is_long(self, n: int) -> bool:
        step: Any = self.sized.steps[n]
        shape = self.sized.values[step.source.value_index].shape
        return 0 not in shape and math.prod(shape[dim] for dim in step.dims) >= KEPT_LENGTH

    def summaries(self) -> list[Summary]:
        """Of what is scheduled. An element counts once in a launch, however often it is read."""
        views = {index: buffer.view for index, buffer in self.sized.buffers.items()} | self.memories

        def moved(task: Task, accesses: Sequence[Any]) -> int:
            counts = dict.fromkeys((access.memory for access in accesses), 0)
            for access in accesses:
                steps = zip(task.sizes, access.offset.strides, strict=True)
                is_spread = access.offset.picks or getattr(access, "op", None)
                counts[access.memory] += math.prod(
                    size for size, step in steps if step or is_spread
                )
            return sum(
                min(n, math.prod(views[m].shape)) * views[m].dtype.itemsize
                for m, n in counts.items()
            )

        def ops(task: Task) -> list[str]:
            steps: Any = self.sized.steps
            names = [
                x.op if isinstance(x, Fold) else steps[x.step].function.python.__name__
                for x in task.nodes
                if isinstance(x, Call | Fold)
            ]
            return [n for n in names if n != "identity"] + [
                f"partial {s.op}" for s in task.stores if s.op
            ]

        return [
            Summary(
                "pointwise" if t.cols is None else "rows",
                ops(t),
                moved(t, t.reads),
                moved(t, t.stores),
            )
            for t in self.tasks
        ]


def arguments_of(builder: PlanBuilder, count: int) -> list[Any]:
    """The call's first values."""
    return [
        None if builder.values[n] is None else builder.operand(n, "argument") for n in range(count)
    ]
