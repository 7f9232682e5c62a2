"""A graph of the ATen calls that are made in a block, with each decomposed as far as it goes."""

import operator
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, fx

from ...compat.dispatcher import OpOverload, TorchDispatchMode, pytree
from ...runtime.plan import Values
from ...runtime.torch_state import is_composite, unobserved
from ...sizes.formula import Expression
from ...sizes.symbols import Symbolic, expression_of
from .decompositions import decompositions

aten = torch.ops.aten
Keywords = dict[str, object]


class Decomposing(TorchDispatchMode):
    def __init__(self, table: Mapping[OpOverload, Callable[..., object]]) -> None:
        super().__init__()
        self.table = table

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Values = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in self.table or (func.namespace == "aten" and is_composite(func)):
            with self:
                result = self.table.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self.call(func, args, kwargs)

    def call(self, func: OpOverload, args: Values, kwargs: Keywords) -> object:
        return func(*args, **kwargs)


class Log(Decomposing):
    """`make_fx` would patch `nn.Module` for all threads meanwhile.

    Each symbolic size that an op is given becomes an argument, from `first_size` on.
    """

    def __init__(self, first_size: int) -> None:
        super().__init__(decompositions())
        self.graph, self.nodes, self.first_size = fx.Graph(), dict[int, fx.Node](), first_size
        self.sizes: dict[Expression, fx.Node] = {}
        self.is_backward = False
        self.function = ""  # the name of the call that is being decomposed

    def placeholder(self, position: int, value: object) -> None:
        self._bind(self.graph.placeholder(f"value{position}"), value).meta["position"] = position

    def _bind(self, node: fx.Node, value: object) -> fx.Node:
        node.meta.update(val=value, is_backward=self.is_backward, function=self.function)
        if isinstance(value, Tensor):
            self.nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for n, item in enumerate(value):
                if item is not None:
                    self._bind(self.graph.call_function(operator.getitem, (node, n)), item)
        return node

    def _node(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self.nodes[id(value)]
        if not isinstance(value, Symbolic):
            return value
        if (expression := expression_of(value)) not in self.sizes:
            position = self.first_size + len(self.sizes)
            self.sizes[expression] = self._bind(self.graph.placeholder(f"size{position}"), value)
            self.sizes[expression].meta["position"] = position
        return self.sizes[expression]

    def merge_equal_sizes(self) -> None:
        """Those that turned out to be equal after they were first used."""
        firsts: dict[Expression, fx.Node] = {}
        for node in self.sizes.values():
            if (first := firsts.setdefault(expression_of(node.meta["val"]), node)) is not node:
                node.replace_all_uses_with(first)

    def call(self, func: OpOverload, args: Values, kwargs: Keywords) -> object:
        result = func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # what `torch.tensor` makes
            with unobserved():
                numbers = args[0].flatten().tolist()
            if len(numbers) != 1:
                func, args = aten.lift_fresh_copy.default, ()
            else:
                func, args = aten.full.default, (list(args[0].shape), numbers[0])
        if func.namespace != "prim":
            self._bind(
                self.graph.call_function(func, *pytree.tree_map(self._node, (args, kwargs))), result
            )
        return result
