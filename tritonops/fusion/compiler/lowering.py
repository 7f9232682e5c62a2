"""From ATen nodes to a program's steps."""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from ...kernels.casts import reinterpret
from ...ops.publish import op_of
from ...planning.formats import FORMATS, format_of
from ...planning.operands import Constant, Number, View
from ...planning.pointwise import IDENTITY, Arithmetic, Input
from ...planning.promotion import is_narrow
from ...planning.refusals import Unsupported
from ...planning.scalar_function import ScalarFunction
from ...runtime.device import device_type
from ...runtime.numbers import NUMBER_DTYPES
from ...user_ops import custom_op
from . import views
from .checks import OUT_OF_RANGE
from .program import (
    Apply,
    Checked,
    Gathered,
    Joined,
    Literal,
    Load,
    Position,
    Reduced,
    Reshaped,
    Step,
    Viewed,
)
from .randomness import RANDOM_WORD

aten = torch.ops.aten
ALIASES = {aten.alias.default, aten.detach.default, aten.lift_fresh.default}
_COPIES = {aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default}
# What each fills with, or None for its last argument. Derivatives make constants by empty and fill.
_FILLS = {"zero": 0, "zeros": 0, "ones": 1, "full": None, "fill": None, "scalar_tensor": None}
_FILLS |= {"empty": 0}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_REDUCTIONS = {aten.sum.default: "sum", aten.sum.dim_IntList: "sum"}
_REDUCTIONS |= {aten.amax.default: "max", aten.amin.default: "min"}
VIEWS = {*views.RULES, *_RESHAPES, aten.view.dtype} - {aten.flip.default}
_ASSERTIONS = {aten._assert_async.default, aten._assert_async.msg}
_REINTERPRET = ScalarFunction(reinterpret)
_SYMBOLS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class NotFusable(Exception):
    """The text is the op that no kernel could hold."""

    node: fx.Node | None = None  # that it arose at


class WritesArgument(NotFusable):
    pass


@dataclass
class _Memory:
    """What a tensor and its aliases hold now. An error in it counts only if it is read."""

    content: Any
    is_argument: bool = False


class _Lazy(NamedTuple):
    """A view, whose source may be written before it is read."""

    node: fx.Node


def operand_of(position: int, example: Any) -> View | Number:
    if not isinstance(example, torch.Tensor):
        dtype = NUMBER_DTYPES.get(type(example)) or _SYMBOLS.get(type(example))
        if dtype is None:
            raise NotFusable(f"an operand of type {type(example).__name__}")
        found: View | Number = Number(position, dtype)
    elif example.layout != torch.strided or example.is_nested:
        raise Unsupported(f"{example.layout} tensor")
    else:
        found = View(position, example.dtype, (1,) * example.ndim, (1,) * example.ndim)
    if found.dtype.is_complex or found.dtype not in FORMATS:
        raise Unsupported(f"{found.dtype} operand")
    return found


