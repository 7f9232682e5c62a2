"""The source of a task's `rows` kernel: a pass over the row for each level of its reductions.

A row that fits a tile is read in the first pass that needs it, and stays in registers. A longer one
is looped over in each pass. An unaligned row has two parts: its aligned middle, and its two ends.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...kernels import rows as kernels
from ...layout.rows import RowTiling
from ...ops.publish import formulas
from ...planning.pointwise import Arithmetic
from ...planning.scalar_function import ScalarFunction
from .sizing import Sized
from .source import Source
from .tasks import Call, Check, Fold, Node, Store, Task, operands_of

_HELPERS = {name: getattr(kernels, name) for name in kernels.__all__}
_COMBINE = {"sum": "plus", "max": "larger", "min": "smaller"}
LINES, MIDDLE, ENDS = "lines", "middle", "ends"


class RowsSource(Source):
    """`inputs` has the place in the job of each node that the kernel reads."""

    def __init__(
        self, sized: Sized, task: Task, tiling: RowTiling, inputs: Mapping[Node, int], waits: bool
    ) -> None:
        super().__init__(sized)
        self.task, self.tiling, self.inputs, self.nodes = task, tiling, inputs, [*task.nodes]
        self.waits = waits  # for all threads' reads before it writes, as `out=` may be an input
        self.by_row, self.by_col = task.variation()
        self.names: dict[tuple[int, str], str] = {}
        self.depth = 0
        self.levels: list[int] = []  # for each node, the passes that must end before it is known
        self.running: dict[int, Call] = {}  # the subtraction in each sum of exponentials
        for n, node in enumerate(self.nodes):
            level = max((self.levels[m] for m in operands_of(node)), default=0)
            if isinstance(node, Fold) and tiling.is_looped and (shifted := self._exponent(node)):
                self.running[n], (x, shift) = shifted, shifted.operands
                level = max(self.levels[x], self.levels[shift] - 1)
            self.levels.append(level + isinstance(node, Fold))

    def _exponent(self, fold: Fold) -> Call | None:
        """`x - m` of `sum(exp(x - m))`. That sum can be taken in the pass that finds m."""
        node: Any = None
        for name, count in (("exp", 1), ("sub", 2)):
            node = self.nodes[node.operands[0] if node else fold.operand]
            if not isinstance(node, Call) or len(node.operands) != count:
                return None
            if self.step(node).function is not formulas[name].function:
                return None
        is_alike = self.step(node).dtype == fold.dtype and fold.op == "sum"
        return node if is_alike and not self.by_col[node.operands[1]] else None

    def kernel(self) -> ScalarFunction:
        partial = {n: store for n, store in enumerate(self.task.stores) if store.op}
        self._emit("span = span_of(geometry, TILING)")
        self._emit("lines = lines_of(span, span[0], geometry, TILING)")
        self._emit("middle = middle_of(lines, span, span[2], TILING)")
        for n, store in partial.items():
            self._start(f"p{n}", store.op, store.dtype)
        if self.tiling.sums_rows:
            self._compute([n for n, varies in enumerate(self.by_row) if not varies], MIDDLE)
            with self._loop("for row in range(span[0], span[1], TILING.rows.block):"):
                self._emit("lines = lines_of(span, row, geometry, TILING)")
                self._emit("middle = middle_of(lines, span, span[2], TILING)")
                self._passes()
        else:
            self._passes()
        for n, store in partial.items():
            axis, part = (0, MIDDLE) if self.tiling.sums_rows else (1, LINES)
            total = self._total([f"p{n}", f"p{n}_ends"], store.op, axis)
            self._emit(f"write(operands, {part}, {total}, TILING, JOB.outputs[{n}], True)")
        head = "rows(operands, geometry, JOB: tl.constexpr, TILING: tl.constexpr)"
        return self.function(head, helpers=_HELPERS)

    def _passes(self) -> None:
        stores = dict(enumerate(self.task.stores))
        wide = {n: s for n, s in stores.items() if s.op or self.tiling.walks[n].by_col}
        last = max([*self.levels, *(self.levels[store.node] + 1 for store in wide.values())])
        self._compute(self.task.first_picks().values(), LINES)  # as the rows may be overwritten
        if self.tiling.is_peeled:
            self._emit("ends = ends_of(lines, span, TILING)")
        for level in range(1, last + 1):
            folds = {
                n: x
                for n, x in enumerate(self.nodes)
                if type(x) is Fold and self.levels[n] == level
            }
            self._pass(folds, wide if level == last else {})
        narrow = {n: store for n, store in stores.items() if n not in wide}
        self._compute([store.node for store in narrow.values()], LINES)
        self._store(narrow, LINES)

    def _pass(self, folds: Mapping[int, Fold], stores: Mapping[int, Store]) -> None:
        wanted = [
            self.running[n].operands[0] if n in self.running else x.operand
            for n, x in folds.items()
        ]
        wanted += [store.node for store in stores.values()]
        self._compute([n for n in self._missing(wanted, MIDDLE) if not self.by_col[n]], LINES)
        if self.tiling.is_peeled:
            self._part(ENDS, wanted, folds, stores)
        if self.tiling.is_looped:
            for n, fold in folds.items():
                self._start(f"f{n}", fold.op, fold.dtype)
                if n in self.running:
                    self._start(f"m{n}", "max", fold.dtype)
            with self._loop("for col in range(span[2], span[3], TILING.cols.block):"):
                self._emit("middle = middle_of(lines, span, col, TILING)")
                self._part(MIDDLE, wanted, folds, stores)
        else:
            self._part(MIDDLE, wanted, folds, stores)
        for n, fold in folds.items():
            if n in self.running:
                self._compute(self.running[n].operands[1:], LINES)
                shift = self._argument(self.running[n], 1, LINES)
                for end in ("", "_ends")[: 1 + self.tiling.is_peeled]:
                    self._emit(
                        f"f{n}{end} = exp_total(m{n}{end}, f{n}{end}, {shift}, {self._exp()})"
                    )
            self._emit(f"v{n} = {self._total([f'f{n}', f'f{n}_ends'], fold.op, 1)}")
            self.names[n, LINES] = f"v{n}"

    def _part(
        self,
        part: str,
        wanted: Sequence[int],
        folds: Mapping[int, Fold],
        stores: Mapping[int, Store],
    ) -> None:
        self._compute(wanted, part)
        end, is_first = "_ends" * (part == ENDS), part == ENDS or not self.tiling.is_looped
        for n, fold in folds.items():
            if n in self.running:
                x, least = (
                    self._argument(self.running[n], 0, part),
                    self._neutral("max", fold.dtype),
                )
                x = f"masked({x}, {part}[4], {least})"
                both = f"m{n}{end}, f{n}{end}"
                self._emit(
                    f"{both} = {x}, 1"
                    if is_first
                    else f"{both} = exp_into({both}, {x}, {self._exp()})"
                )
            else:
                self._add(
                    f"f{n}{end}", fold, self._name(fold.operand, part), f"{part}[4]", is_first
                )
        for n, store in stores.items():
            if store.op:
                mask = f"{part}[{1 if self.tiling.sums_rows else 4}]"
                self._add(f"p{n}{end}", store, self._name(store.node, part), mask, part == ENDS)
        self._store({n: store for n, store in stores.items() if not store.op}, part)

    def _store(self, stores: Mapping[int, Store], part: str) -> None:
        if stores and self.waits:
            self._emit("tl.debug_barrier()")
        for n, store in stores.items():
            value = self._name(store.node, part)
            self._emit(
                f"write(operands, {part}, {value}, TILING, JOB.outputs[{n}], {part != ENDS})"
            )

    def _add(self, name: str, fold: Any, value: str, mask: str, is_first: bool) -> None:
        value = f"masked({value}, {mask}, {self._neutral(fold.op, fold.dtype)})"
        self._emit(f"{name} = {value if is_first else f'{_COMBINE[fold.op]}({name}, {value})'}")

    def _start(self, name: str, op: Any, dtype: torch.dtype) -> None:
        neutral = self._neutral(op, dtype)
        self._emit(f"{name} = tl.broadcast_to({neutral}, TILING.rows.block, TILING.cols.block)")

    def _total(self, names: Sequence[str], op: Any, axis: int) -> str:
        each = [f"tl.reduce({name}, {axis}, {_COMBINE[op]}, True)" for name in names]
        return f"{_COMBINE[op]}({', '.join(each)})" if self.tiling.is_peeled else each[0]

    def _neutral(self, op: str, dtype: torch.dtype) -> str:
        compute, text = Arithmetic(dtype, counts_bools=True).format.compute, "0"
        if op != "sum" and dtype.is_floating_point:
            text = 'float("-inf")' if op == "max" else 'float("inf")'
        elif op != "sum":
            limits = (
                (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            )
            text = str(limits[op == "min"])
        return f"tl.full((), {text}, {self.constant(compute)})"

    def _exp(self) -> str:
        return self.callees.setdefault(formulas["exp"].function, f"op{len(self.callees)}")

    def _argument(self, call: Call, place: int, part: str) -> str:
        return self.arguments(call, lambda n: self.names.get(self._key(n, part), ""))[place]

    def _key(self, n: int, part: str) -> tuple[int, str]:
        return n, part if self.by_col[n] else LINES

    def _name(self, n: int, part: str) -> str:
        return self.names[self._key(n, part)]

    def _missing(self, wanted: Iterable[int], part: str) -> list[int]:
        found = {n for n in wanted if self._key(n, part) not in self.names}
        for n in reversed(range(len(self.nodes))):
            if n in found:
                found.update(
                    m for m in operands_of(self.nodes[n]) if self._key(m, part) not in self.names
                )
        return sorted(found)

    def _compute(self, wanted: Iterable[int], part: str) -> None:
        for n in self._missing(wanted, part):
            node, name = self.nodes[n], f"v{n}_{len(self.lines)}"
            text = self.expression(node, lambda m: self._name(m, part))
            if isinstance(node, Check):
                index, length = (self._name(m, part) for m in node.operands)
                masks = [f"{part}[1]"] * self.by_row[n] + [f"{part}[4]"] * self.by_col[n]
                message = node.message.replace("# ", "")
                comment = f"// asserted $1, $2: {node.message}"
                mask = " & ".join(masks) or True
                text = f"checked({index}, {length}, {mask}, {message!r}, {comment!r})"
            elif text is None:
                indices = "".join(f"{self._name(m, part)}, " for m in operands_of(node))
                own, spec = self._key(n, part)[1], f"JOB.inputs[{self.inputs[node]}]"
                text = f"read(operands, {own}, ({indices}), TILING, {spec}, {own != ENDS})"
            self._emit(f"{name} = {text}")
            self.names[self._key(n, part)] = name

    def _emit(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def _loop(self, head: str) -> Iterator[None]:
        before = {**self.names}
        self._emit(head)
        self.depth += 1
        yield
        self.depth -= 1
        self.names = before
