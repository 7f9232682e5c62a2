"""A kernel: instructions that share one loop nest, at one call's sizes.

Views are gone by here. They have become the indices of its reads and stores. A *memory* is one of
the call's values, or a buffer between kernels if it is negative.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch

from .graph import Window
from .index import Index
from .operations import ScalarOperation
from .tensors import View


@dataclass(frozen=True)
class Read:
    """Where its `mask` is false it loads nothing, and its value is undefined."""

    memory: int
    offset: Index
    mask: int | None = None

    @property
    def is_linear(self) -> bool:
        """Then it reads exactly the elements that its strides say."""
        return not self.offset.terms and self.mask is None


@dataclass(frozen=True)
class Count:
    """An index, as a value."""

    offset: Index
    reach: int  # its largest magnitude


@dataclass(frozen=True)
class Given:
    """A scalar that comes with each launch: the graph's argument, or else a fixed value."""

    argument: int | None
    value: float | None = None
    serial: int = 0  # keeps values apart, so that the code is the same when two happen to be equal


@dataclass(frozen=True)
class Immediate:
    """A scalar that is compiled in."""

    value: float
    text: str  # tells 1 from 1.0
    operands: ClassVar[tuple[int, ...]] = ()


@dataclass(frozen=True)
class Compute:
    """A scalar operation on the values of earlier instructions."""

    operation: ScalarOperation
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Check:
    """An index that is asserted to be below a length, and 0 wherever there is no element."""

    operands: tuple[int, ...]  # the index, the length, and maybe a mask
    message: str


@dataclass(frozen=True)
class Fold:
    """One accumulator of a reduction of each row. Each accumulator has an operand."""

    op: str
    operands: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    result: int = 0


@dataclass(frozen=True)
class Scan:
    """The `op` of each row so far."""

    operands: tuple[int, ...]  # one
    dtype: torch.dtype
    op: str


Instruction = Read | Count | Given | Immediate | Compute | Check | Fold | Scan


def operands_of(instruction: Instruction) -> tuple[int, ...]:
    match instruction:
        case Read(mask=int(mask)):
            return *instruction.offset.instructions, mask
        case Read() | Count():
            return instruction.offset.instructions
        case Given():
            return ()
    return instruction.operands


def name_of(instruction: Instruction) -> str:
    """Of the function that it calls, if that is ours."""
    if isinstance(instruction, Compute) and instruction.operation.function.is_ours:
        return instruction.operation.name
    return ""


class Store(NamedTuple):
    memory: int
    offset: Index
    value: int  # an instruction
    dtype: torch.dtype  # of the value, which is rounded to this first
    adds: bool = False  # atomically, to what is there
    partial: Fold | None = None  # that reduces a program's share, whose result is what is stored
    stride: int = 0  # between the partial results of neighbouring programs
    scatters: bool = False  # by an index, so that several points may meet in one element

    @property
    def is_linear(self) -> bool:
        return not self.offset.terms and not self.partial

    @property
    def operands(self) -> tuple[int, ...]:
        return self.partial.operands if self.partial else (self.value, *self.offset.instructions)


class Share(NamedTuple):
    """How a long reduction is dealt out among programs."""

    of_rows: bool  # or else of the columns
    length: int
    group: int = 0  # or else so many rows in turn are a group, and no share has rows of two

    def count_in(self, elements: int) -> int:
        group = self.group or elements
        return elements // group * -(-group // self.length)


