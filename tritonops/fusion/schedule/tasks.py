"""A task: what one kernel computes, as values at each point of its axes.

Views are gone by here. They have become the strides of its reads and stores.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .indices import Linear


@dataclass(frozen=True)
class Read:
    """Of the tensor that is the call's value `memory`, or of a buffer if that is negative."""

    memory: int
    offset: Linear


@dataclass(frozen=True)
class Count:
    """A position."""

    offset: Linear


@dataclass(frozen=True)
class Given:
    """A step that is a number."""

    step: int


@dataclass(frozen=True)
class Call:
    """A step that applies a scalar function, here to these nodes."""

    step: int
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Fold:
    """A reduction of each row."""

    op: str
    operand: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Check:
    """An index, asserted to be below a length, and 0 wherever the kernel has no element."""

    operands: tuple[int, ...]  # the index and the length
    message: str


Node = Read | Count | Given | Call | Fold | Check


class Store(NamedTuple):
    memory: int
    offset: Linear
    node: int
    dtype: torch.dtype  # of the value, which is rounded to this first
    op: str | None = None  # that reduces a program's share to one partial result
    stride: int = 0  # between those of neighbouring programs


class Share(NamedTuple):
    """How a long reduction is dealt out among programs."""

    of_rows: bool  # or else of the columns
    length: int


def operands_of(node: Node) -> tuple[int, ...]:
    if isinstance(node, Read | Count):
        return (*[pick for pick, _ in node.offset.picks],)
    if isinstance(node, Call | Check):
        return node.operands
    return (node.operand,) if isinstance(node, Fold) else ()


@dataclass
class Task:
    sizes: tuple[int, ...]
    cols: frozenset[int] | None = None  # the axes of a row, where that matters
    share: Share | None = None
    nodes: dict[Node, int] = field(default_factory=dict)  # each after its operands
    stores: list[Store] = field(default_factory=list)

    def add(self, node: Node) -> int:
        return self.nodes.setdefault(node, len(self.nodes))

    @property
    def reads(self) -> list[Read]:
        return [node for node in self.nodes if isinstance(node, Read)]

    @property
    def folds(self) -> list[Fold]:
        return [node for node in self.nodes if isinstance(node, Fold)]

    @property
    def asserts(self) -> bool:
        return any(isinstance(node, Check) for node in self.nodes)

    def first_picks(self) -> dict[Read, int]:
        """Gathered elements, one a row, that a program can read before it walks its whole rows."""
        if self.share or not self.folds:
            return {}
        by_col, waits = self.variation()[1], list[bool]()
        for node in self.nodes:
            waits.append(isinstance(node, Fold) or any(waits[n] for n in operands_of(node)))
        return {
            node: n
            for node, n in self.nodes.items()
            if isinstance(node, Read) and node.offset.picks and not by_col[n] and not waits[n]
        }

    def variation(self) -> tuple[list[bool], list[bool]]:
        """For each node, whether it changes from row to row, and whether along the row."""
        by_row, by_col = list[bool](), list[bool]()
        for node in self.nodes:
            strides = node.offset.strides if isinstance(node, Read | Count) else ()
            own = {axis in (self.cols or ()) for axis, stride in enumerate(strides) if stride}
            is_fold, operands = isinstance(node, Fold), operands_of(node)
            by_row.append(is_fold or False in own or any(by_row[n] for n in operands))
            by_col.append(not is_fold and (True in own or any(by_col[n] for n in operands)))
        return by_row, by_col

    def take(
        self,
        other: "Task",
        moved: Callable[[Linear], Linear],
        instead: Callable[[Node], int | None] = lambda _: None,
    ) -> None:
        """Also do all that another does. `moved` gives its offsets over these axes.

        `instead` may give a node of this task in place of one of the other's.
        """
        places: list[int] = []
        for node in other.nodes:
            if (place := instead(node)) is not None:
                places.append(place)
                continue
            if isinstance(node, Read | Count):
                picks = (*[(places[pick], stride) for pick, stride in node.offset.picks],)
                node = replace(node, offset=moved(node.offset)._replace(picks=picks))
            elif isinstance(node, Call | Check):
                node = replace(node, operands=tuple(places[n] for n in node.operands))
            elif isinstance(node, Fold):
                node = replace(node, operand=places[node.operand])
            places.append(self.add(node))
        self.stores += [
            s._replace(offset=moved(s.offset), node=places[s.node]) for s in other.stores
        ]
