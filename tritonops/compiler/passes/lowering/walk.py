"""The walk over ATen's nodes, which follows what each tensor holds through aliases and writes."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ....compat.dispatcher import OpOverload, schema_of
from ....refusals import Unsupported
from ...ir import views
from ...ir.graph import Literal, Load, Result
from ...ir.tensors import View
from .builder import GraphBuilder, NotFusable, Operand
from .rules import RESHAPES, Lowered, LoweringContext, lowered

aten = torch.ops.aten
_ALIASES = {aten.alias.default, aten.detach.default, aten.lift_fresh.default}
_VIEWS = {*views.RULES, *RESHAPES, aten.view.dtype} - {aten.flip.default}
_ASSERTIONS = {aten._assert_async.default, aten._assert_async.msg}


class _Lazy(NamedTuple):
    """A view, whose source may be written before it is read."""

    node: fx.Node


@dataclass
class _Memory:
    """What a tensor and its aliases hold now. An error in it counts only if it is read."""

    content: Lowered | _Lazy | Exception
    is_argument: bool = False


class Lowering(GraphBuilder):
    """`markers` are numbers that stand for arguments. `name` begins each assertion's message."""

    def __init__(self, name: str = "", markers: Mapping[float, int] = {}) -> None:
        super().__init__()
        self.name, self.markers = name, markers
        self._memories: dict[fx.Node, _Memory] = {}
        self._arguments: dict[fx.Node, Load] = {}

    def argument(self, node: fx.Node, argument: int) -> None:
        self._arguments[node] = Load(argument)
        self._memories[node] = _Memory(self.add(Load(argument), node.meta.get("val")), True)

    def lower(self, nodes: Iterable[fx.Node]) -> None:
        # Nothing reads an assertion. A view in place has changed the examples of nodes before it.
        for node in (nodes := list(nodes)):
            if node.target in _ASSERTIONS or torch.Tag.inplace_view in getattr(
                node.target, "tags", ()
            ):
                raise NotFusable(str(node.target))
        for node in nodes:
            if node.target in _ALIASES:
                self._memories[node] = self._memories[node.all_input_nodes[0]]
            elif isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
                self._write(node, self._content(node))
            else:
                self._memories[node] = _Memory(self._content(node))

    def _content(self, node: fx.Node) -> Lowered | _Lazy | Exception:
        try:
            if node.target is operator.getitem:
                results, n = self.results(node.all_input_nodes[0]), node.args[1]
                assert isinstance(results, list) and isinstance(n, int)
                return results[n]
            return _Lazy(node) if node.target in _VIEWS else self._lowered(node)
        except (NotFusable, Unsupported) as error:
            return error

    def _lowered(self, node: fx.Node) -> Lowered:
        return lowered(LoweringContext(self, node, self.name, self.read, self._size))

    def _write(self, node: fx.Node, content: Lowered | _Lazy | Exception) -> None:
        if isinstance(content, Exception):  # it may have written to a view, of who knows what
            raise content
        memory = self._memories[node] = self._memories[node.all_input_nodes[0]]
        if memory.is_argument or isinstance(memory.content, _Lazy):
            raise NotFusable(
                f"{node.target} on {'an argument' if memory.is_argument else 'a view'}"
            )
        memory.content = content

    def results(self, node: fx.Node) -> Lowered:
        """Raises what kept it from being lowered, if anything did."""
        if isinstance(content := self._memories[node].content, Exception):
            raise content
        return self._lowered(content.node) if isinstance(content, _Lazy) else content

    def read(self, value: object) -> Operand:
        """One of an op's arguments."""
        if isinstance(value, fx.Node):
            operand = self.results(value)
            assert not isinstance(operand, list)
            return operand
        if isinstance(value, complex):
            raise Unsupported("complex operand")
        if not isinstance(value, int | float):
            raise NotFusable(f"an operand of type {type(value).__name__}")
        if not isinstance(value, bool) and value in self.markers:
            return self.add(Load(self.markers[value]), value)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise Unsupported("integer beyond int64")
        return self.add(Literal(value, repr(value), len(self.nodes)), value)

    def result(self, node: fx.Node) -> Result:
        view = self.read(node)
        assert isinstance(view, View)
        return Result(view, node.meta["val"].device)

    def _size(self, node: fx.Node) -> Load:
        return self._arguments[node]