@dataclass
class Kernel:
    sizes: tuple[int, ...]  # of its axes
    cols: frozenset[int] | None = None  # the axes of a row, where that matters
    share: Share | None = None
    instructions: dict[Instruction, int] = field(default_factory=dict)  # each after its operands
    stores: list[Store] = field(default_factory=list)

    def add(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    @property
    def reads(self) -> list[Read]:
        return [x for x in self.instructions if isinstance(x, Read)]

    def has(self, kind: type) -> bool:
        return any(isinstance(x, kind) for x in self.instructions)

    def variation(self) -> tuple[list[bool], list[bool]]:
        """For each instruction, whether it changes from row to row, and whether along the row."""
        by_row, by_col = list[bool](), list[bool]()
        for x in self.instructions:
            strides = x.offset.strides if isinstance(x, Read | Count) else ()
            are_cols = {axis in (self.cols or ()) for axis, stride in enumerate(strides) if stride}
            operands = operands_of(x)
            rows = False in are_cols or any(by_row[n] for n in operands)
            cols = True in are_cols or any(by_col[n] for n in operands)
            by_row.append(rows or isinstance(x, Fold | Scan))
            by_col.append(isinstance(x, Scan) or (cols and not isinstance(x, Fold)))
        return by_row, by_col

    def reduced_instructions(self) -> set[int]:
        """Those that some reduction depends on."""
        reduced = set[int]()
        for x, n in reversed(self.instructions.items()):
            if isinstance(x, Fold) or n in reduced:
                reduced.update(operands_of(x))
        return reduced

    def held_count(self) -> int:
        """Of the values along a row that one reduction needs, and that are used after it."""
        by_col, levels, reduced = self.variation()[1], list[int](), self.reduced_instructions()
        for x in self.instructions:
            levels.append(max((levels[n] for n in operands_of(x)), default=0) + isinstance(x, Fold))
        held = set[int]()
        for x, n in self.instructions.items():
            if not isinstance(x, Fold):
                held.update(m for m in operands_of(x) if levels[m] < levels[n] or n not in reduced)
        return sum(by_col[n] for n in held & reduced)

    def early_reads(self) -> dict[Read, int]:
        """Gathered elements, one a row, that a program can read before it walks its whole rows."""
        if self.share or not self.has(Fold):
            return {}
        by_col, waits = self.variation()[1], list[bool]()
        for x in self.instructions:
            waits.append(isinstance(x, Fold) or any(waits[n] for n in operands_of(x)))
        return {
            x: n
            for x, n in self.instructions.items()
            if isinstance(x, Read) and x.offset.terms and not by_col[n] and not waits[n]
        }

    def pruned(self) -> "Kernel":
        """Without the instructions that no store needs, which an attempt that failed may leave."""
        needed = {n for store in self.stores for n in store.operands}
        for x, n in reversed(self.instructions.items()):
            if n in needed or isinstance(x, Check):
                needed.update((n, *operands_of(x)))
        if len(needed) == len(self.instructions):
            return self
        kernel = Kernel(self.sizes, self.cols, self.share)
        kernel.take(
            self, lambda index: index, lambda x, _: None if self.instructions[x] in needed else -1
        )
        return kernel

    def rewritten(
        self, instead: Callable[[Instruction, "Kernel", tuple[int, ...]], int | None]
    ) -> "Kernel":
        """`instead` is as for `take`, and is also given the new kernel."""
        new = Kernel(self.sizes, self.cols, self.share)
        new.take(self, lambda index: index, lambda x, operands: instead(x, new, operands))
        return new.pruned()

    def take(
        self,
        other: "Kernel",
        moved: Callable[[Index], Index],
        instead: Callable[[Instruction, tuple[int, ...]], int | None] = lambda *_: None,
    ) -> None:
        """Also do all that another does. `moved` gives its indices over these axes.

        `instead` may give an instruction of this kernel in place of one of the other's. It is also
        told where that one's operands are in this.
        """
        places: list[int] = []

        def index(old: Index) -> Index:
            return moved(old)._replace(terms=tuple((places[n], by) for n, by in old.terms))

        def operands(old: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([places[n] for n in old])

        for x in other.instructions:
            if (place := instead(x, operands(operands_of(x)))) is None:
                if isinstance(x, Read):
                    x = Read(x.memory, index(x.offset), None if x.mask is None else places[x.mask])
                elif isinstance(x, Count):
                    x = Count(index(x.offset), x.reach)
                elif isinstance(x, Compute | Check | Fold | Scan):
                    x = replace(x, operands=operands(x.operands))
                place = self.add(x)
            places.append(place)
        for store in other.stores:
            fold = store.partial and replace(
                store.partial, operands=operands(store.partial.operands)
            )
            offset, value = index(store.offset), places[store.value]
            self.stores.append(store._replace(offset=offset, value=value, partial=fold))


class Matmul(NamedTuple):
    """A step between kernels that PyTorch runs, on views of memories."""

    op: str
    operands: tuple[View, ...]
    out: View
    window: Window | None = None  # if it is a convolution


def memories_read(step: Kernel | Matmul) -> list[int]:
    if isinstance(step, Matmul):
        return [operand.value_index for operand in step.operands]
    return [read.memory for read in step.reads]


def memories_written(step: Kernel | Matmul) -> list[int]:
    if isinstance(step, Matmul):
        return [step.out.value_index]
    return [store.memory for store in step.stores]