class Lowering:
    """Steps for the nodes that it is shown. `variables` are numbers that stand for arguments."""

    def __init__(self, name: str = "", variables: Mapping[float, int] = {}) -> None:
        self.name, self.variables = name, variables
        self.steps: dict[Step, int] = {}
        self.memories: dict[fx.Node, _Memory] = {}
        self.on_host: set[int] = set()  # the steps that are 0-dim CPU tensors beside a GPU
        self.exact: set[int] = set()  # those with no more precision than their dtype
        self.reductions: list[int] = []
        self.arguments: dict[fx.Node, Load] = {}
        self.sizes: set[int] = set()  # the arguments that give sizes

    def argument(self, node: fx.Node, argument: int) -> None:
        self.arguments[node] = Load(argument)
        self.memories[node] = _Memory(self._add(Load(argument), node.meta.get("val")), True)

    def lower(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if node.target in ALIASES:
                self.memories[node] = self.memories[node.all_input_nodes[0]]
                continue
            try:
                content = _Lazy(node) if node.target in VIEWS else self._content(node)
            except (NotFusable, Unsupported) as error:
                error.node = getattr(error, "node", None) or node  # type: ignore[union-attr]
                content = error
            if node.target in _ASSERTIONS:  # which nothing reads
                raise NotFusable(str(node.target))
            if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
                self._write(node, content)
            else:
                self.memories[node] = _Memory(content)

    def read(self, value: Any) -> Any:
        if not isinstance(value, fx.Node):
            if type(value) in (int, float) and value in self.variables:
                return self._add(Load(self.variables[value]), value)
            if type(value) is int and not -(2**63) <= value < 2**63:
                raise Unsupported("integer beyond int64")
            return self._add(Literal(value, repr(value), len(self.steps)), value)
        if isinstance(content := self.memories[value].content, Exception):
            raise content
        return self._view(content.node) if isinstance(content, _Lazy) else content

    def _write(self, node: fx.Node, content: Any) -> None:
        if isinstance(content, Exception):  # it may have written to a view, of who knows what
            raise content
        memory = self.memories[node] = self.memories[node.all_input_nodes[0]]
        if memory.is_argument or isinstance(memory.content, _Lazy):
            kind = WritesArgument if memory.is_argument else NotFusable
            error = kind(f"{node.target} on {'an argument' if memory.is_argument else 'a view'}")
            error.node = node
            raise error
        memory.content = content

    def _add(self, step: Step, example: Any) -> View | Number:
        operand_of(0, example)
        position = self.steps.setdefault(step, len(self.steps))
        if isinstance(example, torch.Tensor) and device_type() not in (None, example.device.type):
            self.on_host.add(position)
        is_moved = isinstance(step, Viewed | Reshaped) and step.source.value_index in self.exact
        if isinstance(step, Load) or is_moved or getattr(step, "is_rounded", False):
            self.exact.add(position)
        return operand_of(position, example)

    def _content(self, node: fx.Node) -> Any:
        target = node.target
        if node.op == "get_attr":
            return self._constant(node)
        if target is operator.getitem:
            return self.read(node.args[0])[node.args[1]]
        if target is torch.ops.tritonops.elementwise.default:
            return self._apply_users(*node.args, examples=node.meta["val"])
        if target is torch.ops.tritonops.random_bits.default:
            return self._random(node)
        if target is torch.ops.tritonops.checked_index.default:
            index, length, message = (*node.args, OUT_OF_RANGE)[:3]
            step = Checked(self.read(index), self._sized(length), self._message(node, str(message)))
            return self._add(step, node.meta["val"])
        if not isinstance(target, OpOverload) or target.namespace != "aten":
            raise NotFusable(str(target))
        name = target._schema.name.removeprefix("aten::")
        if target in _REDUCTIONS:
            return self._reduce(node)
        if target is aten.flip.default:
            return self._view(node)
        if target is aten.cat.default:
            return self._join(node)
        if target is aten.gather.default:
            return self._gather(node)
        if target is aten.arange.default and not isinstance(node.args[0], float):
            return self._cast(self._position([node.args[0]]), node.meta["val"])
        if target in _COPIES:
            if not node.args:
                raise NotFusable("torch.tensor on several numbers")
            return self._copy(node)
        if name in ("copy", "copy_"):
            return self._cast(
                self.read(node.args[1]), node.meta["val"], like=(self.read(node.args[0]),)
            )
        if name.removeprefix("new_").removesuffix("_like").removesuffix("_") in _FILLS:
            return self._fill(node, name)
        return self._apply(node, target)

    def _sized(self, value: Any) -> Any:
        """An argument, hashable, with each size that is a node as the program's argument."""
        if isinstance(value, list | tuple):
            return (*map(self._sized, value),)
        if not isinstance(value, fx.Node):
            return value
        self.sizes.add(self.arguments[value].argument)
        return self.arguments[value]

    def _position(self, shape: Any) -> View:
        step, ones = Position(self._sized(shape)), (1,) * len(shape)
        return View(self.steps.setdefault(step, len(self.steps)), torch.int64, ones, ones)

    def _view(self, node: fx.Node) -> View | Number:
        source, example = self.read(node.args[0]), node.meta["val"]
        if node.target is aten.view.dtype:
            if source.dtype.itemsize != example.dtype.itemsize:
                raise NotFusable(f"{node.target} to another width")
            formats = (Constant(format_of(x.dtype)) for x in (source, example))
            arithmetic = Arithmetic(source.dtype, "nothing")
            return self._add(
                Apply(_REINTERPRET, (source, *formats), arithmetic, example.dtype), example
            )
        if node.target in _RESHAPES:
            return self._add(Reshaped(source, self._sized(node.args[1])), example)
        return self._add(
            Viewed(source, views.RULES[node.target], self._sized(node.args[1:])), example
        )

    def _reduce(self, node: Any) -> View | Number:
        source, example, op = self.read(node.args[0]), node.meta["val"], _REDUCTIONS[node.target]
        _, named, keeps = (*node.args, None, None)[:3]
        rank = len(source.shape)
        dims = (*sorted(dim % rank for dim in named or range(rank)),) if rank else ()
        if source.dtype != example.dtype:
            step = Apply(IDENTITY, (source,), Arithmetic(example.dtype), example.dtype)
            source = replace(source, value_index=self._add(step, example).value_index)
        source = replace(source, dtype=example.dtype)
        op = "max" if op == "sum" and example.dtype == torch.bool else op
        self.reductions.append(self._add(Reduced(source, op, dims), example).value_index)
        whole = replace(source, value_index=self.reductions[-1])
        return whole if keeps else self._add(Viewed(whole, views.squeeze, (dims,)), example)

    def _join(self, node: Any) -> View | Number:
        tensors, dim = node.args[0], node.args[1] if node.args[1:] else 0
        example = node.meta["val"]
        # An empty vector fits any shape.
        parts = [self.read(x) for x in tensors if x.meta["val"].ndim == example.ndim]
        same: Any = (
            x if x.dtype == example.dtype else self._cast(self._rounded(x), example) for x in parts
        )
        return self._add(Joined((*same,), dim % example.ndim), example)

    def _gather(self, node: Any) -> View | Number:
        source, index = (self.read(node.args[n]) for n in (0, 2))
        dim = node.args[1] % len(source.shape)
        step = Gathered(source, dim, index, self._message(node, OUT_OF_RANGE))
        return self._add(step, node.meta["val"])

    def _message(self, node: fx.Node, text: str) -> str:
        """It goes into assembly, so all but plain characters are left out."""
        op = node.meta.get("function") or node.meta.get("original_aten") or node.target
        names = (self.name, str(op).removeprefix("aten.").partition(".")[0])
        words = [re.sub(r"[^a-zA-Z0-9_]", "", name).strip("_") for name in names]
        return ": ".join([*filter(None, words), text])

    def _random(self, node: fx.Node) -> View | Number:
        inputs = self.read(node.args[0]), self.read(node.args[1]), self._position(node.args[2])
        step = Apply(RANDOM_WORD, inputs, Arithmetic(torch.int64), torch.int32)
        return self._add(step, node.meta["val"])

    def _constant(self, node: fx.Node) -> View | Number:
        tensor = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if not isinstance(tensor, torch.Tensor) or tensor.ndim:
            raise NotFusable("a constant tensor with dimensions")
        return self._cast(self.read(tensor.item()), tensor)

    def _copy(self, node: fx.Node) -> View | Number:
        (source,), example = node.all_input_nodes, node.meta["val"]
        value, before = self.read(source), source.meta.get("val", example)
        if before.device != example.device and before.ndim:
            raise NotFusable(f"{node.target} to another device")
        if value.dtype != example.dtype and not node.meta.get("is_backward"):
            value = self._rounded(value)
        layout = node.kwargs.get("memory_format") or torch.preserve_format
        return self._cast(value, example, memory_format=layout)

    def _cast(self, value: View | Number, example: torch.Tensor, **layout: Any) -> View | Number:
        arithmetic, is_rounded = Arithmetic(value.dtype, "nothing"), value.dtype != example.dtype
        step = Apply(IDENTITY, (value,), arithmetic, example.dtype, 0, is_rounded, **layout)
        return self._add(step, example)

    def _fill(self, node: fx.Node, name: str) -> View | Number:
        kind, example = (
            name.removeprefix("new_").removesuffix("_like").rstrip("_"),
            node.meta["val"],
        )
        is_like = name.endswith("_like") or kind in ("zero", "fill")
        value = self.read(node.args[-1] if _FILLS[kind] is None else _FILLS[kind])
        if is_like:
            layout = node.kwargs.get("memory_format") or torch.preserve_format
            return self._cast(value, example, like=(self.read(node.args[0]),), memory_format=layout)
        shape = node.args[name.startswith("new_")]
        return self._cast(value, example, like=(self._position(shape),) if example.ndim else ())

    def _apply(self, node: fx.Node, overload: OpOverload) -> Any:
        op = op_of(overload)
        if op is None or "out" in op.signature.parameters:
            raise NotFusable(str(overload))
        formula, given = (
            op.formula,
            op.signature.bind(*node.args, **node.kwargs).arguments,
        )
        named: dict[str, Input] = {}
        for name in formula.parameters:
            value = given[name] if name in given else op.default(name)
            named[name] = formula.constant(name, value) or self.read(value)
            if isinstance(named[name], Constant) and isinstance(value, fx.Node) and name[0] != "_":
                raise NotFusable(f"{overload} with a variable {name}")
        common, promotion = formula.common_dtype(named)
        is_single = isinstance(node.meta["val"], torch.Tensor)
        examples = [node.meta["val"]] if is_single else node.meta["val"]
        if examples[0].is_floating_point() and not op.in_place:
            common = examples[0].dtype
        has_steps = Constant("floor") in named.values() or Constant("trunc") in named.values()
        if promotion == "bool" or formula.jumps or has_steps:  # it must fall as in PyTorch
            named = {name: self._rounded(x) for name, x in named.items()}
        named = {name: self._by_value(x) for name, x in named.items()}
        inputs, arithmetic = (
            formula.inputs(named, common),
            Arithmetic.of(common, promotion, True),
        )
        results = [
            self._add(Apply(formula.function, (*inputs,), arithmetic, example.dtype, n), example)
            for n, example in enumerate(examples)
        ]
        return results[0] if is_single else results

    def _apply_users(self, *args: Any, examples: list[torch.Tensor]) -> list[View | Number]:
        key, wanted, *lists = args
        user, values = custom_op.function_of(key, wanted), custom_op.arguments(*lists)
        if any(isinstance(values[n], fx.Node) for n in user.constants):
            raise NotFusable(f"{user.name} with a variable constexpr")
        inputs = [
            Constant(v) if n in user.constants else self.read(v) for n, v in enumerate(values)
        ]
        arithmetic, kept = user.arithmetic(inputs), wanted or range(len(examples))
        inputs = [*map(self._by_value, inputs)]
        return [
            self._add(Apply(user.function, (*inputs,), arithmetic, example.dtype, n), example)
            for n, example in zip(kept, examples, strict=True)
        ]

    def _by_value(self, value: Input) -> Input:
        is_on_host = (
            isinstance(value, View) and value.value_index in self.on_host and not value.shape
        )
        return Number(value.value_index, value.dtype, True) if is_on_host else value  # type: ignore[union-attr]

    def _rounded(self, value: Any) -> Any:
        if (
            not isinstance(value, View)
            or not is_narrow(value.dtype)
            or value.value_index in self.exact
        ):
            return value
        step = Apply(IDENTITY, (value,), Arithmetic(value.dtype), value.dtype, is_rounded=True)
        return replace(value, value_index=self.steps.setdefault(step, len(self.steps)))
