"""A graph: a computation, free of sizes.

A node refers to an earlier one by a `View` or `Scalar` whose `value_index` is that node's index,
and whose shape has only its rank.
"""

import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import NamedTuple

import torch

from .operations import Arithmetic, ScalarOperation, cast_of, operation
from .scalar_function import ScalarFunction
from .tensors import Constant, Input, Scalar, View
from .views import Rule


@dataclass(frozen=True)
class Load:
    """One of the graph's arguments. It also stands for a size that is given as one."""

    argument: int


Size = int | Load


@dataclass(frozen=True)
class Literal:
    value: float = field(compare=False)
    text: str  # tells 1 from 1.0 and 0.0 from -0.0
    serial: int  # keeps literals apart, so that the code is the same when two happen to be equal


@dataclass(frozen=True)
class Position:
    """Each element is its own number, as a contiguous tensor counts them."""

    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Apply:
    function: ScalarFunction
    inputs: tuple[Input, ...]
    arithmetic: Arithmetic
    dtype: torch.dtype
    result: int = 0  # which of the function's
    is_rounded: bool = False  # to `dtype`. Otherwise a narrow float stays in float32
    like: tuple[View, ...] = ()  # gives the shape, but is not read
    memory_format: torch.memory_format = torch.preserve_format

    @property
    def operands(self) -> list[View | Scalar]:
        return [x for x in self.inputs if not isinstance(x, Constant)]

    @functools.cached_property
    def operation(self) -> ScalarOperation:
        parameters = [cast_of(x, self.arithmetic) for x in self.inputs]
        return operation(self.function, parameters, self.dtype, self.result, self.is_rounded)


@dataclass(frozen=True)
class Viewed:
    source: View
    rule: Rule
    arguments: tuple[object, ...]  # the rule's, after the source's shape


@dataclass(frozen=True)
class Reshaped:
    source: View
    shape: tuple[Size, ...]  # of which one size may be -1


@dataclass(frozen=True)
class Rolled:
    source: View
    shifts: tuple[Size, ...]
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Joined:
    sources: tuple[View, ...]
    dim: int


@dataclass(frozen=True)
class Checked:
    """Its source, an index, once it is asserted to lie in `range(length)`."""

    source: View
    length: Size
    message: str  # in which # stands for the index


@dataclass(frozen=True)
class Gathered:
    """As `torch.gather`, which asserts that the index is in range."""

    source: View
    dim: int
    index: View
    message: str


@dataclass(frozen=True)
class Scattered:
    """As `torch.scatter_add`, or `torch.scatter` unless it `adds`. Both assert the same."""

    base: View
    dim: int
    index: View
    source: View
    message: str
    adds: bool = True


# Each reduction, and how many accumulators it has. An extreme's second is its position, and the
# moments are a mean, a variance and a count.
ACCUMULATORS = {"sum": 1, "prod": 1, "max": 1, "min": 1, "argmax": 2, "argmin": 2, "moments": 3}
EXTREMES = "max", "min", "argmax", "argmin"


@dataclass(frozen=True)
class Reduced:
    """One accumulator of a reduction, whose others are its neighbours. `dims` keep size 1."""

    source: View
    op: str
    dims: tuple[int, ...]
    result: int = 0

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        if self.op.startswith("arg"):
            return self.source.dtype, torch.int64
        return (self.source.dtype,) * ACCUMULATORS[self.op]


@dataclass(frozen=True)
class Scanned:
    """The `op` of the elements so far: their "sum", "prod" or "logaddexp"."""

    source: View
    dim: int
    op: str


class Window(NamedTuple):
    """A convolution's settings, as `torch.convolution` takes them."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    is_transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def result_shape(self, input: Sequence[int], weight: Sequence[int]) -> tuple[int, ...]:
        shape = [input[0], weight[1] * self.groups if self.is_transposed else weight[0]]
        for n, (size, taps) in enumerate(zip(input[2:], weight[2:], strict=True)):
            stride, reach = self.stride[n], self.dilation[n] * (taps - 1) + 1 - 2 * self.padding[n]
            grown = (size - 1) * stride + reach + self.output_padding[n]
            shape.append(grown if self.is_transposed else (size - reach) // stride + 1)
        return tuple(shape)


@dataclass(frozen=True)
class Opaque:
    """What PyTorch runs: `torch.mm`, `bmm`, `addmm`, or a convolution or one of its gradients."""

    op: str
    sources: tuple[View, ...]
    window: Window | None = None
    like: View | None = None  # gives a gradient its shape, but is not read
    is_channels_last: bool = False


Node = (
    Load
    | Literal
    | Position
    | Apply
    | Viewed
    | Reshaped
    | Rolled
    | Joined
    | Checked
    | Gathered
    | Scattered
    | Reduced
    | Scanned
    | Opaque
)
# These add floats up in an order that is not ours to repeat. Inductor has kernels for them too.
Standalone = Opaque | Scanned | Scattered
Kept = Opaque | Scattered  # by forward if backward needs them, however large they are


def operands_of(node: Node) -> list[View | Scalar]:
    """What it reads."""
    match node:
        case Load() | Literal() | Position():
            return []
        case Apply():
            return node.operands
        case Joined() | Opaque():
            return list(node.sources)
        case Gathered():
            return [node.source, node.index]
        case Scattered():
            return [node.base, node.index, node.source]
    return [node.source]


def sources_of(node: Node) -> list[int]:
    return [operand.value_index for operand in operands_of(node)]


def dtype_of(node: Node) -> torch.dtype | None:
    """None for an argument or a literal, whose users say."""
    match node:
        case Load() | Literal():
            return None
        case Position():
            return torch.int64
        case Apply():
            return node.dtype
        case Reduced():
            return node.dtypes[node.result]
    return operands_of(node)[0].dtype


class Result(NamedTuple):
    value: View
    device: torch.device
    order: tuple[int, ...] | None = None  # of its dimensions in memory, unless a pointwise op's


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    results: tuple[Result | None, ...]  # None for a gradient that does not exist
    # Reductions and `Kept` nodes, which forward may keep for backward. Both have them in one order.
    costly: tuple[int, ...] = ()
    recomputed: tuple[int, ...] = ()  # in backward, the nodes of forward's results
    inlines: bool = True  # its literals. If they may change, they are given at launch instead

    @property
    def is_pointwise(self) -> bool:
        return all(isinstance(node, Load | Literal | Apply) for node in self.nodes)

    @property
    def result_nodes(self) -> list[int]:
        return [result.value.value_index for result in self.results if result]

    def has(self, kind: type | UnionType) -> bool:
        return any(isinstance(node, kind) for node in self.nodes)

    def needed(self, results: Iterable[int], stored: Container[int] = ()) -> list[int]:
        """The nodes that these nodes' values depend on, in order, as far back as `stored` ones."""
        needed = set(results)
        for n in reversed(range(len(self.nodes))):
            if n in needed and n not in stored:
                needed.update(sources_of(self.nodes[n]))
        return sorted(needed)
