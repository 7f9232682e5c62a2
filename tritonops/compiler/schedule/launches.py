"""A kernel's launch. It is tiled as a pointwise kernel where that serves, and otherwise by rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...refusals import require
from ...runtime.device import sizes_of
from ..codegen.rows import Rows
from ..ir.body import Body, BodyInstruction, Fetch, Put
from ..ir.formats import FORMATS
from ..ir.graph import Graph
from ..ir.index import Index
from ..ir.kernel import (
    Check,
    Compute,
    Count,
    Fold,
    Given,
    Kernel,
    Matmul,
    Read,
    Scan,
    Store,
    operands_of,
)
from ..ir.scalar_function import have_one_name
from ..ir.tensors import Argument, LinearIndex, Parameter, Scalar, View
from .builder import KernelCall, PlanBuilder
from .pointwise import Output, tiled_calls
from .rewrites.one_hots import with_plain_one_hots
from .rewrites.pairs import in_pairs
from .rewrites.quick_math import takes_extremes, with_quick_math
from .rewrites.roundings import with_roundings_in_one_instruction
from .sizing import GraphArgument
from .tiles.rows import Operand, RowNeeds, lay_out_rows


class Launches:
    """`memories` are the tensors that reads and stores name."""

    def __init__(
        self,
        builder: PlanBuilder,
        arguments: Sequence[GraphArgument],
        memories: dict[int, View],
        graph: Graph,
    ) -> None:
        self.builder, self.arguments = builder, arguments
        self.memories, self.graph = memories, graph

    def of(self, steps: Sequence[Kernel | Matmul]) -> list[KernelCall | Matmul]:
        calls: list[KernelCall | Matmul] = []
        extremes = {n for n, x in enumerate(steps) if isinstance(x, Kernel) and takes_extremes(x)}
        for n, step in enumerate(steps):
            if isinstance(step, Matmul):
                require(not self.builder.is_list, "a matmul")
                *operands, out = (self._placed(view) for view in (*step.operands, step.out))
                calls.append(step._replace(operands=tuple(operands), out=out))
                continue
            for store in self._stores_to_the_caller(step):
                for view in (view for later in steps[n + 1 :] for view in self._touched(later)):
                    self.builder.keep_apart(self._view(step, store), view)
            kernel = with_quick_math(with_plain_one_hots(step), bool(extremes - {n}))
            calls += self._calls(with_roundings_in_one_instruction(kernel))
        return calls

    def _placed(self, view: View) -> View:
        return replace(view, value_index=self.memories[view.value_index].value_index)

    def _touched(self, step: Kernel | Matmul) -> list[View]:
        if isinstance(step, Matmul):
            return [self._placed(view) for view in step.operands]
        accesses: list[Read | Store] = [*step.reads, *step.stores]
        return [self._view(step, access) for access in accesses]

    def _stores_to_the_caller(self, kernel: Kernel) -> list[Store]:
        return [store for store in kernel.stores if 0 <= store.memory < len(self.builder.values)]

    def _view(self, kernel: Kernel, access: Read | Store) -> View:
        """The elements that it may touch."""
        whole, offset = self.memories[access.memory], access.offset
        if not access.is_linear:
            return whole
        return replace(whole, shape=kernel.sizes, strides=offset.strides, start=offset.start)

    def _calls(self, kernel: Kernel) -> list[KernelCall]:
        functions = {x.operation.function for x in kernel.instructions if isinstance(x, Compute)}
        require(
            not have_one_name(functions),
            "two functions of one name, which Triton confuses",
        )
        if kernel.cols is None and (cols := self._cols(kernel)) is not None:
            kernel = replace(kernel, cols=cols)
        if kernel.cols is not None:
            return [self._rows(kernel, kernel.cols)]
        kernel = in_pairs(kernel, self.memories)
        steps = [
            self._input(kernel, x) if isinstance(x, Read | Count | Given) else x
            for x in kernel.instructions
        ]
        outputs = [Output(self._view(kernel, s), s.dtype, s.value) for s in kernel.stores]
        return tiled_calls(self.builder, steps, outputs)

    def _cols(self, kernel: Kernel) -> frozenset[int] | None:
        """For a pointwise kernel that computes indices, or has a scalar for each long, odd row."""
        strides = kernel.stores[0].offset.strides
        cols = sorted(range(len(strides)), key=lambda axis: strides[axis] or math.inf)[:1]
        indexed = (x for x in kernel.instructions if isinstance(x, Read | Count))
        if kernel.has(Check) or any(map(operands_of, indexed)):
            return frozenset(cols)
        if len(strides) < 2 or self.builder.is_list or self.graph.is_pointwise:
            return None
        moves = [read.offset.strides for read in kernel.reads]
        is_odd = kernel.sizes[cols[0]] > 1024 and kernel.sizes[cols[0]] % 8
        return frozenset(cols) if is_odd and any(any(s) and not s[cols[0]] for s in moves) else None

    def _input(self, kernel: Kernel, x: Read | Count | Given) -> View | LinearIndex | Scalar:
        if isinstance(x, Given):
            return self._scalar(kernel, x)
        return self._view(kernel, x) if isinstance(x, Read) else LinearIndex(*x.offset[:2])

    def _scalar(self, kernel: Kernel, given: Given) -> Scalar:
        """In the float type that takes it, so that 2 and 2.5 share a kernel."""
        value = given.value if given.argument is None else self.arguments[given.argument]
        assert value is not None and not isinstance(value, View)
        scalar = value if isinstance(value, Scalar) else self.builder.constant(value)
        dtypes = {
            cast.dtype
            for call in kernel.instructions
            if isinstance(call, Compute)
            for cast, operand in zip(call.operation.casts, call.operands, strict=True)
            if operand == kernel.instructions[given]
        }
        is_float = dtypes and all(dtype.is_floating_point for dtype in dtypes)
        if scalar.is_tensor or scalar.dtype == torch.bool or not is_float:
            return scalar
        return replace(scalar, dtype=torch.float64 if torch.float64 in dtypes else torch.float32)

    def _rows(self, kernel: Kernel, cols: frozenset[int]) -> KernelCall:
        require(not self.builder.is_list, "a reduction or a gather")
        by_row, by_col = kernel.variation()
        operands = _RowOperands()
        puts = tuple(self._put(kernel, cols, store, operands) for store in kernel.stores)
        steps: list[BodyInstruction] = []
        for x, n in kernel.instructions.items():
            if isinstance(x, Read | Count):
                is_scattered = any(by_col[m] for m in operands_of(x))
                whole = self.memories[x.memory] if isinstance(x, Read) else None
                argument = operands.walk(whole, x.offset, by_row[n], by_col[n], is_scattered)
                steps.append(
                    Fetch(argument, x.offset.instructions, x.mask if isinstance(x, Read) else None)
                )
            elif isinstance(x, Given):
                scalar = self._scalar(kernel, x)
                steps.append(
                    Fetch(operands.scalar(self.builder.scalar(scalar, FORMATS[scalar.dtype])))
                )
            else:
                steps.append(x)
        needs, gpu = self._needs(kernel, operands), sizes_of(self.builder.device)
        tiling, grid = lay_out_rows(kernel.sizes, sorted(cols), operands.walked, needs, gpu)
        body = Body(tuple(steps), puts, self._keep_apart(kernel))
        code = Rows(
            body, tiling, tuple(by_row), tuple(by_col), tuple(kernel.early_reads().values())
        )
        parameters = [
            given.pointer(tiling.walks[walk].width) if isinstance(given, View) else given
            for given, walk in operands.given
        ]
        return KernelCall(code, grid, parameters)

    def _put(
        self, kernel: Kernel, cols: frozenset[int], store: Store, operands: "_RowOperands"
    ) -> Put:
        whole = self.memories[store.memory]
        is_summed = bool(store.partial and kernel.share and kernel.share.of_rows)
        by_col = is_summed or store.scatters or any(store.offset.strides[axis] for axis in cols)
        # A partial result's only term is the number of its program's share.
        offset = (
            store.offset._replace(terms=((-1, store.stride),)) if store.partial else store.offset
        )
        varies_by_col = kernel.variation()[1]
        is_scattered = store.adds or any(varies_by_col[n] for n in store.offset.instructions)
        is_scattered |= store.scatters and not any(store.offset.strides[axis] for axis in cols)
        argument = operands.walk(whole, offset, not is_summed, by_col, is_scattered)
        if store.dtype != whole.dtype:
            argument = replace(argument, rounded_to=FORMATS[store.dtype])
        return Put(argument, store.value, store.offset.instructions, store.adds, store.partial)

    def _needs(self, kernel: Kernel, operands: "_RowOperands") -> RowNeeds:
        reaches = [given.reach for given, _ in operands.given if isinstance(given, View)]
        reaches += [x.reach for x in kernel.instructions if isinstance(x, Count)]
        folds = {x.operands for x in kernel.instructions if isinstance(x, Fold)}
        stores_rows = any(x.by_col for x in operands.walked[: len(kernel.stores)])
        passes = 0 if not folds else 2 if len(folds) > 1 or stores_rows else 1
        share = kernel.share
        return RowNeeds(
            max(passes, kernel.has(Scan)),
            share.length if share and share.of_rows else None,
            share.length if share and not share.of_rows else None,
            max(reaches),
            kernel.has(Scan),
            kernel.held_count() + sum(bool(store.partial) for store in kernel.stores),
            share.group if share else 0,
            max(map(len, folds), default=1),
            sum(kernel.variation()[1]),
        )

    def _keep_apart(self, kernel: Kernel) -> bool:
        """Whether it may write what it reads."""
        stores, keep_apart = self._stores_to_the_caller(kernel), self.builder.keep_apart
        within_a_program = kernel.cols if kernel.has(Fold) and not kernel.share else None
        for n, store in enumerate(stores):
            written = self._view(kernel, store)
            repeats = {axis for axis, stride in enumerate(store.offset.strides) if not stride}
            for other in stores[:n]:
                keep_apart(written, self._view(kernel, other))
            for read in kernel.reads:
                if not self._is_read_first(kernel, read, store):
                    may_coincide = read.is_linear and repeats.issubset(within_a_program or ())
                    keep_apart(written, self._view(kernel, read), may_coincide)
        homes = (
            {self.memories[x.memory].value_index for x in own}
            for own in (kernel.reads, kernel.stores)
        )
        return bool(stores or set.intersection(*homes))

    def _is_read_first(self, kernel: Kernel, read: Read, store: Store) -> bool:
        """Whether it takes an element of the row that is stored, and does so before the store."""
        if read.memory != store.memory or read not in kernel.early_reads():
            return False
        start, strides, terms = read.offset
        col, *more = sorted(kernel.cols or frozenset[int]())
        # Since the store covers the tensor, an index past the row would also be past the tensor.
        is_whole = math.prod(kernel.sizes) == math.prod(self.memories[store.memory].shape)
        row = Index(start, (*strides[:col], terms[0][1], *strides[col + 1 :]))
        is_forward = not more and len(terms) == 1 and terms[0][1] > 0
        return is_whole and is_forward and store.is_linear and row == store.offset


class _RowOperands:
    """What a `rows` kernel is launched with, as it is collected."""

    def __init__(self) -> None:
        self.walked: list[Operand] = []
        self.given: list[tuple[View | tuple[int, Parameter], int]] = []  # a tensor's with its walk

    def walk(
        self, whole: View | None, offset: Index, by_row: bool, by_col: bool, is_scattered: bool
    ) -> Argument:
        """Through a tensor, or with none through the offsets themselves."""
        stream = (whole or LinearIndex(0, ())).stream()
        stream = stream._replace(strides=offset.strides, start=offset.start)
        factors, walk = tuple(factor for _, factor in offset.terms), len(self.walked)
        self.walked.append(Operand(stream, by_row, by_col, factors, is_scattered))
        if whole is None:
            return Argument(-1, None, walk)
        self.given.append((whole, walk))
        return Argument.of(whole, len(self.given) - 1, walk)

    def scalar(self, operand: tuple[int, Parameter]) -> Argument:
        self.given.append((operand, -1))
        return Argument(len(self.given) - 1)
