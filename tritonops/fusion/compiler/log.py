"""A graph of the ATen calls that are made in a block, with each decomposed as far as it goes."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ...runtime.torch_state import is_composite, unobserved
from .decompositions import decompositions

aten = torch.ops.aten


class Decomposing(TorchDispatchMode):
    def __init__(self, table: Mapping[Any, Any]) -> None:
        super().__init__()
        self.table = table

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.table or (func.namespace == "aten" and is_composite(func)):
            with self:
                found = self.table.get(func, func.decompose)(*args, **kwargs)
            if found is not NotImplemented:
                return found
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


class Log(Decomposing):
    """`make_fx` would patch `nn.Module` for all threads meanwhile.

    Each symbolic size that an op is given becomes an argument, from `first_size` on. The two
    arguments before that add up to the key of any random ops.
    """

    def __init__(self, first_size: int) -> None:
        super().__init__(decompositions())
        self.graph, self.nodes, self.first_size = fx.Graph(), dict[int, fx.Node](), first_size
        self.sizes: dict[Any, fx.Node] = {}
        self.is_backward, self.draws = False, False
        self.place, self.function = "", ""  # of the user's call that is being decomposed
        self._key: Any = None

    def placeholder(self, position: int, value: Any) -> Any:
        self._bind(self.graph.placeholder(f"value{position}"), value).meta["position"] = position
        return value

    def key(self, device: torch.device) -> Tensor:
        self._key = torch.empty((), dtype=torch.int64, device=device)
        return self._key  # type: ignore[no-any-return]

    def _bind(self, node: fx.Node, value: Any) -> fx.Node:
        node.meta.update(val=value, is_backward=self.is_backward, place=self.place)
        node.meta["function"] = self.function
        if isinstance(value, Tensor):
            self.nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for n, item in enumerate(value):
                self._bind(self.graph.call_function(operator.getitem, (node, n)), item)
        return node

    def _node(self, value: Any) -> Any:
        if value is self._key and not self.draws:
            parts = [self.placeholder(self.first_size - n, value.clone()) for n in (2, 1)]
            self._bind(self.graph.call_function(aten.add.Tensor, (*map(self._node, parts),)), value)
            self.draws = True
        if isinstance(value, Tensor):
            return self.nodes[id(value)]
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        if (expression := value.node.expr) not in self.sizes:
            position = self.first_size + len(self.sizes)
            self.sizes[expression] = self._bind(self.graph.placeholder(f"size{position}"), value)
            self.sizes[expression].meta["position"] = position
        return self.sizes[expression]

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # what `torch.tensor` makes
            with unobserved():
                numbers = args[0].flatten().tolist()
            if len(numbers) != 1:
                func, args = aten.lift_fresh_copy.default, ()
            else:
                func, args = aten.full.default, ([*args[0].shape], numbers[0])
        if func.namespace != "prim":
            self._bind(
                self.graph.call_function(func, *pytree.tree_map(self._node, (args, kwargs))), result
            )
        return result
