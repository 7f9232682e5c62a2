"""A task's launch: of the pointwise kernel where that serves, and otherwise of a `rows` kernel."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...layout.rows import Needs, Operand, lay_out_rows
from ...planning.builder import PlanBuilder, Work
from ...planning.formats import format_of
from ...planning.operands import Number, Place, Spec, View
from ...planning.pointwise import Output, pointwise_work
from ...planning.refusals import require
from ...runtime.device import warp_size
from ..compiler.program import Literal
from .indices import Linear
from .pairs import in_pairs
from .rows_source import RowsSource
from .sizing import Sized
from .source import inlined, scalar_function
from .tasks import Call, Count, Fold, Given, Node, Read, Store, Task, operands_of


@dataclass(frozen=True)
class RowsJob:
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    fingerprint: str


class Works:
    """`memories` are the tensors that reads and stores name."""

    def __init__(self, builder: PlanBuilder, sized: Sized, memories: dict[int, View]) -> None:
        self.builder, self.sized, self.memories = builder, sized, memories

    def view(self, task: Task, access: Any) -> View:
        """The elements that a read or store may touch."""
        whole, offset = self.memories[access.memory], access.offset
        if offset.picks or getattr(access, "op", None):
            return whole
        return replace(whole, shape=task.sizes, strides=offset.strides, start=offset.start)

    def of(self, task: Task) -> list[Work]:
        if task.cols is None and (cols := self._cols(task)) is not None:
            task = replace(task, cols=cols)
        if task.cols is not None:
            return [self._rows(task)]
        task = in_pairs(self.sized, task, self.memories)
        function, parameters = scalar_function(self.sized, task)
        inputs = [self._input(task, node) for node in parameters]
        outputs = [Output(self.view(task, s), s.dtype, n) for n, s in enumerate(task.stores)]
        return pointwise_work(self.builder, function, inputs, outputs, None)

    def _cols(self, task: Task) -> frozenset[int] | None:
        """For a pointwise task that checks an index, or has a number a row for long, odd rows."""
        strides = task.stores[0].offset.strides
        cols = sorted(range(len(strides)), key=strides.__getitem__)[:1]
        if task.asserts:
            return frozenset(cols)
        if len(strides) < 2 or self.builder.is_list or self.sized.program.is_pointwise:
            return None
        moves = [read.offset.strides for read in task.reads]
        is_odd = task.sizes[cols[0]] > 1024 and task.sizes[cols[0]] % 8
        return frozenset(cols) if is_odd and any(any(s) and not s[cols[0]] for s in moves) else None

    def _input(self, task: Task, node: Node) -> View | Number | Place:
        if isinstance(node, Read):
            return self.view(task, node)
        if isinstance(node, Count):
            return Place(*node.offset[:2])
        assert isinstance(node, Given)
        step: Any = self.sized.steps[node.step]
        given = step.value if isinstance(step, Literal) else self.sized.arguments[step.argument]
        value = given if isinstance(given, Number) else self.builder.constant(given)
        # In the float type that takes it, so that 2 and 2.5 share a kernel.
        calls = (x for x in task.nodes if isinstance(x, Call) and task.nodes[node] in x.operands)
        users: Any = (self.sized.steps[call.step] for call in calls)
        dtypes = {user.arithmetic.of_operand(value).dtype for user in users}
        is_float = dtypes and all(dtype.is_floating_point for dtype in dtypes)
        if value.is_tensor or value.dtype == torch.bool or not is_float:
            return value
        return replace(value, dtype=torch.float64 if torch.float64 in dtypes else torch.float32)

    def _rows(self, task: Task) -> Work:
        require(not self.builder.is_list, "a reduction or a gather")
        cols, share, (by_row, by_col) = task.cols or frozenset(), task.share, task.variation()
        walked: list[Operand] = []
        tensors: list[tuple[int, View]] = []  # with their walks
        parameters: list[Any] = []

        def walk(offset: Linear, memory: int | None, *facts: Any) -> Spec:
            whole = Place(0, ()) if memory is None else self.memories[memory]
            walked.append(
                Operand(whole.stream()._replace(strides=offset.strides, start=offset.start), *facts)
            )
            if isinstance(whole, Place):
                return Spec(-1, None, len(walked) - 1, arrives_as=format_of(torch.int64))
            tensors.append((len(walked) - 1, whole))
            return replace(
                Spec.of(whole, len(tensors) - 1, len(walked) - 1), arrives_as=whole.format
            )

        outputs = []
        for store in task.stores:
            is_summed = bool(store.op and share and share.of_rows)
            is_wide = is_summed or any(store.offset.strides[axis] for axis in cols)
            spec = walk(
                store.offset, store.memory, not is_summed, is_wide, (store.stride,) * bool(store.op)
            )
            is_same = store.dtype == self.memories[store.memory].dtype
            outputs.append(replace(spec, rounded_to=None if is_same else format_of(store.dtype)))
        inputs: dict[Node, Spec] = {}
        for node, n in task.nodes.items():
            if isinstance(node, Read | Count):
                factors = (*[factor for _, factor in node.offset.picks],)
                facts = by_row[n], by_col[n], factors, any(by_col[m] for m in operands_of(node))
                inputs[node] = walk(node.offset, getattr(node, "memory", None), *facts)
        for node in task.nodes:
            if isinstance(node, Given) and not inlined(self.sized, node):
                number: Any = self._input(task, node)
                inputs[node] = Spec(
                    len(tensors) + len(parameters), arrives_as=format_of(number.dtype)
                )
                parameters.append(self.builder.scalar(number, format_of(number.dtype)))

        counted = (x.offset.bounds(task.sizes)[1] for x in task.nodes if isinstance(x, Count))
        reach = max([*(view.reach for _, view in tensors), *counted])
        is_used = any(isinstance(x, Fold) for x in task.nodes) and (
            len(task.folds) > 1 or any(x.by_col for x in walked[: len(outputs)])
        )
        lengths = (
            share and share.length if share and share.of_rows == n else None for n in (True, False)
        )
        needs = Needs(bool(task.folds) + is_used, *lengths, reach)  # type: ignore[arg-type,call-arg]
        tiling, grid = lay_out_rows(
            task.sizes, sorted(cols), walked, needs, warp_size(self.builder.device)
        )

        waits = self._keep_apart(task)
        places = {node: n for n, node in enumerate(inputs)}
        function = RowsSource(self.sized, task, tiling, places, waits).kernel()
        pointers = [view.pointer(tiling.walks[n].width) for n, view in tensors]
        job = RowsJob((*inputs.values(),), (*outputs,), function.fingerprint)
        operands = [*pointers, *parameters]
        constants = job, tiling
        return Work(
            function.jitted, constants, grid, operands, contracts=False, asserts=task.asserts
        )

    def _keep_apart(self, task: Task) -> bool:
        """Whether it writes any of the caller's tensors."""
        given = [s for s in task.stores if 0 <= s.memory < len(self.builder.values)]
        for n, store in enumerate(given):
            for other in given[:n]:
                self.builder.keep_apart(self.view(task, store), self.view(task, other))
            for read in (x for x in task.reads if not self._picks_from(task, x, store)):
                may_coincide = not read.offset.picks and all(store.offset.strides)
                self.builder.keep_apart(self.view(task, store), self.view(task, read), may_coincide)
        return bool(given)

    def _picks_from(self, task: Task, read: Read, store: Store) -> bool:
        """Whether it takes an element of the row that is stored, and does so before the store."""
        if read.memory != store.memory or read not in task.first_picks():
            return False
        start, strides, picks = read.offset
        col, *more = sorted(task.cols or frozenset[int]())
        # Since the store covers the tensor, a pick past the row would also be past the tensor.
        is_whole = math.prod(task.sizes) == math.prod(self.memories[store.memory].shape)
        row = Linear(start, (*strides[:col], picks[0][1], *strides[col + 1 :]))
        is_forward = not more and len(picks) == 1 and picks[0][1] > 0
        return is_whole and is_forward and not store.op and row == store.offset
