"""A graph while nodes are added to it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ....refusals import Unsupported
from ....runtime.device import device_type
from ...codegen.scalars import IDENTITY
from ...ir.formats import FORMATS, SCALAR_DTYPES
from ...ir.graph import Apply, Graph, Load, Node, Opaque, Position, Reshaped, Result, Size, Viewed
from ...ir.operations import Arithmetic
from ...ir.promotion import is_narrow
from ...ir.tensors import Input, Scalar, View

_SYMBOLS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}

Operand = View | Scalar


class NotFusable(Exception):
    """The text is the op that no kernel could hold."""


def _operand(n: int, example: object) -> Operand:
    """What later nodes refer to node n by."""
    operand: Operand
    if isinstance(example, Tensor):
        if example.layout != torch.strided or example.is_nested:
            raise Unsupported(f"{example.layout} tensor")
        operand = View(n, example.dtype, (1,) * example.ndim, (1,) * example.ndim)
    elif dtype := SCALAR_DTYPES.get(type(example)) or _SYMBOLS.get(type(example)):
        operand = Scalar(n, dtype)
    else:
        raise NotFusable(f"an operand of type {type(example).__name__}")
    if operand.dtype.is_complex or operand.dtype not in FORMATS:
        raise Unsupported(f"{operand.dtype} operand")
    return operand


class GraphBuilder:
    """An *example* is a fake tensor or a number, of the type that a node gives."""

    def __init__(self) -> None:
        self.nodes: dict[Node, int] = {}
        self.costly: list[int] = []
        self._on_host: set[int] = set()  # the nodes that are 0-dim CPU tensors beside a GPU
        self._rounded: set[int] = set()  # those with no more precision than their dtype

    def graph(self, results: Iterable[Result | None]) -> Graph:
        return Graph(tuple(self.nodes), tuple(results), tuple(self.costly))

    def number_of(self, node: Node) -> int:
        return self.nodes.setdefault(node, len(self.nodes))

    def add(self, node: Node, example: object) -> Operand:
        operand = _operand(self.nodes.get(node, len(self.nodes)), example)
        n = self.number_of(node)
        if isinstance(example, Tensor) and device_type() not in (None, example.device.type):
            self._on_host.add(n)
        is_moved = isinstance(node, Viewed | Reshaped) and node.source.value_index in self._rounded
        is_cast = isinstance(node, Apply) and node.is_rounded
        if isinstance(node, Load | Opaque) or is_moved or is_cast:
            self._rounded.add(n)
        return operand

    def add_tensor(self, node: Node, example: Tensor) -> View:
        view = self.add(node, example)
        assert isinstance(view, View)
        return view

    def position(self, shape: Sequence[Size]) -> View:
        ones = (1,) * len(shape)
        return View(self.number_of(Position(tuple(shape))), torch.int64, ones, ones)

    def cast(
        self,
        value: Operand,
        example: Tensor,
        like: View | None = None,
        memory_format: torch.memory_format | None = None,
        rounds: bool = True,
    ) -> View:
        """To the example's dtype, and broadcast to the shape of `like`."""
        node = Apply(
            IDENTITY,
            (value,),
            Arithmetic(value.dtype, "nothing"),
            example.dtype,
            is_rounded=rounds and value.dtype != example.dtype,
            like=(like,) if like else (),
            memory_format=memory_format or torch.preserve_format,
        )
        return self.add_tensor(node, example)

    def rounded(self, view: View) -> View:
        """With no more precision than PyTorch would have kept."""
        if not is_narrow(view.dtype) or view.value_index in self._rounded:
            return view
        node = Apply(IDENTITY, (view,), Arithmetic(view.dtype), view.dtype, is_rounded=True)
        return replace(view, value_index=self.number_of(node))

    def by_value(self, input: Input) -> Input:
        """A 0-dim CPU tensor is given to a kernel as a scalar."""
        if isinstance(input, View) and input.value_index in self._on_host and not input.shape:
            return Scalar(input.value_index, input.dtype, is_tensor=True)
        return input
